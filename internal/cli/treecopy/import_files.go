package treecopy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

// maxBatchFiles limits the use of descriptors: each file of a batch keeps two open.
const maxBatchFiles = 48

// batch is a group of copies that one worker makes. They share their flushes, which would otherwise take most of the time.
type batch struct {
	*Import
	// noSpace is called for a file that a move has no space for.
	noSpace func(original, error)
	pending []*transfer
	bytes   int64
	buffers [2][]byte
}

// transfer is the state of one file that is being imported.
type transfer struct {
	original
	source, target *os.File
	attributes     attributes
	before         unix.Stat_t // of the source, when it was opened
	// unnamed lists the names that the copy has yet to get. taken lists those of them that another file has now.
	unnamed, taken []string
	newNames       int
	fresh          bool // the copy was made by this run
	// partial says why the original must stay although the copy's data is correct.
	partial error
}

func (m *Import) newBatch(noSpace func(original, error)) *batch {
	return &batch{Import: m, noSpace: noSpace, buffers: [2][]byte{make([]byte, chunkBytes), make([]byte, chunkBytes)}}
}

func (b *batch) add(file original) {
	if b.bytes+file.size > b.maxBatchBytes || len(b.pending) == maxBatchFiles {
		b.finish()
	}
	t := &transfer{original: file}
	if err := b.start(t); err != nil || b.DryRun {
		b.end(t, err)
		return
	}
	b.pending, b.bytes = append(b.pending, t), b.bytes+file.size
}

// end closes a transfer's files, and reports its error if it has one.
func (b *batch) end(t *transfer, err error) {
	closeQuietly(t.source)
	closeQuietly(t.target)
	if isAny(err, unix.ENOSPC) && b.Move {
		b.noSpace(t.original, err)
		return
	}
	if isAny(err, unix.EDQUOT) {
		// The copy has no name yet, so the error names only its directory.
		err = pathError("copy", b.from.path(t.names[0]), unix.EDQUOT)
	}
	b.Done.Add(t.size * int64(len(t.names)))
	if err != nil {
		b.report(err, t.names...)
	}
}

// start finds a file's copy from an earlier run, or makes one.
func (b *batch) start(t *transfer) (err error) {
	if err := b.openSource(t); err != nil {
		return err
	}
	if err := b.findCopy(t); err != nil {
		return err
	}
	t.fresh, t.newNames = t.target == nil, len(t.unnamed)
	switch {
	case b.DryRun:
		return b.predictFile(t)
	case !t.fresh:
	case t.attributes.fileType() == unix.S_IFREG:
		err = b.copyData(t)
	default:
		if err = b.removeIfTaken(t, t.names[0]); err == nil {
			err = b.to.makeSpecial(t.names[0], t.attributes)
		}
		if err == nil {
			t.unnamed = t.names[1:]
			t.target, err = b.to.open(t.names[0], unix.O_PATH)
		}
	}
	if err == nil {
		err = b.applyForImport(t.attributes, t.source, t.target)
	}
	if errors.Is(err, errPartial) {
		t.partial, err = err, nil
	}
	return err
}

func (b *batch) count(t *transfer) {
	b.Files.Add(int64(t.newNames))
	b.Found.Add(int64(len(t.names) - t.newNames))
	if t.fresh && t.attributes.fileType() == unix.S_IFREG {
		b.Bytes.Add(t.before.Size)
	}
}

// openSource opens a file for reading only after it has checked that it is regular, because opening a device can have effects.
func (b *batch) openSource(t *transfer) (err error) {
	t.source, err = b.from.open(t.names[0], unix.O_PATH)
	if err != nil {
		return err
	}
	t.attributes, t.before, err = readAttributes(t.source)
	switch {
	case err != nil:
		return err
	case t.attributes.fileType() == unix.S_IFDIR:
		return pathError("copy", t.source.Name(), errChanged)
	case t.attributes.fileType() != unix.S_IFREG:
		return nil
	}
	handle := t.source
	defer closeQuietly(handle)
	t.source, err = reopen(handle, unix.O_RDONLY|unix.O_NOATIME)
	if isAny(err, unix.EPERM) {
		t.source, err = reopen(handle, unix.O_RDONLY)
	}
	if err == nil && b.Move {
		err = checkNoWriter(t.source)
	}
	return err
}

