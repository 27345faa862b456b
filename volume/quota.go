package volume

import (
	"context"
	"errors"

	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/vfs"
)

func (v privateVolume) SetQuota(key quota.Key, change quota.Change) error {
	return publicError(v.scheduler.Do(v.ctx, jobs.Quota, func(ctx context.Context) error {
		return v.txn.Explain(v.files.SetQuota(ctx, key, change))
	}))
}

func (v privateVolume) Quota(key quota.Key) (quota.Status, error) {
	status, err := v.files.Quota(key)
	return status, publicError(err)
}

func (v privateVolume) ListQuotas() ([]quota.Status, error) { return v.files.ListQuotas() }

func (v privateVolume) QuotasOver(ino vfs.Ino) ([]quota.Status, error) {
	all, err := v.files.QuotasOver(ino)
	return all, publicError(err)
}

func (v privateVolume) DirectoryPaths(dirs []vfs.Ino) (map[vfs.Ino]string, error) {
	paths, err := v.files.DirectoryPaths(dirs)
	return paths, publicError(err)
}

// finishQuotaWork is a task of its own, since it can take long. It follows a crash, a restore, or a command that was cut short.
func (l *layers) finishQuotaWork(ctx context.Context) {
	// On a full disk, the commit that makes room leads to another try.
	if err := l.files.FinishQuotaWork(ctx); !errors.Is(err, errno.NoSpace) && !errors.Is(err, errno.ReadOnly) {
		l.txn.Report("counting the files of quotas", err)
	}
}

func (l *layers) resumeQuotaWork() {
	if l.files.HasQuotaWork() {
		l.counting.Wake(0)
	}
}
