package txn

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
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
	Snapshots            []string
}

// Adopt makes all records those of the source, except for the places of the blocks. Every block of the source must be
// staged or present, either as no delta or with the bases that it has in the source. Nothing else may be using either
// Manager, and no file layer may be attached to this one.
//
// The commit has every record that differs, which may be all of them, so it is never held in memory. It is spooled to a
// temporary file, appended to the journal from there, and applied to the index a part at a time.
func (m *Manager) Adopt(source *Manager) (removed Removed, err error) {
	commit := m.epoch.number
	spooled, err := m.Log.Spool(commit, func(emit func([]byte) error) (err error) {
		removed, err = m.writeDifference(source, commit, m.Index.NewPatch(emit))
		return err
	})
	if err != nil {
		return Removed{}, err
	}
	defer func() { err = errors.Join(err, spooled.Close()) }()
	claim := 3 * spooled.Size()
	if m.space.Claim(claim) {
		defer m.space.Release(claim)
	} else if !m.mayUseRoomForDeletions(source, spooled.Size()) {
		return Removed{}, errno.NoSpace
	}
	if err := spooled.Append(); err != nil {
		return Removed{}, m.Fail(err)
	}
	if err := m.applySpooled(commit, spooled); err != nil {
		return Removed{}, m.Fail(err)
	}
	return removed, nil
}

// mayUseRoomForDeletions reports whether a commit of the given size changes almost nothing, or frees data.
func (m *Manager) mayUseRoomForDeletions(source *Manager, size int64) bool {
	const tiny = 1 << 10
	return size <= tiny || source.State().StoredBytes < m.State().StoredBytes && size <= m.Claims.maxLogBytes(false, false)
}

func (m *Manager) applySpooled(commit uint64, spooled *blockstore.Spooled) error {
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
	if err := m.Index.Replay(commit); err != nil {
		return err
	}
	if err := m.loadState(); err != nil {
		return err
	}
	m.hasCommitted = true
	m.Claims.UpdateReserve()
	return nil
}

// writeDifference fills a patch with every record that differs. It works on a copy of the committed state.
func (m *Manager) writeDifference(source *Manager, commit uint64, patch *index.Patch) (Removed, error) {
	own, wanted := m.state, source.State()
	own.segments = maps.Clone(own.segments)
	e := &Edit{state: &own, reader: m.Index.Reader, batch: patch.Batch, changedSegments: map[uint64]bool{}, commit: commit}
	e.keepChangeLists()

	surplus, err := e.surplusReferences(source.Index.Reader)
	if err != nil {
		return Removed{}, err
	}
	const idsPerFlush = 16 << 10
	needsRecount := false
	for first := index.BlockID(0); first <= max(own.LastBlock, wanted.LastBlock); first += idsPerFlush {
		resized, err := e.adoptBlocks(source.Index.Reader, first, first+idsPerFlush-1, surplus)
		if err != nil {
			return Removed{}, err
		}
		if err := patch.Flush(); err != nil {
			return Removed{}, err
		}
		needsRecount = needsRecount || resized
	}
	removed := Removed{Snapshots: namesNotIn(own.Snapshots, wanted.Snapshots)}
	err = patch.MatchTree(source.Index.Reader, func(inode index.Inode) {
		if inode.Links > 0 {
			removed.Inodes++
			removed.LogicalBytes += inode.DataBytes
		}
	})
	if err != nil {
		return Removed{}, err
	}
	if err := patch.DropStaged(); err != nil {
		return Removed{}, err
	}
	e.saveSegments()
	if err := e.saveLinks(); err != nil {
		return Removed{}, err
	}

	totals, generation := wanted.Totals, source.Generation()
	totals.StoredBytes, totals.LastSegment = own.StoredBytes, own.LastSegment
	totals.Origin, totals.CopyOf = source.Origin(), generation
	totals.Recounting = totals.Recounting || needsRecount
	// Records that this store writes from now on must be younger than all those that it has been given.
	totals.Lead = max(own.Lead, generation-min(commit, generation))
	patch.SetTotals(totals)
	return removed, patch.Flush()
}

