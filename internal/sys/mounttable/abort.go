package mounttable

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// AbortConnection makes every present and future request to a FUSE filesystem fail, and leaves it mounted. An ordinary user can
// do that only where the FUSE control filesystem is mounted, as it is under systemd.
func AbortConnection(device uint64) error {
	// The kernel names a connection by its own encoding of the device number.
	name := fmt.Sprintf("%d/abort", unix.Major(device)<<20|unix.Minor(device))
	fd, err := unix.Open("/sys/fs/fuse/connections/"+name, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		fd, err = openInPrivateControlFS(name)
	}
	if err != nil {
		return fmt.Errorf("cannot abort the FUSE connection: %w", err)
	}
	_, err = unix.Write(fd, []byte("1"))
	return errors.Join(err, unix.Close(fd))
}

// openInPrivateControlFS mounts the control filesystem without attaching it anywhere, and opens a file there for writing.
func openInPrivateControlFS(name string) (int, error) {
	context, err := unix.Fsopen("fusectl", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(context) }()
	if err := unix.FsconfigCreate(context); err != nil {
		return -1, err
	}
	root, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(root) }()
	return unix.Openat(root, name, unix.O_WRONLY|unix.O_CLOEXEC, 0)
}
