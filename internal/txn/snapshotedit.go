package txn

import (
	"slices"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
)

// A snapshot is the tree of files as one commit left it; index/history.go says how its records are kept. The edits in
// this file create, delete and restore snapshots. Their callers make sure that only one of them is at work on the list.

// SnapshotNumberBits is the width of a snapshot's number. The file layer puts it in the top bits of inode numbers.
const SnapshotNumberBits = 20

// AddSnapshot makes a snapshot of this commit. The name must be free.
//
// The snapshot leaves out orphans, the files that are in use but have no name. Nobody could reach them in it, and they
// would take space.
func (e *Edit) AddSnapshot(name string) (*Snapshot, error) {
	return e.AddSnapshotOfKind(name, index.Manual, time.Now())
}

// AddSnapshotOfKind is like AddSnapshot. A kind other than Manual needs the feature `retention`.
func (e *Edit) AddSnapshotOfKind(name string, kind index.SnapshotKind, now time.Time) (*Snapshot, error) {
	var orphans []index.Ino
	var orphanBytes int64
	err := e.reader.Orphans(func(ino index.Ino) error {
		inode, found, err := e.reader.Inode(ino)
		if !found {
			return err
		}
		orphans = append(orphans, ino)
		orphanBytes += inode.DataBytes
		// Exclude writes each page again, and an earlier snapshot may have the page as it is.
		return WholeFile.eachPage(e.reader, ino, func(number int64, page *index.MapPage) error {
			return e.refPageForSnapshot(ino, number, page)
		})
	})
	if err == nil && len(orphans) > 0 {
		err = e.batch.Exclude(orphans)
	}
	if err != nil {
		return nil, err
	}
	return e.addSnapshot(index.Snapshot{
		Name: name, Kind: kind, Time: now, Inodes: e.state.Inodes - int64(len(orphans)), DataBytes: e.state.DataBytes - orphanBytes,
	}), nil
}

// AddSnapshotWithOrphans is like AddSnapshot, but keeps every record, as the snapshots of the first release do.
func (e *Edit) AddSnapshotWithOrphans(name string) *Snapshot {
	return e.addSnapshot(index.Snapshot{Name: name, Time: time.Now(), Inodes: e.state.Inodes, DataBytes: e.state.DataBytes})
}

// addSnapshot fills in the record's commit, number and last inode.
func (e *Edit) addSnapshot(record index.Snapshot) *Snapshot {
	s := e.state
	// A number is reused only after a million others, long after the kernel has forgotten the inodes that carried it.
	const maxNumber = 1<<SnapshotNumberBits - 1
	for taken := true; taken; taken = s.Snapshots.Numbered(s.LastSnapshot) != nil {
		s.LastSnapshot = s.LastSnapshot%maxNumber + 1
	}
	record.Commit, record.Number, record.LastIno = e.generation, s.LastSnapshot, s.LastIno
	e.batch.SetSnapshot(record)
	e.markDiverged()
	s.Snapshots = s.Snapshots.with(record)
	return s.Snapshots[len(s.Snapshots)-1]
}

// DeleteSnapshots removes some snapshots from the list, and skips those that are not in it. Their records stay in the history
// table, and the totals say that a sweep is due to drop them.
//
// A backup stays an unchanged copy, since it gains nothing that a later copy could destroy. That copy compares all records, so it
// brings back a snapshot that the source still has.
func (e *Edit) DeleteSnapshots(doomed Snapshots) {
	isDoomed := doomed.commits()
	e.state.Snapshots = slices.DeleteFunc(slices.Clone(e.state.Snapshots), func(s *Snapshot) bool {
		if isDoomed[s.Commit] {
			s.Deleted.Store(true)
			e.batch.DeleteSnapshot(s.Snapshot)
		}
		return isDoomed[s.Commit]
	})
	e.state.Sweeping = true
}

// DropVersion removes a record that no snapshot has from the history table, and releases its blocks. It returns the stored
// bytes that this frees.
func (e *Edit) DropVersion(v index.Version) (freed int64, err error) {
	before := e.state.StoredBytes
	e.batch.Drop(v)
	err = e.changeCountsOfRecord(v.Record, -1)
	return before - e.state.StoredBytes, err
}

func (e *Edit) keepChangeLists() {
	if e.state.Features.Has(features.ChangeLists) {
		e.batch.KeepChangeLists()
	}
}

// FillChangeLists lists more of the history that the store had before the feature change-lists. It changes no file, so a
// backup is still an unchanged copy afterwards.
func (e *Edit) FillChangeLists(maxBytes int) error { return e.batch.FillChangeLists(maxBytes) }

// EndSweep records that every record in the history table belongs to a snapshot again.
func (e *Edit) EndSweep() { e.state.Sweeping = false }

// BeginRestore records that the live tree is to be made equal to a snapshot, and returns a new snapshot that can undo
// that. The caller must have called RefuseChanges.
func (e *Edit) BeginRestore(s *Snapshot, undoName string) (undo *Snapshot) {
	e.state.Restoring = s.Commit
	// RestoreRecord relies on this snapshot having every page, so it keeps any orphan that could not be deleted.
	return e.AddSnapshotWithOrphans(undoName)
}

// RestoreRecord puts a snapshot's record in the live tree. The page that it replaces keeps its references, since the
// snapshot from BeginRestore has that page.
func (e *Edit) RestoreRecord(record index.Record) error {
	if err := e.restoreCharged(record); err != nil {
		return err
	}
	return e.changeCountsOfRecord(record, +1)
}

// EndRestore records that the live tree equals the snapshot. Blocks may have been recompressed since the snapshot was
// made, so a recount is due.
func (e *Edit) EndRestore(s *Snapshot) {
	e.state.Inodes, e.state.DataBytes = s.Inodes, s.DataBytes
	e.state.Restoring = 0
	e.relabelAfterRestore(s)
	e.state.Recounting = true
}
