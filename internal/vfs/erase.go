package vfs

import (
	"context"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// Erase makes a range read as zeros, and frees its whole blocks. With grow, the file is extended to the range's end.
func (f *File) Erase(ctx context.Context, offset, length int64, grow bool) error {
	if err := checkRange(offset, length); err != nil {
		return err
	}
	fs, n, end := f.fs, f.node, offset+length
	if n.ino.InSnapshot() {
		return errno.ReadOnly
	}
	stepEnd := end / fs.blockSize * fs.blockSize
	step := func(c change, from int64) error {
		if err := checkUnflagged(n.inode.Flags); err != nil {
			return err
		}
		from = min(from, stepEnd)
		if err := c.erase(n, from, stepEnd, nil); err != nil {
			return err
		}
		stepEnd = from
		c.markModified(n)
		return nil
	}
	// Only a range that is sure to free a block is accepted on a full disk.
	frees := length >= 2*fs.blockSize
	return fs.updateToErase(ctx, n, offset, end, frees, step, func(c change, p *partialBlocks) error {
		if err := checkUnflagged(n.inode.Flags); err != nil {
			return err
		}
		if err := c.erase(n, offset, end, p); err != nil {
			return err
		}
		c.markModified(n)
		if grow {
			n.inode.Size = max(n.inode.Size, end)
		}
		return nil
	})
}

// updateToErase runs a change that erases a range of a node. An end of MaxFileSize stands for a truncation.
//
// A large range first goes through eraseInSteps. The steps cannot be undone, so they start only once the edges have been
// read and their space has been claimed.
func (fs *FS) updateToErase(ctx context.Context, n *node, offset, end int64, frees bool,
	step func(c change, from int64) error, apply func(change, *partialBlocks) error,
) error {
	claimPayloads, recordClaim := fs.txn.Claims.Payloads, int64(txn.MetadataClaim)
	if frees {
		claimPayloads, recordClaim = fs.txn.Claims.PayloadsToFree, 0
	}
	edges := fs.edgesToErase(offset, end)
	stepped := false
	err := fs.withPartialBlocks(ctx, n, edges, len(edges), claimPayloads, func(p *partialBlocks) error {
		steps, err := fs.eraseInSteps(ctx, n, offset, end, fs.options.EraseStep, step)
		if err != nil {
			return err
		}
		stepped = stepped || steps > 0
		return fs.updateNode(ctx, n, recordClaim, func(c change) error {
			c.completes(n.ino)
			return apply(c, p)
		})
	})
	if err == nil && stepped {
		// The steps are durable, so the rest must be too, or a crash after the call could still leave it half done. The
		// next Sync reports any failure.
		_ = fs.txn.Sync(ctx)
	}
	return err
}

// edgesToErase is like edgesOf. A range that ends at MaxFileSize has no edge there, since no byte follows it.
func (fs *FS) edgesToErase(offset, end int64) []edge {
	edges := fs.edgesOf(offset, end)
	if end == MaxFileSize {
		edges = slices.DeleteFunc(edges, func(e edge) bool { return e.from == 0 })
	}
	for i := range edges {
		edges[i].erasing = true
	}
	return edges
}

// erase makes a range of a locked node read as zeros. Whole blocks become holes. p may be nil if the range has no edges.
func (c change) erase(n *node, offset, end int64, p *partialBlocks) error {
	size, storedBytes := n.inode.Size, n.storedBytes()
	whole := txn.Span{First: blocksIn(offset, c.blockSize), End: end / c.blockSize}
	if end >= size {
		whole.End = txn.WholeFile.End
	}
	edges := slices.DeleteFunc(c.edgesToErase(offset, end), func(e edge) bool { return whole.First <= e.number && e.number < whole.End })
	open, err := c.openEdges(n, edges, p)
	if err != nil {
		return err
	}
	if offset < size && whole.First < whole.End {
		if err := c.punchHole(n, whole); err != nil {
			return err
		}
	}

	// Nothing fails from here on.
	for i, e := range edges {
		switch b := open[i]; {
		case b == nil:
		case e.to >= len(b.data):
			b.resize(e.from)
		default:
			clear(b.data[e.from:e.to])
		}
	}
	c.epoch.AddFreed(min(max(min(end, size)-offset, 0), max(n.inode.DataBytes, storedBytes)))
	if end == MaxFileSize {
		c.losses.truncated(n.ino, offset)
	}
	// A truncation that makes the file longer keeps the space that fallocate holds beyond its end, as on ext4.
	if end < MaxFileSize || offset <= size {
		firstWholePage := min(blocksIn(offset, pageSize), MaxFileSize/pageSize) * pageSize
		c.epoch.AddFreed(c.releaseAllocation(n, firstWholePage, end))
	}
	return nil
}

// eraseInSteps frees most of a range that has more blocks than one commit should release, so that no other program's
// fsync has to wait for all of it. The caller then erases what is left, as one change.
//
// It calls step with descending offsets, each time under the node's lock and in a commit of its own. step must erase from
// that offset up. Working from the end means that a crash leaves a truncated file with a prefix of its old bytes.
func (fs *FS) eraseInSteps(ctx context.Context, n *node, offset, end, blocksPerStep int64, step func(c change, from int64) error) (steps int, err error) {
	n.mu.RLock()
	mapped := txn.Span{First: blocksIn(offset, fs.blockSize), End: min(end/fs.blockSize, n.mappedBlocks)}
	n.mu.RUnlock()
	if mapped.End-mapped.First <= blocksPerStep {
		return 0, nil
	}
	// The boundaries only divide the work, so it does no harm if the file changes while they are found.
	var boundaries []int64
	count := int64(0)
	err = txn.EachMapped(n.records.Reader, n.ino.InIndex(), mapped, func(number int64, _ index.BlockID) error {
		if count > 0 && count%blocksPerStep == 0 {
			boundaries = append(boundaries, number*fs.blockSize)
		}
		count++
		return nil
	})
	if err != nil {
		return 0, err
	}
	for _, from := range slices.Backward(boundaries) {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		if err := fs.updateNode(ctx, n, 0, func(c change) error { return step(c, from) }); err != nil {
			return 0, err
		}
		if err := fs.txn.Sync(ctx); err != nil {
			return 0, err
		}
		fs.txn.WaitForIndexFile(ctx)
	}
	return len(boundaries), nil
}
