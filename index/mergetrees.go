package index

import (
	"bytes"
	"cmp"
	"slices"
)

// A store that keeps earlier copies has two sets of trees: the live tree and the snapshots of its source, and snapshots of its
// own that the source knows nothing of. This file builds the versions that hold both sets.
//
// Usually a version keeps the birth that it has in the source, and the two indexes agree about every record that both have. The
// merge does not rely on that, since it is untrue for a source that has gone back to an older commit, for a copy of a copy, and
// for a snapshot that had to move to another commit. It works out the value that each tree must have, from the index that has
// that tree, and then gives each run of equal values a birth and a death that fit.

// Side is one of the two indexes of a merge.
type Side int

const (
	// FromSource is the index that is being copied.
	FromSource Side = iota
	// FromTarget is the index that is being changed, as it was before.
	FromTarget
)

// MergedSnapshot is a snapshot that the target has after a merge, and the tree that it shows.
type MergedSnapshot struct {
	Snapshot
	Side Side
	// Shows is the commit of a snapshot on that side, or Alive for its live tree without the orphans.
	Shows uint64
}

// Merge describes a target whose snapshots are not all its source's.
type Merge struct {
	// Snapshots are in the order of their commits. Those of each side must also be in the order of Shows.
	Snapshots []MergedSnapshot
	// The merge counts in these the references of block maps that the target will have and the source has not, and the reverse.
	Gained, Lost Tally
}

// treeMerger numbers the trees of a merge from zero: the snapshots, and then the source's live tree.
type treeMerger struct {
	*Merge
	sides [2]mergeSide
	emit  func(change) error
}

// mergeSide is the trees that come from one index.
type mergeSide struct {
	reader Reader
	// shows has a commit for each of the side's trees, and trees has their numbers, followed by the number of all trees.
	shows []uint64
	trees []int
	// next has, for any tree, the first of the side's trees from there on.
	next    []int
	orphans map[Ino]bool

	// These describe the record that is being merged.
	versions []Version
	runs     []valueRun
}

// valueRun is a value, and the trees from first up to but not including end.
type valueRun struct {
	first, end int
	value      []byte
}

// lastSnapshot stands for a snapshot of the live tree in mergeSide.shows. Only live versions reach it, and it sorts before Alive.
const lastSnapshot = Alive - 1

