package vfs

import (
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
