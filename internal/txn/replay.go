package txn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/intentlog"
)

// After a crash, the writes in the intent log become one commit, before any other. A reader makes the same commit, with the same
// block ids, but only in memory. So nothing above this package needs to know about the intent log.

// listIntentLogs returns the intent logs that recovery must read. A reader beside a running writer has none: the writer has
// committed for it unless it has failed, and may give the next commit other contents.
func listIntentLogs(backing *store.Store, readOnly bool) (names []blockstore.Name, err error) {
	if backing.Remote || readOnly && backing.PrivateIndex {
		return nil, nil
	}
	sizes, err := backing.Disk.List(intentlog.Kind, 0)
	for number := range sizes {
		names = append(names, blockstore.Name{Kind: intentlog.Kind, Number: number})
	}
	return names, err
}

// recoveredIntents is what the intent logs have for the next commit. At most one of them has anything.
type recoveredIntents struct {
	names  []blockstore.Name
	writes []intentlog.Write
	// loss says why writes that were acknowledged are missing.
	loss error
}

func (m *Manager) readIntentLogs(names []blockstore.Name) (recoveredIntents, error) {
	found := recoveredIntents{names: names}
	for _, name := range names {
		writes, err := m.readIntentLog(name)
		if ahead, ok := errors.AsType[*intentlog.AheadError](err); ok {
			m.Recovery.intentLogCommit = max(m.Recovery.intentLogCommit, ahead.Durable)
		}
		if err != nil && !m.Blocks.ProvesDamage(err) {
			return found, err
		}
		if len(writes) > 0 && len(found.writes) > 0 {
			writes, err = nil, fmt.Errorf("the intent log is %w: two files have different writes for one commit", blockstore.ErrDamaged)
		}
		found.writes, found.loss = append(found.writes, writes...), cmp.Or(found.loss, err)
	}
	return found, nil
}

// replayIntents commits the writes, and removes the logs.
func (m *Manager) replayIntents(found recoveredIntents) error {
	if len(found.names) == 0 {
		return nil
	}
	if err := m.acceptIntentLoss(found.names, found.loss); err != nil {
		return err
	}
	if err := m.commitWrites(found); err != nil {
		return fmt.Errorf("cannot recover the last writes that were synced, which are still in the store: %w", err)
	}
	for _, name := range found.names {
		if err := m.Store.Disk.Remove(name); err != nil {
			return err
		}
	}
	// If commits were lost, their numbers are about to be used again, and a log that came back would be replayed over other contents.
	return m.Store.Disk.SyncNames(intentlog.Kind)
}

// readIntentLog returns the writes up to the first that is lost, also when it fails.
func (m *Manager) readIntentLog(name blockstore.Name) (writes []intentlog.Write, err error) {
	records, readErr := intentlog.Read(m.Store.Disk, m.Store.Superblock.ID, name, m.LastCommit()+1)
	opener := m.Log.Intents(m.Position())
	for _, sealed := range records {
		record, err := opener.Open(sealed)
		if err != nil {
			return writes, err
		}
		more, err := intentlog.Writes(record)
		if err != nil {
			return writes, err
		}
		writes = append(writes, more...)
	}
	return writes, readErr
}

// acceptIntentLoss reports a loss, unless that is nil, and keeps the logs.
func (m *Manager) acceptIntentLoss(names []blockstore.Name, loss error) error {
	if loss == nil {
		return nil
	}
	if m.options.ReadOnly {
		m.Recovery.LostCommits = cmp.Or(m.Recovery.LostCommits, loss)
		m.logger.Warn("some of the last writes that were synced are missing; run gpufs fsck", "cause", loss)
		return nil
	}
	for _, name := range names {
		if err := m.Store.SetAside(name); err != nil {
			return fmt.Errorf("%w, and the intent log cannot be set aside: %w; remove that cause, or mount with ro", loss, err)
		}
	}
	note := fmt.Sprintf("%v; the last writes that were synced are missing, and the intent log is kept under %s/ in the store", loss, blockstore.SetAsideFolder)
	m.Recovery.SetAside = append(m.Recovery.SetAside, note)
	m.logger.Error(note)
	return nil
}

// replayedBlock is a block with the writes applied to it.
type replayedBlock struct {
	data   []byte
	recipe index.Recipe
	// damage is why the old block could not be read. It is nil if it could, or if a write has replaced all of it.
	damage error
}

