// Package mounting has the client's side of mounting, unmounting, remounting and restarting, and the logic of the helpers that
// mount(8) and umount(8) run. It holds no shared state. It writes its warnings to standard error.
package mounting

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/interrupt"
	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// Unmount returns once everything is durable, and once the daemon has exited unless something else still uses it. A busy
// mount is an error, unless lazy is set, in which case it is detached. If the path is unmounted already and its daemon is
// still storing changes, Unmount waits for that daemon.
func Unmount(ctx context.Context, path string, lazy bool) error {
	m, err := mountAt(path)
	if finishing, ok := errors.AsType[*finishingError](err); ok {
		return awaitFinishing(ctx, finishing.daemon)
	}
	if err != nil {
		return err
	}
	daemon, err := control.ForMount(m)
	if errors.As(err, new(*control.DeadError)) {
		human.Tell(os.Stderr, "warning: the daemon of "+m.Point+" was dead; changes in its last 5 seconds without fsync may be lost")
		return m.Detach()
	}
	if err != nil {
		return err
	}

	exit, err := control.Start(ctx, daemon, api.AwaitExit, api.None{})
	if err != nil {
		return err
	}
	defer exit.Cancel()
	// The pidfd is opened while the daemon is known to run, so it cannot refer to another process. If it cannot be opened,
	// Unmount returns a moment before the daemon has exited.
	pidfd, pidfdErr := openLastProcess(daemon)
	// The wait begins now, so that it moves to the next daemon before that can exit, if this one restarts.
	exited := make(chan error, 1)
	go func() { exited <- awaitClosed(exit, m.Point) }()
	err = m.Unmount()
	if err != nil && lazy {
		err = m.Detach()
	}
	if err != nil {
		return err
	}
	exits, err := explainWait(ctx, daemon, func() (bool, error) { return awaitDurable(ctx, daemon, exited, m) })
	if control.IsNotResponding(err) {
		return fmt.Errorf("%s is unmounted, but not everything may be durable yet: %w", m.Point, err)
	}
	if exits && pidfdErr == nil {
		awaitProcess(pidfd)
	}
	return err
}

// Abort unmounts without asking the daemon anything. It is the way out when the daemon is stuck.
func Abort(path string) error {
	m, err := mountAt(path)
	if err != nil {
		return err
	}
	return m.Abort()
}

func mountAt(path string) (mounttable.Mount, error) {
	path, err := store.ResolveLocalPath(path)
	if err != nil {
		return mounttable.Mount{}, err
	}
	m, found, err := mounttable.At(path)
	if err == nil && !found {
		err = notAMountpoint(path)
	}
	return m, err
}

// finishingError is the error for a path that is unmounted, and whose daemon is still storing its last changes.
type finishingError struct{ daemon *control.Daemon }

func (e *finishingError) Error() string { return e.daemon.WhatItStillStores() }

func notAMountpoint(path string) error {
	switch daemon, err := control.ForMountpoint(path); {
	case err != nil:
	case daemon.Status.State == api.Finishing:
		return &finishingError{daemon}
	case daemon.Status.State == api.Serving && !daemon.IsMountedHere():
		return fmt.Errorf("%s is unmounted already, but pid %d still serves its store, since %s", path, daemon.Status.PID, daemon.WhyStillRunning())
	}
	mounts, _ := mounttable.All() // Without a mount table there is no better advice to give.
	for _, m := range mounts {
		if m.Source == path {
			return fmt.Errorf("%s is not a gpufs mountpoint, but a store; name its mountpoint, %s", path, m.Point)
		}
	}
	return fmt.Errorf("%s is not a gpufs mountpoint; gpufs stats lists the mounts", path)
}

