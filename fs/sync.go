package fs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/gpufs/gpufs/volume"
)

// On a mount with the sync flag, every change is durable when its system call returns. With dirsync, that holds for changes
// to directories. The kernel leaves both to the filesystem, except that it sends an FSYNC after a write through the page
// cache. So each handler that changes the volume passes its result through one of the finish functions below.

func (f *filesystem) hasFlag(flags uintptr) bool { return f.flags.Load()&flags != 0 }

// finishAttrChange returns the status of a change to an inode's attributes.
func (r *request) finishAttrChange(err error) fuse.Status {
	if err == nil && r.fs.hasFlag(syscall.MS_SYNCHRONOUS) {
		return r.statusAfterSync(r.volume().Sync())
	}
	return r.status(err)
}

// finishDataChange returns the status of a change to a file's data. openFlags are those of open(2), in which O_SYNC
// includes the bit of O_DSYNC.
func (r *request) finishDataChange(h *handle, openFlags uint32, err error) fuse.Status {
	if err == nil && (openFlags&syscall.O_DSYNC != 0 || r.fs.hasFlag(syscall.MS_SYNCHRONOUS)) {
		return r.statusAfterSync(r.file(h).Sync())
	}
	return r.status(err)
}

// finishNameChange returns the status of a change to a directory.
func (r *request) finishNameChange(err error) fuse.Status {
	if err == nil && r.fs.hasFlag(syscall.MS_SYNCHRONOUS|syscall.MS_DIRSYNC) {
		return r.statusAfterSync(r.volume().Sync())
	}
	return r.status(err)
}

// finishNewName answers a request that gave an inode a name, and took a reference to the inode for the kernel.
func (r *request) finishNewName(out *fuse.EntryOut, a volume.Attr, err error) fuse.Status {
	if err != nil {
		return r.status(err)
	}
	if status := r.finishNameChange(nil); !status.Ok() {
		r.fs.volume.Forget(a.Ino, 1)
		return status
	}
	r.fs.fillEntry(out, a)
	return fuse.OK
}

// statusAfterSync returns the status of a change that was applied, given the result of waiting for its commit.
//
// If that wait was cancelled, the change is reported as a success. The caller dies without seeing the reply, so it is promised
// nothing. But the kernel updates its caches only on success, and other programs would go on seeing the old names or size.
func (r *request) statusAfterSync(err error) fuse.Status {
	if r.wasCancelled(err) {
		return fuse.OK
	}
	return r.status(err)
}

func (f *filesystem) Fsync(interrupted <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	r := f.begin(interrupted, &in.InHeader)
	defer r.end()
	h := f.handles.get(in.Fh)
	if h == nil {
		return errFailedHandle
	}
	return h.orRefusedPages(r.status(r.file(h).Sync()))
}

func (f *filesystem) FsyncDir(interrupted <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	r := f.begin(interrupted, &in.InHeader)
	defer r.end()
	return r.status(r.volume().Sync())
}
