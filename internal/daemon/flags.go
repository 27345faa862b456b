package daemon

import (
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
)

// fixedFlags are those of which Linux ignores a change.
const fixedFlags = syscall.MS_DIRSYNC

// applyRemountFlags passes the flags in the mount table to the FUSE server, because the kernel does not report a remount.
func (d *daemon) applyRemountFlags() {
	d.server.SetFlags(d.currentFlags())
}

func (d *daemon) currentFlags() uintptr {
	// The server uses only sync and dirsync, which are the same for all mounts of a filesystem.
	if mounts := mounttable.Of(d.mount.Device); len(mounts) > 0 {
		return mounts[0].Flags
	}
	return d.mount.Flags
}

// isMountedReadOnly reports whether every mount of the volume that the daemon can see is read-only.
func (d *daemon) isMountedReadOnly() bool {
	mounts := mounttable.Of(d.mount.Device)
	anyWritable := slices.ContainsFunc(mounts, func(m mounttable.Mount) bool { return !m.ReadOnly() })
	return d.config.Options.ReadOnly() || len(mounts) > 0 && !anyWritable
}

// checkWritable returns an error if commands may not change the volume.
func (d *daemon) checkWritable() error {
	switch {
	case d.config.Options.ReadOnly():
		return api.Errorf(api.CodeReadOnly, "%s is mounted read-only; unmount it, and mount it without ro", d.config.Mountpoint)
	case d.isMountedReadOnly():
		return api.Errorf(api.CodeReadOnly, "%s is mounted read-only; run mount -o remount,rw on it first", d.config.Mountpoint)
	}
	return nil
}
