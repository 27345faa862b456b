package vfs

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
)

// maxSmallFile is the size up to which a file is too short for read-ahead of its own. The files beside it are preloaded instead.
const maxSmallFile = 1 << 20

// Loan is the result of a read. It lends the cache's own memory to the caller, who must not change it.
type Loan struct {
	// Length is the number of bytes read.
	Length int
	room   []byte
	stored blocks.Read
}

// Pieces returns the bytes in order. Some pieces lie in the caller's buffer, and others in the cache.
func (l *Loan) Pieces() [][]byte {
	pieces, at := make([][]byte, 0, len(l.stored.Parts)+1), 0
	for i := range l.stored.Parts {
		part := &l.stored.Parts[i]
		if at < part.At {
			pieces = append(pieces, l.room[at:part.At])
		}
		pieces = append(pieces, part.Bytes())
		at = part.At + part.Length
	}
	if at < l.Length {
		pieces = append(pieces, l.room[at:l.Length])
	}
	return pieces
}

// Return ends the use of the pieces.
func (l *Loan) Return() { l.stored.Release() }

// ReadAt fills data, or as much of it as the file has, and returns how many bytes that is. If any block of the range is
// damaged, the whole read fails.
func (f *File) ReadAt(ctx context.Context, data []byte, offset int64) (length int, err error) {
	loan, err := f.Borrow(ctx, data, offset)
	if err != nil {
		return 0, err
	}
	defer loan.Return()
	for i := range loan.stored.Parts {
		part := &loan.stored.Parts[i]
		copy(data[part.At:], part.Bytes())
	}
	return loan.Length, nil
}

// Borrow is like ReadAt, but saves a copy: it fills only those parts of room that do not come from the cache.
func (f *File) Borrow(ctx context.Context, room []byte, offset int64) (Loan, error) {
	if offset < 0 {
		return Loan{}, errno.Invalid
	}
	size := f.node.size()
	f.readAheadOf(offset, int64(len(room)), size)
	// A block is freed under a read only if the read's pin does not hold, as on a follower whose writer has replaced
	// the block, or for a delta, whose bases are pinned only later. The file then has another block there.
	const maxAttempts = 8
	for attempt := 1; ; attempt++ {
		loan, err := f.startRead(room, offset)
		if err == nil {
			if size <= maxSmallFile {
				loan.stored.PreloadNeighbours(offset == 0)
			}
			err = loan.stored.Wait(ctx)
		}
		if err == nil {
			f.fs.bytesRead.Add(int64(loan.Length))
			return loan, nil
		}
		if freed := errors.Is(err, blocks.ErrFreed); freed && f.node.isDeleted() {
			err = errno.Stale
		} else if freed && attempt < maxAttempts {
			continue
		}
		return Loan{}, fmt.Errorf("reading inode %d at byte %d: %w", f.node.ino, offset, f.node.records.staleIfDeleted(err))
	}
}

// startRead fills in holes and dirty blocks, and starts the read of the stored blocks.
func (f *File) startRead(room []byte, offset int64) (Loan, error) {
	fs, n := f.fs, f.node
	n.mu.RLock()
	defer n.mu.RUnlock()
	room = room[:min(int64(len(room)), max(n.inode.Size-offset, 0))]
	if len(room) == 0 {
		return Loan{}, nil
	}
	var parts []blocks.Part
	filled := 0
	err := fs.visit(n, fs.blocksOf(offset, offset+int64(len(room))), func(c content) error {
		start := int(c.number*fs.blockSize - offset)
		from, to := max(start, 0), min(start+c.size(), len(room))
		if from >= to {
			return nil
		}
		clear(room[filled:from])
		filled = to
		if c.data != nil {
			copy(room[from:to], c.data[from-start:])
		} else {
			if parts == nil {
				parts = make([]blocks.Part, 0, blocksIn(int64(len(room)-start), fs.blockSize))
			}
			parts = append(parts, blocks.Part{Ref: c.stored, Skip: from - start, Length: to - from, At: from})
		}
		return nil
	})
	if err != nil {
		return Loan{}, err
	}
	clear(room[filled:])
	return Loan{Length: len(room), room: room, stored: fs.blocks.StartRead(parts)}, nil
}
