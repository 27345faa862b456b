package daemon

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
)

func (d *daemon) diffSnapshots(c volumeCall, args api.DiffArgs) (api.ChangeList, error) {
	if args.Old == "" {
		return api.ChangeList{}, api.Errorf(api.CodeBadRequest, `the command needs the name of a snapshot in "old"`)
	}
	if args.New == "" {
		d.server.WriteDirtyPages()
	}
	const bytesPerChange, maxPartBytes = 64, 64 << 10
	var part api.ChangeList
	partBytes := 0
	err := private.VolumeOf(c.volume).DiffSnapshots(string(args.Old), string(args.New), func(change private.Change) error {
		part.Changes = append(part.Changes, toapi.Change(change))
		partBytes += bytesPerChange + len(change.Path) + len(change.From)
		if partBytes < maxPartBytes {
			return nil
		}
		full := part
		part, partBytes = api.ChangeList{}, 0
		return control.SendPart(c.Call, full)
	})
	if err != nil {
		// A comparison that was cancelled may still be using part.
		return api.ChangeList{}, err
	}
	return part, nil
}