func (m *Manager) commitWrites(found recoveredIntents) error {
	if len(found.writes) == 0 {
		return nil
	}
	byFile := map[index.Ino][]intentlog.Write{}
	for _, w := range found.writes {
		byFile[w.Ino] = append(byFile[w.Ino], w)
	}
	if !m.options.ReadOnly {
		if err := m.recycleDeadSegments(); err != nil {
			return err
		}
	}
	var edits []FileEdit
	var places []blockstore.Place
	var loss error
	defer func() { m.Blocks.Unpin(places) }()
	for _, ino := range slices.Sorted(maps.Keys(byFile)) {
		edit, changed, err := m.replayFile(ino, byFile[ino])
		if err != nil {
			return err
		}
		for _, number := range slices.Sorted(maps.Keys(changed)) {
			b := changed[number]
			if b.damage != nil && loss == nil {
				loss = fmt.Errorf("inode %d was written at byte %d, where its block cannot be read: %w", ino, number*m.Store.BlockSize(), b.damage)
			}
			stored, appended, err := m.storeReplayed(b)
			if err != nil {
				return err
			}
			edit.Blocks, places = append(edit.Blocks, BlockEdit{Number: number, New: stored}), append(places, appended...)
		}
		edits = append(edits, edit)
	}
	if loss != nil && !m.options.ReadOnly && !m.options.repairing {
		// The disk may only be failing for a moment, or the segment may have been left behind in a move.
		return fmt.Errorf("%w; bring that segment back if you can, or else give the block up with gpufs fsck --repair", loss)
	}
	if err := m.acceptIntentLoss(found.names, loss); err != nil {
		return err
	}
	m.logger.Info("recovering synced writes from the intent log", "writes", len(found.writes), "files", len(edits))
	return m.Commit(context.Background(), func(e *Edit) error { return e.applyFiles(edits) })
}

// recycleDeadSegments takes back the room that an interrupted commit or recovery has used, which on a full disk is all that
// there is. The segments become spare files if the reserve is short.
func (m *Manager) recycleDeadSegments() error {
	segmentBytes, fullSegment := m.Blocks.SegmentUsage()
	m.space.SetBase(min(segmentBytes, fullSegment) + m.intentBlockBytes())
	for number := range m.Blocks.SegmentSizes() {
		if m.state.segments[number].LiveBytes > 0 {
			continue
		}
		if err := m.Blocks.RemoveSegment(context.Background(), number); err != nil {
			return err
		}
	}
	return nil
}

// replayFile applies writes to a file's inode, and to copies of its blocks.
func (m *Manager) replayFile(ino index.Ino, writes []intentlog.Write) (FileEdit, map[int64]*replayedBlock, error) {
	inode, found, err := m.Index.Inode(ino)
	if err == nil && !found {
		err = fmt.Errorf("the index is %w: it lacks inode %d", index.ErrDamaged, ino)
	}
	if err != nil {
		return FileEdit{}, nil, err
	}
	changed, blockSize := map[int64]*replayedBlock{}, m.Store.BlockSize()
	for _, w := range writes {
		for at, data := w.Offset, w.Data; len(data) > 0; {
			number, from := at/blockSize, int(at%blockSize)
			if changed[number] == nil {
				changed[number], err = m.loadForReplay(ino, number)
				if err != nil {
					return FileEdit{}, nil, err
				}
			}
			b, length := changed[number], min(len(data), int(blockSize)-from)
			b.data = append(b.data, make([]byte, max(from+length-len(b.data), 0))...)
			copy(b.data[from:], data[:length])
			b.recipe = w.Recipe
			if length == int(blockSize) {
				b.damage = nil
			}
			at, data = at+int64(length), data[length:]
		}
		inode.Size = max(inode.Size, w.Offset+int64(len(w.Data)))
		inode.Mtime, inode.Ctime = w.Time, w.Time
	}
	return FileEdit{Ino: ino, Inode: inode, WasIndexed: true, WasOrphan: inode.Links == 0}, changed, nil
}

func (m *Manager) loadForReplay(ino index.Ino, number int64) (*replayedBlock, error) {
	b := new(replayedBlock)
	err := EachMapped(m.Index.Reader, ino, Span{number, number + 1}, func(_ int64, id index.BlockID) error {
		record, err := m.Index.BlockTable().Get(id)
		if err != nil {
			return err
		}
		b.data = make([]byte, record.PlainSize)
		read := m.Blocks.StartRead([]blocks.Part{{Ref: blocks.Ref{ID: id, Block: record}, Length: int(record.PlainSize)}})
		if err := read.Wait(context.Background()); err != nil {
			return err
		}
		defer read.Release()
		copy(b.data, read.Parts[0].Bytes())
		return nil
	})
	if m.Blocks.ProvesDamage(err) && !errors.Is(err, index.ErrDamaged) {
		b.damage, err = err, nil
	}
	return b, err
}

// storeReplayed appends a block, and returns its record. A block of zeros gets an empty record, and no place.
func (m *Manager) storeReplayed(b *replayedBlock) (index.Block, []blockstore.Place, error) {
	if b.damage == nil && !slices.ContainsFunc(b.data, func(value byte) bool { return value != 0 }) {
		return index.Block{}, nil, nil
	}
	setting, compresses := b.recipe.Setting()
	if !compresses {
		setting = codec.Setting{Codec: codec.None, Level: codec.DefaultLevel}
	}
	payloads, err := m.Blocks.Compress([]blocks.Plain{{Bytes: b.data, Checksum: codec.Checksum(b.data), Setting: setting}}, make([]byte, len(b.data)))
	if err != nil {
		return index.Block{}, nil, err
	}
	if b.damage != nil {
		// Wrong checksums make it a damaged block like any other: reads fail, and fsck names its file.
		payloads[0].StoredSum, payloads[0].PlainSum = ^payloads[0].StoredSum, ^payloads[0].PlainSum
	}
	places, err := m.Blocks.Append(payloads, blockstore.Promised)
	return payloads[0].Block, places, err
}
