package snapshots

import (
	"context"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/txn"
)

// Delete is DeleteSet for one snapshot.
func (j *Job) Delete(ctx context.Context, name string, progress jobs.Progress) (o jobs.Outcome, err error) {
	if err := j.txn.CheckWritable(); err != nil {
		return o, j.txn.Explain(err)
	}
	state := j.txn.State()
	s, err := state.Snapshots.Find(name)
	if err != nil {
		return o, err
	}
	freed, err := j.DeleteSet(ctx, txn.Snapshots{s}, progress)
	return jobs.Outcome{StoredBefore: state.StoredBytes, StoredAfter: max(state.StoredBytes-freed, 0)}, err
}

// DeleteSet removes some snapshots in one commit, and then frees what only they held. They may be in any order, and it skips
// those that are deleted already. It returns the stored bytes that it has freed, also after an error. It works on a full disk.
func (j *Job) DeleteSet(ctx context.Context, doomed txn.Snapshots, progress jobs.Progress) (freed int64, err error) {
	if err := j.txn.CheckWritable(); err != nil {
		return 0, j.txn.Explain(err)
	}
	if err := j.sweeping.Lock(ctx); err != nil {
		return 0, err
	}
	defer j.sweeping.Unlock()
	earlierSweepIsUnfinished := j.txn.State().Sweeping
	unheld, err := j.removeFromList(ctx, doomed)
	if err != nil || len(unheld) == 0 {
		return 0, err
	}
	if earlierSweepIsUnfinished {
		return j.sweep(ctx, j.txn.Index.Durable().History, progress)
	}
	return j.sweep(ctx, func(each func(index.Version) error) error { return j.txn.Index.Durable().HistoryOf(unheld, each) }, progress)
}

// removeFromList returns the versions that have lost their last snapshot.
func (j *Job) removeFromList(ctx context.Context, doomed txn.Snapshots) (unheld []index.Lifetimes, err error) {
	if err := j.listing.Lock(ctx); err != nil {
		return nil, err
	}
	defer j.listing.Unlock()
	unheld = j.txn.State().Snapshots.HeldOnlyBy(doomed)
	if len(unheld) == 0 {
		return nil, nil
	}
	return unheld, j.txn.Commit(ctx, func(e *txn.Edit) error {
		e.DeleteSnapshots(doomed)
		return nil
	})
}

// resumeSweep finishes a deletion that was cut short, unless another is in progress, which does that itself.
func (j *Job) resumeSweep(ctx context.Context) error {
	if !j.sweeping.TryLock() {
		return nil
	}
	defer j.sweeping.Unlock()
	if !j.txn.State().Sweeping {
		return nil
	}
	_, err := j.sweep(ctx, j.txn.Index.Durable().History, nil)
	return err
}

// sweep drops the versions of records that no snapshot has. candidates must list at least all of those.
func (j *Job) sweep(ctx context.Context, candidates func(each func(index.Version) error) error, progress jobs.Progress) (freed int64, err error) {
	steps := steps{job: j, progress: progress}
	err = candidates(func(old index.Version) error {
		// A snapshot that is made meanwhile gains history too, so the list is read after the record.
		if len(j.txn.State().Snapshots.Holding(old)) > 0 {
			return steps.skip(ctx)
		}
		return steps.add(ctx, old.Record, old.Size(), func(e *txn.Edit) error {
			bytes, err := e.DropVersion(old)
			freed += bytes
			return err
		})
	})
	if err == nil {
		err = steps.finish(ctx, (*txn.Edit).EndSweep)
	}
	return freed, err
}
