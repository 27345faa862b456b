package daemon

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
)

func (d *daemon) measureHeld(c volumeCall, args api.HeldArgs) (api.Held, error) {
	bytes, names, err := private.VolumeOf(c.volume).HeldForTree(string(args.Path), private.Ino(args.Inode))
	return api.Held{StoredBytes: bytes, Snapshots: api.Texts(names)}, err
}
