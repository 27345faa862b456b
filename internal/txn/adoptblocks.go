package txn

import (
	"cmp"
	"fmt"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
)

// adoptedCounts gives the reference counts that blocks have after Adopt. They are the source's, with these differences:
//
//   - A kept copy has pages of block maps that the source has dropped, and the deltas in those hold their bases.
//   - A merge leaves out the pages that the source has yet to sweep.
//   - Where a delta is damaged in the source, the target may keep a version of the block that needs no base.
type adoptedCounts struct {
	source, target index.Reader
	maps           index.Merge
	// These count the references of deltas, as maps counts those of pages.
	gainedDependants, lostDependants index.Tally
	// counters read the four tallies, as of the last call of refresh.
	counters struct{ gained, lost, gainedDependants, lostDependants func(index.BlockID) uint64 }
}

func (c *adoptedCounts) refresh() {
	c.counters.gained, c.counters.lost = c.maps.Gained.Counter(), c.maps.Lost.Counter()
	c.counters.gainedDependants, c.counters.lostDependants = c.gainedDependants.Counter(), c.lostDependants.Counter()
}

// of takes the source's record of a block, which is zero if it has none.
func (c *adoptedCounts) of(id index.BlockID, inSource index.Block) (references, dependants uint64, err error) {
	lost, lostDependants := c.counters.lost(id), c.counters.lostDependants(id)
	if lostDependants > inSource.Dependants || lost+lostDependants > inSource.References {
		return 0, 0, fmt.Errorf("%w in the source: block %d has more references than it records", index.ErrDamaged, id)
	}
	change := c.counters.gainedDependants(id) - lostDependants
	return inSource.References + c.counters.gained(id) - lost + change, inSource.Dependants + change, nil
}

// countDeltas finds the deltas that only one of the stores will have. A block's dependants are all deeper than it, so its own count
// is known when its turn comes.
func (c *adoptedCounts) countDeltas() error {
	sourceBlocks, stagedBlocks, ownBlocks := c.source.BlockTable(), c.target.StagedTable(), c.target.BlockTable()
	willBeDelta := func(id index.BlockID, inSource index.Block) (bool, error) {
		references, _, err := c.of(id, inSource)
		if err != nil || references == 0 {
			return false, err
		}
		b, err := stagedBlocks.Find(id)
		if err == nil && b.References == 0 {
			b, err = ownBlocks.Find(id)
		}
		return b.Codec == codec.Delta, err
	}
	for depth := uint8(index.MaxDepth); depth > 0; depth-- {
		err := c.source.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
			if b.Depth != depth {
				return nil
			}
			stays, err := willBeDelta(id, b)
			if !stays {
				c.lostDependants.Add(b.Bases.Blocks()...)
			}
			return err
		})
		if err != nil {
			return err
		}
		err = c.target.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
			if b.Depth != depth {
				return nil
			}
			inSource, err := sourceBlocks.Find(id)
			if err != nil || inSource.References > 0 {
				return err
			}
			stays, err := willBeDelta(id, inSource)
			if stays {
				c.gainedDependants.Add(b.Bases.Blocks()...)
			}
			return err
		})
		if err != nil {
			return err
		}
		c.refresh()
	}
	return nil
}

// adoptAllBlocks writes the tables of blocks, segments and links, once the file tree has been merged. It reports whether it has
// kept a payload whose size differs from the source's, which makes the stored sizes in the source's inodes wrong here.
func (e *Edit) adoptAllBlocks(counts *adoptedCounts, last index.BlockID, patch *index.Patch) (needsRecount bool, err error) {
	counts.refresh()
	if e.state.Features.Has(features.Deltas) {
		if err := counts.countDeltas(); err != nil {
			return false, err
		}
	}
	const idsPerFlush = 16 << 10
	for first := index.BlockID(0); first <= last; first += idsPerFlush {
		resized, err := e.adoptBlocks(counts, first, first+idsPerFlush-1)
		if err != nil {
			return false, err
		}
		if err := patch.Flush(); err != nil {
			return false, err
		}
		needsRecount = needsRecount || resized
	}
	if err := patch.DropStaged(); err != nil {
		return false, err
	}
	e.saveSegments()
	return needsRecount, e.saveLinks()
}

// adoptBlocks gives the blocks with ids from first to last their new payloads and counts.
func (e *Edit) adoptBlocks(counts *adoptedCounts, first, last index.BlockID) (resized bool, err error) {
	sourceBlocks, stagedBlocks := counts.source.BlockTable(), e.reader.StagedTable()
	e.blocks = e.batch.BlockTable()
	defer e.blocks.Save()
	adopt := func(id index.BlockID, old, wanted index.Block) error {
		staged, err := stagedBlocks.Find(id)
		if err != nil {
			return err
		}
		current := cmp.Or(staged, old)
		if wanted.References > 0 {
			if !SamePlain(current, wanted) || current.Codec == codec.Delta && current.Bases != wanted.Bases {
				return fmt.Errorf("block %d was not copied; run this again", id)
			}
			current = withRecordOf(wanted, current)
			resized = resized || current.StoredSize != wanted.StoredSize
		}
		current.References, current.Dependants, err = counts.of(id, wanted)
		if current.References == 0 {
			current = index.Block{}
		}
		if err != nil || current == old {
			return err
		}
		return e.setBlock(id, old, current)
	}
	err = e.reader.Blocks(first, last, func(id index.BlockID, old index.Block) error {
		wanted, err := sourceBlocks.Find(id)
		if err != nil || wanted.References > 0 {
			return err
		}
		return adopt(id, old, index.Block{})
	})
	if err != nil {
		return false, err
	}
	err = counts.source.Blocks(first, last, func(id index.BlockID, wanted index.Block) error {
		old, err := e.blocks.Find(id)
		if err != nil {
			return err
		}
		return adopt(id, old, wanted)
	})
	return resized, err
}

// withRecordOf returns the target's record of a block, with as much of the source's as is true of the target's payload.
func withRecordOf(inSource, inTarget index.Block) index.Block {
	if SamePayload(inTarget, inSource) {
		return inSource.PlacedAt(inTarget)
	}
	if inTarget.Codec == codec.Delta {
		inTarget.Depth = inSource.Depth
	}
	return inTarget
}
