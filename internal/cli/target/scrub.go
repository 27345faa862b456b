package target

import (
	"context"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// Scrub reads every stored block. It changes nothing in a store that is not mounted.
func (t Target) Scrub(ctx context.Context, progress func(done, total int64) error) (report api.ScrubReport, err error) {
	if t.Daemon != nil {
		report, _, err = Do(ctx, t.Daemon, api.Scrub, api.ScrubArgs{}, progress)
		return report, err
	}
	err = t.WithVolume(false, func(v *volume.Volume) error {
		found, err := private.VolumeOf(v.WithContext(ctx)).Scrub(progress)
		report = toapi.ScrubReport(found)
		return err
	})
	return report, err
}
