package volume

import (
	"context"
	"iter"
	"time"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/private"
)

func (v privateVolume) DedupFor(user private.User, tops []private.Ino, progress jobs.Progress) (jobs.UserOutcome, error) {
	return v.runPass(jobs.Dedup, user, tops, func(ctx context.Context, p *jobs.Pass) error { return v.dedup.RunPass(ctx, p, progress) })
}

func (v privateVolume) RecompressFor(user private.User, tops []private.Ino, progress jobs.Progress) (jobs.UserOutcome, error) {
	return v.runPass(jobs.Recompress, user, tops, func(ctx context.Context, p *jobs.Pass) error {
		return v.recompressor.RunPass(ctx, p, progress)
	})
}

func (v privateVolume) DeltaFor(user private.User, tops []private.Ino, base private.Ino, progress jobs.Progress) (jobs.UserOutcome, error) {
	return v.runPass(jobs.Delta, user, tops, func(ctx context.Context, p *jobs.Pass) error { return v.delta.RunPass(ctx, p, base, progress) })
}

func (v privateVolume) MayList(user private.User, dir private.Ino) bool {
	return v.files.MayList(&user, dir)
}

// ordinaryUser is the claimant of a user's job.
type ordinaryUser struct{}

func (ordinaryUser) MayUseRootRoom() bool { return false }

// runPass is runJob for a user's job.
func (v *Volume) runPass(kind jobs.Kind, user private.User, tops []private.Ino, job func(context.Context, *jobs.Pass) error,
) (jobs.UserOutcome, error) {
	outcome, err := jobs.Run(v.ctx, v.scheduler, kind, func(ctx context.Context) (jobs.UserOutcome, error) {
		defer v.wakeMaintenance()
		p := &jobs.Pass{Txn: v.txn, FS: v.files, Tops: tops, User: &user}
		err := job(context.WithValue(ctx, private.ClaimantKey{}, ordinaryUser{}), p)
		return jobs.UserOutcome{Outcome: p.Outcome, Held: p.Held}, err
	})
	return outcome, publicError(err)
}

func (v privateVolume) SnapshotTimes() iter.Seq2[string, time.Time] {
	return func(yield func(string, time.Time) bool) {
		for _, s := range v.txn.State().Snapshots {
			if !yield(s.Name, s.Time) {
				return
			}
		}
	}
}
