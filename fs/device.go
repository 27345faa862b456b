package fs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// mountDevice makes a new mount, and returns the descriptor of /dev/fuse that gets its requests. go-fuse can mount too, but it keeps
// that descriptor to itself.
//
// The descriptor is close-on-exec from the start. A child that inherited it would keep the mount hanging after the daemon's
// death, and could read other users' requests.
func mountDevice(mountpoint string, options *fuse.MountOptions) (int, error) {
	settings := append(slices.Clone(options.Options), fmt.Sprintf("max_read=%d", options.MaxWrite))
	if options.AllowOther {
		settings = append(settings, "allow_other")
	}
	source := options.FsName
	if source == "" {
		source = options.Name
	}
	if !options.DirectMountStrict {
		return mountWithHelper(mountpoint, append(settings, "fsname="+source, "subtype="+options.Name))
	}
	var stat unix.Stat_t
	if err := unix.Stat(mountpoint, &stat); err != nil {
		return -1, err
	}
	descriptor, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	data := fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,%s",
		descriptor, stat.Mode&unix.S_IFMT, os.Geteuid(), os.Getegid(), strings.Join(settings, ","))
	if err := unix.Mount(source, mountpoint, "fuse."+options.Name, options.DirectMountFlags, data); err != nil {
		return -1, errors.Join(err, unix.Close(descriptor))
	}
	return descriptor, nil
}

// mountWithHelper has fusermount3 mount, which then sends the descriptor over a socket.
func mountWithHelper(mountpoint string, settings []string) (int, error) {
	sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	ours, theirs := os.NewFile(uintptr(sockets[0]), "socket"), os.NewFile(uintptr(sockets[1]), "socket")
	defer func() { _, _ = ours.Close(), theirs.Close() }() // nothing is written to them here
	escape := strings.NewReplacer(`\`, `\\`, `,`, `\,`)
	for i := range settings {
		settings[i] = escape.Replace(settings[i])
	}
	if err := runHelper([]*os.File{theirs}, "-o", strings.Join(settings, ","), "--", mountpoint); err != nil {
		return -1, err
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, length, _, _, err := unix.Recvmsg(sockets[0], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC|unix.MSG_DONTWAIT)
	if err != nil {
		return -1, fmt.Errorf("fusermount3 has sent no descriptor: %w", err)
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:length]); len(messages) == 1 {
		if descriptors, _ := unix.ParseUnixRights(&messages[0]); len(descriptors) == 1 {
			return descriptors[0], nil
		}
	}
	return -1, errors.New("fusermount3 has sent no descriptor")
}

func runHelper(socket []*os.File, arguments ...string) error {
	path, err := exec.LookPath("fusermount3")
	if err != nil {
		// mount(8) may run its helpers without a PATH.
		path = "/bin/fusermount3"
	}
	helper := exec.Command(path, arguments...)
	helper.Env, helper.ExtraFiles = []string{"_FUSE_COMMFD=3"}, socket
	if output, err := helper.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w", bytes.TrimSpace(output), err)
	}
	return nil
}

// detach removes a new mount that has turned out not to work.
func detach(mountpoint string, options *fuse.MountOptions) error {
	if options.DirectMountStrict {
		return unix.Unmount(mountpoint, unix.MNT_DETACH)
	}
	return runHelper(nil, "-uz", "--", mountpoint)
}

// devices are a mount's descriptors of /dev/fuse. The first sleeps in a read. The second, if there is one, is a clone that never
// does (spin.go).
type devices []*os.File

// newDevices takes over the descriptors. It keeps them out of Go's own epoll set, where each request would wake another thread.
// os.NewFile puts a descriptor there if it is non-blocking.
func newDevices(descriptors ...int) (all devices, err error) {
	for i, descriptor := range descriptors {
		blockErr := unix.SetNonblock(descriptor, false)
		all = append(all, os.NewFile(uintptr(descriptor), device))
		err = errors.Join(err, blockErr, unix.SetNonblock(descriptor, i > 0))
	}
	return all, err
}

// takeDevices is like newDevices, for the files that another daemon has passed on. It closes those.
func takeDevices(files []*os.File) (devices, error) {
	defer devices(files).close()
	if len(files) == 0 {
		return nil, errors.New("no descriptor of " + device + " was passed on")
	}
	var descriptors []int
	var errs []error
	for _, file := range files {
		descriptor, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		errs = append(errs, err)
		if err == nil {
			descriptors = append(descriptors, descriptor)
		}
	}
	all, err := newDevices(descriptors...)
	return all, errors.Join(append(errs, err)...)
}

func (all devices) close() {
	for _, file := range all {
		_ = file.Close() // nothing is buffered
	}
}
