package index

import "slices"

// Tally counts references to blocks. It keeps them as runs of ids, so a large file costs little memory.
type Tally struct {
	// A run adds one reference to each id from its start up to, but not including, its end.
	starts, ends []BlockID
}

// maxOpenRuns is how many of the latest runs an id may extend. The bases of a file's deltas come as several runs at once,
// since neighbouring deltas share a base.
const maxOpenRuns = 4

// Add counts one reference to each block.
func (t *Tally) Add(ids ...BlockID) {
	for _, id := range ids {
		open := t.ends[max(len(t.ends)-maxOpenRuns, 0):]
		if i := slices.Index(open, id); i >= 0 {
			open[i]++
		} else {
			t.starts, t.ends = append(t.starts, id), append(t.ends, id+1)
		}
	}
}

// AddBasesOfFreed is for a tally of references that are to be released. A delta that would lose all its references is
// freed, and so this adds the references that it holds on its bases.
func (t *Tally) AddBasesOfFreed(table *BlockTable) error {
	// A block's references from deeper deltas are all counted before its own turn.
	for depth, freesDeltas := uint8(MaxDepth), true; depth > 0 && freesDeltas; depth-- {
		var bases Tally
		freesDeltas = false
		err := t.Each(func(id BlockID, references uint64) error {
			b, err := table.Find(id)
			if b.Depth > 0 && b.References == references {
				freesDeltas = true
				if b.Depth == depth {
					bases.Add(b.Bases.Blocks()...)
				}
			}
			return err
		})
		if err != nil {
			return err
		}
		t.starts, t.ends = append(t.starts, bases.starts...), append(t.ends, bases.ends...)
	}
	return nil
}

// Each lists the blocks that were counted, in order. each must not change the tally.
func (t *Tally) Each(each func(id BlockID, references uint64) error) error {
	slices.Sort(t.starts)
	slices.Sort(t.ends)
	starts, ends := t.starts, t.ends
	for id := BlockID(0); len(ends) > 0; id++ {
		if len(starts) == len(ends) {
			id = starts[0]
		}
		for len(starts) > 0 && starts[0] == id {
			starts = starts[1:]
		}
		if err := each(id, uint64(len(ends)-len(starts))); err != nil {
			return err
		}
		for len(ends) > 0 && ends[0] == id+1 {
			ends = ends[1:]
		}
	}
	return nil
}

// Counter returns a function that gives the references that have been counted to a block so far.
func (t *Tally) Counter() func(BlockID) uint64 {
	starts, ends := slices.Sorted(slices.Values(t.starts)), slices.Sorted(slices.Values(t.ends))
	return func(id BlockID) uint64 {
		started, _ := slices.BinarySearch(starts, id+1)
		ended, _ := slices.BinarySearch(ends, id+1)
		return uint64(started - ended)
	}
}