// findCopy examines the files that have the transfer's names in the destination, and adopts the first that is equal.
func (b *batch) findCopy(t *transfer) error {
	for _, name := range t.names {
		file, err := b.to.open(name, unix.O_PATH)
		if errors.Is(err, os.ErrNotExist) {
			t.unnamed = append(t.unnamed, name)
			continue
		} else if err != nil {
			return err
		}
		if t.target != nil && isSameFile(file, t.target) {
			closeQuietly(file)
			continue
		}
		equal, err := b.isCopy(t, file)
		if equal && t.target == nil {
			t.target = file
			continue
		}
		closeQuietly(file)
		replacesDamaged := b.Overwrite && isAny(err, unix.EIO)
		if err != nil && !replacesDamaged {
			return err
		}
		if !equal && !b.Overwrite {
			return pathError("keep", file.Name(), errDiffers)
		}
		t.unnamed, t.taken = append(t.unnamed, name), append(t.taken, name)
	}
	return nil
}

func isSameFile(a, b *os.File) bool {
	one, err := a.Stat()
	other, otherErr := b.Stat()
	return err == nil && otherErr == nil && os.SameFile(one, other)
}

// isCopy compares a file with the original, bypassing the kernel's page cache.
func (b *batch) isCopy(t *transfer, file *os.File) (bool, error) {
	a, stat, err := readAttributes(file)
	want := t.attributes
	switch {
	case err != nil || a.fileType() != want.fileType():
		return false, err
	case a.fileType() != unix.S_IFREG:
		return a.target == want.target && a.device == want.device, nil
	case stat.Size != t.before.Size:
		return false, nil
	}
	if file, err = reopen(file, unix.O_RDONLY|unix.O_DIRECT); err != nil {
		return false, err
	}
	defer closeQuietly(file)
	equal := true
	err = b.eachChunk(t, func(data []byte, at int64) error {
		theirs := b.buffers[1][:len(data)]
		_, err := file.ReadAt(theirs, at)
		if equal = err == nil && bytes.Equal(data, theirs); !equal {
			return cmp.Or(err, io.EOF)
		}
		return nil
	}, file)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return equal && err == nil, err
}

// eachChunk reads the original in chunks. It skips the ranges that are holes in the original and in all the other files.
func (b *batch) eachChunk(t *transfer, use func(data []byte, at int64) error, others ...*os.File) error {
	size := t.before.Size
	sparse := size > chunkBytes && t.before.Blocks*512 < size
	for at := int64(0); at < size; at += min(chunkBytes, size-at) {
		if sparse {
			next := nextData(t.source, at, size)
			for i := 0; i < len(others) && next > at; i++ {
				next = min(next, nextData(others[i], at, size))
			}
			if at = next; at == size {
				break
			}
		}
		data := b.buffers[0][:min(chunkBytes, size-at)]
		if _, err := t.source.ReadAt(data, at); errors.Is(err, io.EOF) {
			return pathError("copy", t.source.Name(), errChanged)
		} else if err != nil {
			return err
		}
		if err := use(data, at); err != nil {
			return err
		}
		if b.ctx.Err() != nil {
			return context.Cause(b.ctx)
		}
	}
	return nil
}

// nextData returns the next offset that is not in a hole. A file that cannot report its holes is treated as having none.
func nextData(file *os.File, from, size int64) int64 {
	next, err := unix.Seek(descriptor(file), from, unix.SEEK_DATA)
	if isAny(err, unix.ENXIO) {
		return size
	}
	return min(max(next, from), size)
}

