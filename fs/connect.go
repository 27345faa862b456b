package fs

import (
	"errors"
	"fmt"
	"path/filepath"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// connection is a mount's link to the kernel.
type connection struct {
	devices devices
	// init is what the kernel has offered, and loop.negotiated is what it was answered.
	init fuse.InitIn
	loop *requestLoop
}

// serve answers requests until the filesystem is unmounted, and then closes the devices.
func (c *connection) serve() {
	c.loop.run()
	c.devices.close()
}

// connect mounts, and answers the kernel's INIT. The caller must serve the connection.
func connect(handler fuse.RawFileSystem, mountpoint string, options *fuse.MountOptions) (*connection, error) {
	descriptor, err := mountDevice(mountpoint, options)
	if err != nil {
		return nil, err
	}
	descriptors := []int{descriptor}
	if clone := cloneDevice(descriptor); clone >= 0 {
		descriptors = append(descriptors, clone)
	}
	c := new(connection)
	c.devices, err = newDevices(descriptors...)
	if err == nil {
		err = c.negotiate(handler, options)
	}
	if err != nil {
		c.devices.close()
		return nil, errors.Join(err, detach(mountpoint, options))
	}
	return c, nil
}

func (c *connection) negotiate(handler fuse.RawFileSystem, options *fuse.MountOptions) error {
	descriptor := int(c.devices[0].Fd())
	// The kernel refuses a read with less room than two pages.
	request, err := readRequest(descriptor, make([]byte, 128<<10))
	if err != nil {
		return fmt.Errorf("cannot read the kernel's INIT request: %w", err)
	}
	// An older kernel sends fewer fields.
	copy(bytesOf(&c.init), request)
	if err := c.makeLoop(handler, options); err != nil {
		return err
	}
	_, err = unix.Write(descriptor, c.loop.initReply)
	return err
}

// makeLoop needs c.devices and c.init.
func (c *connection) makeLoop(handler fuse.RawFileSystem, options *fuse.MountOptions) error {
	d, err := newDispatcher(handler, options, &c.init)
	if err == nil {
		c.loop, err = newRequestLoop(c.devices, d, options.MaxWrite)
	}
	return err
}

// bytesOf returns the memory of a struct.
func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// refusePolls polls the made-up file of a new mount (see goFUSEFileName). It returns once the mount has answered.
func refusePolls(mountpoint string) error {
	descriptor, err := unix.Open(filepath.Join(mountpoint, goFUSEFileName[:len(goFUSEFileName)-1]), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	// Only the request matters.
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(descriptor), Events: unix.POLLIN | unix.POLLOUT}}, 0)
	return unix.Close(descriptor)
}
