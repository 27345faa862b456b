package toapi

import (
	"syscall"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
)

var fileTypes = map[uint32]string{
	syscall.S_IFREG: "file", syscall.S_IFDIR: "directory", syscall.S_IFLNK: "symlink", syscall.S_IFIFO: "fifo",
	syscall.S_IFSOCK: "socket", syscall.S_IFCHR: "character-device", syscall.S_IFBLK: "block-device",
}

// Change converts a difference between two trees.
func Change(c private.Change) api.Change {
	return api.Change{Action: string(c.Action), Path: api.Text(c.Path), From: api.Text(c.From), Type: fileTypes[c.Type], What: c.What.Names()}
}
