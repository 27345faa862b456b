package vfs

import (
	"context"
	"fmt"

	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/transfer"
	"github.com/gpufs/gpufs/internal/txn"
)

// ReadStored fills a batch with the file's blocks as they are stored. It returns the size that the file had when they were
// looked up.
func (f *File) ReadStored(ctx context.Context, batch *transfer.Batch) (size int64, err error) {
	fs := f.fs
	if batch.First < 0 || !batch.HasRoom(fs.blockSize) {
		return 0, errno.Invalid
	}
	handover := fs.blocks.NewHandover(batch)
	size, err = f.startHandover(batch, handover)
	if err == nil {
		err = handover.Wait(ctx)
	}
	if err != nil {
		return 0, fmt.Errorf("reading inode %d at block %d: %w", f.node.ino, batch.First, f.node.records.staleIfDeleted(err))
	}
	var bytes int64
	for i, e := range batch.Entries {
		// The other blocks are counted when the client reads them in the ordinary way.
		if e.Kind != transfer.Unavailable {
			bytes += fs.lengthOfBlock(batch.First+int64(i), size)
		}
	}
	fs.bytesRead.Add(bytes)
	return size, nil
}

// startHandover marks each entry as a hole or as unavailable, and pins the blocks that are stored.
func (f *File) startHandover(batch *transfer.Batch, handover *blocks.Handover) (size int64, err error) {
	fs, n := f.fs, f.node
	for i := range batch.Entries {
		batch.Entries[i] = transfer.Entry{Kind: transfer.Hole}
	}
	n.mu.RLock()
	defer n.mu.RUnlock()
	size = n.inode.Size
	span := spanOf(batch)
	span.End = min(span.End, blocksIn(size, fs.blockSize))
	if span.First >= span.End {
		return size, nil
	}
	err = fs.visit(n, span, func(c content) error {
		position := int(c.number - batch.First)
		batch.Entries[position].Kind = transfer.Unavailable
		if c.data == nil && int64(c.size()) <= fs.lengthOfBlock(c.number, size) {
			handover.Add(position, c.stored)
		}
		return nil
	})
	if err == nil {
		handover.Pin()
	}
	return size, err
}

func spanOf(batch *transfer.Batch) txn.Span {
	return txn.Span{First: batch.First, End: batch.First + int64(len(batch.Entries))}
}

// lengthOfBlock returns how many bytes of a block lie inside a file of the given size.
func (fs *FS) lengthOfBlock(number, size int64) int64 {
	if number >= blocksIn(size, fs.blockSize) {
		return 0
	}
	return min(fs.blockSize, size-number*fs.blockSize)
}
