package daemon

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/schedule"
)

func (d *daemon) deleteSnapshots(c volumeCall, args api.DeleteArgs) (result api.Deletion, err error) {
	if len(args.Names) == 0 {
		return result, api.Errorf(api.CodeBadRequest, `the arguments must list at least one snapshot in "names"`)
	}
	var names []string
	listed := map[api.Text]bool{}
	for _, name := range args.Names {
		if !listed[name] {
			listed[name] = true
			names = append(names, string(name))
		}
	}
	result.Names = api.Texts(names)
	if args.DryRun {
		d.server.WriteDirtyPages()
		result.FreedBytes, err = private.VolumeOf(c.volume).FreedByDeleting(names)
		return result, err
	}
	if err := d.checkWritable(); err != nil {
		return result, err
	}
	defer d.watchSnapshots(c.ctx)()
	result.FreedBytes, err = private.VolumeOf(c.volume).DeleteSnapshots(names, c.Progress)
	return result, err
}

func (d *daemon) pruneSnapshots(c volumeCall, args api.PruneArgs) (api.Deletion, error) {
	rule := private.PruneRule{Kind: args.Kind}
	if args.KeepLast != nil {
		rule.KeepLast = *args.KeepLast
	}
	if args.OlderThan > 0 {
		rule.Before = time.Now().Add(-args.OlderThan)
	}
	if args.KeepLast == nil && args.OlderThan == 0 || rule.KeepLast < 0 || args.OlderThan < 0 {
		return api.Deletion{}, api.Errorf(api.CodeBadRequest,
			`the arguments must have "keep_last" or "older_than_nanoseconds", and neither may be negative`)
	}
	if err := schedule.CheckPruneKind(args.Kind); err != nil {
		return api.Deletion{}, api.Errorf(api.CodeBadRequest, "%v", err)
	}
	if args.DryRun {
		d.server.WriteDirtyPages()
	} else if err := d.checkWritable(); err != nil {
		return api.Deletion{}, err
	}
	defer d.watchSnapshots(c.ctx)()
	deletion, err := private.VolumeOf(c.volume).PruneSnapshots(rule, args.DryRun, c.Progress)
	return toapi.Deletion(deletion), err
}

// watchSnapshots returns a function that tells the kernel of every snapshot that has been created or deleted in between. Like
// announceSnapshot, that function first waits for the commit of work that has been cancelled.
func (d *daemon) watchSnapshots(ctx context.Context) (announce func()) {
	v := private.VolumeOf(d.volume)
	before := v.SnapshotNames()
	return func() {
		if ctx.Err() != nil {
			// If the commit fails, the volume reports that by itself.
			_ = d.volume.WithContext(d.ctx).Sync()
		}
		lists := map[string]int{}
		for _, name := range append(before, v.SnapshotNames()...) {
			lists[name]++
		}
		for name, count := range lists {
			if count == 1 {
				d.server.SnapshotChanged(name)
			}
		}
	}
}
