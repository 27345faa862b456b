package heal

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
)

const (
	// pendingDelay lets the reads of one file share a commit.
	pendingDelay = 50 * time.Millisecond
	// maxPending bounds the memory for pending ids. A block that does not fit is noted again by its next read, or found by a scrub.
	maxPending = 1 << 18
)

// Rescue implements blocks.Rescuer.
func (j *Job) Rescue(ctx context.Context, damaged []blocks.Ref) []blocks.Decoded {
	results := make([]blocks.Decoded, len(damaged))
	var withBases []int
	for i, f := range j.fetch(ctx, j.source, damaged) {
		results[i] = blocks.Decoded{Plain: f.plain, Err: f.err}
		if f.err == nil {
			j.NoteDamage(damaged[i].ID)
		} else if damaged[i].Bases != "" && errors.Is(f.err, ErrNotInBackup) {
			withBases = append(withBases, i)
		}
	}
	for _, i := range withBases {
		if plain := j.decodeWithRescuedBases(ctx, damaged[i]); plain != nil {
			results[i] = blocks.Decoded{Plain: plain}
		}
	}
	return results
}

// decodeWithRescuedBases is for a delta that the backup lacks, typically because it is newer than the backup. The damage may be in a
// base that the backup has. It returns nil if it fails.
func (j *Job) decodeWithRescuedBases(ctx context.Context, delta blocks.Ref) []byte {
	table := j.txn.Index.BlockTable()
	var bases []blocks.Ref
	for _, id := range delta.Bases.Blocks() {
		base, err := table.Find(id)
		// Falling depths end the recursion, whatever the index holds.
		if err != nil || base.References == 0 || base.Depth >= delta.Depth {
			return nil
		}
		bases = append(bases, blocks.Ref{ID: id, Block: base})
	}
	plainOf := map[index.BlockID][]byte{}
	for i, base := range j.decode(bases) {
		if j.txn.Blocks.ProvesDamage(base.Err) {
			base = j.Rescue(ctx, bases[i:i+1])[0]
		}
		if base.Err != nil {
			return nil
		}
		plainOf[bases[i].ID] = base.Plain
	}
	return j.txn.Blocks.DecodeAgainst(delta, plainOf)
}

// NoteDamage implements blocks.Rescuer.
func (j *Job) NoteDamage(id index.BlockID) {
	if j.txn.ReadOnly() {
		return
	}
	j.pendingMu.Lock()
	if len(j.pending) < maxPending {
		j.pending[id] = true
	}
	j.pendingMu.Unlock()
	j.task.Load().Wake(pendingDelay)
}

func (j *Job) takePending() []index.BlockID {
	j.pendingMu.Lock()
	defer j.pendingMu.Unlock()
	ids := slices.Sorted(maps.Keys(j.pending))
	j.pending = map[index.BlockID]bool{}
	return ids
}

// HealPending heals the blocks that were noted, and then the rest of each segment that turns out to be lost.
func (j *Job) HealPending(ctx context.Context) {
	ids := j.takePending()
	r := j.newRepair(j.source)
	err := r.healAll(ctx, ids)
	if err == nil && len(r.lostSegments) > 0 && !r.couldNotStore() {
		err = j.healSegments(ctx, r.lostSegments)
	}
	if ctx.Err() == nil {
		j.txn.Report("healing", err)
		return
	}
	// The volume is closing, and Finish stores what has been fetched.
	for _, id := range ids {
		j.NoteDamage(id)
	}
}

// couldNotStore keeps each read in a full or read-only store from fetching a whole lost segment in vain.
func (r *repair) couldNotStore() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(r.failures)), func(err error) bool { return errors.Is(err, ErrReadOnly) })
}

func (j *Job) healSegments(ctx context.Context, lost map[uint64]bool) error {
	segments, err := j.txn.Index.Durable().Segments()
	if err != nil {
		return err
	}
	for _, number := range slices.Sorted(maps.Keys(lost)) {
		var ids []index.BlockID
		err := j.txn.Index.Blocks(segments[number].First, segments[number].Last, func(id index.BlockID, b index.Block) error {
			if b.Segment == number {
				ids = append(ids, id)
			}
			return ctx.Err()
		})
		if err != nil {
			return err
		}
		if err := j.newRepair(j.source).healAll(ctx, ids); err != nil {
			return err
		}
	}
	return nil
}

// isLostSegment takes the error of a block that is no delta, or whose bases are intact.
func isLostSegment(err error) bool { return errors.Is(err, fs.ErrNotExist) }

// Finish stores the pending blocks that have already been fetched. It is for a writer that is closing, and does not use the backup.
func (j *Job) Finish(ctx context.Context) {
	ids := slices.DeleteFunc(j.takePending(), func(id index.BlockID) bool {
		_, found := j.recent.find(id)
		return !found
	})
	j.txn.Report("healing", j.newRepair(nil).healAll(ctx, ids))
}
