package txn

import (
	"context"
	"errors"
	"slices"

	"github.com/gpufs/gpufs/index"
)

// FileEdit is what one epoch did to one inode and its data.
type FileEdit struct {
	Ino index.Ino
	// Inode has the new attributes. The commit updates DataBytes and StoredBytes.
	Inode index.Inode
	// Deleted removes the inode. Holes must then cover all of its blocks.
	Deleted bool
	// Reclaiming says that the edit is a step in deleting a file that has neither names nor users.
	Reclaiming bool
	// WasIndexed and WasOrphan say whether the index has the inode, and whether it lists it as having no name.
	WasIndexed, WasOrphan bool

	// Holes are punched first, and Blocks are then written. Both are in ascending order.
	Holes  []Span
	Blocks []BlockEdit
	// Recount repairs StoredBytes after recompression. It may be nil.
	Recount *Recount
}

// BlockEdit sets one slot of a block map. With neither Shared nor a record that has references, the slot becomes a hole.
type BlockEdit struct {
	Number int64
	// Shared is the id of an existing block. It must have been read from a file during the same epoch.
	Shared index.BlockID
	// New is the record of a block that has been appended. If it is a delta, it must have passed Epoch.HoldBases.
	New index.Block
}

// Recount repairs a file's StoredBytes. With the zero value, the commit adds up all the file's blocks.
type Recount struct {
	// For a large file that takes too long, so MeasureRecount finds the error beforehand. Later changes to the file add
	// and subtract true sizes, and so leave the error as it is, unless a commit has had to add the file up by itself.
	measuredAt uint64 // a commit
	delta      int64
}

// MeasureRecount does the work of a recount outside of any commit. Until the result has been committed, the caller must
// neither replace payloads nor ask for another recount of the file.
func (m *Manager) MeasureRecount(ctx context.Context, ino index.Ino) (_ *Recount, err error) {
	view, err := m.View(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, view.Close()) }()
	inode, _, err := view.Inode(ino)
	if err != nil {
		return nil, err
	}
	actual, err := StoredSize(view.Reader, view.BlockTable(), ino)
	return &Recount{measuredAt: view.Commit, delta: actual - inode.StoredBytes}, err
}

// applyFiles takes the edits in order of inode. New blocks get their ids in that order, so a file's ids form runs, and
// the files of one directory are neighbours in the block table.
func (e *Edit) applyFiles(files []FileEdit) error {
	// Shared blocks and bases gain their references first, since their source may have dropped them in the same epoch.
	var shared []index.BlockID
	for i := range files {
		for k := range files[i].Blocks {
			b := &files[i].Blocks[k]
			if b.Shared != 0 {
				shared = append(shared, b.Shared)
			} else if err := e.changeDependants(b.New.Bases, +1); err != nil {
				return err
			}
		}
	}
	slices.Sort(shared)
	if err := e.changeCounts(shared, +1); err != nil {
		return err
	}
	for i := range files {
		if err := e.applyFile(&files[i]); err != nil {
			return err
		}
	}
	return nil
}

// IsOrphan reports whether the file will exist without a name.
func (f *FileEdit) IsOrphan() bool { return f.Inode.Links == 0 && !f.Deleted }

func (e *Edit) applyFile(f *FileEdit) error {
	// Any mount of a copy deletes the orphans that were copied with it, and that does not count as a change of its own.
	if !f.Reclaiming || !f.WasOrphan {
		e.markDiverged()
	}
	if err := e.applyData(f); err != nil {
		return err
	}
	if f.IsOrphan() != f.WasOrphan {
		e.batch.SetOrphan(f.Ino, f.IsOrphan())
	}
	if f.WasIndexed {
		if err := e.discharge(f.Ino); err != nil {
			return err
		}
	}
	switch {
	case !f.Deleted:
		e.chargesFor(f.Ino).Add(&f.Inode)
		e.batch.SetInode(f.Ino, &f.Inode)
		if !f.WasIndexed {
			e.state.Inodes++
		}
	case f.WasIndexed:
		e.batch.DeleteInode(f.Ino)
		e.state.Inodes--
	}
	return nil
}

