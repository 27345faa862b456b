package fs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/gpufs/gpufs/internal/transfer"
	"github.com/gpufs/gpufs/volume"
)

// accessTracker wraps the handlers on a mount that keeps access times.
//
// The kernel leaves access times to the daemon, but the daemon sees only the reads that miss the kernel's cache. So when a file
// or directory is opened and its access time is due for an update, the kernel is told to drop its cached content, and the
// first read reaches the daemon. For data that does not change, that happens once a day.
type accessTracker struct{ *filesystem }

// isDue reports whether a read must update the access time of an inode that was opened with the given flags.
func (t accessTracker) isDue(ino volume.Ino, openFlags uint32) bool {
	return openFlags&syscall.O_NOATIME == 0 && !t.hasFlag(syscall.MS_RDONLY) && t.volume.AccessTimeIsDue(ino)
}

// record updates the access time if that is due. The read succeeds even if the time cannot be stored.
func (t accessTracker) record(interrupted <-chan struct{}, header *fuse.InHeader, ino volume.Ino, openFlags uint32) {
	if !t.isDue(ino, openFlags) {
		return
	}
	r := t.begin(interrupted, header)
	defer r.end()
	if r.volume().RecordAccess(ino) == nil {
		t.invalidateAttr(ino)
	}
}

func (t accessTracker) Open(interrupted <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	status := t.filesystem.Open(interrupted, in, out)
	ino := inoOf(&in.InHeader)
	if !status.Ok() || in.Flags&syscall.O_ACCMODE == syscall.O_WRONLY || !t.isDue(ino, in.Flags) {
		return status
	}
	out.OpenFlags &^= fuse.FOPEN_KEEP_CACHE
	if t.handles.get(out.Fh).file.Attr().Size == 0 {
		// The kernel answers a read of an empty file itself, so the open counts as the read.
		t.record(interrupted, &in.InHeader, ino, in.Flags)
	}
	return status
}

func (t accessTracker) OpenDir(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.OpenFlags = fuse.FOPEN_CACHE_DIR
	if !t.isDue(inoOf(&in.InHeader), in.Flags) {
		out.OpenFlags |= fuse.FOPEN_KEEP_CACHE
	}
	return fuse.OK
}

func (t accessTracker) Read(interrupted <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	t.record(interrupted, &in.InHeader, inoOf(&in.InHeader), in.Flags)
	return t.filesystem.Read(interrupted, in, buffer)
}

func (t accessTracker) CopyFileRange(interrupted <-chan struct{}, in *fuse.CopyFileRangeIn) (uint32, fuse.Status) {
	if source := t.handles.get(in.FhIn); source != nil {
		t.record(interrupted, &in.InHeader, source.ino, source.flags)
	}
	return t.filesystem.CopyFileRange(interrupted, in)
}

func (t accessTracker) Ioctl(interrupted <-chan struct{}, in *fuse.IoctlIn, input []byte, out *fuse.IoctlOut, output []byte) fuse.Status {
	m, err := transfer.ParseRequest(input)
	status := t.filesystem.Ioctl(interrupted, in, input, out, output)
	if status.Ok() && in.Cmd == transfer.Command && err == nil && m.Operation == transfer.Read {
		h := t.handles.get(in.Fh)
		t.record(interrupted, &in.InHeader, h.ino, h.flags)
	}
	return status
}

func (t accessTracker) ReadDir(interrupted <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	t.record(interrupted, &in.InHeader, inoOf(&in.InHeader), in.Flags)
	return t.filesystem.ReadDir(interrupted, in, out)
}

func (t accessTracker) ReadDirPlus(interrupted <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	t.record(interrupted, &in.InHeader, inoOf(&in.InHeader), in.Flags)
	return t.filesystem.ReadDirPlus(interrupted, in, out)
}

// Readlink sees every use of a symbolic link, because a mount that keeps access times does not let the kernel cache
// link targets.
func (t accessTracker) Readlink(interrupted <-chan struct{}, header *fuse.InHeader) ([]byte, fuse.Status) {
	t.record(interrupted, header, inoOf(header), 0)
	return t.filesystem.Readlink(interrupted, header)
}
