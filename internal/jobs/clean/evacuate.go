package clean

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/txn"
)

// move is a payload that has been copied.
type move struct {
	id   index.BlockID
	from blockstore.Place
	to   index.Block
}

// evacuate moves the live payloads out of sealed segments. One that cannot be read stays, and keeps its segment.
//
// A payload can be as short as one byte, so a segment can have millions. Each step therefore takes only as many as one
// commit should.
func (c *Cleaner) evacuate(ctx context.Context, victims []txn.SegmentInfo) error {
	var firstReadErr error
	var buffer []byte
	perStep := int(c.txn.MaxBlockWork())
	for after := index.BlockID(0); ; {
		live, err := c.liveBlocksIn(victims, after, perStep)
		if err != nil {
			return errors.Join(firstReadErr, err)
		}
		moves, readErr, appendErr := c.copyPayloads(ctx, live, &buffer)
		firstReadErr = cmp.Or(firstReadErr, readErr)
		// What was copied before a failure is committed too, so that the space it took is not wasted.
		err = errors.Join(appendErr, c.commitMoves(context.WithoutCancel(ctx), moves))
		if err != nil || ctx.Err() != nil || len(live) < perStep {
			return errors.Join(firstReadErr, err)
		}
		after = live[len(live)-1].ID
	}
}

// copyPayloads appends copies of some payloads, and pins them. It goes on after a failed read, and stops at a failed append.
func (c *Cleaner) copyPayloads(ctx context.Context, live []blocks.Ref, buffer *[]byte) (moves []move, readErr, appendErr error) {
	for len(live) > 0 && appendErr == nil && ctx.Err() == nil {
		count := 0
		for room := c.txn.Blocks.Memory.BatchBytes / 4; count < len(live) && room > 0; count++ {
			room -= int(live[count].StoredSize)
		}
		intact, ids, err := c.readIntact(live[:count], buffer)
		readErr, live = cmp.Or(readErr, err), live[count:]

		from := make([]blockstore.Place, len(intact))
		for i, p := range intact {
			from[i] = blocks.PlaceOf(p.Block)
		}
		var to []blockstore.Place
		to, appendErr = c.txn.Blocks.Append(intact, blockstore.Optional)
		for i := range to {
			moves = append(moves, move{ids[i], from[i], intact[i].Block})
			c.movedBytes.Add(int64(intact[i].StoredSize))
		}
	}
	return moves, readErr, appendErr
}

// readIntact returns the payloads that it can read, their ids, and an error for the first of the others.
func (c *Cleaner) readIntact(refs []blocks.Ref, buffer *[]byte) (intact []blocks.Payload, ids []index.BlockID, firstErr error) {
	payloads := make([]blocks.Payload, len(refs))
	for i, ref := range refs {
		payloads[i].Block = ref.Block
	}
	for i, err := range c.txn.Blocks.ReadPayloads(payloads, buffer) {
		if err == nil {
			intact = append(intact, payloads[i])
			ids = append(ids, refs[i].ID)
			continue
		}
		c.unreadable[refs[i].Segment] = true
		c.txn.Blocks.NoteDamage(refs[i], err)
		if firstErr == nil {
			firstErr = fmt.Errorf("segment %x cannot be cleaned: %w; gpufs fsck names damaged files", refs[i].Segment, err)
		}
	}
	return intact, ids, firstErr
}

// commitMoves enters the new places in the index, and unpins them.
func (c *Cleaner) commitMoves(ctx context.Context, moves []move) error {
	if len(moves) == 0 {
		return nil
	}
	places := make([]blockstore.Place, len(moves))
	for i, m := range moves {
		places[i] = blocks.PlaceOf(m.to)
	}
	defer c.txn.Blocks.Unpin(places)
	return c.txn.Commit(ctx, func(e *txn.Edit) error {
		for _, m := range moves {
			if err := e.MoveBlock(m.id, m.from, m.to); err != nil {
				return err
			}
		}
		return nil
	})
}

// liveBlocksIn returns the first blocks after an id that lie in some segments, up to a limit. Each segment's record has the
// range of ids to search, and ranges that overlap are searched once.
func (c *Cleaner) liveBlocksIn(victims []txn.SegmentInfo, after index.BlockID, limit int) (live []blocks.Ref, err error) {
	isVictim := map[uint64]bool{}
	for _, s := range victims {
		isVictim[s.Number] = true
	}
	slices.SortFunc(victims, func(a, b txn.SegmentInfo) int { return cmp.Compare(a.First, b.First) })
	searchedTo := after
	for _, s := range victims {
		if s.Last <= searchedTo || len(live) == limit {
			continue
		}
		err := c.txn.Index.Blocks(max(s.First, searchedTo+1), s.Last, func(id index.BlockID, b index.Block) error {
			if isVictim[b.Segment] {
				live = append(live, blocks.Ref{ID: id, Block: b})
			}
			if len(live) == limit {
				return index.ErrStop
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
		searchedTo = s.Last
	}
	return live, nil
}
