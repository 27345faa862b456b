package volume

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/gpufs/gpufs/index"
)

// A snapshot is the tree as one commit left it; index/history.go says how its records are kept. A block's count of
// references is that of its places in all pages of maps, past and present. So a snapshot costs nothing until a page
// that it has is changed.

// snapshot is one that exists, or did when it was looked up.
type snapshot struct {
	index.Snapshot
	gone atomic.Bool
}

// snapshots are in the order of their making. A list is replaced, and never changed.
type snapshots []*snapshot

func (all snapshots) find(match func(*snapshot) bool) *snapshot {
	if i := slices.IndexFunc(all, match); i >= 0 {
		return all[i]
	}
	return nil
}

func (all snapshots) named(name string) *snapshot {
	return all.find(func(s *snapshot) bool { return s.Name == name })
}

func (all snapshots) numbered(number uint32) *snapshot {
	return all.find(func(s *snapshot) bool { return s.Number == number })
}

// newest returns zeros if there is none.
func (all snapshots) newest() index.Snapshot {
	if len(all) == 0 {
		return index.Snapshot{}
	}
	return all[len(all)-1].Snapshot
}

// holding returns those that have a version of a record.
func (all snapshots) holding(v index.Version) snapshots {
	from := func(commit uint64) int {
		i, _ := slices.BinarySearchFunc(all, commit, func(s *snapshot, c uint64) int { return cmp.Compare(s.Commit, c) })
		return i
	}
	first := from(v.Birth)
	return all[first:max(first, from(v.Death))]
}

func readSnapshots(r index.Reader) (all snapshots, err error) {
	records, err := r.Snapshots()
	for _, record := range records {
		all = append(all, &snapshot{Snapshot: record})
	}
	return all, err
}

func (v *Volume) snapshots() snapshots { return v.published.Load().snapshots }

// SnapshotInfo describes a snapshot.
type SnapshotInfo struct {
	Name                 string
	Time                 time.Time
	Inodes, LogicalBytes int64
	// OwnBytes is the compressed data that nothing else holds, and that deleting it would free.
	OwnBytes int64
}

func (s *snapshot) info() SnapshotInfo {
	return SnapshotInfo{Name: s.Name, Time: s.Time, Inodes: s.Inodes, LogicalBytes: s.DataBytes}
}

// Snapshots lists them, the oldest first.
func (v *Volume) Snapshots() ([]SnapshotInfo, error) {
	// A volume that has failed is described as of its last commit.
	_ = v.Sync()
	all, committed := v.snapshots(), v.index.Durable()
	tallies := make(map[*snapshot]*index.Tally, len(all))
	for _, s := range all {
		tallies[s] = new(index.Tally)
	}
	err := committed.PastMapVersions(func(page index.Version) error {
		holders := all.holding(page)
		if len(holders) != 1 {
			return nil
		}
		ids, err := page.Blocks()
		tallies[holders[0]].Add(ids...)
		return err
	})
	infos, table := make([]SnapshotInfo, len(all)), committed.BlockTable()
	for i := 0; i < len(all) && err == nil; i++ {
		infos[i] = all[i].info()
		err = tallies[all[i]].Each(func(id index.BlockID, references uint64) error {
			b, err := table.Find(id)
			if b.References == references {
				infos[i].OwnBytes += int64(b.StoredSize)
			}
			return err
		})
	}
	return infos, err
}

// CheckSnapshotName returns why a name cannot be that of a snapshot.
func CheckSnapshotName(name string) error {
	if checkName(name) != nil || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return fmt.Errorf("%q cannot name a snapshot; use 1 to %d bytes of text, other than . and .., without a slash",
			name, MaxNameLength)
	}
	return nil
}

func (v *Volume) findSnapshot(name string) (*snapshot, error) {
	if s := v.snapshots().named(name); s != nil {
		return s, nil
	}
	return nil, fmt.Errorf("there is no snapshot %q; gpufs snapshot list names those there are", name)
}

// unusedName is a prefix and the time.
func (all snapshots) unusedName(prefix string) string {
	stem := prefix + time.Now().UTC().Format("20060102T150405Z")
	name := stem
	for n := 2; all.named(name) != nil; n++ {
		name = fmt.Sprintf("%s-%d", stem, n)
	}
	return name
}

