package volume

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/retention"
)

func (v privateVolume) Schedule() retention.Status { return v.retention.Status() }

func (v privateVolume) ScheduleIsDue(now time.Time) bool { return v.retention.IsDue(now) }

func (v privateVolume) ScheduleMayTake(now time.Time) bool { return v.retention.MayTake(now) }

func (v privateVolume) SnapshotNames() []string { return retention.Names(v.txn.State().Snapshots) }

func (v privateVolume) ChangeSchedule(change string) error {
	return publicError(v.scheduler.DoUninterrupted(v.ctx, func() error { return v.retention.Change(v.ctx, change) }))
}

func (v privateVolume) PreviewSchedule(change string, now time.Time) (retention.Outcome, error) {
	outcome, err := jobs.Run(v.ctx, v.scheduler, jobs.Measure, func(ctx context.Context) (retention.Outcome, error) {
		return v.retention.Preview(ctx, change, now)
	})
	return outcome, publicError(err)
}

func (v privateVolume) RunSchedule(now time.Time) (retention.Outcome, error) {
	outcome, err := jobs.Run(v.ctx, v.scheduler, jobs.Snapshot, func(ctx context.Context) (retention.Outcome, error) {
		return v.retention.Run(ctx, now)
	})
	return outcome, publicError(err)
}

func (v privateVolume) PruneSnapshots(rule retention.PruneRule, dryRun bool, progress jobs.Progress) (retention.Deletion, error) {
	kind := jobs.Snapshot
	if dryRun {
		kind = jobs.Measure
	}
	deletion, err := jobs.Run(v.ctx, v.scheduler, kind, func(ctx context.Context) (retention.Deletion, error) {
		return v.retention.Prune(ctx, rule, dryRun, progress)
	})
	return deletion, publicError(err)
}
