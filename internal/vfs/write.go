package vfs

import (
	"bytes"
	"context"
	"math/bits"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/sys/crc"
	"github.com/gpufs/gpufs/internal/sys/parallel"
	"github.com/gpufs/gpufs/internal/txn"
)

// maxWriteBytes is the most that one change writes, so that it never needs more buffers than a small budget has.
const maxWriteBytes = 1 << 20

// WriteAt writes all of data, or returns an error.
func (f *File) WriteAt(ctx context.Context, data []byte, offset int64) error {
	return f.writeAt(ctx, data, offset, true)
}

// writeAt is WriteAt for a caller that may have more to do. Only with completes does the write's end complete the request.
func (f *File) writeAt(ctx context.Context, data []byte, offset int64, completes bool) error {
	switch {
	case offset < 0:
		return errno.Invalid
	case int64(len(data)) > MaxFileSize-offset:
		return errno.TooBig
	case f.node.ino.InSnapshot():
		return errno.ReadOnly
	}
	f.noteWriter()
	f.unsyncedBytes.Add(int64(len(data)))
	end := offset + int64(len(data))
	for piece := range slices.Chunk(data, maxWriteBytes) {
		err := f.fs.retryAfterReclaim(ctx, func() error {
			return f.fs.write(ctx, f.node, piece, offset, completes && offset+int64(len(piece)) == end)
		})
		if err != nil {
			return err
		}
		f.fs.bytesWritten.Add(int64(len(piece)))
		offset += int64(len(piece))
	}
	return nil
}

// write makes one change of up to maxWriteBytes. Everything slow comes before the change: reading the blocks that are
// only partly overwritten, claiming disk space, waiting for buffers, and copying whole blocks into them. Writers of one
// file therefore run in parallel.
func (fs *FS) write(ctx context.Context, n *node, data []byte, offset int64, completes bool) error {
	end := offset + int64(len(data))
	touched := fs.blocksOf(offset, end)
	count := touched.End - touched.First
	claim := fs.claimToWrite(n.ino, offset, end)

	var epoch *txn.Epoch
	edges := fs.edgesOf(offset, end)
	err := fs.withPartialBlocks(ctx, n, edges, int(count), claim.payloads, func(p *partialBlocks) error {
		whole := fs.copyWholeBlocks(data, offset, p)
		err := fs.updateData(ctx, n, claim.records, func(c change) error {
			epoch = c.epoch
			if completes {
				c.completes(n.ino)
			}
			return c.write(n, data, offset, whole, edges, p)
		})
		if err != nil {
			p.takeBack(whole)
		}
		return err
	})
	if err == nil {
		epoch.Pace(ctx, len(data))
	}
	return err
}

// copyWholeBlocks makes a dirty block for each block that a write covers completely. A block of zeros gets no buffer.
func (fs *FS) copyWholeBlocks(data []byte, offset int64, p *partialBlocks) []*dirtyBlock {
	first, end := blocksIn(offset, fs.blockSize), (offset+int64(len(data)))/fs.blockSize
	if first >= end {
		return nil
	}
	data = data[first*fs.blockSize-offset:]
	plain := func(i int) []byte { return data[int64(i)*fs.blockSize:][:fs.blockSize] }
	whole := make([]*dirtyBlock, end-first)
	for i := range whole {
		whole[i] = &dirtyBlock{number: first + int64(i), setting: p.setting}
		if !isZero(plain(i)) {
			whole[i].data, whole[i].hasChecksum = p.takeBuffer(), true
		}
	}

	// A lone writer is limited by one core's memory bandwidth while the other cores are idle, so they help it. The exception is
	// a copy in one pass, which ends in about the time that it would take to wake them.
	const bytesPerCore, fewWriters = 256 << 10, 2
	blocksPerCore := bytesPerCore / int(fs.blockSize)
	if fs.copying.Add(1) > fewWriters || crc.AppendIsOnePass() {
		blocksPerCore = len(whole) + 1
	}
	defer fs.copying.Add(-1)
	parallel.For(len(whole), blocksPerCore, func(i int) {
		if b := whole[i]; b.hasChecksum {
			b.data, b.stored.PlainSum = crc.Append(b.data, plain(i))
		}
	})
	return whole
}

// write puts data into a locked node, given its whole blocks ready made.
func (c change) write(n *node, data []byte, offset int64, whole []*dirtyBlock, edges []edge, p *partialBlocks) error {
	if err := checkWrite(&n.inode, offset); err != nil {
		return err
	}
	end := offset + int64(len(data))
	err := c.admitBlocks(n, c.blocksOf(offset, end), func(number int64, size int) int {
		if len(whole) > 0 && whole[0].number <= number && number <= whole[len(whole)-1].number {
			return whole[number-whole[0].number].size()
		}
		return max(size, int(min(end-number*c.blockSize, c.blockSize)))
	})
	if err != nil {
		return err
	}
	open, err := c.openEdges(n, edges, p)
	if err != nil {
		return err
	}
	if len(whole) > 0 {
		if _, err := c.hide(n, txn.Span{First: whole[0].number, End: whole[len(whole)-1].number + 1}); err != nil {
			return err
		}
	}

	// Nothing fails from here on.
	var full []*dirtyBlock
	for _, b := range whole {
		c.install(n, b)
		if b.data != nil {
			full = append(full, b)
		}
	}
	for i, e := range edges {
		b := open[i]
		if oldSize := len(b.data); e.to > oldSize {
			b.resize(e.to)
			clear(b.data[oldSize:max(oldSize, e.from)])
		}
		copy(b.data[e.from:e.to], data[e.number*c.blockSize+int64(e.from)-offset:])
		b.writtenPages |= pageRange{int64(e.from) / pageSize, int64(e.to) / pageSize}.maskIn(0)
		if c.isFinished(b, e) {
			full = append(full, b)
		}
	}
	c.writeback.submit(full...)
	c.releaseAllocation(n, offset, end)
	n.inode.Size = max(n.inode.Size, end)
	c.markModified(n)
	c.noteWrite(n, data, offset, p.setting)
	return nil
}

// isFinished reports whether an open block is unlikely to change again after a write to one of its edges. The node's size must
// still be the one from before that write.
//
// It is not enough that the write has reached the block's end. The kernel writes a mapping's pages back in any order, and a block
// that is submitted too early is compressed and stored again for each page that follows.
func (c change) isFinished(b *dirtyBlock, e edge) bool {
	if bits.OnesCount64(b.writtenPages) == int(c.blockSize/pageSize) {
		return true
	}
	if int64(e.to) < c.blockSize {
		return false
	}
	// Only a commit would free the buffers of a writer that skips pages for good, and that writer would have to wait for it.
	extendsFile := (b.number+1)*c.blockSize > b.node.inode.Size
	return extendsFile || c.writeback.isShortOfBuffers()
}

var zeros [codec.MaxBlockSize]byte

func isZero(data []byte) bool { return bytes.Equal(data, zeros[:len(data)]) }
