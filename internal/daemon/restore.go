package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// The kernel caches the names, attributes and pages of the files that a restore replaces. So the daemon unmounts, restores
// and mounts again. It does that within one process, and then gives the supervisor the new connection.

// restoreRequest passes a restore from its command's goroutine to that of run.
type restoreRequest struct {
	name     string
	progress volume.Progress
	// result is set before done receives the outcome.
	result api.Restored
	done   chan error
}

// requestRestore cannot be cancelled once the restore has begun, because the mount would then be gone.
func (d *daemon) requestRestore(ctx context.Context, call *control.Call, args api.SnapshotArgs) (api.Restored, error) {
	request := &restoreRequest{name: string(args.Name), done: make(chan error, 1), progress: func(done, total int64) error {
		_ = call.Progress(done, total) // The restore goes on without its client.
		return nil
	}}
	if err := d.beginTransition(ctx); err != nil {
		return api.Restored{}, err
	}
	defer d.endTransition()
	select {
	case d.restores <- request:
		err := <-request.done
		return request.result, err
	case <-ctx.Done():
		return api.Restored{}, ctx.Err()
	case <-d.ctx.Done():
		return api.Restored{}, d.notServing(finishing)
	}
}

// restore answers the request. It returns an error only if the daemon is left without a mounted volume, and must exit.
func (d *daemon) restore(request *restoreRequest) (fatal error) {
	if !d.beginRestoring() {
		request.done <- d.busyError()
		return nil
	}
	flags, err := d.unmountForRestore(request.name)
	if err == nil {
		var undo volume.SnapshotInfo
		undo, err = d.volume.BeginRestore(request.name)
		request.result = api.Restored{Undo: toapi.Snapshot(undo), UndoLoss: toapi.ErrorText(d.volume.Loss())}
		fatal = d.reopenAndMount(flags, request.progress)
		d.log.Info("restoring a snapshot", "name", request.name, "undo", undo.Name, "error", errors.Join(err, fatal))
	}
	if fatal == nil {
		d.lifecycle.advance(restoring, serving)
	} else {
		err = errors.Join(err, fmt.Errorf("%s is not mounted any more: %w", d.config.Mountpoint, fatal))
	}
	request.done <- err
	return fatal
}

func (d *daemon) busyError() error {
	others := cmp.Or(strings.Join(d.lifecycle.currentUsers(), ", "), "one that has just ended")
	return api.Errorf(api.CodeBusy, "nothing is restored, because another gpufs command is using %s: %s; "+
		"let it finish or interrupt it, and try again", d.config.Mountpoint, others)
}

// beginRestoring waits briefly for a moment when no command is using the volume. It reports whether one came.
func (d *daemon) beginRestoring() bool {
	deadline := time.Now().Add(2 * time.Second)
	for !d.lifecycle.advance(serving, restoring) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(10 * time.Millisecond)
	}
	return true
}

// unmountForRestore unmounts, unless there is a reason to refuse the restore. It returns the flags that the mount had.
func (d *daemon) unmountForRestore(name string) (flags uintptr, err error) {
	if err := d.checkWritable(); err != nil {
		return 0, err
	}
	if err := d.volume.CheckRestore(name); err != nil {
		return 0, err
	}
	m, found, err := d.findOwnMount()
	if err != nil {
		return 0, err
	}
	if !found {
		return 0, fmt.Errorf("the mount is no longer at %s; unmount it, and mount it again", d.config.Mountpoint)
	}
	if err := d.unmountEverywhere(m); err != nil {
		return 0, withCode(api.CodeBusy, err)
	}
	return m.Flags, nil
}

// unmountEverywhere returns once the kernel has released the filesystem.
func (d *daemon) unmountEverywhere(m mounttable.Mount) error {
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
		return fmt.Errorf("nothing is restored: %s is unmounted, but a container still uses it; stop that, and mount again", m.Point)
	}
}

// reopenAndMount closes the volume and opens it again, which completes the restore.
func (d *daemon) reopenAndMount(flags uintptr, progress volume.Progress) error {
	// Close also reports lost writes. The client is told of those, and they are no reason to stay unmounted.
	hasLoss := d.volume.Loss() != nil
	if err := d.volume.Close(); err != nil && (!hasLoss || d.volume.Failure() != nil) {
		return err
	}
	if err := d.openVolume(progress); err != nil {
		return err
	}
	if err := d.mountVolume(flags); err != nil {
		return err
	}
	return d.listen()
}