// CreateSnapshot keeps all that was changed before the call. Without a name, it is named for the time.
func (v *Volume) CreateSnapshot(name string) (info SnapshotInfo, err error) {
	v.snapshotting.Lock()
	defer v.snapshotting.Unlock()
	name = cmp.Or(name, v.snapshots().unusedName(""))
	if err := CheckSnapshotName(name); err != nil {
		return info, err
	} else if v.snapshots().named(name) != nil {
		return info, fmt.Errorf("there is a snapshot %q already; choose another name, or delete it first", name)
	}
	err = v.withRoomForSnapshot(false, func() error {
		return v.commit(func(f *folding) error {
			info = f.addSnapshot(name)
			return nil
		})
	})
	return info, err
}

// withRoomForSnapshot first grows the reserve to what it must be afterwards.
func (v *Volume) withRoomForSnapshot(restoring bool, create func() error) error {
	if len(v.snapshots()) >= mostSnapshots {
		return fmt.Errorf("a volume can have %d snapshots; delete some first", mostSnapshots)
	}
	claim := metadataClaim + v.reserveFor(true, restoring) - v.reserveFor(len(v.snapshots()) > 0, false)
	if err := v.admit(claim); err != nil {
		return v.explain(err)
	}
	defer v.space.Release(claim)
	defer v.setReserve()
	return create()
}

func (f *folding) addSnapshot(name string) SnapshotInfo {
	// Numbers come round again only after a million others, long after any caller has forgotten them.
	for taken := true; taken; taken = f.snapshots.numbered(f.LastSnapshot) != nil {
		f.LastSnapshot = f.LastSnapshot%lastSnapshotNumber + 1
	}
	s := &snapshot{Snapshot: index.Snapshot{
		Commit: f.generation, Name: name, Time: time.Now(), Number: f.LastSnapshot,
		LastIno: f.LastIno, Inodes: f.Inodes, DataBytes: f.DataBytes,
	}}
	f.batch.SetSnapshot(s.Snapshot)
	f.CopyOf = 0
	f.snapshots = append(slices.Clip(f.snapshots), s)
	return s.info()
}

// DeleteSnapshot removes a snapshot at once, and then frees what only it held. If that is cut short it goes on in
// the background, also after a crash. It works on a full disk.
func (v *Volume) DeleteSnapshot(name string, progress Progress) (o Outcome, err error) {
	if err := v.admit(0); err != nil {
		return o, v.explain(err)
	}
	v.sweeping.Lock()
	defer v.sweeping.Unlock()
	if err := v.forgetSnapshot(name); err != nil {
		return o, err
	}
	defer v.wakeUpkeep()
	o.StoredBefore = v.published.Load().StoredBytes
	err = v.sweep(progress)
	o.StoredAfter = v.published.Load().StoredBytes
	return o, err
}

func (v *Volume) forgetSnapshot(name string) error {
	v.snapshotting.Lock()
	defer v.snapshotting.Unlock()
	s, err := v.findSnapshot(name)
	if err != nil {
		return err
	}
	return v.commit(func(f *folding) error {
		s.gone.Store(true)
		f.batch.DeleteSnapshot(s.Snapshot)
		f.snapshots = slices.DeleteFunc(slices.Clone(f.snapshots), func(other *snapshot) bool { return other == s })
		f.Sweeping, f.CopyOf = true, 0
		return nil
	})
}

// sweep drops the history that no snapshot needs. It needs the sweeping lock.
func (v *Volume) sweep(progress Progress) error {
	steps := steps{volume: v, progress: progress}
	err := v.index.Durable().History(func(old index.Version) error {
		// A snapshot that is made meanwhile gains history too, so the list is taken after the record.
		if len(v.snapshots().holding(old)) > 0 {
			return steps.skip()
		}
		return steps.add(old.Record, -1, func(b *index.Batch) { b.Drop(old) })
	})
	if err != nil {
		return err
	}
	return steps.commit(func(f *folding) { f.Sweeping = false })
}
