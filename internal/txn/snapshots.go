package txn

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/index"
)

// Snapshot is a snapshot that exists, or did when it was looked up.
type Snapshot struct {
	index.Snapshot
	// Deleted is set before any of the snapshot's records or blocks can be lost.
	Deleted atomic.Bool
	catalog *catalog // shared with the other snapshots of its list
}

// Snapshots is a list from the oldest to the newest. A list never changes; a commit publishes a new one.
type Snapshots []*Snapshot

// ReadSnapshots returns the snapshots that an index has.
func ReadSnapshots(r index.Reader) (all Snapshots, err error) {
	records, err := r.Snapshots()
	shared := newCatalog()
	for _, record := range records {
		all = append(all, &Snapshot{Snapshot: record, catalog: shared})
	}
	return all, err
}

// Named returns the snapshot with a name, or nil.
func (all Snapshots) Named(name string) *Snapshot {
	if len(all) == 0 {
		return nil
	}
	c := all[0].catalog
	c.lockFor(all)
	defer c.mu.Unlock()
	return c.byName[name]
}

// Find is like Named, but returns an error for the user if there is no such snapshot.
func (all Snapshots) Find(name string) (*Snapshot, error) {
	if s := all.Named(name); s != nil {
		return s, nil
	}
	return nil, fmt.Errorf("there is no snapshot %q; gpufs snapshot list shows the names", name)
}

// FindAll is like Find for several names. The result is a part of the list, so it is in order and has no snapshot twice.
func (all Snapshots) FindAll(names []string) (found Snapshots, err error) {
	for _, name := range names {
		s, err := all.Find(name)
		if err != nil {
			return nil, err
		}
		found = append(found, s)
	}
	slices.SortFunc(found, func(s, other *Snapshot) int { return cmp.Compare(s.Commit, other.Commit) })
	return slices.Compact(found), nil
}

// Numbered returns the snapshot with a number, or nil.
func (all Snapshots) Numbered(number uint32) *Snapshot {
	if len(all) == 0 {
		return nil
	}
	c := all[0].catalog
	c.lockFor(all)
	defer c.mu.Unlock()
	return c.byNumber[number]
}

// Newest returns the newest snapshot's record, or zeros if the list is empty.
func (all Snapshots) Newest() index.Snapshot {
	if len(all) == 0 {
		return index.Snapshot{}
	}
	return all[len(all)-1].Snapshot
}

// FirstFrom returns the position of the first snapshot that was made at or after a commit.
func (all Snapshots) FirstFrom(commit uint64) int {
	i, _ := slices.BinarySearchFunc(all, commit, func(s *Snapshot, c uint64) int { return cmp.Compare(s.Commit, c) })
	return i
}

// Holding returns the snapshots that have a version of a record.
func (all Snapshots) Holding(v index.Version) Snapshots {
	first := all.FirstFrom(v.Birth)
	return all[first:max(first, all.FirstFrom(v.Death))]
}

// HeldOnlyBy selects the versions that some of the given snapshots have, and no other in the list. It has one element for each
// run of neighbours, and ignores the snapshots that are not in the list.
func (all Snapshots) HeldOnlyBy(some Snapshots) (selected []index.Lifetimes) {
	isGiven := some.commits()
	var firstBirth uint64
	var run *index.Lifetimes
	for _, s := range all {
		switch {
		case !isGiven[s.Commit]:
			if run != nil {
				run.LastDeath = s.Commit
			}
			run, firstBirth = nil, s.Commit+1
		case run != nil:
			run.LastBirth = s.Commit
		default:
			selected = append(selected, index.Lifetimes{
				FirstBirth: firstBirth, LastBirth: s.Commit, FirstDeath: s.Commit + 1, LastDeath: index.Alive,
			})
			run = &selected[len(selected)-1]
		}
	}
	return selected
}

func (all Snapshots) commits() map[uint64]bool {
	commits := make(map[uint64]bool, len(all))
	for _, s := range all {
		commits[s.Commit] = true
	}
	return commits
}

// with returns a copy of the list with a new snapshot at its end.
func (all Snapshots) with(record index.Snapshot) Snapshots {
	if len(all) == 0 {
		return Snapshots{{Snapshot: record, catalog: newCatalog()}}
	}
	return append(slices.Clip(all), &Snapshot{Snapshot: record, catalog: all[0].catalog})
}

// BeingRestored returns the snapshot of an unfinished restore, or nil.
func (s *State) BeingRestored() (*Snapshot, error) {
	if s.Restoring == 0 {
		return nil, nil
	}
	i := s.Snapshots.FirstFrom(s.Restoring)
	if i == len(s.Snapshots) || s.Snapshots[i].Commit != s.Restoring {
		return nil, fmt.Errorf("%w: the snapshot that is being restored is missing", index.ErrDamaged)
	}
	return s.Snapshots[i], nil
}

// catalog finds a snapshot by name or number without a scan, which every request for a file in a snapshot needs. It
// indexes the list that it was last asked about, and applies the difference when it is asked about another.
type catalog struct {
	mu       sync.Mutex // guards all below
	list     Snapshots
	byName   map[string]*Snapshot
	byNumber map[uint32]*Snapshot
}

func newCatalog() *catalog {
	return &catalog{byName: map[string]*Snapshot{}, byNumber: map[uint32]*Snapshot{}}
}

// lockFor locks the catalog, and makes it index a list, which must not be empty.
func (c *catalog) lockFor(list Snapshots) {
	c.mu.Lock()
	if len(c.list) == len(list) && &c.list[0] == &list[0] {
		return
	}
	added := list
	for _, s := range c.list {
		if len(added) > 0 && added[0] == s {
			added = added[1:]
			continue
		}
		delete(c.byName, s.Name)
		delete(c.byNumber, s.Number)
	}
	for _, s := range added {
		c.byName[s.Name] = s
		c.byNumber[s.Number] = s
	}
	c.list = list
}
