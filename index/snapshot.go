package index

import (
	"fmt"
	"time"
)

// SnapshotKind says who made a snapshot, and so who may delete it unasked.
type SnapshotKind uint8

// Stores hold these numbers. Only a store with the feature `retention` may have a kind other than Manual.
const (
	// Manual is for the snapshots that a user has asked for, including those that can undo a restore.
	Manual SnapshotKind = iota
	// Scheduled is for those of the snapshot schedule.
	Scheduled
	// KeptCopy is for an earlier copy that the target of a backup keeps.
	KeptCopy
)

var snapshotKindNames = [...]string{Manual: "manual", Scheduled: "scheduled", KeptCopy: "copy"}

func (k SnapshotKind) String() string {
	if int(k) < len(snapshotKindNames) {
		return snapshotKindNames[k]
	}
	return fmt.Sprint("kind ", uint8(k))
}

const tagSnapshotKind = 1

// Snapshot is the file tree as one commit left it.
type Snapshot struct {
	Commit uint64
	Name   string
	Time   time.Time
	// Number is unique among the volume's snapshots. It tells this snapshot's inode numbers from those of the others.
	Number uint32

	// These were the volume's totals at that commit.
	LastIno           Ino
	Inodes, DataBytes int64

	Kind SnapshotKind
}

func decodeSnapshot(c change, commit uint64) (Snapshot, error) {
	d := decodeValue(c.value)
	s := Snapshot{
		Commit: commit, Name: d.text(), Time: time.Unix(0, d.int()), Number: d.uint32(),
		LastIno: Ino(d.uint()), Inodes: d.size(), DataBytes: d.size(),
	}
	d.tagged(func(tag uint64, field *decoder) bool {
		if tag != tagSnapshotKind {
			return false
		}
		s.Kind = SnapshotKind(field.upTo(255))
		if int(s.Kind) >= len(snapshotKindNames) {
			field.noteUnknown(fmt.Sprint("a snapshot of ", s.Kind))
		}
		return true
	})
	return s, d.finish(c.key)
}

// Snapshots returns all snapshots, the oldest first.
func (r Reader) Snapshots() (all []Snapshot, err error) {
	err = r.scanNumbered(tableSnapshots, 0, maxNumber, func(commit uint64, c change) error {
		s, err := decodeSnapshot(c, commit)
		all = append(all, s)
		return r.skipUnknown(err)
	})
	return all, err
}

// SetSnapshot stores a snapshot's record.
func (b *Batch) SetSnapshot(s Snapshot) { b.setTogether(s.record()) }

func (s Snapshot) record() change {
	value := newValue(0).text(s.Name).int(s.Time.UnixNano()).uint(uint64(s.Number)).
		uint(uint64(s.LastIno)).size(s.Inodes).size(s.DataBytes)
	if s.Kind != Manual {
		value = value.tagged(tagSnapshotKind, encoder{}.uint(uint64(s.Kind)))
	}
	return change{tableSnapshots.with(s.Commit), value}
}

// DeleteSnapshot removes a snapshot's own record. The caller removes the history that only this snapshot needed.
func (b *Batch) DeleteSnapshot(s Snapshot) { b.set(tableSnapshots.with(s.Commit), nil) }
