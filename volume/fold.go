package volume

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/index"
)

// summary is the volume's counters and snapshots.
type summary struct {
	index.Totals
	snapshots snapshots
}

// ledger is the committer's copy of them.
type ledger struct {
	summary
	segments map[uint64]index.Segment
}

func (l *ledger) load(x *index.Index) (err error) {
	if l.Totals, err = x.Totals(); err == nil {
		l.segments, err = x.Segments()
	}
	if err == nil {
		l.snapshots, err = readSnapshots(x.Reader)
	}
	return err
}

// folding turns an epoch's nodes and layers into index records.
type folding struct {
	*ledger
	generation uint64
	newest     index.Snapshot // before this commit
	reader     index.Reader
	batch      *index.Batch
	blocks     *index.BlockTable
	changed    map[uint64]bool // segments
}

func (v *Volume) fold(e *epoch, nodes []frozen, amend func(*folding) error) error {
	f := &folding{
		ledger: &v.ledger, reader: v.index.Reader, batch: e.batch, blocks: e.batch.BlockTable(), changed: map[uint64]bool{},
		generation: e.number + v.ledger.Lead, newest: v.ledger.snapshots.newest(),
	}
	// Blocks get their ids in this order, so that a file's ids are runs, and a directory's files are neighbours.
	slices.SortFunc(nodes, func(a, b frozen) int { return cmp.Compare(a.node.ino, b.node.ino) })
	if err := f.referToShared(nodes); err != nil {
		return err
	}
	for i := range nodes {
		if err := f.foldNode(&nodes[i]); err != nil {
			return err
		}
	}
	if amend != nil {
		if err := amend(f); err != nil {
			return err
		}
	}
	f.blocks.Save()
	for number := range f.changed {
		if f.batch.SetSegment(number, f.segments[number]); f.segments[number].LiveBytes == 0 {
			delete(f.segments, number)
		}
	}
	f.batch.SetTotals(f.Totals)
	if f.newest.Commit == 0 {
		return nil
	}
	return f.batch.Preserve(f.newest)
}

// referToShared comes before anything is released, since a block's source may have given it up in the same epoch.
func (f *folding) referToShared(nodes []frozen) error {
	var ids []index.BlockID
	for _, z := range nodes {
		if z.layer == nil {
			continue
		}
		for _, b := range z.layer.blocks {
			if b.shared != 0 {
				ids = append(ids, b.shared)
			}
		}
	}
	slices.Sort(ids)
	return f.refer(ids, +1)
}

func (f *folding) foldNode(z *frozen) error {
	n, ino := z.node, z.node.ino.stored()
	if !z.deleted || !n.listedOrphan {
		// Any mount deletes the orphans that a copy has brought, and that is no change of its own.
		f.CopyOf = 0
	}
	if z.layer != nil {
		if err := f.foldLayer(z); err != nil {
			return err
		}
	}
	if orphan := z.inode.Links == 0 && !z.deleted; orphan != n.listedOrphan {
		f.batch.SetOrphan(ino, orphan)
		n.listedOrphan = orphan
	}
	switch {
	case !z.deleted:
		if f.batch.SetInode(ino, &z.inode); !n.indexed {
			f.Inodes++
		}
	case n.indexed:
		f.batch.DeleteInode(ino)
		f.Inodes--
	}
	n.indexed = !z.deleted
	return nil
}

