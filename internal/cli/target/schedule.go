package target

import (
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// Schedule describes the snapshot schedule.
func (t Target) Schedule() (s api.Schedule, err error) {
	if t.Daemon != nil {
		if t.Daemon.Status.State != api.Serving {
			return s, fmt.Errorf("the daemon of %s is %s; try again afterwards", t.Mountpoint(), t.Daemon.Status.State)
		}
		return t.Daemon.Status.Schedule, nil
	}
	err = t.WithVolume(false, func(v *volume.Volume) error {
		s = offlineSchedule(v)
		return nil
	})
	if errors.Is(err, errNoTarget) {
		err = fmt.Errorf("%s is not in a gpufs mount, and is not a store; gpufs stats lists the mounts", t.Store)
	}
	return s, err
}

func offlineSchedule(v *volume.Volume) api.Schedule {
	return toapi.Schedule(private.VolumeOf(v).Schedule(), false)
}
