package daemon

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
)

// startScrubs follows each opening of the volume. The volume runs the scrubs itself, so they delay no restore or restart.
func (d *daemon) startScrubs() {
	private.VolumeOf(d.volume).StartScrubs(d.config.Options.Scrub, d.isMountedReadOnly)
}

func (d *daemon) scrub(c volumeCall, args api.ScrubArgs) (api.ScrubReport, error) {
	from, err := d.backupForScrub(args)
	if err != nil {
		return api.ScrubReport{}, err
	}
	report, err := private.VolumeOf(c.volume).ScrubFrom(from, c.Progress)
	return toapi.ScrubReport(report), err
}
