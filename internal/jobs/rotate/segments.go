package rotate

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/txn"
)

// maxSegmentsPerStep bounds a step that consists of dead or tiny segments.
const maxSegmentsPerStep = 256

// oldSegments lists the segments up to a number. The deadest come first, since they give a full disk room for the others.
func (j *Job) oldSegments(last uint64) ([]txn.SegmentInfo, error) {
	all, err := j.txn.ListSegments()
	if err != nil {
		return nil, err
	}
	old := slices.DeleteFunc(all, func(s txn.SegmentInfo) bool { return s.Number > last })
	liveTenths := func(s txn.SegmentInfo) int64 { return (10*s.LiveBytes + s.Size - 1) / max(s.Size, 1) }
	slices.SortFunc(old, func(a, b txn.SegmentInfo) int {
		return cmp.Or(cmp.Compare(liveTenths(a), liveTenths(b)), cmp.Compare(a.Number, b.Number))
	})
	remaining := liveBytesOf(old)
	j.update(func(s *state) { s.remaining = remaining })
	return old, nil
}

func liveBytesOf(segments []txn.SegmentInfo) (bytes int64) {
	for _, s := range segments {
		bytes += s.LiveBytes
	}
	return bytes
}

// emptySegments empties and removes the segments up to a number. If some must stay for now, it says what they wait for.
func (j *Job) emptySegments(ctx context.Context, last uint64) (pause, error) {
	for before := math.MaxInt; ; {
		old, err := j.oldSegments(last)
		switch {
		case err != nil || len(old) == 0:
			return pause{}, err
		case len(old) < before:
			before = len(old)
		case slices.ContainsFunc(old, func(s txn.SegmentInfo) bool { return j.cleaner.IsHeld(s.Number) }):
			return pause{"a running copy, which still needs some of the old segments", retryBusy}, nil
		default:
			return pause{"reads and writes that are using the old segments", retryBusy}, nil
		}
		// A segment with uncommitted payloads cannot be emptied.
		if err := j.txn.Sync(ctx); err != nil {
			return pause{}, err
		}
		if old, err = j.oldSegments(last); err != nil {
			return pause{}, err
		}
		old = slices.DeleteFunc(old, func(s txn.SegmentInfo) bool { return j.cleaner.IsHeld(s.Number) })
		if err := j.emptyEach(ctx, old); err != nil {
			_, _ = j.oldSegments(last) // only corrects the status
			return pause{}, err
		}
	}
}

// emptyEach takes one step after another. It goes on after a payload that cannot be read, so that only damage stays under the old key.
func (j *Job) emptyEach(ctx context.Context, old []txn.SegmentInfo) (damage error) {
	for len(old) > 0 {
		step, err := j.nextStep(ctx, old)
		if err == nil {
			err = j.cleaner.Empty(ctx, step)
		}
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case j.txn.Failure() != nil:
			return j.txn.Failure()
		case blockstore.IsFull(err) || err != nil && !isDamage(err):
			return err
		}
		damage, old = cmp.Or(damage, err), old[len(step):]
		j.update(func(s *state) { s.remaining -= liveBytesOf(step) })
		j.txn.WaitForIndexFile(ctx)
	}
	return damage
}

// nextStep returns the first of the segments, with about enough live bytes to fill a new one.
//
// On a full disk, the copies go into the reserve, and the emptied segment refills it. But each round wastes a little, so it fails
// before the cleaner would lack the room to give dead space back.
func (j *Job) nextStep(ctx context.Context, old []txn.SegmentInfo) ([]txn.SegmentInfo, error) {
	_, fullSegment := j.txn.Blocks.SegmentUsage()
	const tolerableShortage = 256 << 10
	if old[0].LiveBytes > 0 && j.txn.Claims.IsReserveShort(tolerableShortage) {
		// The rotation's own commits have lengthened the journal, and its copies have left dead space.
		j.cleaner.MakeRoom(ctx)
		if j.txn.Claims.IsReserveShort(tolerableShortage) {
			return nil, syscall.ENOSPC
		}
	}
	count, bytes := 1, old[0].LiveBytes
	for count < min(len(old), maxSegmentsPerStep) && bytes+old[count].LiveBytes <= fullSegment && (bytes > 0) == (old[count].LiveBytes > 0) {
		bytes += old[count].LiveBytes
		count++
	}
	return old[:count], nil
}

// checkNoBlockIsOlder is the last guard against dropping a key that a block needs. It does not trust the record of the rotation.
func (j *Job) checkNoBlockIsOlder(ctx context.Context, r record) error {
	var stray blocks.Ref
	err := j.txn.Index.Durable().Blocks(1, j.txn.State().LastBlock, func(id index.BlockID, b index.Block) error {
		if b.Seal.Generation < uint32(r.generation) {
			stray = blocks.Ref{ID: id, Block: b}
			return index.ErrStop
		}
		return ctx.Err()
	})
	if err != nil || stray.ID == 0 {
		return err
	}
	if _, exists := j.txn.Blocks.SegmentSizes()[stray.Segment]; !exists {
		err := fmt.Errorf("segment %x is missing: %w", stray.Segment, fs.ErrNotExist)
		j.txn.Blocks.NoteDamage(stray, err)
		return err
	}
	// The next attempt makes a new record, which covers every segment that exists by then.
	j.update(func(s *state) { s.record = record{} })
	return fmt.Errorf("segment %x still has a block under an older key", stray.Segment)
}
