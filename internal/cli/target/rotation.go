package target

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// RotationWatcher hears how a rotation goes.
type RotationWatcher struct {
	// Resumed is called if an unfinished rotation goes on in place of a new one.
	Resumed func()
	// Progress is called from time to time.
	Progress func(api.MasterKey)
}

// RotateKey replaces the master key, and waits until the old one opens nothing. If the context ends first, a mount goes on by itself.
func (t Target) RotateKey(ctx context.Context, watcher RotationWatcher) (key api.MasterKey, err error) {
	if t.Daemon != nil {
		return t.rotateKeyOfMount(ctx, watcher)
	}
	const next = "run this again, or mount the store, and the rotation resumes"
	err = t.WithVolume(true, func(v *volume.Volume) error {
		began, err := private.VolumeOf(v.WithContext(ctx)).RotateKey()
		if err != nil {
			return err
		}
		key, err = watcher.await(ctx, began, next, func() (*api.MasterKey, error) { return toapi.MasterKey(private.VolumeOf(v).KeyStatus()), nil })
		return err
	})
	return key, err
}

func (t Target) rotateKeyOfMount(ctx context.Context, watcher RotationWatcher) (api.MasterKey, error) {
	if err := t.CheckWritable(); err != nil {
		return api.MasterKey{}, err
	}
	rotation, _, err := Do(ctx, t.Daemon, api.RotateKey, api.None{}, nil)
	if err != nil {
		return api.MasterKey{}, err
	}
	const next = "the mount goes on with the rotation by itself, and gpufs stats shows how far it is"
	return watcher.await(ctx, rotation.Began, next, func() (*api.MasterKey, error) {
		_, status, err := control.Do(ctx, t.Daemon, api.Describe, api.None{}, nil)
		if err == nil && status.State == api.Finishing {
			err = errors.New("it was unmounted")
		}
		if err != nil && ctx.Err() == nil {
			return nil, fmt.Errorf("cannot follow the rotation in %s: %w; it resumes at the next mount, or when this is run again", t.Mountpoint(), err)
		}
		return status.Key, nil
	})
}

// await polls until a rotation has ended or has a problem. poll returns nil while it cannot tell, as during the restore of a
// snapshot. next tells the user what follows if the rotation is left unfinished.
func (w RotationWatcher) await(ctx context.Context, began bool, next string, poll func() (*api.MasterKey, error)) (api.MasterKey, error) {
	if !began {
		w.Resumed()
	}
	const longestPause = 250 * time.Millisecond
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, longestPause) {
		key, err := poll()
		switch {
		case err != nil:
			return api.MasterKey{}, err
		case key == nil:
		case !key.Rotating:
			return *key, nil
		case key.Problem != "":
			return *key, fmt.Errorf("the rotation is unfinished: %s; %s", key.Problem, next)
		default:
			w.Progress(*key)
		}
		select {
		case <-ctx.Done():
			return api.MasterKey{}, errors.New("interrupted; " + next)
		case <-time.After(pause):
		}
	}
}
