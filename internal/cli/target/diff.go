package target

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// Diff lists the differences between a snapshot and a later one, or the live tree if newer is empty.
//
// It returns them all at once. The daemon gives up on a client that stops reading, as one does that writes to a pager.
func (t Target) Diff(ctx context.Context, older, newer string) (changes []api.Change, err error) {
	if t.Daemon != nil {
		defer ExplainStall(ctx, t.Daemon)()
		parts, err := control.DoInParts(ctx, t.Daemon, api.DiffSnapshots, api.DiffArgs{Old: api.Text(older), New: api.Text(newer)})
		for _, part := range parts {
			changes = append(changes, part.Changes...)
		}
		return changes, err
	}
	err = t.WithVolume(false, func(v *volume.Volume) error {
		return private.VolumeOf(v).DiffSnapshots(older, newer, func(change private.Change) error {
			changes = append(changes, toapi.Change(change))
			return ctx.Err()
		})
	})
	if errors.Is(err, errNoTarget) {
		err = fmt.Errorf("%s is not in a gpufs mount, and is not a store; gpufs stats lists the mounts", t.Store)
	}
	return changes, err
}
