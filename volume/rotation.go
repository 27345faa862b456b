package volume

import (
	"context"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/private"
)

func (v privateVolume) RotateKey() (bool, error) {
	return jobs.Run(v.ctx, v.scheduler, jobs.Rotate, func(ctx context.Context) (bool, error) {
		// Begin may have interrupted the task, so it is woken after a failure too.
		defer v.rotating.Wake(0)
		return v.rotation.Begin(ctx)
	})
}

func (v privateVolume) KeyStatus() private.KeyStatus { return v.rotation.Status() }

func (l *layers) rotate(ctx context.Context) {
	if again := l.rotation.Run(ctx); again > 0 {
		l.rotating.Wake(again)
	}
}
