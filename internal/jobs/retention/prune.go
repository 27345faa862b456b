package retention

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/schedule"
	"github.com/gpufs/gpufs/internal/txn"
)

// PruneRule selects the snapshots that prune deletes.
type PruneRule struct {
	// KeepLast is how many of the newest snapshots stay, whatever their age.
	KeepLast int
	// Before, unless it is zero, also keeps the snapshots that were taken at that time or later.
	Before time.Time
	// Kind is one of schedule.PruneKinds. It may be empty if the volume has snapshots of only one kind.
	Kind string
}

// Prune deletes the snapshots that a rule selects. With dryRun it only says what they would free.
func (j *Job) Prune(ctx context.Context, rule PruneRule, dryRun bool, progress jobs.Progress) (d Deletion, err error) {
	doomed, err := rule.selectFrom(j.txn.State().Snapshots)
	if err != nil || len(doomed) == 0 {
		return d, err
	}
	if dryRun {
		// A volume that has failed is described as of its last commit.
		_ = j.txn.Sync(ctx)
		return j.wouldDelete(ctx, doomed)
	}
	d.Names = Names(doomed)
	d.FreedBytes, err = j.snapshots.DeleteSet(ctx, doomed, progress)
	return d, err
}

func (r PruneRule) selectFrom(all txn.Snapshots) (txn.Snapshots, error) {
	if r.Kind == "" {
		if err := checkOneKind(all); err != nil {
			return nil, err
		}
	}
	isOtherKind := func(s *txn.Snapshot) bool {
		return r.Kind != "" && r.Kind != schedule.AllKinds && r.Kind != s.Kind.String()
	}
	list := slices.DeleteFunc(slices.Clone(all), isOtherKind)
	isYoung := func(s *txn.Snapshot) bool { return !r.Before.IsZero() && !s.Time.Before(r.Before) }
	return slices.DeleteFunc(list[:max(len(list)-r.KeepLast, 0)], isYoung), nil
}

// checkOneKind keeps a user who is thinking of one kind of snapshots from losing those of another.
func checkOneKind(all txn.Snapshots) error {
	var counts, flags []string
	for _, kind := range []index.SnapshotKind{index.Manual, index.Scheduled, index.KeptCopy} {
		if count := len(ofKind(all, kind)); count > 0 {
			counts, flags = append(counts, fmt.Sprint(count, " ", kind)), append(flags, "--kind "+kind.String())
		}
	}
	if len(counts) < 2 {
		return nil
	}
	return fmt.Errorf("nothing is deleted, because the snapshots are of several kinds (%s); add %s or --kind %s",
		strings.Join(counts, ", "), strings.Join(flags, ", "), schedule.AllKinds)
}
