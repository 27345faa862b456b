package txn

import "github.com/gpufs/gpufs/index"

// A block's reference count is the number of slots that name it in all pages of block maps, live or in the history
// table, plus the number of deltas that have it as a base. A snapshot therefore costs nothing until one of its pages
// changes. The block exists, and counts as live in its segment, for as long as the count is above zero. This file has the
// only code that changes counts.
//
// Freeing a delta releases its bases, which may free them too. The format limits both the number of bases and the depth, so
// that multiplies a commit's work by a constant at most, and usually by two or three.

// addBlock gives a new block the next id. Its record has one reference. If it is a delta, the caller has counted
// its references on its bases.
func (e *Edit) addBlock(b index.Block) (index.BlockID, error) {
	e.state.LastBlock++
	id := e.state.LastBlock
	return id, e.setBlock(id, index.Block{}, b)
}

// changeCount adds to a block's reference count, and frees the block at zero. It returns the block's record.
func (e *Edit) changeCount(id index.BlockID, change int) (index.Block, error) {
	return e.addToCounts(id, change, 0)
}

// changeDependants adds to the references that deltas hold on each of some bases.
func (e *Edit) changeDependants(bases index.Bases, change int) error {
	for _, id := range bases.Blocks() {
		if _, err := e.addToCounts(id, change, change); err != nil {
			return err
		}
	}
	return nil
}

func (e *Edit) addToCounts(id index.BlockID, references, dependants int) (index.Block, error) {
	old, err := e.blocks.Get(id)
	if err != nil {
		return old, err
	}
	b := old
	b.References += uint64(references)
	b.Dependants += uint64(dependants)
	if b.References > 0 {
		e.links.note(id, old, b)
		return b, e.blocks.Set(id, b)
	}
	if err := e.setBlock(id, old, index.Block{}); err != nil {
		return b, err
	}
	return b, e.changeDependants(old.Bases, -1)
}

// changeCounts calls changeCount for each id, and skips holes.
func (e *Edit) changeCounts(ids []index.BlockID, change int) error {
	for _, id := range ids {
		if id == 0 {
			continue
		}
		if _, err := e.changeCount(id, change); err != nil {
			return err
		}
	}
	return nil
}

// changeCountsOfRecord calls changeCount for each block that a record names. Only pages of block maps name any.
func (e *Edit) changeCountsOfRecord(record index.Record, change int) error {
	ids, err := record.Blocks()
	if err != nil {
		return err
	}
	return e.changeCounts(ids, change)
}

// refPageForSnapshot is copy-on-write. If a snapshot has a page that is about to change, the old page moves to the
// history table, so it takes a reference on each block before the live page drops its own.
func (e *Edit) refPageForSnapshot(ino index.Ino, number int64, page *index.MapPage) error {
	inSnapshot, err := e.reader.MapPageIsIn(e.newestSnapshot, ino, number)
	if err != nil || !inSnapshot {
		return err
	}
	return e.changeCounts(page[:], +1)
}

// setPayload points an existing block at another payload, and keeps its counts.
func (e *Edit) setPayload(id index.BlockID, old, payload index.Block) error {
	payload.References, payload.Dependants = old.References, old.Dependants
	return e.setBlock(id, old, payload)
}

// setBlock replaces a block's record, counts included, and changes no other block. The zero record stands for no block.
func (e *Edit) setBlock(id index.BlockID, old, current index.Block) error {
	if old.References > 0 {
		e.countInSegment(id, old, -1)
	}
	if current.References > 0 {
		e.countInSegment(id, current, +1)
	}
	e.links.note(id, old, current)
	return e.blocks.Set(id, current)
}

// countInSegment adds a payload to the live bytes of its segment and of the volume, or with a sign of -1 removes it.
func (e *Edit) countInSegment(id index.BlockID, b index.Block, sign int64) {
	segment, known := e.state.segments[b.Segment]
	if !known {
		segment.First = id
	}
	segment.LiveBytes += sign * b.Extent()
	segment.First, segment.Last = min(segment.First, id), max(segment.Last, id)
	e.state.segments[b.Segment] = segment
	e.changedSegments[b.Segment] = true
	e.state.StoredBytes += sign * int64(b.StoredSize)
	e.state.LastSegment = max(e.state.LastSegment, b.Segment)
}
