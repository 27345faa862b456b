package daemon

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
)

func (d *daemon) rotateKey(c volumeCall, _ api.None) (api.Rotation, error) {
	began, err := private.VolumeOf(c.volume).RotateKey()
	return api.Rotation{Began: began}, err
}
