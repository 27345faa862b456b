package fs

import (
	"errors"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// With self-service, every user may enter .snapshots, and the kernel checks the permissions that the files had. But a snapshot
// also keeps the set-user-id program that has since been fixed, and the device node that has since been removed. Those must grant
// a user nothing, while root's backups and restores need their true modes.
//
// The kernel has one mode for an inode, and acts on it without asking the daemon. Answering GETATTR by caller would therefore be
// a race. Instead, LOOKUP gives a user another inode for such a file (internal/vfs/unprivileged.go), and the kernel may never cache
// the file's name. Each path that ends in it thus makes a LOOKUP on behalf of the thread that will use the result.

// selfService is the state of the option. connectionRecord has a copy, so that a restart does not shut users out for a moment.
type selfService struct {
	on atomic.Bool
	// wasOn stays set until the unmount, since a user's working directory may still be in a snapshot.
	wasOn atomic.Bool
}

func (s privateServer) SetSelfService(on bool) {
	f := s.fs
	if on && !f.selfService.wasOn.Swap(true) {
		// An older daemon may have let the kernel cache the names of privileged files.
		if f.server.send(fuse.NOTIFY_INC_EPOCH, nil) != nil {
			f.server.dropName(volume.Root, volume.SnapshotsName)
		}
		f.record.hadSelfService = true
	}
	f.selfService.on.Store(on)
	f.record.selfService = on
	f.invalidateAttr(volume.SnapshotsDirectory)
}

// modeOf returns the mode that the kernel is to see.
func (f *filesystem) modeOf(a *volume.Attr) uint32 {
	if a.Ino == volume.SnapshotsDirectory && f.selfService.on.Load() {
		return a.Mode | 0o555
	}
	return a.Mode
}

// mayGrantPrivileges reports whether an inode is in a snapshot, and is a device or could be a privileged program. It reads nothing.
func mayGrantPrivileges(a *volume.Attr) bool {
	if !a.Ino.InSnapshot() {
		return false
	}
	switch a.Mode & syscall.S_IFMT {
	case syscall.S_IFREG:
		return a.Mode&(syscall.S_ISUID|syscall.S_ISGID|0o111) != 0
	case syscall.S_IFCHR:
		// Number zero is a whiteout of overlayfs.
		return a.Device != 0
	}
	return a.Mode&syscall.S_IFMT == syscall.S_IFBLK
}

// fillEntryForCaller is fillEntry for an inode that mayGrantPrivileges. It takes over the inode's lookup count.
func (f *filesystem) fillEntryForCaller(header *fuse.InHeader, out *fuse.EntryOut, a volume.Attr) fuse.Status {
	_, err := f.volume.Xattr(a.Ino, capabilityXattr)
	// If the attribute cannot be read, the file may have it.
	hasCapabilities := !errors.Is(err, volume.Errno(syscall.ENODATA))
	if a.Mode&(syscall.S_IFMT|syscall.S_ISUID|syscall.S_ISGID) == syscall.S_IFREG && !hasCapabilities {
		f.fillEntry(out, a)
		return fuse.OK
	}
	if f.selfService.wasOn.Load() && callerOf(header).wouldGainFrom(a, hasCapabilities) {
		defer f.volume.Forget(a.Ino, 1)
		if a, err = f.volume.LookupNumber(volume.Ino(private.Ino(a.Ino).Unprivileged())); err != nil {
			return f.status(err)
		}
	}
	f.fillEntry(out, a)
	out.SetEntryTimeout(0)
	return fuse.OK
}

// wouldGainFrom reports whether a privileged file would give the caller a right that they lack. An unknown caller has none.
// Administrators and backup agents, who can enter .snapshots without self-service, count as having all.
func (c caller) wouldGainFrom(a volume.Attr, hasCapabilities bool) bool {
	// A launcher such as setpriv takes a user's id, but keeps all its capabilities until it has looked the user's program up.
	isAgent := (c.has(unix.CAP_DAC_READ_SEARCH) || c.has(unix.CAP_DAC_OVERRIDE)) && !c.has(unix.CAP_SETUID)
	if administers(c.uid) || isAgent {
		return false
	}
	return !c.isKnown() || hasCapabilities || a.Mode&syscall.S_IFMT != syscall.S_IFREG ||
		a.Mode&syscall.S_ISUID != 0 && c.uid != a.UID || a.Mode&syscall.S_ISGID != 0 && !slices.Contains(c.groups, a.GID)
}
