package vfs

import (
	"context"
	"errors"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/txn"
)

// Blocks are compressed whole, so changing part of one is a read-modify-write. The read may wait for the store, and so
// must happen before the change takes its locks. The change then checks that the file still has the block that was read.

// edge is a block at one end of a range, of which the range covers only the bytes between from and to.
type edge struct {
	number   int64
	from, to int
	// erasing says that those bytes are to become zeros. The block is left alone if it ends before them.
	erasing bool
}

// maxEdges is the number of ends that a range has.
const maxEdges = 2

// edgesOf returns the blocks that a range of bytes covers in part.
func (fs *FS) edgesOf(offset, end int64) (edges []edge) {
	first, last := offset/fs.blockSize, end/fs.blockSize
	from, to := int(offset%fs.blockSize), int(end%fs.blockSize)
	switch {
	case offset >= end:
		return nil
	case first == last:
		return []edge{{number: first, from: from, to: to}}
	}
	if from > 0 {
		edges = append(edges, edge{number: first, from: from, to: int(fs.blockSize)})
	}
	if to > 0 {
		edges = append(edges, edge{number: last, to: to})
	}
	return edges
}

// changes reports whether the edge changes a block that has the given content.
func (e edge) changes(old *content) bool { return !e.erasing || old.size() > e.from }

// partialBlocks is what a change to a file's data has gathered beforehand.
type partialBlocks struct {
	// old has the decoded bytes of the edges that were stored blocks.
	old blocks.Read
	// numbers has the block number of each part of old, and dataVersion the node's version when they were looked up.
	numbers     [maxEdges]int64
	dataVersion uint64
	// buffers are empty write buffers. The disk space for each has been claimed.
	buffers [][]byte
	setting codec.Setting
}

func (p *partialBlocks) takeBuffer() []byte {
	buffer := p.buffers[0]
	p.buffers = p.buffers[1:]
	return buffer
}

// takeBack recovers the buffers of blocks that were never installed.
func (p *partialBlocks) takeBack(unused []*dirtyBlock) {
	for _, b := range unused {
		if b.data != nil {
			p.buffers = append(p.buffers, b.data)
		}
	}
}

// unchangedBlock returns a block that was read, if the locked node is sure to still have it. That saves a second lookup
// in the index.
func (p *partialBlocks) unchangedBlock(n *node, number int64) (ref blocks.Ref, known bool) {
	for i := range p.old.Parts {
		if p.numbers[i] == number && p.dataVersion == n.dataVersion {
			return p.old.Parts[i].Ref, true
		}
	}
	return blocks.Ref{}, false
}

// bytesOf returns the decoded bytes of a stored block, or nil if it was not read.
func (p *partialBlocks) bytesOf(b blocks.Ref) []byte {
	for i := range p.old.Parts {
		// The cleaner changes a block's place, and a commit gives it an id.
		part := &p.old.Parts[i]
		if b.ID != 0 && part.ID == b.ID || blocks.PlaceOf(part.Block) == blocks.PlaceOf(b.Block) {
			return part.Bytes()
		}
	}
	return nil
}

// withPartialBlocks reads a node's edges, takes a number of write buffers, and calls apply. It starts again for as long
// as apply returns txn.ErrRetry, which happens only if the file has changed in between. The buffers are taken last, so
// that a writer which waits for a stalled store holds none.
func (fs *FS) withPartialBlocks(ctx context.Context, n *node, edges []edge, bufferCount int,
	claim func(context.Context, int64) error, apply func(*partialBlocks) error,
) error {
	if err := fs.txn.CheckWritable(); err != nil {
		return err
	}
	p := &partialBlocks{}
	if bufferCount > 0 {
		p.setting = fs.settingOf(n)
	}
	for {
		err := fs.readEdges(ctx, n, edges, p)
		if err == nil {
			p.buffers, err = fs.writeback.takeBuffers(ctx, bufferCount, claim)
		}
		if err == nil {
			err = apply(p)
			fs.writeback.releaseBuffers(p.buffers...)
		}
		p.old.Release()
		if !errors.Is(err, txn.ErrRetry) && !errors.Is(err, blocks.ErrFreed) {
			return err
		}
	}
}

// readEdges reads the edges that are stored blocks.
func (fs *FS) readEdges(ctx context.Context, n *node, edges []edge, p *partialBlocks) error {
	if len(edges) == 0 {
		return nil
	}
	var parts []blocks.Part
	n.mu.RLock()
	for _, e := range edges {
		if e.erasing && e.from == 0 && e.number*fs.blockSize+int64(e.to) >= n.inode.Size {
			// All that the file has of this block is erased.
			continue
		}
		old, err := fs.contentAt(n, e.number)
		if err != nil {
			n.mu.RUnlock()
			return err
		}
		if old.data == nil && old.size() > 0 && e.changes(&old) {
			parts = append(parts, blocks.Part{Ref: old.stored, Length: old.size()})
			p.numbers[len(parts)-1] = e.number
		}
	}
	p.old, p.dataVersion = fs.blocks.StartRead(parts), n.dataVersion
	n.mu.RUnlock()
	return p.old.Wait(ctx)
}

// contentAt returns one block of a locked node. A hole has a size of zero.
func (fs *FS) contentAt(n *node, number int64) (found content, err error) {
	if b := n.openBlock(number); b != nil {
		return content{number: number, data: b.data}, nil
	}
	if number >= blocksIn(n.inode.Size, fs.blockSize) {
		return content{}, nil
	}
	err = fs.visit(n, oneBlock(number), func(c content) error {
		found = c
		return nil
	})
	return found, err
}

// openEdges returns an open block for each edge of a locked node, with the bytes that the file has there. An edge that
// changes nothing gets nil. If a stored block has not been read, it opens none and returns txn.ErrRetry.
func (c change) openEdges(n *node, edges []edge, p *partialBlocks) (open [maxEdges]*dirtyBlock, err error) {
	var old [maxEdges]content
	var oldBytes [maxEdges][]byte
	for i, e := range edges {
		if ref, known := p.unchangedBlock(n, e.number); known {
			old[i] = content{number: e.number, stored: ref}
		} else {
			old[i], err = c.contentAt(n, e.number)
		}
		if err != nil {
			return open, err
		}
		oldBytes[i] = old[i].data
		if old[i].data == nil && old[i].size() > 0 && e.changes(&old[i]) {
			oldBytes[i] = p.bytesOf(old[i].stored)
			if oldBytes[i] == nil {
				return open, txn.ErrRetry
			}
		}
	}
	for i, e := range edges {
		if !e.changes(&old[i]) {
			continue
		}
		b := n.openBlock(e.number)
		if b == nil {
			c.hideBlock(n, e.number, &old[i])
			b = &dirtyBlock{number: e.number, data: append(p.takeBuffer(), oldBytes[i]...)}
			c.install(n, b)
		} else {
			c.reopen(b, e, p)
		}
		b.setting = p.setting
		open[i] = b
	}
	return open, nil
}
