package vfs

import (
	"context"
	"sync/atomic"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
)

// File is an open regular file. It is safe for concurrent use, and it keeps a file without names alive.
type File struct {
	fs   *FS
	node *node

	wrote         atomic.Bool
	sawClose      atomic.Bool  // see noteClosing
	unsyncedBytes atomic.Int64 // written since the last Sync
	smallSyncs    atomic.Int64
	reportedLoss  atomic.Int64 // the serial of the last loss that this File has reported
}

// Open opens a regular file.
func (fs *FS) Open(ino Ino) (*File, error) {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return nil, err
	}
	if FileType(n.current().Mode) != syscall.S_IFREG {
		fs.nodes.unpin(n)
		return nil, errno.Invalid
	}
	fs.nodes.addOpen(ino)
	return &File{fs: fs, node: n}, nil
}

// Close ends the use of the file.
func (f *File) Close(ctx context.Context) {
	if f.wrote.Load() {
		f.finishTail(ctx)
		f.dropWriter()
	}
	f.fs.nodes.unpin(f.node)
	f.fs.forgetOpen(ctx, f.node.ino)
}

// Attr returns the file's attributes.
func (f *File) Attr() Attr { return f.node.attr() }

// Sync makes all changes to the volume durable. Like Flush, it also fails if the file has lost accepted writes.
func (f *File) Sync(ctx context.Context) error {
	const smallSync = 1 << 20
	if written := f.unsyncedBytes.Swap(0); written < smallSync {
		f.fs.txn.NoteSmallSync()
		if written > 0 && f.smallSyncs.Add(1) > 1 {
			f.node.syncedOften.Store(true)
		}
	}
	// A program that syncs a file without writing it, as sync(1) and gpufs du do, may want the exact sizes that only a commit gives.
	sync := f.fs.txn.Sync
	if f.wrote.Load() {
		sync = f.fs.txn.SyncWrites
	}
	if err := sync(ctx); err != nil {
		return err
	}
	return f.unreportedLoss()
}

// NextData returns the first offset, from the given one on, that is not in a hole.
func (f *File) NextData(offset int64) (int64, error) {
	found := int64(-1)
	_, err := f.scanFrom(offset, func(c content) error {
		found = max(offset, c.number*f.fs.blockSize)
		return index.ErrStop
	})
	if err == nil && found < 0 {
		err = errno.NoMoreData
	}
	return found, err
}

// NextHole returns the first offset, from the given one on, that is in a hole. The end of the file counts as a hole.
func (f *File) NextHole(offset int64) (int64, error) {
	blockSize := f.fs.blockSize
	hole := offset / blockSize
	size, err := f.scanFrom(offset, func(c content) error {
		if c.number != hole {
			return index.ErrStop
		}
		hole++
		return nil
	})
	if hole >= blocksIn(size, blockSize) {
		return size, err
	}
	return max(offset, hole*blockSize), err
}

func (f *File) scanFrom(offset int64, each func(content) error) (size int64, err error) {
	size = f.node.current().Size
	if offset < 0 || offset >= size {
		return 0, errno.NoMoreData
	}
	return size, f.fs.scan(f.node, f.fs.blocksOf(offset, size), each, nil)
}

// checkRange checks the arguments of fallocate.
func checkRange(offset, length int64) error {
	switch {
	case offset < 0 || length <= 0:
		return errno.Invalid
	case length > MaxFileSize-offset:
		return errno.TooBig
	}
	return nil
}