// awaitFinishing resumes the wait of an unmount that was interrupted, or that did not wait.
func awaitFinishing(ctx context.Context, daemon *control.Daemon) error {
	exit, err := control.Start(ctx, daemon, api.AwaitExit, api.None{})
	switch {
	case api.CodeOf(err) == api.CodeTicketNeeded:
		return &finishingError{daemon}
	case errors.Is(err, control.ErrNoDaemon):
		return fmt.Errorf("%s is not a gpufs mountpoint any more, and its daemon has just exited; its log, %s, says whether it stored everything",
			daemon.Status.Mountpoint, daemon.Status.Log)
	case err != nil:
		return err
	}
	defer exit.Cancel()
	pidfd, pidfdErr := openLastProcess(daemon)
	exits, err := explainWait(ctx, daemon, func() (bool, error) { return true, awaitClosed(exit, string(daemon.Status.Mountpoint)) })
	if exits && pidfdErr == nil {
		awaitProcess(pidfd)
	}
	return err
}

// explainWait runs a wait for a daemon that has been unmounted. If that takes long, or if the user interrupts it, it says
// that the daemon still has changes to store. After an interruption, the wait's goroutine runs until the process exits.
func explainWait(ctx context.Context, daemon *control.Daemon, wait func() (exits bool, err error)) (exits bool, err error) {
	ctx, stop := interrupt.Context(ctx)
	defer stop()
	s := daemon.Status
	defer notice.IfSlow(fmt.Sprintf("the daemon (pid %d) to store the last changes in %s; if this lasts, read its log, %s", s.PID, s.Store, s.Log))()
	type outcome struct {
		exits bool
		err   error
	}
	done := make(chan outcome, 1)
	go func() {
		exits, err := wait()
		done <- outcome{exits, err}
	}()
	select {
	case o := <-done:
		return o.exits, o.err
	case <-ctx.Done():
		return false, &finishingError{daemon}
	}
}

// awaitClosed returns once the daemon has closed its store.
func awaitClosed(exit *control.Pending[api.None], mountpoint string) error {
	_, _, err := exit.Wait(nil)
	if api.CodeOf(err) == api.CodeDataLost {
		return target.MarkLoss(fmt.Errorf("%s is unmounted, but not everything was stored: %w", mountpoint, err))
	}
	return err
}

// awaitDurable returns once everything is durable, and reports whether the daemon exits. It does not exit while a bind
// mount, a container or an open file still uses the filesystem.
func awaitDurable(ctx context.Context, daemon *control.Daemon, exited <-chan error, unmounted mounttable.Mount) (exits bool, err error) {
	// Linux reuses a device number at once, so the source must match too.
	stillMounted := slices.ContainsFunc(mounttable.Of(unmounted.Device), func(m mounttable.Mount) bool { return m.Source == unmounted.Source })
	if !stillMounted {
		select {
		case err := <-exited:
			return true, err
		case <-time.After(2 * time.Second):
		}
	}
	// The daemon is either still closing its store, or still serving. Asking it to commit tells which.
	_, status, err := control.Do(ctx, daemon, api.Sync, api.SyncArgs{WithMappings: true}, nil)
	if status.State == api.Finishing || errors.Is(err, control.ErrNoDaemon) {
		return true, <-exited
	}
	if err != nil {
		return false, err
	}
	// Nobody who unmounts a bind mount expects the daemon to exit.
	wasBindMount := stillMounted && unmounted.Point != string(daemon.Status.Mountpoint)
	if !wasBindMount {
		human.Tell(os.Stderr, fmt.Sprintf("%s is unmounted and flushed, but pid %d keeps running and holds the store, since %s",
			unmounted.Point, daemon.Status.PID, daemon.WhyStillRunning()))
	}
	return false, target.LossIn(status)
}

// openLastProcess returns a pidfd of the mount's process that exits last.
func openLastProcess(daemon *control.Daemon) (pidfd int, err error) {
	return unix.PidfdOpen(cmp.Or(daemon.Status.SupervisorPID, daemon.Status.PID), 0)
}

// awaitProcess waits for a process to exit. It gives up after a while, because a hung GPU driver can delay the exit for ever.
func awaitProcess(pidfd int) {
	const timeout = 10 * time.Second
	for {
		_, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
		if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
