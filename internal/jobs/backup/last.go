package backup

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/txn"
)

// lastBackupSetting belongs to the source of a copy.
var lastBackupSetting = index.LocalSetting("last-backup")

// Last remembers when a volume's last good backup began. The zero value is ready, and it is safe for concurrent use.
type Last struct {
	// unstored is the time in Unix seconds, for a store that cannot record it.
	unstored atomic.Int64
}

// Record stores the time. If the store lacks the feature `retention` or cannot be written, only this process remembers it.
func (l *Last) Record(ctx context.Context, m *txn.Manager, at time.Time) error {
	if !m.Features().Has(features.Retention) || m.CheckWritable() != nil {
		l.unstored.Store(at.Unix())
		return nil
	}
	l.unstored.Store(0)
	// This needs no claim: the reserve always has room for a commit that is this small.
	return m.Commit(ctx, func(e *txn.Edit) error {
		e.SetSetting(lastBackupSetting, strconv.FormatInt(at.Unix(), 10))
		return nil
	})
}

// Time returns the zero time if no backup is recorded, or if the record cannot be read.
func (l *Last) Time(m *txn.Manager) time.Time {
	if seconds := l.unstored.Load(); seconds != 0 {
		return time.Unix(seconds, 0)
	}
	text, _ := m.Index.Setting(lastBackupSetting)
	seconds, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return time.Time{}
	}
	return time.Unix(seconds, 0)
}
