package fs

import (
	"context"
	"os"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

func (f *filesystem) StatFs(_ <-chan struct{}, in *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	const unit = 4096
	space, err := private.VolumeOf(f.volume).SpaceAt(private.Ino(in.NodeId))
	bytes, inodes := space.Bytes, space.Inodes
	free := uint64(bytes.Free / unit)
	*out = fuse.StatfsOut{
		Blocks: uint64(bytes.Used+unit-1)/unit + free, Bfree: free, Bavail: uint64(bytes.Available / unit),
		Files: uint64(inodes.Used + inodes.Available), Ffree: uint64(inodes.Available),
		Bsize: unit, Frsize: unit, NameLen: volume.MaxNameLength,
	}
	return f.status(err)
}

// administers reports whether a user is root or the mount's owner.
func administers(uid uint32) bool { return uid == 0 || uid == uint32(os.Geteuid()) }

// MayUseRootRoom implements private.Claimant. As on ext4, CAP_SYS_RESOURCE is as good as being root.
func (r *request) MayUseRootRoom() bool {
	c := callerOf(&fuse.InHeader{Caller: fuse.Caller{Owner: r.owner, Pid: r.thread}})
	return administers(c.uid) || c.has(unix.CAP_SYS_RESOURCE)
}

// mappedWrite is the context for the writeback of a file's mapped pages. Such a request does not say who wrote them.
type mappedWrite struct {
	context.Context
	file *volume.File
}

// Value implements context.Context.
func (w mappedWrite) Value(key any) any {
	if key == (private.ClaimantKey{}) {
		return w
	}
	return nil
}

// MayUseRootRoom implements private.Claimant. It is true if no ordinary user may write the file. The group's bits also limit
// what an ACL can grant.
func (w mappedWrite) MayUseRootRoom() bool {
	a := w.file.Attr()
	return administers(a.UID) && a.Mode&(unix.S_IWGRP|unix.S_IWOTH) == 0
}
