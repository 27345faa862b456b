package backup

import (
	"context"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/sys/parallel"
)

// This file looks after the blocks that only kept copies have, and that the source can neither account for nor repair.

// blocksPerKeptBatch is how many such blocks a worker takes at a time.
const blocksPerKeptBatch = 256

// eachKeptBatch lists the target's blocks that the source lacks, and that a filter accepts. use may commit.
func (c *copier) eachKeptBatch(size int, accept func(index.Block) (bool, error), use func([]blocks.Ref) error) error {
	sourceBlocks := c.source.Index.BlockTable()
	var batch []blocks.Ref
	err := c.target.Index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		if inSource, err := sourceBlocks.Find(id); err != nil || inSource.References > 0 {
			return err
		}
		if accepted, err := accept(b); err != nil || !accepted {
			return err
		}
		if batch = append(batch, blocks.Ref{ID: id, Block: b}); len(batch) < size {
			return nil
		}
		defer func() { batch = batch[:0] }()
		return use(batch)
	})
	if err != nil || len(batch) == 0 {
		return err
	}
	return use(batch)
}

// stageKeptDeltas stores a delta alone if it would no longer be deeper than its bases. Once the source has freed a delta, it may turn
// that delta's bases into deltas themselves.
func (c *copier) stageKeptDeltas(ctx context.Context) error {
	if !c.source.Features().Has(features.Deltas) {
		return nil
	}
	sourceBlocks := c.source.Index.BlockTable()
	hasDeepBase := func(b index.Block) (bool, error) {
		for _, id := range b.Bases.Blocks() {
			if base, err := sourceBlocks.Find(id); err != nil || base.Depth >= b.Depth {
				return true, err
			}
		}
		return false, nil
	}
	return c.eachKeptBatch(blocksPerKeptBatch, hasDeepBase, func(deltas []blocks.Ref) error {
		payloads := make([]newPayload, len(deltas))
		for i, delta := range deltas {
			_, plain, err := c.ownVersion(delta)
			if err != nil {
				return err
			}
			payloads[i] = newPayload{id: delta.ID, undecodable: plain == nil}
			if plain == nil {
				payloads[i].Payload = placeholderAlone(delta.Block)
				continue
			}
			payloads[i].Payload, err = c.encodeAlone(plain)
			if err != nil {
				return err
			}
		}
		ch := new(chunk)
		if err := c.appendToTarget(ctx, ch, payloads, new(Counts)); err != nil {
			c.target.Blocks.Unpin(ch.places)
			return err
		}
		return c.commitChunks(ctx, []*chunk{ch})
	})
}

// placeholderAlone stands in for a delta that cannot be decoded, and has no bases.
func placeholderAlone(delta index.Block) blocks.Payload {
	b := index.Block{
		Codec: codec.None, StoredSize: delta.PlainSize, PlainSize: delta.PlainSize, StoredSum: delta.PlainSum, PlainSum: delta.PlainSum,
		References: 1,
	}
	return placeholderFor(blocks.Payload{Block: b, Bytes: make([]byte, b.PlainSize)})
}

// checkKeptBlocks counts the blocks that are missing, or with Verify damaged. It runs after the last commit of a copy, which has freed
// the blocks of the copies that expired.
func (c *copier) checkKeptBlocks(ctx context.Context) error {
	sizes := c.target.Blocks.SegmentSizes()
	mustDecode := func(b index.Block) (bool, error) {
		if !isPresent(b, sizes) {
			c.LostKeptBlocks++
			return false, nil
		}
		return c.Verify, nil
	}
	return c.eachKeptBatch(maxWorkers*blocksPerKeptBatch, mustDecode, func(refs []blocks.Ref) error {
		records := make([]index.Block, len(refs))
		for i := range refs {
			records[i] = refs[i].Block
		}
		shares := slices.Collect(slices.Chunk(records, blocksPerKeptBatch))
		intact := make([][]bool, len(shares))
		err := parallel.Wait(len(shares), maxWorkers, func(i int) (err error) {
			intact[i], err = c.areIntactInTarget(shares[i])
			return err
		})
		if err != nil {
			return err
		}
		for _, isIntact := range slices.Concat(intact...) {
			if isIntact {
				c.VerifiedBlocks++
			} else {
				c.LostKeptBlocks++
			}
		}
		return c.Progress.Report(ctx, c.doneBytes, c.source.State().StoredBytes)
	})
}
