package backup

import (
	"cmp"
	"context"
	"errors"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/sys/parallel"
	"github.com/gpufs/gpufs/internal/txn"
)

const (
	// Each of up to maxWorkers copies a chunk of up to maxChunkBytes at a time.
	maxChunkBytes = 16 << 20
	maxWorkers    = 8
	// minBlockWeight is what a tiny block counts as, so that the records of a chunk take bounded memory too.
	minBlockWeight = 1 << 10
)

// item is a block of the source that must be copied, or whose copy must be verified.
type item struct {
	source blocks.Ref
	// inTarget is the target's block with the same payload, staged or live. It has no references if there is none.
	inTarget index.Block
	present  bool // inTarget exists, and so do its bytes
	verified bool // inTarget has been decoded and is intact
	// baseIsLost is set for a delta that cannot be decoded, because a base is intact in neither store.
	baseIsLost bool
}

// position is a block's place in the order of copying, in which bases come before their dependants.
type position struct {
	depth uint8
	id    index.BlockID
}

func (p position) isAfter(other position) bool {
	return p.depth > other.depth || p.depth == other.depth && p.id > other.id
}

// chunk is blocks with neighbouring ids, for one worker.
type chunk struct {
	items  []item
	weight int64

	// The worker's results.
	staged []blocks.Ref
	places []blockstore.Place // pinned
	lost   []index.BlockID    // blocks that are intact in neither store, and may be bases
	counts Counts
}

// targetView says which payloads the target has. It is out of date once the target has committed or cleaned.
type targetView struct {
	copier       *copier
	live, staged *index.BlockTable
	segmentSizes map[uint64]int64
}

func (c *copier) lookAtTarget() targetView {
	return targetView{c, c.target.Index.BlockTable(), c.target.Index.StagedTable(), c.target.Blocks.SegmentSizes()}
}

// itemFor reports whether a block of the source needs any work.
func (t targetView) itemFor(id index.BlockID, b index.Block) (_ item, needed bool, err error) {
	inTarget, err := t.staged.Find(id)
	if err == nil && !txn.SamePayload(inTarget, b) {
		inTarget, err = t.live.Find(id)
	}
	if err != nil {
		return item{}, false, err
	}
	if !txn.SamePayload(inTarget, b) {
		inTarget = index.Block{}
	}
	c := t.copier
	found := item{
		source: blocks.Ref{ID: id, Block: b}, inTarget: inTarget,
		present: inTarget.References > 0 && isPresent(inTarget, t.segmentSizes), baseIsLost: c.hasLostBase(b),
	}
	return found, !found.present || found.baseIsLost || c.Verify || c.basesToVerify.Has(id), nil
}

// stageAll gives the target an intact payload for each block of the source, as far as either store has one.
func (c *copier) stageAll(ctx context.Context) error {
	for depth := uint8(0); ; depth++ {
		if hasDeeper, err := c.stageDepth(ctx, depth); err != nil || !hasDeeper {
			return err
		}
	}
}

// stageDepth stages the blocks of one depth, and reports whether the source has deeper ones.
func (c *copier) stageDepth(ctx context.Context, depth uint8) (hasDeeper bool, err error) {
	target, chunks := c.lookAtTarget(), []*chunk{{}}
	err = c.source.Index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		if b.Depth != depth {
			hasDeeper = hasDeeper || b.Depth > depth
			return nil
		}
		c.doneBytes += int64(b.StoredSize)
		item, needed, err := target.itemFor(id, b)
		if err != nil || !needed {
			return err
		}
		last := chunks[len(chunks)-1]
		last.items = append(last.items, item)
		last.weight += max(int64(b.StoredSize), minBlockWeight)
		switch {
		case last.weight < maxChunkBytes-codec.MaxBlockSize:
		case len(chunks) < maxWorkers:
			chunks = append(chunks, &chunk{})
		default:
			err = c.stage(ctx, chunks, position{depth, id})
			target, chunks = c.lookAtTarget(), []*chunk{{}}
		}
		return err
	})
	if err != nil {
		return false, err
	}
	return hasDeeper, c.stage(ctx, chunks, position{depth, index.LastPossibleBlock})
}

// stage copies chunks in parallel, and commits the staged blocks. They are all that is needed up to a position.
func (c *copier) stage(ctx context.Context, chunks []*chunk, through position) error {
	// This ends before any write, since a write may make the cleaner move the blocks.
	err := parallel.Wait(len(chunks), maxWorkers, func(i int) error { return c.verifyChunk(chunks[i]) })
	copyChunk := func(i int) error { return c.copyChunk(ctx, chunks[i]) }
	if err == nil {
		err = parallel.Wait(len(chunks), maxWorkers, copyChunk)
	}
	if errors.Is(err, errno.NoSpace) {
		// A chunk takes its room twice while it is written, so one at a time may still fit.
		err = parallel.Wait(len(chunks), 1, copyChunk)
	}

	// What was copied is committed even if other chunks have failed, so that the next run need not copy it again.
	commitErr := c.commitChunks(ctx, chunks)
	if err := cmp.Or(err, commitErr); err != nil {
		return err
	}
	if err := c.doneThrough(through); err != nil {
		return err
	}
	return c.Progress.Report(ctx, c.doneBytes, c.source.State().StoredBytes)
}

// commitChunks takes over the results of workers, and commits their blocks even if the context has ended.
func (c *copier) commitChunks(ctx context.Context, chunks []*chunk) error {
	var staged []blocks.Ref
	for _, ch := range chunks {
		for _, place := range ch.places {
			c.pin(place.Segment)
		}
		c.target.Blocks.Unpin(ch.places)
		staged = append(staged, ch.staged...)
		c.add(ch.counts)
		for _, id := range ch.lost {
			c.lostBases.Add(id)
		}
	}
	return c.commitStaged(context.WithoutCancel(ctx), staged)
}

func (c *copier) commitStaged(ctx context.Context, staged []blocks.Ref) error {
	if len(staged) == 0 {
		return nil
	}
	err := c.target.Commit(ctx, func(e *txn.Edit) error {
		// A commit that only drops blocks may leave some that are still to be dropped.
		if staged[0].References > 0 {
			if err := c.noteStagedBy(e); err != nil {
				return err
			}
		}
		return e.Stage(staged)
	})
	c.target.Claims.UpdateReserve()
	c.target.WaitForIndexFile(ctx)
	return err
}