func (e *Edit) applyData(f *FileEdit) error {
	if len(f.Holes) == 0 && len(f.Blocks) == 0 && f.Recount == nil {
		return nil
	}
	hadMap := f.Inode.DataBytes > 0
	for _, hole := range f.Holes {
		if f.Inode.DataBytes == 0 {
			break
		}
		if err := e.punchHole(f, hole); err != nil {
			return err
		}
	}
	for rest := f.Blocks; len(rest) > 0; {
		pageNumber, count := rest[0].Number/index.MapPageSize, 1
		for count < len(rest) && rest[count].Number/index.MapPageSize == pageNumber {
			count++
		}
		if err := e.writePage(f, pageNumber, rest[:count], hadMap); err != nil {
			return err
		}
		rest = rest[count:]
	}
	return e.correctStoredBytes(f)
}

func (e *Edit) punchHole(f *FileEdit, hole Span) error {
	return hole.eachPage(e.reader, f.Ino, func(pageNumber int64, page *index.MapPage) error {
		if err := e.refPageForSnapshot(f.Ino, pageNumber, page); err != nil {
			return err
		}
		first, end := hole.slotsIn(pageNumber)
		for slot := first; slot < end; slot++ {
			if err := e.clearSlot(&f.Inode, &page[slot]); err != nil {
				return err
			}
		}
		e.batch.SetMapPage(f.Ino, pageNumber, page)
		return nil
	})
}

// writePage applies the edits that fall in one page of the map. A file that had no map is spared the lookup.
func (e *Edit) writePage(f *FileEdit, pageNumber int64, edits []BlockEdit, hadMap bool) error {
	var page index.MapPage
	if hadMap {
		if err := e.reader.MapPage(f.Ino, pageNumber, &page); err != nil {
			return err
		}
		if err := e.refPageForSnapshot(f.Ino, pageNumber, &page); err != nil {
			return err
		}
	}
	for i := range edits {
		slot := &page[edits[i].Number%index.MapPageSize]
		if err := e.clearSlot(&f.Inode, slot); err != nil {
			return err
		}
		if err := e.fillSlot(f, slot, &edits[i]); err != nil {
			return err
		}
	}
	e.batch.SetMapPage(f.Ino, pageNumber, &page)
	return nil
}

func (e *Edit) fillSlot(f *FileEdit, slot *index.BlockID, edit *BlockEdit) (err error) {
	b := edit.New
	switch {
	case edit.Shared != 0:
		// applyFiles has counted the reference.
		*slot = edit.Shared
		b, err = e.blocks.Get(edit.Shared)
	case b.References > 0:
		if b.Bases != "" {
			b.File, b.Number = f.Ino, edit.Number
		}
		*slot, err = e.addBlock(b)
	}
	e.countInFile(&f.Inode, b, +1)
	return err
}

func (e *Edit) clearSlot(inode *index.Inode, slot *index.BlockID) error {
	if *slot == 0 {
		return nil
	}
	b, err := e.changeCount(*slot, -1)
	e.countInFile(inode, b, -1)
	*slot = 0
	return err
}

func (e *Edit) countInFile(inode *index.Inode, b index.Block, sign int64) {
	inode.DataBytes += sign * int64(b.PlainSize)
	inode.StoredBytes += sign * int64(b.StoredSize)
	e.state.DataBytes += sign * int64(b.PlainSize)
}

// correctStoredBytes applies a recount. It also repairs an impossible size: while a recount is due, the sizes that are
// subtracted for released blocks may differ from those that were once added.
func (e *Edit) correctStoredBytes(f *FileEdit) (err error) {
	inode, recount := &f.Inode, f.Recount
	if recount != nil && recount.measuredAt > 0 && recount.measuredAt >= e.state.lastForcedRecount {
		inode.StoredBytes += recount.delta
		recount = nil
	}
	impossible := inode.StoredBytes < 0 || (inode.StoredBytes == 0) != (inode.DataBytes == 0)
	if impossible {
		e.state.lastForcedRecount = e.commit
	}
	if recount != nil || impossible {
		inode.StoredBytes, err = StoredSize(e.reader, e.blocks, f.Ino)
	}
	return err
}
