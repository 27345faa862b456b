package fs

import (
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/volume"
)

// isDraft reports whether a new file is probably written once, and then renamed to its real name. safetensors and rsync save
// files that way, under a hidden name that they create exclusively. They open it for reading too, but only because mkstemp(3)
// and its like always do. Copying such a file into the page cache would take about as long as the rest of the write.
//
// Scratch files, which their programs do read back, usually have visible names or none.
func isDraft(name string, openFlags uint32) bool {
	return openFlags&unix.O_EXCL != 0 && strings.HasPrefix(name, ".")
}

// Write handles both write(2) and the writeback of mapped pages, which differ when the volume cannot take the data.
//
// A program that wrote to a shared mapping believes that it has succeeded. So writeback is never cancelled, and if it fails,
// the volume records a loss. A write(2) that fails or is cancelled leaves the file's old bytes, in the page cache too.
func (f *filesystem) Write(interrupted <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	h, offset, length := f.handles.get(in.Fh), int64(in.Offset), int64(len(data))
	if h == nil {
		return 0, errFailedHandle
	}
	if in.WriteFlags&fuse.WRITE_CACHE != 0 {
		return uint32(length), f.writeBack(h, data, offset)
	}
	r := f.begin(interrupted, &in.InHeader)
	defer r.end()
	if h.direct {
		r.directWrite.inode, r.directWrite.end = h.inode, offset+length
	}
	if h.direct && !f.kernel.mapsDirect && f.handles.mayHaveDirtyPages(h.ino) {
		// Dropping dirty pages writes them back. That must happen now, or they would later overwrite this write.
		f.server.InodeNotify(in.NodeId, offset, length)
	}
	err := r.dropPrivilegesForWrite(h, in)
	if err == nil && h.direct {
		err = r.writeDirect(h, data, offset)
	} else if err == nil {
		err = r.writeAt(h, data, offset)
	}
	if err != nil {
		if !h.direct {
			r.dropPagesAfterFailure(h.ino, offset, length)
		}
		return 0, r.status(err)
	}
	if !h.direct {
		return uint32(length), fuse.OK
	}
	// The kernel sends no FSYNC after a direct write, even with O_SYNC.
	return uint32(length), r.finishDataChange(h, in.Flags, nil)
}

// writeAt makes the change of a WRITE. After a crash it repeats a direct write to a file that may be mapped, even if that write has
// been applied. A writeback that had to leave out its bytes (writeorder.go) may have been sent again, and have come first.
func (r *request) writeAt(h *handle, data []byte, offset int64) error {
	if r.applied && (!h.direct || !r.fs.handles.mayHaveDirtyPages(h.ino) || h.file.Attr().Flags != 0) {
		return nil
	}
	return r.file(h).WriteAt(data, offset)
}

// dropPagesAfterFailure removes a range from the page cache after a change to it has failed or was cancelled. A length of 0
// means the rest of the file. The kernel assumes that such a change had no effect, but its pages may be wrong in two ways. It
// copies the bytes of a write there before it sends the request, and newer kernels leave them there. And a large truncation or
// hole is made in steps, some of which may have been applied.
//
// The pages should be gone before the reply, since the caller may read them next. But if the last page is only partly
// filled, the kernel keeps it locked until the reply, and dropping a page waits for its lock. The daemon cannot tell whether
// that page is locked, so it waits only for a limited time. That is safe: pages are dropped in order, and the kernel never
// serves a read from a partly filled page. The limit also covers dirty pages, which the kernel does not write back during a
// truncation.
func (r *request) dropPagesAfterFailure(ino volume.Ino, offset, length int64) {
	const maxWait = 100 * time.Millisecond
	dropped := make(chan struct{})
	drop := r.fs.server.prepare(uint64(ino), offset, length)
	go func() {
		drop()
		close(dropped)
	}()
	a, err := r.volume().Attr(ino)
	if err == nil && offset >= a.Size {
		// Nothing past the end of the file can be read, so a failed append need not wait.
		return
	}
	select {
	case <-dropped:
	case <-time.After(maxWait):
	}
}

func (f *filesystem) Fallocate(interrupted <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	r := f.begin(interrupted, &in.InHeader)
	defer r.end()
	h, offset, length := f.handles.get(in.Fh), int64(in.Offset), int64(in.Length)
	if h == nil {
		return errFailedHandle
	}
	grow := in.Mode&unix.FALLOC_FL_KEEP_SIZE == 0
	err := r.dropPrivilegesForChange(h, &in.InHeader)
	if err != nil {
		return r.status(err)
	}
	file := r.file(h)
	switch in.Mode &^ unix.FALLOC_FL_KEEP_SIZE {
	case 0:
		err = r.once(func() error { return file.Allocate(offset, length, grow) })
	case unix.FALLOC_FL_PUNCH_HOLE:
		err = r.erase(h, offset, length, grow)
	case unix.FALLOC_FL_ZERO_RANGE:
		err = r.erase(h, offset, length, grow)
		if err == nil {
			// Zeros take no space, so the call has succeeded even if no space can be claimed for later writes to the range.
			_ = file.Allocate(offset, length, false)
		}
	default:
		return fuse.ENOTSUP
	}
	return r.finishDataChange(h, h.flags, err)
}

func (r *request) erase(h *handle, offset, length int64, grow bool) error {
	err := r.once(func() error { return r.file(h).Erase(offset, length, grow) })
	if err != nil {
		r.dropPagesAfterFailure(h.ino, offset, length)
	}
	return err
}

// maxCopyLength fits the 32 bits that a reply has for the length. It is a multiple of the block size, so that the next call
// can share blocks too.
const maxCopyLength = 1 << 31

func (f *filesystem) CopyFileRange(interrupted <-chan struct{}, in *fuse.CopyFileRangeIn) (uint32, fuse.Status) {
	r := f.begin(interrupted, &in.InHeader)
	defer r.end()
	source, target := f.handles.get(in.FhIn), f.handles.get(in.FhOut)
	if source == nil || target == nil {
		return 0, errFailedHandle
	}
	if err := r.dropPrivilegesForChange(target, &in.InHeader); err != nil {
		return 0, r.status(err)
	}
	copied, err := r.file(target).CopyFrom(r.file(source), int64(in.OffIn), int64(in.OffOut), int64(min(in.Len, maxCopyLength)))
	if copied > 0 {
		// If an error ended the copy early, the program's next call gets that error.
		return uint32(copied), r.finishDataChange(target, target.flags, nil)
	}
	return 0, r.status(err)
}
