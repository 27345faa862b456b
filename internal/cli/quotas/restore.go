package quotas

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
)

// WatchRestore returns a function to call after the restore of a whole snapshot. That function warns of directories whose limits
// have changed. A limit belongs to an inode, and a restore can give a path another inode.
func WatchRestore(ctx context.Context, t target.Target) (warn func()) {
	// The list fails for a store without quotas, and the restore itself reports a daemon that does not answer.
	before, err := directoryQuotas(ctx, t)
	if err != nil {
		return func() {}
	}
	return func() {
		// The restore has replaced the daemon.
		var after []api.Quota
		restored, err := target.Find(t.Path)
		if err == nil {
			after, err = directoryQuotas(ctx, restored)
		}
		if err != nil {
			human.Tell(os.Stderr, "warning: cannot tell whether the restore has changed a directory's quota: "+err.Error())
			return
		}
		wasLimited, isLimited, hasLimit := ids(before), ids(after), map[api.Text]bool{}
		for _, q := range after {
			hasLimit[q.Path] = true
			if !wasLimited[q.ID] {
				human.Tell(os.Stderr, "warning: "+filepath.Join(t.Mountpoint(), string(q.Path))+
					" is back with the quota that it had when it was deleted; gpufs quota list shows it")
			}
		}
		for _, q := range before {
			if isLimited[q.ID] || hasLimit[q.Path] {
				continue
			}
			path := filepath.Join(t.Mountpoint(), string(q.Path))
			if info, err := os.Lstat(path); err == nil && info.IsDir() {
				human.Tell(os.Stderr, "warning: "+path+" is now an earlier directory of that name, and has no quota; gpufs quota set gives it one")
			}
		}
	}
}

func directoryQuotas(ctx context.Context, t target.Target) ([]api.Quota, error) {
	if err := t.CheckMountedWritable(); err != nil {
		return nil, err
	}
	list, _, err := target.Do(ctx, t.Daemon, api.ListQuotas, api.None{}, nil)
	return slices.DeleteFunc(list.Quotas, func(q api.Quota) bool { return q.Kind != api.DirectoryQuota }), err
}

func ids(quotas []api.Quota) map[uint64]bool {
	found := map[uint64]bool{}
	for _, q := range quotas {
		found[q.ID] = true
	}
	return found
}