func newTreeMerger(merge *Merge, source, target Reader, emit func(change) error) (*treeMerger, error) {
	m := &treeMerger{Merge: merge, emit: emit}
	m.sides[FromSource].reader, m.sides[FromTarget].reader = source, target
	for tree, s := range merge.Snapshots {
		m.sides[s.Side].addTree(tree, min(s.Shows, lastSnapshot))
	}
	m.sides[FromSource].addTree(m.live(), Alive)
	for i := range m.sides {
		side := &m.sides[i]
		side.trees = append(side.trees, m.live()+1)
		for _, tree := range side.trees {
			for len(side.next) <= tree {
				side.next = append(side.next, tree)
			}
		}
		side.orphans = map[Ino]bool{}
		err := side.reader.Orphans(func(ino Ino) error {
			side.orphans[ino] = true
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return m, nil
}

func (s *mergeSide) addTree(tree int, shows uint64) {
	s.trees, s.shows = append(s.trees, tree), append(s.shows, shows)
}

// live is the number of the live tree.
func (m *treeMerger) live() int { return len(m.Snapshots) }

// mergeTable emits the changes to one table of the file tree, and to its history.
func (m *treeMerger) mergeTable(table key) error {
	cursors := [...]*Versions{m.sides[0].reader.versions(table), m.sides[1].reader.versions(table)}
	var merged []Version
	for {
		k, ino := lastKey, Ino(0)
		for _, c := range cursors {
			owner, found, err := c.Peek()
			if err != nil {
				return err
			}
			if found && c.next.key < k {
				k, ino = c.next.key, owner
			}
		}
		if k == lastKey {
			return nil
		}
		for i, c := range cursors {
			if err := m.sides[i].read(c, k, ino); err != nil {
				return err
			}
		}
		merged = m.appendMerged(merged[:0], k)
		if err := m.countReferences(merged); err != nil {
			return err
		}
		if err := m.replace(m.sides[FromTarget].versions, merged); err != nil {
			return err
		}
	}
}

// read takes the versions of one record from a cursor, and finds the trees that have each.
func (s *mergeSide) read(c *Versions, k key, ino Ino) error {
	s.versions, s.runs = s.versions[:0], s.runs[:0]
	for {
		_, found, err := c.Peek()
		if !found || c.next.key != k {
			return err
		}
		c.peeked = false
		v := c.next
		s.versions = append(s.versions, v)

		switch {
		case v.Death == Alive && s.orphans[ino]:
			// An orphan stays out of a new snapshot, but a snapshot that has it already goes on having it.
			s.addRun(v.value, s.firstFrom(v.Birth), s.firstFrom(lastSnapshot))
			s.addRun(v.value, s.firstFrom(Alive), len(s.shows))
		case v.Death == Alive:
			s.addRun(v.value, s.firstFrom(v.Birth), len(s.shows))
		default:
			s.addRun(v.value, s.firstFrom(v.Birth), s.firstFrom(v.Death))
		}
	}
}

func (s *mergeSide) firstFrom(commit uint64) int {
	i, _ := slices.BinarySearch(s.shows, commit)
	return i
}

// addRun takes positions in shows.
func (s *mergeSide) addRun(value []byte, first, end int) {
	if first < end {
		s.runs = append(s.runs, valueRun{s.trees[first], s.trees[end], value})
	}
}

// valueFrom returns the value that the side's next tree from a tree on has, or nil, and the first tree that may have another.
func (s *mergeSide) valueFrom(tree int) (value []byte, end int) {
	tree = s.next[tree]
	i, _ := slices.BinarySearchFunc(s.runs, tree+1, func(r valueRun, end int) int { return cmp.Compare(r.end, end) })
	switch {
	case i == len(s.runs):
		return nil, s.trees[len(s.trees)-1]
	case s.runs[i].first > tree:
		return nil, s.runs[i].first
	}
	return s.runs[i].value, s.runs[i].end
}

func sameButForBirth(a, b []byte) bool {
	return (a == nil) == (b == nil) && (a == nil || bytes.Equal(withoutBirth(a), withoutBirth(b)))
}

// appendMerged appends the versions that give each tree its value of the record. Where the sides agree, one step passes any number
// of trees.
func (m *treeMerger) appendMerged(merged []Version, k key) []Version {
	var previous []byte
	for tree := 0; tree <= m.live(); {
		side, other := &m.sides[FromSource], &m.sides[FromTarget]
		if side.next[tree] != tree {
			side, other = other, side
		}
		value, end := side.valueFrom(tree)
		otherValue, otherEnd := other.valueFrom(tree)
		if !sameButForBirth(value, otherValue) {
			otherEnd = other.next[tree]
		}
		end = min(end, otherEnd)

		if value != nil {
			if !sameButForBirth(value, previous) {
				merged = append(merged, m.versionFrom(tree, change{k, value}))
			}
			merged[len(merged)-1].Death = m.firstCommitOf(end)
		}
		tree, previous = end, value
	}
	return merged
}

// firstCommitOf returns the lowest birth that keeps a version out of all trees before the given one.
func (m *treeMerger) firstCommitOf(tree int) uint64 {
	switch {
	case tree == 0:
		return 0
	case tree > m.live():
		return Alive
	}
	return m.Snapshots[tree-1].Commit + 1
}

// versionFrom returns a version whose first tree is the given one. It keeps the record's birth if that fits.
func (m *treeMerger) versionFrom(tree int, c change) Version {
	birth := min(max(birthOf(c.value), m.firstCommitOf(tree)), m.firstCommitOf(tree+1)-1)
	if birth != birthOf(c.value) {
		c.value = withBirth(c.value, birth)
	}
	return Version{Record: Record{c}, Birth: birth}
}

// countReferences compares the merged versions of a page of a block map with those that the source has.
func (m *treeMerger) countReferences(merged []Version) error {
	inSource := m.sides[FromSource].versions
	if len(merged) > 0 && merged[0].key.table() != tableMaps || len(inSource) > 0 && inSource[0].key.table() != tableMaps {
		return nil
	}
	for _, v := range merged {
		// Both lists are in the same order. Missing a match costs only memory, since the page then counts in both tallies.
		if len(inSource) > 0 && sameButForBirth(v.value, inSource[0].value) {
			inSource = inSource[1:]
		} else if err := m.Gained.addPage(v.Record); err != nil {
			return err
		}
	}
	for _, v := range inSource {
		if err := m.Lost.addPage(v.Record); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tally) addPage(page Record) error {
	ids, err := page.Blocks()
	t.Add(ids...)
	return err
}

// replace emits the changes that turn one list of a record's versions into another.
func (m *treeMerger) replace(have, want []Version) error {
	for len(have) > 0 || len(want) > 0 {
		var update change
		switch {
		case len(want) == 0 || len(have) > 0 && have[0].Death < want[0].Death:
			update, have = change{key: have[0].storedKey()}, have[1:]
		case len(have) == 0 || want[0].Death < have[0].Death:
			update, want = change{want[0].storedKey(), want[0].value}, want[1:]
		default:
			isEqual := bytes.Equal(have[0].value, want[0].value)
			update, have, want = change{want[0].storedKey(), want[0].value}, have[1:], want[1:]
			if isEqual {
				continue
			}
		}
		if err := m.emit(update); err != nil {
			return err
		}
	}
	return nil
}

func (v Version) storedKey() key {
	if v.Death == Alive {
		return v.key
	}
	return historyKey(v.key, v.Death)
}

// mergeSnapshots emits the changes to the list of snapshots.
func (m *treeMerger) mergeSnapshots() error {
	wanted := make([]change, len(m.Snapshots))
	for i, s := range m.Snapshots {
		wanted[i] = s.record()
	}
	return diff(m.sides[FromTarget].reader.tableCursor(tableSnapshots), cursor{page: wanted}, bytes.Equal, func(_, update change) error {
		return m.emit(update)
	})
}

// mergeTrees emits the changes that give r the live tree of a source, and the snapshots of a merge.
func (r Reader) mergeTrees(source Reader, merge *Merge, emit func(change) error) error {
	m, err := newTreeMerger(merge, source, r, emit)
	if err != nil {
		return err
	}
	// Decoding the source's snapshots has dropped any field that this binary does not know.
	if err := source.scan(tableSnapshots, tableSnapshots.end(), findUnknown); err != nil {
		return err
	}
	for _, table := range versionedTables {
		if err := m.mergeTable(table); err != nil {
			return err
		}
	}
	return m.mergeSnapshots()
}
