package treecopy

import (
	"context"
	"slices"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/quotas"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
)

// A quota belongs to a directory's inode. If a restore takes the directory away, a later one brings back only a clone of it, which
// has no quota.

// quotasAtRisk returns the quotas of the directories within the path, if the restore takes any directory away.
func (r *Restore) quotasAtRisk(ctx context.Context) []quotas.Named {
	if !r.plan.losesDirectory {
		return nil
	}
	// The store may have no quotas, or the daemon may be out of reach from a container. Neither should stop a restore.
	all, _ := quotas.List(ctx, r.Mountpoint, keysource.Source{})
	return slices.DeleteFunc(all, func(q quotas.Named) bool {
		return q.Kind != api.DirectoryQuota || !mounttable.Within(r.to.path(string(q.Path)), r.Path)
	})
}

// endedQuotas returns those of the quotas whose directories are no longer at their paths.
func (r *Restore) endedQuotas(atRisk []quotas.Named) []quotas.Named {
	return slices.DeleteFunc(atRisk, func(q quotas.Named) bool {
		stat, err := r.to.stat(string(q.Path))
		return err == nil && stat.Ino == q.ID
	})
}
