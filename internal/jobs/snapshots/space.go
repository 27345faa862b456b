package snapshots

import (
	"context"
	"errors"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/txn"
)

// WouldFree returns the stored bytes that DeleteSet would free, as of the last commit. That is more than the sum of the
// snapshots' own bytes if they share data that nothing else has.
func (j *Job) WouldFree(ctx context.Context, doomed txn.Snapshots) (bytes int64, err error) {
	view, err := j.txn.Index.View()
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, view.Close()) }()
	all, err := txn.ReadSnapshots(view.Reader)
	if err != nil {
		return 0, err
	}
	var released index.Tally
	err = view.HistoryOf(all.HeldOnlyBy(doomed), func(v index.Version) error {
		ids, err := v.Blocks()
		released.Add(ids...)
		return errors.Join(err, ctx.Err())
	})
	if err != nil {
		return 0, err
	}
	return freedBy(&released, view.BlockTable())
}

// freedBy returns the stored bytes that releasing some references would free. A block is freed if those, and the references of
// the deltas that they free, are all that it has.
func freedBy(released *index.Tally, table *index.BlockTable) (bytes int64, err error) {
	if err := released.AddBasesOfFreed(table); err != nil {
		return 0, err
	}
	err = released.Each(func(id index.BlockID, references uint64) error {
		b, err := table.Find(id)
		if b.References == references {
			bytes += int64(b.StoredSize)
		}
		return err
	})
	return bytes, err
}
