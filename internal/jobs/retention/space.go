package retention

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/schedule"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/txn"
)

// missingSpace returns how far the free space is below min_free, and min_free itself. Dead space counts as free, since the
// cleaner gives it back before any change is refused. Otherwise snapshots would go for space that has been freed already.
func (j *Job) missingSpace(s schedule.Schedule) (missing, minFree int64, err error) {
	if !s.WatchesSpace() {
		return 0, 0, nil
	}
	usage, err := j.txn.Usage()
	segmentBytes, _ := j.txn.Blocks.SegmentUsage()
	dead := max(segmentBytes-j.txn.State().StoredBytes, 0)
	minFree = s.MinFree(usage.DiskBytes + usage.FreeBytes)
	return minFree - usage.FreeBytes - dead, minFree, err
}

// dropForSpace is the last step of Run.
func (j *Job) dropForSpace(ctx context.Context, s schedule.Schedule, now time.Time, d *Deletion) error {
	if missing, _, err := j.missingSpace(s); err != nil || missing <= 0 {
		return err
	}
	// What has been deleted already goes first, and so does the room that is claimed for uncommitted changes.
	if err := j.snapshots.Resume(ctx); err != nil {
		return err
	}
	if err := j.txn.Claims.MakeRoom(ctx); err != nil {
		return j.txn.Explain(err)
	}
	doomed, suffices, err := j.enoughForSpace(ctx, s, ofKind(j.txn.State().Snapshots, index.Scheduled), nil)
	if !suffices {
		j.mu.Lock()
		j.spaceRetryAt = now.Add(retryDelay)
		j.mu.Unlock()
	}
	if err != nil || len(doomed) == 0 {
		return err
	}
	freedBefore := d.FreedBytes
	if err := j.delete(ctx, doomed, d); err != nil {
		return err
	}
	j.txn.Logger().Warn("free space fell below min_free, so the oldest scheduled snapshots were deleted",
		"count", len(doomed), "through", doomed[len(doomed)-1].Name, "freed", human.Bytes(d.FreedBytes-freedBefore))
	return j.txn.Explain(j.txn.Claims.MakeRoom(ctx))
}

// noteShortage records whether a run has left min_free unmet, with no snapshot worth deleting. It logs when that begins and ends.
func (j *Job) noteShortage(s schedule.Schedule, now time.Time) {
	missing, minFree, err := j.missingSpace(s)
	if err != nil {
		// The run has met and reported this error too.
		return
	}
	j.mu.Lock()
	var shortage error
	if missing > 0 && now.Before(j.spaceRetryAt) {
		shortage = fmt.Errorf("min_free asks for %s, but only %s is free, and deleting older scheduled snapshots cannot restore it; "+
			"delete files or other snapshots, or lower min_free", human.Bytes(minFree), human.Bytes(minFree-missing))
	}
	wasShort := j.shortage != nil
	j.shortage = shortage
	j.mu.Unlock()
	switch {
	case shortage != nil && !wasShort:
		j.txn.Logger().Warn(shortage.Error())
	case missing <= 0 && wasShort:
		j.txn.Logger().Info("min_free is met again")
	}
}

// enoughForSpace adds to the snapshots that are doomed already the fewest of the oldest others that restore min_free. It never
// adds the newest. If min_free cannot be reached, it adds only as many as free anything, and none if they all free next to
// nothing: the history must not be lost because the live files fill the disk.
func (j *Job) enoughForSpace(ctx context.Context, s schedule.Schedule, scheduled, doomed txn.Snapshots) (_ txn.Snapshots, suffices bool, err error) {
	missing, minFree, err := j.missingSpace(s)
	if err != nil || missing <= 0 {
		return doomed, true, err
	}
	isDoomed := map[*txn.Snapshot]bool{}
	for _, snapshot := range doomed {
		isDoomed[snapshot] = true
	}
	candidates := slices.Clone(scheduled[:max(len(scheduled)-1, 0)])
	candidates = slices.DeleteFunc(candidates, func(s *txn.Snapshot) bool { return isDoomed[s] })
	withOldest := func(count int) txn.Snapshots { return slices.Concat(doomed, candidates[:count]) }

	most, err := j.snapshots.WouldFree(ctx, withOldest(len(candidates)))
	if err != nil || most < min(missing, minFree/100) {
		return doomed, false, err
	}
	// A longer run of snapshots never frees less, so a binary search finds the shortest.
	low, high := 0, len(candidates)
	for low < high {
		middle := (low + high) / 2
		freed, err := j.snapshots.WouldFree(ctx, withOldest(middle))
		switch {
		case err != nil:
			return doomed, false, err
		case freed >= min(missing, most):
			high = middle
		default:
			low = middle + 1
		}
	}
	return withOldest(low), most >= missing, nil
}
