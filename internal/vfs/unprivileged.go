package vfs

import (
	"syscall"

	"github.com/gpufs/gpufs/index"
)

// Each file in a snapshot has a second inode number, under which it grants no privilege. The kernel keeps one mode for an inode,
// whoever asks, so two views of a file need two inodes. fs/selfservice.go decides who gets which.

// unprivilegedBit marks that second number. No inode in the index has a number this high.
const unprivilegedBit Ino = 1 << (inoBits - 1)

// Unprivileged takes a file in a snapshot, and returns the number under which it has no set-id bits and no capabilities, and
// cannot be opened if it is a device.
func (ino Ino) Unprivileged() Ino { return ino | unprivilegedBit }

// Original undoes Unprivileged. It returns any other number as it is.
func (ino Ino) Original() Ino {
	if ino > SnapshotsDirectory {
		return ino &^ unprivilegedBit
	}
	return ino
}

func (ino Ino) isUnprivileged() bool { return ino != ino.Original() }

// hidesXattr reports whether callers must not see an extended attribute that the inode may have.
func (ino Ino) hidesXattr(name string) bool {
	return IsHiddenXattr(name) || name == capabilityXattr && ino.isUnprivileged()
}

func removePrivileges(inode *index.Inode) {
	inode.Mode &^= syscall.S_ISUID | syscall.S_ISGID
	if kind := FileType(inode.Mode); kind == syscall.S_IFCHR || kind == syscall.S_IFBLK {
		// In a user namespace, anybody can override the permissions of their own files.
		inode.Mode, inode.UID, inode.GID = kind, 0, 0
	}
}