// foldLayer needs no lock: nothing changes a layer whose blocks are all stored.
func (f *folding) foldLayer(z *frozen) (err error) {
	const size = index.MapPageSize
	ino, hasMap := z.node.ino.stored(), z.inode.DataBytes > 0
	for _, s := range z.layer.erased {
		if z.inode.DataBytes == 0 {
			break
		}
		err := f.reader.MapPages(ino, s.first/size, (s.end-1)/size, func(number int64, page *index.MapPage) error {
			err := f.beforeChanging(ino, number, page)
			for i := max(s.first-number*size, 0); i < min(s.end-number*size, size) && err == nil; i++ {
				err = f.release(&z.inode, &page[i])
			}
			f.batch.SetMapPage(ino, number, page)
			return err
		})
		if err != nil {
			return err
		}
	}

	for numbers := slices.Sorted(maps.Keys(z.layer.blocks)); len(numbers) > 0; {
		pageNumber := numbers[0] / size
		var page index.MapPage
		if hasMap {
			if err = f.reader.MapPage(ino, pageNumber, &page); err == nil {
				err = f.beforeChanging(ino, pageNumber, &page)
			}
		}
		for ; err == nil && len(numbers) > 0 && numbers[0]/size == pageNumber; numbers = numbers[1:] {
			slot := &page[numbers[0]%size]
			if err = f.release(&z.inode, slot); err == nil {
				err = f.add(&z.inode, slot, z.layer.blocks[numbers[0]])
			}
		}
		if err != nil {
			return err
		}
		f.batch.SetMapPage(ino, pageNumber, &page)
	}

	// While a recount is due, what was taken away may be more or less than was once added.
	impossible := z.inode.StoredBytes < 0 || (z.inode.StoredBytes == 0) != (z.inode.DataBytes == 0)
	if z.layer.recount || impossible {
		z.inode.StoredBytes, err = storedSize(f.reader, f.blocks, ino)
	}
	return err
}

// beforeChanging counts the references of a page once more, if it is going to stay in the history as it is.
func (f *folding) beforeChanging(ino index.Ino, number int64, page *index.MapPage) error {
	if kept, err := f.reader.MapPageIsIn(f.newest, ino, number); !kept {
		return err
	}
	return f.refer(page[:], +1)
}

// add enters a block in a slot of a file's map. One that is not shared gets an id.
func (f *folding) add(inode *index.Inode, slot *index.BlockID, b *block) (err error) {
	stored := b.stored
	switch {
	case b.shared != 0:
		*slot = b.shared
		stored, err = f.blocks.Get(b.shared)
	case stored.References > 0:
		f.LastBlock++
		*slot = f.LastBlock
		f.countInSegment(*slot, stored, 1)
		err = f.blocks.Set(*slot, stored)
	}
	f.countInFile(inode, stored, 1)
	return err
}

// release makes a slot of a file's map a hole.
func (f *folding) release(inode *index.Inode, slot *index.BlockID) error {
	if *slot == 0 {
		return nil
	}
	b, err := f.referTo(*slot, -1)
	f.countInFile(inode, b, -1)
	*slot = 0
	return err
}

// refer changes the count of references of each block, and passes over holes.
func (f *folding) refer(ids []index.BlockID, change int) error {
	for _, id := range ids {
		if id == 0 {
			continue
		}
		if _, err := f.referTo(id, change); err != nil {
			return err
		}
	}
	return nil
}

func (f *folding) referTo(id index.BlockID, change int) (index.Block, error) {
	b, err := f.blocks.Get(id)
	if err != nil {
		return b, err
	}
	if b.References += uint64(change); b.References == 0 {
		f.countInSegment(id, b, -1)
	}
	return b, f.blocks.Set(id, b)
}

// rewrite gives a block another payload.
func (f *folding) rewrite(id index.BlockID, old, now index.Block) error {
	now.References = old.References
	f.countInSegment(id, old, -1)
	f.countInSegment(id, now, 1)
	return f.blocks.Set(id, now)
}

func (f *folding) countInFile(inode *index.Inode, b index.Block, sign int64) {
	inode.DataBytes += sign * int64(b.PlainSize)
	inode.StoredBytes += sign * int64(b.StoredSize)
	f.DataBytes += sign * int64(b.PlainSize)
}

func (f *folding) countInSegment(id index.BlockID, b index.Block, sign int64) {
	s, known := f.segments[b.Segment]
	if !known {
		s.First = id
	}
	f.segments[b.Segment] = index.Segment{
		LiveBytes: s.LiveBytes + sign*int64(b.StoredSize), First: min(s.First, id), Last: max(s.Last, id),
	}
	f.changed[b.Segment] = true
	f.StoredBytes += sign * int64(b.StoredSize)
	f.LastSegment = max(f.LastSegment, b.Segment)
}
