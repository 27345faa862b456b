package volume

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/heal"
	"github.com/gpufs/gpufs/internal/jobs/scrub"
)

func (v privateVolume) Scrub(progress jobs.Progress) (scrub.Report, error) {
	return v.ScrubFrom(nil, progress)
}

func (v privateVolume) ScrubFrom(from *heal.Backup, progress jobs.Progress) (scrub.Report, error) {
	report, err := jobs.Run(v.ctx, v.scheduler, jobs.Scrub, func(ctx context.Context) (scrub.Report, error) {
		source := heal.NewSource(from)
		defer source.Close()
		return v.scrubber.Run(ctx, source, progress)
	})
	return report, publicError(err)
}

func (v privateVolume) StartScrubs(interval time.Duration, isFrozen func() bool) {
	v.healer.PauseWhile(isFrozen)
	v.scrubber.Start(v.scheduler, interval)
}

func (v privateVolume) ScrubStatus() scrub.Status { return v.scrubber.Status() }
