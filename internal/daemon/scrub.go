package daemon

import (
	"errors"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
)

// startScrubs follows each opening of the volume. The volume runs the scrubs itself, so they delay no restore or restart.
func (d *daemon) startScrubs() {
	private.VolumeOf(d.volume).StartScrubs(d.config.Options.Scrub, d.isMountedReadOnly)
}

func (d *daemon) scrub(c volumeCall, args api.ScrubArgs) (api.ScrubReport, error) {
	if args.From != "" && !c.SharesView {
		// The daemon would open that path with its own rights, or that bucket with its own credentials.
		return api.ScrubReport{}, errors.New("a backup can be named only from the daemon's own mount namespace; run this where the store was mounted")
	}
	from, err := d.backupForScrub(args)
	if err != nil {
		return api.ScrubReport{}, err
	}
	report, err := private.VolumeOf(c.volume).ScrubFrom(from, c.Progress)
	return toapi.ScrubReport(report), err
}
