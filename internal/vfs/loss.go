package vfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/kept"
)

// The kernel accepts a write through a shared mapping without asking the volume, and passes the page on later. If the
// volume cannot take the page then, accepted data is lost.
//
// Such a loss is reported everywhere that it can be: in the daemon's log, in Activity, by Flush and Sync of each open
// File, and by Loss. A file counts as incomplete until it is deleted, or truncated below its first lost byte.

// losses records the files that lack accepted writes.
type losses struct {
	bytes atomic.Int64 // all that was lost since the volume was opened, and what it has inherited
	kept  *kept.Table[lossRecord]

	mu       sync.Mutex // guards all below
	files    map[Ino]loss
	loggedAt time.Time
}

type loss struct {
	path   string
	cause  error
	offset int64 // of the first lost byte
	bytes  int64
	// serial is different after each loss, also for a file whose earlier losses have been forgotten.
	serial int64
	slot   *kept.Slot[lossRecord]
}

// lossRecord is a loss in kept memory. It has the first cause, and texts are cut short.
type lossRecord struct {
	ino           Ino
	offset, bytes int64
	// refusal is the cause if that is an errno.Errno, and otherwise zero.
	refusal     uint64
	path, cause [256]byte
}

// keep brings a file's record up to date. The caller holds l.mu.
func (l *losses) keep(ino Ino, file *loss) {
	if file.slot != nil {
		file.slot.Record.offset, file.slot.Record.bytes = file.offset, file.bytes
		return
	}
	refusal, _ := errors.AsType[errno.Errno](file.cause)
	record := lossRecord{ino: ino, offset: file.offset, bytes: file.bytes, refusal: uint64(refusal)}
	copy(record.path[:], file.path)
	copy(record.cause[:], file.cause.Error())
	file.slot = l.kept.Add(record)
}

// restore takes over the losses of an earlier process. Each open File reports its file's loss once more.
func (l *losses) restore() {
	text := func(padded []byte) string { return string(bytes.TrimRight(padded, "\x00")) }
	l.files = map[Ino]loss{}
	for slot := range l.kept.All() {
		r := &slot.Record
		file := loss{path: text(r.path[:]), cause: errno.Errno(r.refusal), offset: r.offset, bytes: r.bytes, slot: slot}
		if r.refusal == 0 {
			file.cause = errors.New(text(r.cause[:]))
		}
		file.serial = l.bytes.Add(r.bytes)
		l.files[r.ino] = file
	}
}

// WriteBack is like WriteAt, for data that a program has already been told is written. A failure is recorded as a loss,
// so the context cannot cancel it. A write that the file's flags forbid is no loss: the file is as it should be.
func (f *File) WriteBack(ctx context.Context, data []byte, offset int64) error {
	// The write would refuse a flagged file too, but on a full disk it would fail for lack of space before that.
	if err := checkUnflagged(f.node.flags()); err != nil {
		return err
	}
	err := f.WriteAt(context.WithoutCancel(ctx), data, offset)
	if err != nil && !errors.Is(err, errno.NotPermitted) {
		f.fs.recordLoss(f.node.ino, offset, int64(len(data)), err)
	}
	return err
}

func (fs *FS) recordLoss(ino Ino, offset, length int64, cause error) {
	l := &fs.losses
	l.mu.Lock()
	file, known := l.files[ino]
	l.mu.Unlock()
	if !known {
		// Finding the path is slow, so it is done once, and without the mutex.
		file = loss{path: fs.pathOf(ino), offset: offset}
	}
	// The loss may be forgotten before the mutex is taken again.
	file.slot = nil

	l.mu.Lock()
	if current, found := l.files[ino]; found {
		file, known = current, true
	}
	file.cause = cause
	file.offset = min(file.offset, offset)
	file.bytes += length
	file.serial = l.bytes.Add(length)
	if l.files == nil {
		l.files = map[Ino]loss{}
	}
	l.keep(ino, &file)
	l.files[ino] = file
	shouldLog := !known || time.Since(l.loggedAt) > 10*time.Second
	if shouldLog {
		l.loggedAt = time.Now()
	}
	l.mu.Unlock()

	if shouldLog {
		fs.txn.Logger().Error("data written through a shared mapping is lost; write the file again",
			"file", file.path, "inode", uint64(ino), "offset", offset, "cause", fs.txn.Explain(cause))
	}
}

// truncated forgets a file's loss if the file now ends before it.
func (l *losses) truncated(ino Ino, size int64) {
	if l.bytes.Load() == 0 {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if file, found := l.files[ino]; found && size <= file.offset {
		l.kept.Remove(file.slot)
		delete(l.files, ino)
	}
}

// unreportedLoss returns the cause of a loss that this File has not reported yet. Linux reports a failed writeback in the
// same way, once to each open file.
func (f *File) unreportedLoss() error {
	l := &f.fs.losses
	if l.bytes.Load() == 0 {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	file := l.files[f.node.ino]
	if f.reportedLoss.Swap(file.serial) == file.serial {
		return nil
	}
	if failure := f.fs.txn.Failure(); failure != nil && errors.Is(file.cause, errno.ReadOnly) {
		return failure
	}
	return file.cause
}

// Flush returns an error if accepted writes to the file are known to be lost. Unlike Sync, it stores nothing and never
// waits. It gives close(2) its result.
func (f *File) Flush() error {
	if err := f.unreportedLoss(); err != nil || !f.wrote.Load() {
		return err
	}
	f.noteClosing()
	return f.fs.txn.Failure()
}

// Loss returns an error that names a file which lacks accepted writes, or nil if there is none.
func (fs *FS) Loss() error {
	l := &fs.losses
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.files) == 0 {
		return nil
	}
	first, others := l.files[slices.Min(slices.Collect(maps.Keys(l.files)))], ""
	if len(l.files) > 1 {
		others = ", and the log names other files with such a loss"
	}
	return fmt.Errorf("%d bytes written through a shared mapping of %q are lost (%s)%s; delete what is incomplete, and write it again",
		first.bytes, first.path, first.cause.Error(), others)
}

// pathOf names a file for a message, relative to the root. It lists each directory above the file, so it is slow. Where
// it finds no name, it uses the inode's number.
func (fs *FS) pathOf(ino Ino) string {
	const maxDepth = 2048
	path := ""
	for depth := 0; ino != Root; depth++ {
		attr, err := fs.Attr(ino)
		name := ""
		if err == nil && depth < maxDepth {
			_ = fs.listEntries(attr.Parent, 0, func(entry Entry) bool {
				if entry.Ino == ino {
					name = entry.Name
				}
				return name == ""
			})
		}
		if name == "" {
			return fmt.Sprintf("inode %d%s", ino, path)
		}
		path, ino = "/"+name+path, attr.Parent
	}
	return strings.TrimPrefix(path, "/")
}
