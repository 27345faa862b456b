package target

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/volume"
)

// Snapshots lists the snapshots, the oldest first.
func (t Target) Snapshots(ctx context.Context) (list api.SnapshotList, err error) {
	if t.Daemon != nil {
		list, _, err = Do(ctx, t.Daemon, api.ListSnapshots, api.None{}, nil)
		return list, err
	}
	err = t.WithVolume(false, func(v *volume.Volume) error {
		snapshots, err := v.Snapshots()
		list = toapi.SnapshotList(snapshots)
		return err
	})
	if errors.Is(err, errNoTarget) {
		err = fmt.Errorf("%s is not in a gpufs mount, and is not a store; gpufs stats lists the mounts", t.Store)
	}
	return list, err
}

// CheckMountedWritable returns an error unless the target is a mount whose snapshots can be changed.
func (t Target) CheckMountedWritable() error {
	if t.Daemon == nil {
		return fmt.Errorf("%s is not in a gpufs mount; name a mountpoint, which gpufs stats lists, or mount the store first", t.Store)
	}
	return t.CheckWritable()
}

// Restore returns the whole volume to a snapshot. It changes this process's working directory, which could otherwise
// keep the mount busy.
func (t Target) Restore(ctx context.Context, name string, progress control.Progress) (api.Restored, error) {
	if err := t.CheckMountedWritable(); err != nil {
		return api.Restored{}, err
	}
	// A user who names a part of the volume means only that part, and would lose the changes to all the rest.
	if t.Path != t.Mount.Point || t.Mount.Subtree {
		return api.Restored{}, fmt.Errorf("a restore takes the whole volume back, and %s is only a part of it; "+
			"name the mountpoint %s, and add --path %[1]s to restore only that part", t.Path, t.Mountpoint())
	}
	if err := os.Chdir("/"); err != nil {
		return api.Restored{}, err
	}
	restored, _, err := Do(ctx, t.Daemon, api.RestoreSnapshot, api.SnapshotArgs{Name: api.Text(name)}, progress)
	return restored, err
}
