package main

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/mounttable"
)

func unmountCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "unmount MOUNTPOINT",
		Aliases: []string{"umount"},
		Short:   "Unmount, and return once everything is durable",
		Long:    "Unmount, and return once everything is durable and the daemon has gone.\nIf the mount is busy, fail and name the processes that use it.",
		Example: "  gpufs unmount /mnt/x",
		Args:    cobra.ExactArgs(1),
		RunE:    func(_ *cobra.Command, args []string) error { return unmount(args[0], false) },
	}
}

func mountAt(path string) (mounttable.Mount, error) {
	path, err := mounttable.Resolve(path)
	if err != nil {
		return mounttable.Mount{}, err
	}
	m, found, err := mounttable.At(path)
	if err == nil && !found {
		err = fmt.Errorf("%s is not a gpufs mountpoint; gpufs stats lists those there are", path)
	}
	return m, err
}

// unmount detaches a busy mount if it is lazy.
func unmount(path string, lazy bool) error {
	m, err := mountAt(path)
	if err != nil {
		return err
	}
	daemon, err := control.ForMount(m)
	if errors.Is(err, control.ErrNoDaemon) && m.IsStale() {
		tell(os.Stderr, "warning: the daemon of "+m.Point+" was dead; changes in its last 5 seconds without fsync may be lost")
		return m.Detach()
	} else if err != nil {
		return unreachable(m, err)
	}

	exit, err := daemon.Start(control.Request{Command: control.AwaitExit})
	if err != nil {
		return err
	}
	defer exit.Close()
	// Opened now, it cannot come to mean another process. Without it, the daemon is only a moment from its end.
	process, processErr := unix.PidfdOpen(daemon.Status.PID, 0)
	if err = m.Unmount(); err != nil && lazy {
		err = m.Detach()
	}
	if err != nil {
		return err
	}
	gone, err := awaitExit(daemon, exit)
	if gone && processErr == nil {
		awaitProcess(process)
	}
	return err
}

func unreachable(m mounttable.Mount, cause error) error {
	if !errors.Is(cause, control.ErrNoDaemon) {
		return cause
	}
	if m.IsStale() {
		return fmt.Errorf("the daemon of %s is dead; run gpufs mount again", m.Point)
	}
	return fmt.Errorf("%w for %s; run this in the container or network namespace that mounted it", cause, m.Point)
}

// awaitExit reports whether the daemon ends. It does not while a bind mount or a container still has the filesystem.
func awaitExit(daemon *control.Daemon, exit *control.Call) (gone bool, err error) {
	outcome := make(chan error, 1)
	go func() {
		_, err := exit.Wait(nil)
		outcome <- err
	}()
	select {
	case err := <-outcome:
		return true, err
	case <-time.After(2 * time.Second):
	}
	reply, err := daemon.Do(control.Sync)
	if reply.Status.Finishing || errors.Is(err, control.ErrNoDaemon) {
		return true, <-outcome
	}
	if err == nil {
		tell(os.Stderr, fmt.Sprintf("all is durable, but pid %d stays to serve a bind mount, a container or open files", daemon.Status.PID))
	}
	return false, err
}

// awaitProcess gives up after a while, since a hung GPU driver can keep a process from ending.
func awaitProcess(descriptor int) {
	const patience = 10 * time.Second
	for {
		_, err := unix.Poll([]unix.PollFd{{Fd: int32(descriptor), Events: unix.POLLIN}}, int(patience.Milliseconds()))
		if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
