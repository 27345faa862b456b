package check

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
)

// deltas checks each delta against its bases, and adds the references that deltas hold to a tally. It looks only one step
// from each delta, so a cycle cannot trap it. It still finds every cycle, since some step in one does not lower the depth.
func (a *audit) deltas(references *index.Tally) error {
	logged, err := a.reader.Features()
	if err != nil {
		return err
	}
	enabled := features.Set(logged)
	hasFloats, hasDeltas := enabled.Has(features.Floats), enabled.Has(features.Deltas)
	var dependants index.Tally
	var recordedBases, countedBases int64
	links := map[index.Link]uint64{}
	err = a.reader.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		if b.Codec == codec.Float && !hasFloats || b.Codec == codec.Delta && !hasDeltas {
			a.problem(fmt.Sprintf("block %d has the codec %v, but the store lacks that feature", id, b.Codec))
		}
		if b.Dependants > 0 {
			recordedBases++
		}
		bases, err := a.checkBases(id, b)
		references.Add(bases...)
		dependants.Add(bases...)
		for _, base := range bases {
			links[index.Link{Bases: index.GroupOf(base), Deltas: index.GroupOf(id)}]++
		}
		return err
	})
	if err != nil {
		return err
	}
	err = dependants.Each(func(id index.BlockID, count uint64) error {
		b, err := a.blocks.Get(id)
		a.compare("dependants of block", uint64(id), int64(b.Dependants), int64(count))
		countedBases++
		return err
	})
	if err != nil {
		return err
	}
	a.compare("bases below", uint64(a.totals.LastBlock)+1, recordedBases, countedBases)
	return a.links(links)
}

// checkBases returns those of a block's bases that exist.
func (a *audit) checkBases(id index.BlockID, b index.Block) (existing []index.BlockID, err error) {
	for i := range b.Bases.Len() {
		r := b.Bases.Range(i)
		base, err := a.blocks.Find(r.Block)
		switch {
		case err != nil:
			return nil, err
		case base.References == 0:
			a.problem(fmt.Sprintf("block %d is a delta of block %d, which is missing", id, r.Block))
			continue
		case !base.CanServe(r):
			a.problem(fmt.Sprintf("block %d needs %d bytes of block %d, which has %d", id, r.Offset+r.Length, r.Block, base.PlainSize))
		case base.Depth >= b.Depth:
			a.problem(fmt.Sprintf("block %d has depth %d, but its base, block %d, has depth %d", id, b.Depth, r.Block, base.Depth))
		}
		if !slices.Contains(existing, r.Block) {
			existing = append(existing, r.Block)
		}
	}
	return existing, nil
}

// links compares the table that leads from bases to their deltas with the links that were counted.
func (a *audit) links(counted map[index.Link]uint64) error {
	compare := func(l index.Link, recorded uint64) {
		if recorded != counted[l] {
			a.problem(mismatch(fmt.Sprintf("links from group %d to group", l.Bases), uint64(l.Deltas), int64(recorded), int64(counted[l])))
		}
		delete(counted, l)
	}
	if err := a.reader.Links(compare); err != nil {
		return err
	}
	inOrder := func(x, y index.Link) int {
		return cmp.Or(cmp.Compare(x.Bases, y.Bases), cmp.Compare(x.Deltas, y.Deltas))
	}
	for _, l := range slices.SortedFunc(maps.Keys(counted), inOrder) {
		compare(l, 0)
	}
	return nil
}
