package vfs

import (
	"syscall"

	"github.com/gpufs/gpufs/internal/transfer"
)

// User is somebody without privileges, on whose behalf a job runs.
type User struct {
	UID    uint32
	Groups []uint32
}

// MayRead reports whether the permissions of an inode let a user read it, or list and search it if it is a directory. It does not
// look at the directories above. If the inode cannot be read, the answer is false.
func (fs *FS) MayRead(user *User, ino Ino) bool {
	_, readable := fs.parentIfReadable(ino, transfer.Caller{UID: user.UID, Groups: user.Groups, ReadsAllOf: func(uint32) bool { return false }})
	return readable
}

// MayList is MayRead for a directory, and also requires that the user may search every directory above it.
func (fs *FS) MayList(user *User, dir Ino) bool {
	const maxDepth = 2048
	wanted := uint16(syscall.S_IROTH | syscall.S_IXOTH)
	for range maxDepth {
		n, err := fs.nodes.pin(dir)
		if err != nil {
			return false
		}
		inode := n.current()
		list, err := n.acl(&inode, accessACL)
		parent := n.parent(&inode)
		fs.nodes.unpin(n)
		allowed := err == nil && permits(&inode, list, transfer.Caller{UID: user.UID, Groups: user.Groups}, wanted)
		if !allowed || dir == Root {
			return allowed
		}
		dir, wanted = parent, syscall.S_IXOTH
	}
	return false
}
