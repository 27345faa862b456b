package txn

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"maps"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/store/metalog"
)

// This file has the edits by which a store becomes a copy of another. The payloads that it lacks are first staged: they
// are appended, and recorded in a table of their own that no block map names. Adopt then makes all records those of the
// source in one commit. Until that commit the target is as it was.

// Origin identifies the first store in a line of copies. It is the same for a store and all its copies.
func (m *Manager) Origin() uint64 {
	return cmp.Or(m.State().Origin, binary.LittleEndian.Uint64(m.Store.Superblock.ID[:])|1)
}

// Generation is the number of the last commit, counted along the whole line of copies.
func (m *Manager) Generation() uint64 { return m.LastCommit() + m.State().Lead }

// SamePlain reports whether block a exists, and decodes to the same bytes as block b, which has the same id.
func SamePlain(a, b index.Block) bool {
	return a.References > 0 && a.PlainSize == b.PlainSize && a.PlainSum == b.PlainSum
}

// SamePayload is like SamePlain, and also requires the same stored bytes and the same bases.
func SamePayload(a, b index.Block) bool {
	return SamePlain(a, b) && a.StoredSize == b.StoredSize && a.StoredSum == b.StoredSum && a.Codec == b.Codec && a.Filter == b.Filter &&
		a.Bases == b.Bases
}

// Stage records appended payloads under the ids that they have in the source. A record without references removes the
// staged block with that id.
func (e *Edit) Stage(staged []blocks.Ref) error {
	table := e.batch.StagedTable()
	defer table.Save()
	for _, b := range staged {
		e.state.LastSegment = max(e.state.LastSegment, b.Segment)
		if err := table.Set(b.ID, b.Block); err != nil {
			return err
		}
	}
	return nil
}

// DropUnfinishedCopy forgets all staged blocks. A writer must call it before it runs the cleaner, to which they are dead.
func (m *Manager) DropUnfinishedCopy(ctx context.Context) error {
	found, err := m.Index.HasStaged()
	if err != nil || !found {
		return err
	}
	return m.Commit(ctx, func(e *Edit) error { return e.batch.DropStaged() })
}

// Removed is what the target of a copy had, and the source has not.
type Removed struct {
	Inodes, LogicalBytes int64
}

// Adoption is what the target of a copy has besides the records of its source.
type Adoption struct {
	// Snapshots are all that it has afterwards, in the order that index.Merge requires. If this is nil, it has those of the source.
	Snapshots []index.MergedSnapshot
	// Settings are the local settings that change.
	Settings map[index.Setting]string
}

// Adopt makes all records those of the source, except for the places of the blocks and for what the Adoption says. Every block of
// the source must be staged or present, either as no delta or with the bases that it has in the source. A delta that the source
// lacks must be deeper than its bases are there, or be staged as no delta. Nothing else may be using either Manager, and no file
// layer may be attached to this one.
//
// The commit has every record that differs, which may be all of them, so it is never held in memory. It is spooled to a
// temporary file, appended to the journal from there, and applied to the index a part at a time.
func (m *Manager) Adopt(source *Manager, own Adoption) (removed Removed, err error) {
	commit := m.epoch.number
	var storedBytes int64
	spooled, err := m.Log.Spool(m.Position(), func(emit func([]byte) error) (err error) {
		removed, storedBytes, err = m.writeDifference(source, own, commit, m.Index.NewPatch(emit))
		return err
	})
	if err != nil {
		return Removed{}, err
	}
	defer func() { err = errors.Join(err, spooled.Close()) }()
	claim := 3 * spooled.Size()
	if m.space.Claim(claim) {
		defer m.space.Release(claim)
	} else if !m.mayUseRoomForDeletions(storedBytes, spooled.Size()) {
		return Removed{}, errno.NoSpace
	}
	if err := spooled.Append(); err != nil {
		return Removed{}, m.Fail(err)
	}
	if err := m.applySpooled(spooled); err != nil {
		return Removed{}, m.Fail(err)
	}
	return removed, nil
}

// mayUseRoomForDeletions reports whether a commit of the given size changes almost nothing, or frees data.
func (m *Manager) mayUseRoomForDeletions(storedBytesAfter, size int64) bool {
	const tiny = 1 << 10
	return size <= tiny || storedBytesAfter < m.State().StoredBytes && size <= m.Claims.maxLogBytes(false, false)
}

func (m *Manager) applySpooled(spooled *metalog.Spooled) error {
	m.stampIndex(spooled.Link)
	err := spooled.Parts(func(part []byte) error {
		if err := m.Index.ReplayPart(part); err != nil {
			return err
		}
		if m.NeedsFlush() {
			m.Report("updating the index", m.FlushIndex(context.Background()))
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := m.Index.Replay(spooled.Link.Commit); err != nil {
		return err
	}
	if err := m.loadState(); err != nil {
		return err
	}
	m.hasCommitted = true
	m.Claims.UpdateReserve()
	return nil
}

// writeDifference fills a patch with every record that differs. It works on a copy of the committed state, and returns the size
// that the blocks will have.
func (m *Manager) writeDifference(source *Manager, adoption Adoption, commit uint64, patch *index.Patch) (Removed, int64, error) {
	own, wanted := m.state, source.State()
	own.segments = maps.Clone(own.segments)
	e := &Edit{state: &own, reader: m.Index.Reader, batch: patch.Batch, changedSegments: map[uint64]bool{}, commit: commit}
	e.keepChangeLists()

	var removed Removed
	counts := &adoptedCounts{source: source.Index.Reader, target: e.reader}
	var merge *index.Merge
	// Records that this store writes from now on must be younger than all those that it has been given.
	youngest := source.Generation()
	if all := adoption.Snapshots; all != nil {
		counts.maps.Snapshots, merge = all, &counts.maps
		youngest = max(youngest, all[len(all)-1].Commit+1)
	}
	err := patch.MatchTree(source.Index.Reader, merge, func(inode index.Inode) {
		removed.Inodes++
		removed.LogicalBytes += inode.DataBytes
	})
	if err != nil {
		return Removed{}, 0, err
	}
	needsRecount, err := e.adoptAllBlocks(counts, max(own.LastBlock, wanted.LastBlock), patch)
	if err != nil {
		return Removed{}, 0, err
	}
	if err := m.recordCommitter(e); err != nil {
		return Removed{}, 0, err
	}
	for setting, text := range adoption.Settings {
		patch.SetSetting(setting, text)
	}

	totals := wanted.Totals
	totals.StoredBytes, totals.LastSegment = own.StoredBytes, own.LastSegment
	totals.Origin, totals.CopyOf = source.Origin(), source.Generation()
	totals.Recounting = totals.Recounting || needsRecount
	totals.Lead = max(own.Lead, youngest-min(commit, youngest))
	patch.SetTotals(totals)
	return removed, totals.StoredBytes, patch.Flush()
}
