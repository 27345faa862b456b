package backup

import (
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// A kept copy is a snapshot that only the target has. This file decides which snapshots the target has after a copy:
//
//   - It has all those of the source, as they are.
//   - The source's files become a new kept copy, unless the newest one has the same files. So only a change can push a copy out.
//   - The first run that keeps copies also keeps the files that the target had, if it would change them.
//   - Only the newest kept copies stay.

// ErrNeedsRetention is the error for a target that is to keep copies, and lacks the format feature for that.
var ErrNeedsRetention = errors.New("the target lacks the format feature retention, which it needs to keep copies")

// Keeping says what a copy does to the target's snapshots. Names are in the order of the snapshots.
type Keeping struct {
	// Keep is how many copies the target keeps at most, and Copies names those that it has, the oldest first.
	Keep   int
	Copies []string
	// Added and Expired name the kept copies that are new, and those that are pushed out.
	Added, Expired []string
	// AddedSnapshots and RemovedSnapshots name the other snapshots that come and go, since the source has gained or lost them.
	AddedSnapshots, RemovedSnapshots []string
}

// planner works out the snapshots of a target. Its target is empty for a store that does not exist yet.
type planner struct {
	source      *txn.Manager
	target      index.Reader
	targetState *txn.State
	now         time.Time

	// copies are the target's own kept copies, the oldest first.
	copies []index.MergedSnapshot
	result Keeping
}

// plan takes the limit that the user has given, or nil.
func (p *planner) plan(keep *int) (txn.Adoption, error) {
	before, err := readRetention(p.target)
	if err != nil {
		return txn.Adoption{}, fmt.Errorf("cannot tell which copies the target keeps: %w; copy to a new folder or prefix", err)
	}
	after := retention{keep: before.keep, source: hex.EncodeToString(p.source.Store.Superblock.ID[:])}
	if keep != nil {
		after.keep = *keep
	}
	canKeep := p.targetState.Features.Has(features.Retention)
	if after.keep > 0 && !canKeep {
		return txn.Adoption{}, ErrNeedsRetention
	}
	p.findCopies(before, after.source != before.source)
	switch {
	case keep == nil && len(p.copies) > max(before.keep, 0):
		// The target's limit was not chosen with these copies in mind.
		return txn.Adoption{}, fmt.Errorf("the target has kept copies from another backup, which this source lacks, and has %d in all; "+
			"add --keep N to say how many stay, or --keep 0 to remove them", len(p.copies))
	case after.keep > 0 && p.source.State().Restoring != 0:
		// The rest of the restore relies on its own snapshot being the newest.
		return txn.Adoption{}, errors.New("a restore of a snapshot is unfinished in the source; mount it for writing, and run this again")
	case after.keep > 0:
		if err := p.addCopies(before.keep <= 0); err != nil {
			return txn.Adoption{}, err
		}
	}
	p.result.Keep = max(after.keep, 0)
	expired := p.copies[:max(len(p.copies)-p.result.Keep, 0)]
	p.copies = p.copies[len(expired):]

	adoption := txn.Adoption{Snapshots: p.place()}
	for _, s := range p.copies {
		after.kept = append(after.kept, s.Time.UnixNano())
	}
	if canKeep {
		adoption.Settings = after.changesSince(before)
	}
	p.describe(expired)
	return adoption, nil
}

// identity tells a snapshot from all others in a line of copies.
type identity struct {
	time int64
	name string // empty for a kept copy, which may be renamed
}

func identityOf(s index.Snapshot) identity {
	if s.Kind == index.KeptCopy {
		return identity{time: s.Time.UnixNano()}
	}
	return identity{s.Time.UnixNano(), s.Name}
}

func byIdentity(all txn.Snapshots) map[identity]*txn.Snapshot {
	found := make(map[identity]*txn.Snapshot, len(all))
	for _, s := range all {
		found[identityOf(s.Snapshot)] = s
	}
	return found
}

// findCopies lists the kept copies that the target has. One that has come with another source, as when a backup is moved, becomes the
// target's own, since this source has not deleted it.
func (p *planner) findCopies(before retention, sourceIsNew bool) {
	inTarget, inSource := byIdentity(p.targetState.Snapshots), byIdentity(p.source.State().Snapshots)
	add := func(s *txn.Snapshot) {
		p.copies = append(p.copies, index.MergedSnapshot{Snapshot: s.Snapshot, Side: index.FromTarget, Shows: s.Commit})
	}
	for _, time := range before.kept {
		if s := inTarget[identity{time: time}]; s != nil {
			add(s)
		}
	}
	listed := len(p.copies)
	for _, s := range p.targetState.Snapshots {
		if sourceIsNew && s.Kind == index.KeptCopy && inSource[identityOf(s.Snapshot)] == nil && !slices.Contains(before.kept, s.Time.UnixNano()) {
			add(s)
		}
	}
	if len(p.copies) > listed {
		slices.SortStableFunc(p.copies, func(a, b index.MergedSnapshot) int { return a.Time.Compare(b.Time) })
	}
}

// addCopies adds a copy of the source's files, unless the newest copy has them. isFirst says that the target has kept none so far.
func (p *planner) addCopies(isFirst bool) error {
	if state := p.targetState; isFirst && state.LastIno > txn.Root && state.Restoring == 0 {
		same, err := p.sourceHasSameFiles(index.Alive)
		if err == nil && !same {
			err = p.keepTargetsFiles()
		}
		if err != nil {
			return err
		}
	}
	if len(p.copies) > 0 {
		if same, err := p.sourceHasSameFiles(p.copies[len(p.copies)-1].Shows); same || err != nil {
			return err
		}
	}
	// A copy of a copy has its births from the first store of the line.
	state, generation := p.source.State(), p.source.Generation()
	commit := max(cmp.Or(state.CopyOf, generation), state.Snapshots.Newest().Commit)
	return p.addCopy(index.FromSource, p.source.Index.Reader, state, commit, p.now)
}

func (p *planner) sourceHasSameFiles(commit uint64) (bool, error) {
	kept := index.FileTree{Reader: p.target, Blocks: p.target.BlockTable()}
	if commit != index.Alive {
		kept.Reader = p.target.At(commit, nil)
	}
	return kept.HasSameFiles(liveTree(p.source.Index.Reader), vfs.IsHiddenXattr)
}

func liveTree(r index.Reader) index.FileTree {
	return index.FileTree{Reader: r, Blocks: r.BlockTable()}
}

// keepTargetsFiles dates the copy by its last change, since nothing records when it was made.
func (p *planner) keepTargetsFiles() error {
	var lastChange time.Time
	err := p.target.Inodes(func(_ index.Ino, inode index.Inode) error {
		if inode.Ctime.After(lastChange) {
			lastChange = inode.Ctime
		}
		return nil
	})
	if err != nil {
		return err
	}
	return p.addCopy(index.FromTarget, p.target, p.targetState, p.targetState.CopyOf, lastChange)
}

// addCopy adds a copy of one side's live tree, without its orphans.
func (p *planner) addCopy(side index.Side, r index.Reader, state *txn.State, commit uint64, at time.Time) error {
	inTarget, inSource := byIdentity(p.targetState.Snapshots), byIdentity(p.source.State().Snapshots)
	isTaken := func(at time.Time) bool {
		id := identity{time: at.UnixNano()}
		return inTarget[id] != nil || inSource[id] != nil ||
			slices.ContainsFunc(p.copies, func(s index.MergedSnapshot) bool { return s.Time.Equal(at) })
	}
	for isTaken(at) {
		at = at.Add(time.Nanosecond)
	}
	s := index.Snapshot{Commit: commit, Kind: index.KeptCopy, Time: at, LastIno: state.LastIno, Inodes: state.Inodes, DataBytes: state.DataBytes}
	err := r.Orphans(func(ino index.Ino) error {
		inode, found, err := r.Inode(ino)
		if found {
			s.Inodes, s.DataBytes = s.Inodes-1, s.DataBytes-inode.DataBytes
		}
		return err
	})
	p.copies = append(p.copies, index.MergedSnapshot{Snapshot: s, Side: side, Shows: index.Alive})
	return err
}

// place gives each kept copy a commit, a name and a number that no other snapshot has. It returns all the target's snapshots, or nil
// if they are those of the source.
func (p *planner) place() (all []index.MergedSnapshot) {
	sources := p.source.State().Snapshots
	inSource := byIdentity(sources)
	var own []*index.MergedSnapshot
	for i := range p.copies {
		if s := inSource[identityOf(p.copies[i].Snapshot)]; s != nil {
			// The source was restored from this store, and has the same snapshot.
			p.copies[i].Name = s.Name
		} else {
			own = append(own, &p.copies[i])
		}
	}
	if len(own) == 0 {
		return nil
	}
	commits, names, numbers := map[uint64]bool{}, map[string]bool{}, map[uint32]bool{}
	add := func(s index.MergedSnapshot) {
		all = append(all, s)
		commits[s.Commit], names[s.Name], numbers[s.Number] = true, true, true
	}
	for _, s := range sources {
		add(index.MergedSnapshot{Snapshot: s.Snapshot, Side: index.FromSource, Shows: s.Commit})
	}
	slices.SortStableFunc(own, func(a, b *index.MergedSnapshot) int { return cmp.Compare(a.Shows, b.Shows) })
	var previous uint64
	for _, s := range own {
		s.Commit = max(s.Commit, previous+1)
		for commits[s.Commit] {
			s.Commit++
		}
		previous = s.Commit
		// What any snapshot of the target has now is not given to another. A follower may still have it in its kernel's caches.
		if s.Name == "" || names[s.Name] {
			s.Name = nameOfCopy(s.Time, func(name string) bool { return names[name] || p.targetState.Snapshots.Named(name) != nil })
		}
		if s.Number == 0 || numbers[s.Number] {
			s.Number = numberOfCopy(func(n uint32) bool { return numbers[n] || p.targetState.Snapshots.Numbered(n) != nil })
		}
		add(*s)
	}
	slices.SortFunc(all, func(a, b index.MergedSnapshot) int { return cmp.Compare(a.Commit, b.Commit) })
	return all
}

func nameOfCopy(at time.Time, isTaken func(string) bool) string {
	stem := "copy-" + at.UTC().Format("20060102T150405Z")
	name := stem
	for n := 2; isTaken(name); n++ {
		name = fmt.Sprintf("%s-%d", stem, n)
	}
	return name
}

// numberOfCopy picks at random, far from the low numbers that the source gives out. So a number rarely has to give way.
func numberOfCopy(isTaken func(uint32) bool) uint32 {
	const first = 1 << (txn.SnapshotNumberBits - 2)
	for {
		if n := first + rand.Uint32N(first); !isTaken(n) {
			return n
		}
	}
}

// describe completes the result.
func (p *planner) describe(expired []index.MergedSnapshot) {
	inTarget, inSource := byIdentity(p.targetState.Snapshots), byIdentity(p.source.State().Snapshots)
	isOwn := map[identity]bool{}
	for _, s := range p.copies {
		isOwn[identityOf(s.Snapshot)] = true
		p.result.Copies = append(p.result.Copies, s.Name)
		if s.Shows == index.Alive {
			p.result.Added = append(p.result.Added, s.Name)
		}
	}
	for _, s := range expired {
		isOwn[identityOf(s.Snapshot)] = true
		if s.Shows != index.Alive && inSource[identityOf(s.Snapshot)] == nil {
			p.result.Expired = append(p.result.Expired, s.Name)
		}
	}
	for _, s := range p.source.State().Snapshots {
		if inTarget[identityOf(s.Snapshot)] == nil {
			p.result.AddedSnapshots = append(p.result.AddedSnapshots, s.Name)
		}
	}
	for _, s := range p.targetState.Snapshots {
		if id := identityOf(s.Snapshot); inSource[id] == nil && !isOwn[id] {
			p.result.RemovedSnapshots = append(p.result.RemovedSnapshots, s.Name)
		}
	}
}
