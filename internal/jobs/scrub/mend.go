package scrub

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/jobs/heal"
)

var errFrozen = errors.New("the mount is read-only; run mount -o remount,rw on it, and scrub again")

// damage is a block whose stored bytes are wrong or missing.
type damage struct {
	blocks.Ref
	cause error
}

func refsOf(damaged []damage) []blocks.Ref {
	refs := make([]blocks.Ref, len(damaged))
	for i, d := range damaged {
		refs[i] = d.Ref
	}
	return refs
}

// checkBatch reads some blocks, mends those that it can, and returns those that stay damaged. A block counts as healed only
// once its new bytes have been read back.
func (s *scrub) checkBatch(ctx context.Context, batch []blocks.Ref) ([]damage, error) {
	damaged, err := s.verify(ctx, batch)
	s.readBytes.Add(storedBytes(batch))
	for _, mend := range []func(context.Context, []blocks.Ref) error{s.rescue, s.heal} {
		if err != nil || len(damaged) == 0 {
			break
		}
		refs := refsOf(damaged)
		if err := mend(ctx, refs); err != nil {
			return nil, err
		}
		if damaged, err = s.verify(ctx, refs); err == nil {
			s.countHealed(len(refs) - len(damaged))
		}
	}
	return damaged, err
}

func (s *scrub) countHealed(count int) {
	s.HealedBlocks += int64(count)
	s.healedCount.Add(int64(count))
}

// verify returns the blocks that are proven to be damaged. Any other failure is an error.
func (s *scrub) verify(ctx context.Context, refs []blocks.Ref) (damaged []damage, err error) {
	for i, err := range s.txn.Blocks.Verify(refs, &s.buffer) {
		switch {
		case err == nil:
		case ctx.Err() != nil:
			// A volume that is closing makes reads fail.
			return nil, ctx.Err()
		case errors.Is(err, index.ErrDamaged):
			return nil, err
		case s.txn.Blocks.ProvesDamage(err):
			damaged = append(damaged, damage{refs[i], err})
		default:
			return nil, fmt.Errorf("the blocks cannot be read now: %w; that is no sign of damage, so remove the cause and scrub again", err)
		}
	}
	return damaged, nil
}

// rescue stores the blocks again that an ordinary read still finds intact: in the page cache, in a bucket's local cache, or in
// a deleted file that is still open. That needs no backup.
func (s *scrub) rescue(ctx context.Context, damaged []blocks.Ref) error {
	if !s.healer.MayWrite() {
		return nil
	}
	if err := s.txn.SealSegmentsOf(ctx, damaged); err != nil {
		return err
	}
	payloads := make([]blocks.Payload, len(damaged))
	for i, ref := range damaged {
		payloads[i].Block = ref.Block
	}
	var intact []blocks.Payload
	var rescued []blocks.Ref
	for i, err := range s.txn.Blocks.ReadPayloads(payloads, &s.buffer) {
		if err == nil {
			intact, rescued = append(intact, payloads[i]), append(rescued, damaged[i])
		}
	}
	if len(intact) == 0 {
		return nil
	}
	places, err := s.txn.Blocks.Append(intact, blockstore.Optional)
	if blockstore.IsFull(err) {
		s.noteNotHealed(errors.New("the store is full; delete files or snapshots, and scrub again"))
		return nil
	}
	if err != nil {
		return err
	}
	defer s.txn.Blocks.Unpin(places)
	// The payloads must stay pinned until their commit has ended.
	return s.txn.CommitMoves(context.WithoutCancel(ctx), rescued, intact)
}

// heal fetches blocks from the backup, and notes why that has not worked for some.
func (s *scrub) heal(ctx context.Context, damaged []blocks.Ref) error {
	if s.backupIsUnavailable {
		return nil
	}
	if !s.healer.MayWrite() && s.txn.CheckWritable() == nil {
		s.noteNotHealed(errFrozen)
		return nil
	}
	outcomes, err := s.healer.Heal(ctx, s.from, damaged)
	for _, outcome := range outcomes {
		if outcome != nil {
			s.noteNotHealed(outcome)
			s.backupIsUnavailable = s.backupIsUnavailable || errors.Is(outcome, heal.ErrUnavailable)
		}
	}
	return err
}

func (s *scrub) noteNotHealed(reason error) {
	if s.NotHealed == "" {
		s.NotHealed = shorten(reason.Error())
	}
}

// mendKeyFile writes an encrypted store's key file again if it is damaged, since no block can be read without it.
func (s *scrub) mendKeyFile() {
	if s.txn.Store.Keys == nil || !s.healer.MayWrite() {
		return
	}
	mended, err := s.txn.Store.Keys.Mend()
	s.txn.Report("checking the key file", err)
	if mended {
		s.txn.Logger().Warn("a scrub has found the key file damaged or missing, and has written it again")
	}
}

// addSpoiledDeltas adds the deltas of damaged bases to the damaged blocks. It first tries to heal them, since a backup that
// lacks a base may still have its deltas. That can free the base.
func (s *scrub) addSpoiledDeltas(ctx context.Context, causes map[index.BlockID]error) error {
	spoiled, err := s.deltasOf(ctx, causes)
	if err != nil {
		return err
	}
	for some := range slices.Chunk(spoiled, maxBatchBlocks) {
		if err := s.heal(ctx, refsOf(some)); err != nil {
			return err
		}
	}
	table := s.txn.Index.BlockTable()
	var remaining []blocks.Ref
	for _, id := range slices.Sorted(maps.Keys(causes)) {
		b, err := table.Find(id)
		if err != nil {
			return err
		}
		remaining = append(remaining, blocks.Ref{ID: id, Block: b})
	}
	clear(causes)
	remaining = slices.DeleteFunc(remaining, func(ref blocks.Ref) bool { return ref.References == 0 })
	for some := range slices.Chunk(remaining, maxBatchBlocks) {
		damaged, err := s.verify(ctx, some)
		if err != nil {
			return err
		}
		for _, d := range damaged {
			causes[d.ID] = d.cause
		}
	}
	stillSpoiled, err := s.deltasOf(ctx, causes)
	if err != nil {
		return err
	}
	for _, d := range stillSpoiled {
		causes[d.ID] = d.cause
	}
	s.countHealed(max(len(spoiled)-len(stillSpoiled), 0))
	return nil
}

// deltasOf returns the deltas that are intact themselves, but have a damaged base at some depth.
func (s *scrub) deltasOf(ctx context.Context, causes map[index.BlockID]error) (spoiled []damage, err error) {
	reader := s.txn.Index.Durable()
	table := reader.BlockTable()
	err = reader.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		if b.Depth == 0 || causes[id] != nil {
			return ctx.Err()
		}
		var cause error
		err := blocks.EachBase(b, table.Find, func(base blocks.Ref) bool {
			if cause == nil && causes[base.ID] != nil {
				cause = fmt.Errorf("its base, block %d: %w", base.ID, causes[base.ID])
			}
			return cause == nil
		})
		if cause != nil {
			spoiled = append(spoiled, damage{blocks.Ref{ID: id, Block: b}, cause})
		}
		return err
	})
	return spoiled, err
}
