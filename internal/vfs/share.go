package vfs

import (
	"context"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// A file shares a block by putting its id in the dirty layer. The id is read from the source in the same epoch, and a
// commit counts such references before it releases any. So the block cannot be freed in between.

const (
	// A copy of at least this many bytes is worth a commit, after which the source's newest blocks can be shared too.
	minCopyToCommit = 1 << 20
	// maxSharedBlocks is the most that one change shares.
	maxSharedBlocks = 4096
)

// CopyFrom copies a range of another file, or as much of it as exists, and returns how many bytes that is. If both
// offsets are equally far into a block, whole blocks are shared and not copied.
func (f *File) CopyFrom(ctx context.Context, source *File, from, to, length int64) (copied int64, err error) {
	fs := f.fs
	attr := source.Attr()
	length = max(min(length, attr.Size-from), 0)
	switch {
	case from < 0 || to < 0 || source.node == f.node && max(from, to)-min(from, to) < length:
		return 0, errno.Invalid
	case length > MaxFileSize-to:
		return 0, errno.TooBig
	case f.node.ino.InSnapshot():
		return 0, errno.ReadOnly
	}
	f.noteWriter()
	aligned := (from-to)%fs.blockSize == 0
	if aligned && !attr.Committed && length >= minCopyToCommit {
		if err := fs.txn.Sync(ctx); err != nil {
			return 0, err
		}
	}
	var buffer []byte
	for copied < length {
		// Update does not throttle a caller whose context has ended.
		if err := ctx.Err(); err != nil {
			return copied, err
		}
		from, to, rest := from+copied, to+copied, length-copied
		var step int64
		if aligned && to%fs.blockSize == 0 {
			err = fs.retryAfterReclaim(ctx, func() (err error) {
				step, err = f.share(ctx, source, from, to, min(rest, maxSharedBlocks*fs.blockSize))
				return err
			})
		}
		if step == 0 && err == nil {
			if buffer == nil {
				buffer = make([]byte, min(rest, maxWriteBytes))
			}
			rest = min(rest, int64(len(buffer)))
			if aligned {
				// Stop at the next block, which may be one to share.
				rest = min(rest, fs.blockSize-to%fs.blockSize)
			}
			step, err = f.copyBytes(ctx, source, from, to, buffer[:rest])
		}
		if err != nil || step == 0 {
			break
		}
		copied += step
	}
	return copied, err
}

func (f *File) copyBytes(ctx context.Context, source *File, from, to int64, buffer []byte) (int64, error) {
	length, err := source.ReadAt(ctx, buffer, from)
	if err != nil {
		return 0, err
	}
	return int64(length), f.writeAt(ctx, buffer[:length], to, false)
}

// share takes offsets at the start of a block. It shares the longest prefix of the range that it can, and returns its
// length. A block that has not been committed has no id, and cannot be shared.
func (f *File) share(ctx context.Context, source *File, from, to, length int64) (shared int64, err error) {
	fs, n := f.fs, f.node
	claim := txn.MetadataClaim + txn.BlockRecordClaim*blocksIn(length, fs.blockSize)
	err = fs.update(ctx, claim, func(c change) error {
		span := fs.blocksOf(from, from+length)
		sourceBlocks, sourceSize, err := c.readToShare(source.node, span)
		if err != nil {
			return err
		}
		length = max(min(length, sourceSize-from), 0)
		for _, b := range sourceBlocks {
			if b.stored.ID == 0 {
				length = min(length, (b.number-span.First)*fs.blockSize)
			}
		}
		c.lock(n)
		if err := checkWrite(&n.inode, to); err != nil {
			return err
		}
		// A short last block can be shared only if it ends both files.
		if from+length < sourceSize || to+length < n.inode.Size {
			length -= length % fs.blockSize
		}
		if length == 0 {
			return nil
		}
		target := fs.blocksOf(to, to+length)
		if err := c.shareBlocks(n, target, sourceBlocks, target.First-span.First); err != nil {
			return err
		}
		n.inode.Size = max(n.inode.Size, to+length)
		c.markModified(n)
		shared = length
		return nil
	})
	return shared, err
}

// readToShare returns the blocks that an unlocked node has within a span, and the node's size.
func (c change) readToShare(n *node, s txn.Span) (all []content, size int64, err error) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	all, err = c.contents(n, s)
	return all, n.inode.Size, err
}

// shareBlocks replaces a span of a locked node. Each block goes to its own number plus shift, if that lies in the span.
// The rest of the span becomes holes.
func (c change) shareBlocks(n *node, s txn.Span, shared []content, shift int64) error {
	rest := shared
	err := c.admitBlocks(n, s, func(number int64, _ int) (size int) {
		if len(rest) > 0 && rest[0].number+shift == number {
			size, rest = rest[0].size(), rest[1:]
		}
		return size
	})
	if err != nil {
		return err
	}
	if err := c.punchHole(n, s); err != nil {
		return err
	}
	c.releaseAllocation(n, s.First*c.blockSize, min(s.End, MaxFileSize/c.blockSize)*c.blockSize)
	c.shareCount.Add(1)
	for _, b := range shared {
		if b.number+shift < s.End {
			c.install(n, &dirtyBlock{number: b.number + shift, stored: b.stored.Block, shared: b.stored.ID})
		}
	}
	return nil
}

// ShareCount returns the number of changes so far that have made a file share blocks.
func (fs *FS) ShareCount() uint64 { return fs.shareCount.Load() }

// Run is consecutive blocks of a file, with the ids that they had when the caller looked.
type Run struct {
	Ino   Ino
	First int64
	IDs   []index.BlockID
}

func (r Run) span() txn.Span { return txn.Span{First: r.First, End: r.First + int64(len(r.IDs))} }

func (r Run) matches(current []content) bool {
	return slices.EqualFunc(current, r.IDs, func(c content, id index.BlockID) bool { return c.stored.ID == id })
}

// ShareEqual makes a run share the blocks of another, which the caller has found to be equal. It changes no times, and
// works on a full disk. It reports false, and does nothing, if either file has changed there since. With
// sameOwner, it does the same if the files have different owners.
func (fs *FS) ShareEqual(ctx context.Context, duplicate, original Run, sameOwner bool) (shared bool, err error) {
	source, err := fs.nodes.pin(original.Ino)
	if err != nil {
		return false, err
	}
	defer fs.nodes.unpin(source)
	n, err := fs.pinToChange(duplicate.Ino)
	if err != nil {
		return false, err
	}
	defer fs.nodes.unpin(n)
	err = fs.update(ctx, 0, func(c change) error {
		kept, _, err := c.readToShare(source, original.span())
		if err != nil || !original.matches(kept) {
			return err
		}
		owner := source.current().UID
		c.lock(n)
		old, err := fs.contents(n, duplicate.span())
		if err != nil || !duplicate.matches(old) || sameOwner && n.inode.UID != owner {
			return err
		}
		n.dirtyLayer().needsKernelInvalidation = true
		shared = true
		return c.shareBlocks(n, duplicate.span(), kept, duplicate.First-original.First)
	})
	return shared && err == nil, err
}
