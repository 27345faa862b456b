package recompress

import (
	"context"
	"slices"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// A user's job may replace only the payloads of blocks that are that user's alone. Nothing records who has a block, so the job
// names the slots in which it has seen the block, and the commit checks that they still account for all its references. A clone,
// a chown or a snapshot that comes between the two therefore makes the commit skip the block.

const (
	// maxSlots bounds the work that a commit does for one block. A block with more references is left alone.
	maxSlots     = 32
	bytesPerSlot = 64
)

// owner is the part of a Rewriter that works for a user.
type owner struct {
	uid uint32
	// shared has the slots of the blocks with several references, as far as those are in the user's trees. It never changes.
	shared map[index.BlockID][]txn.Slot
	early  *txn.OwnerCheck
	// held has the blocks that were left alone. The Rewriter's mutex guards it.
	held      bitset.Set[index.BlockID]
	heldCount int64
}

// RewriteFor is Rewrite for a pass. If that has a user, the Rewriter changes only what is that user's alone.
func (j *Job) RewriteFor(ctx context.Context, p *jobs.Pass, work func(*Rewriter) error) error {
	if p.User == nil {
		return j.Rewrite(ctx, work)
	}
	o := &owner{uid: p.User.UID, shared: map[index.BlockID][]txn.Slot{}, held: bitset.Set[index.BlockID]{}}
	defer func() { p.Held = o.heldCount }()
	room := j.txn.Blocks.Memory.Budget / 32 / bytesPerSlot
	err := p.EachFile(func(file vfs.Attr) error {
		return j.files.EachBlock(file.Ino, func(number int64, b blocks.Ref) error {
			slots, here := o.shared[b.ID], txn.Slot{Ino: file.Ino.InIndex(), Number: number}
			// Room for all of a block's slots is taken with the first, since some of them would be of no use.
			if slots == nil && b.References > 1 && b.References <= maxSlots && room > 0 {
				room -= int(b.References)
				slots = make([]txn.Slot, 0, b.References)
			}
			if len(slots) < cap(slots) && !slices.Contains(slots, here) {
				o.shared[b.ID] = append(slots, here)
			}
			return ctx.Err()
		})
	})
	if err != nil {
		return err
	}
	return (&Rewriter{job: j, owner: o}).run(ctx, work)
}

func (o *owner) slotsOf(id index.BlockID, file vfs.Ino, number int64) []txn.Slot {
	if slots, isShared := o.shared[id]; isShared {
		return slots
	}
	return []txn.Slot{{Ino: file.InIndex(), Number: number}}
}

func (o *owner) noteHeld(id index.BlockID) {
	if o.held.Add(id) {
		o.heldCount++
	}
}

// MayReplace reports whether a commit is likely to accept a new payload for a block, which is at a number in a file. Only one
// goroutine at a time may call it.
func (w *Rewriter) MayReplace(b blocks.Ref, file vfs.Ino, number int64) (bool, error) {
	o := w.owner
	if o == nil {
		return true, nil
	}
	alone, err := o.early.HasAlone(b.ID, b.References, o.slotsOf(b.ID, file, number))
	if !alone {
		w.mu.Lock()
		defer w.mu.Unlock()
		o.noteHeld(b.ID)
	}
	return alone, err
}

// replaceOwn replaces a payload if the block is the user's alone. It needs the mutex.
func (w *Rewriter) replaceOwn(e *txn.Edit, check *txn.OwnerCheck, b stagedBlock) (changed bool, err error) {
	current, err := e.Block(b.id)
	if err != nil || current.References == 0 {
		return false, err
	}
	slots := w.owner.slotsOf(b.id, b.file, b.number)
	if alone, err := check.HasAlone(b.id, current.References, slots); err != nil || !alone {
		w.owner.noteHeld(b.id)
		return false, err
	}
	for _, s := range slots {
		w.toRecount[vfs.Ino(s.Ino)] = true
	}
	references, err := e.ReplacePayload(b.id, b.record)
	return references > 0, err
}

// Yield lets the jobs that are waiting run first, if this is a user's job that has had its turn. Nothing may be staged.
func (w *Rewriter) Yield(ctx context.Context) error {
	if w.owner == nil || w.job.waiting.Load() == 0 || time.Since(w.began) < w.job.Turn {
		return nil
	}
	if err := w.recount(ctx); err != nil {
		return err
	}
	w.unlock()
	return w.begin(ctx)
}