// copyData writes a file that has no name yet, so a crash leaves nothing of it.
func (b *batch) copyData(t *transfer) error {
	file, err := b.to.open(path.Dir(t.names[0]), unix.O_TMPFILE|unix.O_WRONLY)
	if err != nil {
		return err
	}
	t.target = file
	var end int64
	err = b.eachChunk(t, func(data []byte, at int64) error {
		end = at + int64(len(data))
		_, err := file.WriteAt(data, at)
		return err
	})
	if err == nil && end < t.before.Size {
		err = file.Truncate(t.before.Size)
	}
	return err
}

func (b *batch) removeIfTaken(t *transfer, name string) error {
	if slices.Contains(t.taken, name) {
		return b.to.remove(name, 0)
	}
	return nil
}

// finish verifies and names the copies, and in a move then removes their originals.
func (b *batch) finish() {
	b.afterFlush(b.verifyAndName)
	if b.Move {
		b.afterFlush(b.removeOriginal)
	}
	for _, t := range b.pending {
		b.end(t, nil)
	}
	b.pending, b.bytes = nil, 0
}

// afterFlush makes everything durable, and then runs a step for each transfer. It ends the transfers for which the step fails.
func (b *batch) afterFlush(step func(*transfer) error) {
	if len(b.pending) == 0 {
		return
	}
	if err := b.flush(); err != nil {
		b.stop(err)
	}
	b.pending = slices.DeleteFunc(b.pending, func(t *transfer) bool {
		err := context.Cause(b.ctx)
		if err == nil {
			err = step(t)
		}
		if err != nil {
			b.end(t, err)
		}
		return err != nil
	})
}

func (b *batch) verifyAndName(t *transfer) (err error) {
	equal := true
	if t.fresh {
		equal, err = b.isCopy(t, t.target)
	}
	if err == nil {
		err = b.checkUnchanged(t)
	}
	if err == nil && !equal {
		err = pathError("copy", t.source.Name(), errMisread)
	}
	for i := 0; i < len(t.unnamed) && err == nil; i++ {
		if err = b.removeIfTaken(t, t.unnamed[i]); err == nil {
			err = b.to.link(t.target, t.unnamed[i])
		}
	}
	if err == nil {
		b.count(t)
		b.noteSuccess()
	}
	return err
}

// checkUnchanged relies on the change time, which no program can set back.
func (b *batch) checkUnchanged(t *transfer) error {
	for _, name := range t.names {
		now, err := b.from.stat(name)
		if was := &t.before; err != nil || now.Dev != was.Dev || now.Ino != was.Ino || now.Size != was.Size || now.Ctim != was.Ctim {
			return pathError("copy", b.from.path(name), errChanged)
		}
	}
	return nil
}

// checkNoWriter returns an error if a descriptor or a mapping could still change the file. It takes a read lease, which Linux
// refuses in that case. Only root and the file's owner may take one, and not on every filesystem; then the check passes.
func checkNoWriter(file *os.File) error {
	_, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
		return pathError("release", file.Name(), err)
	}
	var disk unix.Statfs_t
	// NFS and SMB refuse in the same way when the server has not delegated the file.
	remote := []int64{unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC}
	if isAny(err, unix.EAGAIN) && unix.Fstatfs(descriptor(file), &disk) == nil && !slices.Contains(remote, disk.Type) {
		return pathError("move", file.Name(), errInUse)
	}
	return nil
}

func (b *batch) removeOriginal(t *transfer) error {
	err := t.partial
	if err == nil && t.attributes.fileType() == unix.S_IFREG {
		err = checkNoWriter(t.source)
	}
	if err == nil {
		err = b.checkUnchanged(t)
	}
	for i := 0; i < len(t.names) && err == nil; i++ {
		if err = b.from.remove(t.names[i], 0); err == nil {
			b.Removed.Add(1)
		}
	}
	return err
}
