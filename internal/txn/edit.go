package txn

import (
	"errors"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
)

// Edit changes the records of one commit. Each exported method keeps block maps, reference counts and totals in
// agreement. An Edit is valid only inside the function that was passed to Commit.
type Edit struct {
	state *committedState
	// generation is the commit's number as records and snapshots carry it. In a copy it is ahead of the log's numbers.
	generation uint64
	// newestSnapshot is the newest one before this commit, or zero.
	newestSnapshot  index.Snapshot
	reader          index.Reader
	batch           *index.Batch
	blocks          *index.BlockTable
	changedSegments map[uint64]bool
	commit          uint64
	links           linkChanges
	usage           usageEdit
	// nextEpoch is the epoch that takes changes while this commit runs.
	nextEpoch *Epoch
}

func (m *Manager) applyEdits(epoch *Epoch, files []FileEdit, more func(*Edit) error) error {
	e := &Edit{
		state: &m.state, generation: epoch.number + m.state.Lead, newestSnapshot: m.state.Snapshots.Newest(),
		reader: m.Index.Reader, batch: epoch.batch, blocks: epoch.batch.BlockTable(),
		changedSegments: map[uint64]bool{}, commit: epoch.number, nextEpoch: m.epoch, usage: newUsageEdit(),
	}
	e.keepChangeLists()
	lastBlock := e.state.LastBlock
	if err := e.applyFiles(files); err != nil {
		return err
	}
	if more != nil {
		if err := more(e); err != nil {
			return err
		}
	}
	if e.state.LastBlock > lastBlock {
		if err := m.recordWriter(e); err != nil {
			return err
		}
	}
	if err := m.recordCommitter(e); err != nil {
		return err
	}
	e.blocks.Save()
	e.saveSegments()
	if err := e.saveLinks(); err != nil {
		return err
	}
	if err := e.saveUsage(m.ledger); err != nil {
		return err
	}
	e.batch.SetTotals(e.state.Totals)
	if e.newestSnapshot.Commit == 0 {
		return nil
	}
	return e.batch.Preserve(e.newestSnapshot)
}

func (e *Edit) saveSegments() {
	for number := range e.changedSegments {
		segment := e.state.segments[number]
		e.batch.SetSegment(number, segment)
		if segment.LiveBytes == 0 {
			delete(e.state.segments, number)
		}
	}
}

// markDiverged records that a copy now has changes of its own, after which a later copy refuses to overwrite it.
func (e *Edit) markDiverged() { e.state.CopyOf = 0 }

// MoveBlock records that the cleaner has copied a payload. It does nothing if the block has been freed or rewritten since.
func (e *Edit) MoveBlock(id index.BlockID, from blockstore.Place, to index.Block) error {
	old, err := e.blocks.Find(id)
	if err != nil || old.References == 0 || blocks.PlaceOf(old) != from {
		return err
	}
	return e.setPayload(id, old, old.PlacedAt(to))
}

// ReplacePayload gives a block another encoding of the same bytes. Either encoding may be a delta: the block takes
// references on its new bases, and releases the old ones. It sets the record's Depth and AloneSize itself.
//
// It returns the block's reference count. That is zero, and nothing changes, if the block has been freed or if the new
// payload is a delta that the block cannot become. That is so if a base is gone or too deep, or if the block is a base
// itself and would get deeper.
//
// The stored sizes in the inodes that have the block are wrong from now on, so the totals say that a recount is due.
func (e *Edit) ReplacePayload(id index.BlockID, payload index.Block) (references uint64, err error) {
	old, err := e.blocks.Find(id)
	if err != nil || !SamePlain(old, payload) {
		return 0, err
	}
	if payload.Codec == codec.Delta {
		err = e.prepareDelta(id, old, &payload)
	}
	if errors.Is(err, ErrBadBase) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	e.state.Recounting = true
	// In this order, a reader that sees the index halfway finds the bases of whichever record it has.
	if err := e.changeDependants(payload.Bases, +1); err != nil {
		return 0, err
	}
	if err := e.setPayload(id, old, payload); err != nil {
		return 0, err
	}
	return old.References, e.changeDependants(old.Bases, -1)
}

// EndRecount records that the stored sizes in all inodes are right again.
func (e *Edit) EndRecount() { e.state.Recounting = false }