func namesNotIn(own, others Snapshots) (names []string) {
	for _, s := range own {
		if i := others.FirstFrom(s.Commit); i == len(others) || others[i].Commit != s.Commit {
			names = append(names, s.Name)
		}
	}
	return names
}

// surplusReferences counts the references that bases have in the source, and will lack here. There are some only where a
// delta is damaged in the source, and this store keeps a version of the block that needs no base.
func (e *Edit) surplusReferences(source index.Reader) (map[index.BlockID]uint64, error) {
	sourceBlocks, stagedBlocks, ownBlocks := source.BlockTable(), e.reader.StagedTable(), e.reader.BlockTable()
	isDeltaHere := func(id index.BlockID) (bool, error) {
		b, err := stagedBlocks.Find(id)
		if err == nil && b.References == 0 {
			b, err = ownBlocks.Find(id)
		}
		return b.Codec == codec.Delta, err
	}
	surplus := map[index.BlockID]uint64{}
	var release func(delta index.Block) error
	release = func(delta index.Block) error {
		for _, id := range delta.Bases.Blocks() {
			surplus[id]++
			base, err := sourceBlocks.Get(id)
			if err != nil {
				return err
			}
			if surplus[id] != base.References {
				continue
			}
			// Nothing here needs this base. If it is no delta here, the scan below releases its own bases.
			isDelta, err := isDeltaHere(id)
			if err == nil && isDelta {
				err = release(base)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return surplus, source.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		if b.Codec != codec.Delta {
			return nil
		}
		if isDelta, err := isDeltaHere(id); err != nil || isDelta {
			return err
		}
		return release(b)
	})
}

// adoptBlocks gives the blocks with ids from first to last the source's reference counts, less the surplus. It reports
// whether it has kept a payload whose size differs from the source's, which makes the stored sizes in the source's inodes
// wrong here.
func (e *Edit) adoptBlocks(source index.Reader, first, last index.BlockID, surplus map[index.BlockID]uint64) (resized bool, err error) {
	sourceBlocks, stagedBlocks := source.BlockTable(), e.reader.StagedTable()
	e.blocks = e.batch.BlockTable()
	defer e.blocks.Save()
	err = e.reader.Blocks(first, last, func(id index.BlockID, old index.Block) error {
		wanted, err := sourceBlocks.Find(id)
		if err != nil || wanted.References > 0 {
			return err
		}
		return e.setBlock(id, old, index.Block{})
	})
	if err != nil {
		return false, err
	}
	err = source.Blocks(first, last, func(id index.BlockID, wanted index.Block) error {
		old, err := e.blocks.Find(id)
		if err != nil {
			return err
		}
		staged, err := stagedBlocks.Find(id)
		if err != nil {
			return err
		}
		current := cmp.Or(staged, old)
		if !SamePlain(current, wanted) || current.Codec == codec.Delta && current.Bases != wanted.Bases {
			return fmt.Errorf("block %d was not copied; run this again", id)
		}
		if surplus[id] > wanted.Dependants {
			return fmt.Errorf("%w in the source: block %d has more dependants than it records", index.ErrDamaged, id)
		}
		if SamePayload(current, wanted) {
			place := blocks.PlaceOf(current)
			current = wanted
			current.Segment, current.Offset = place.Segment, place.Offset
		} else if current.Codec == codec.Delta {
			current.Depth = wanted.Depth
		}
		resized = resized || current.StoredSize != wanted.StoredSize
		current.References, current.Dependants = wanted.References-surplus[id], wanted.Dependants-surplus[id]
		if current.References == 0 {
			current = index.Block{}
		}
		if current == old {
			return nil
		}
		return e.setBlock(id, old, current)
	})
	return resized, err
}
