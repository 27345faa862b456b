package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpufs/gpufs/internal/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// The kernel keeps names, attributes and pages of the files that a restore replaces. So the daemon unmounts, restores
// and mounts again, and stays the process that its supervisor knows.

// restoreRequest goes from a command's goroutine to the daemon's own.
type restoreRequest struct {
	name     string
	progress volume.Progress
	undo     volume.SnapshotInfo
	done     chan error
}

func (d *daemon) requestRestore(name string, progress volume.Progress) (volume.SnapshotInfo, error) {
	r := &restoreRequest{name: name, done: make(chan error, 1), progress: func(done, total int64) error {
		// A restore that has begun is finished, whether or not anyone waits for it.
		_ = progress(done, total)
		return nil
	}}
	select {
	case d.restores <- r:
		err := <-r.done
		return r.undo, err
	case <-d.closed:
		return r.undo, errFinishing
	}
}

// restore returns an error only if the daemon has no volume any more.
func (d *daemon) restore(r *restoreRequest) (fatal error) {
	for deadline := time.Now().Add(2 * time.Second); !d.inUse.TryLock(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.done <- errors.New("another gpufs command is at work on this mount; wait for it to end")
			return nil
		}
	}
	err := d.volume.CheckRestore(r.name)
	if err == nil {
		err = d.unmountEverywhere()
	}
	if err == nil {
		r.undo, err = d.volume.BeginRestore(r.name)
		if fatal = d.volume.Close(); fatal == nil {
			fatal = d.serve(r.progress)
		}
		if fatal == nil {
			fatal = d.listen()
		}
		d.log.Info("restoring a snapshot", "name", r.name, "undo", r.undo.Name, "error", errors.Join(err, fatal))
	}
	if fatal == nil {
		d.inUse.Unlock()
	} else {
		err = errors.Join(err, fmt.Errorf("%s is not mounted any more: %w", d.mountpoint, fatal))
	}
	r.done <- err
	return fatal
}

func (d *daemon) unmountEverywhere() error {
	m, found, err := mounttable.At(d.mountpoint)
	if err != nil {
		return err
	} else if !found || m.Device != d.mount.Device {
		return fmt.Errorf("the mount is no longer at %s; unmount it, and mount it again", d.mountpoint)
	}
	if elsewhere := m.Elsewhere(); elsewhere != "" {
		return fmt.Errorf("%s is busy: it is also mounted at %s; unmount that, or stop that container, first", m.Point, elsewhere)
	}
	if err := m.Unmount(); err != nil {
		return err
	}
	select {
	case <-d.server.Done():
		return nil
	case <-time.After(10 * time.Second):
		return fmt.Errorf("nothing is restored: %s is unmounted, but a container still has it; stop that, and mount again", m.Point)
	}
}
