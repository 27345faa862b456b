package volume

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/index"
)

// ledger is the committer's copy of the volume's counters.
type ledger struct {
	index.Totals
	segments map[uint64]index.Segment
}

func (l *ledger) load(x *index.Index) (err error) {
	if l.Totals, err = x.Totals(); err == nil {
		l.segments, err = x.Segments()
	}
	return err
}

// folding turns an epoch's nodes and layers into index records.
type folding struct {
	*ledger
	reader  index.Reader
	batch   *index.Batch
	blocks  *index.BlockTable
	changed map[uint64]bool // segments
}

func (v *Volume) fold(e *epoch, nodes []frozen, amend func(*folding) error) error {
	f := &folding{
		ledger: &v.ledger, reader: v.index.Reader, batch: e.batch, blocks: e.batch.BlockTable(), changed: map[uint64]bool{},
	}
	// Blocks get their ids in this order, so that a file's ids are runs, and a directory's files are neighbours.
	slices.SortFunc(nodes, func(a, b frozen) int { return cmp.Compare(a.node.ino, b.node.ino) })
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
	return nil
}

func (f *folding) foldNode(z *frozen) error {
	n := z.node
	if z.layer != nil {
		if err := f.foldLayer(z); err != nil {
			return err
		}
	}
	if orphan := z.inode.Links == 0 && !z.deleted; orphan != n.listedOrphan {
		f.batch.SetOrphan(n.ino, orphan)
		n.listedOrphan = orphan
	}
	switch {
	case !z.deleted:
		if f.batch.SetInode(n.ino, &z.inode); !n.indexed {
			f.Inodes++
		}
	case n.indexed:
		f.batch.DeleteInode(n.ino)
		f.Inodes--
	}
	n.indexed = !z.deleted
	return nil
}

// foldLayer needs no lock: nothing changes a layer whose blocks are all stored.
func (f *folding) foldLayer(z *frozen) error {
	ino := z.node.ino
	release := func(_ int64, id *index.BlockID) error { return f.release(&z.inode, id) }
	save := func(number int64, page *index.MapPage) { f.batch.SetMapPage(ino, number, page) }
	hasMap := z.inode.DataBytes > 0
	for _, s := range z.layer.erased {
		if z.inode.DataBytes == 0 {
			break
		}
		if err := eachMapped(f.reader, ino, s, release, save); err != nil {
			return err
		}
	}

	for numbers := slices.Sorted(maps.Keys(z.layer.blocks)); len(numbers) > 0; {
		pageNumber := numbers[0] / index.MapPageSize
		var page index.MapPage
		if hasMap {
			if err := f.reader.MapPage(ino, pageNumber, &page); err != nil {
				return err
			}
		}
		for ; len(numbers) > 0 && numbers[0]/index.MapPageSize == pageNumber; numbers = numbers[1:] {
			id := &page[numbers[0]%index.MapPageSize]
			if err := f.release(&z.inode, id); err != nil {
				return err
			}
			if err := f.add(&z.inode, id, z.layer.blocks[numbers[0]].stored); err != nil {
				return err
			}
		}
		save(pageNumber, &page)
	}
	return nil
}

// add gives a block an id, and enters that in a slot of a file's map.
func (f *folding) add(inode *index.Inode, slot *index.BlockID, b index.Block) error {
	if b.References == 0 {
		return nil
	}
	f.LastBlock++
	*slot = f.LastBlock
	f.countInFile(inode, b, 1)
	f.countInSegment(*slot, b, 1)
	return f.blocks.Set(*slot, b)
}

// release makes a slot of a file's map a hole.
func (f *folding) release(inode *index.Inode, slot *index.BlockID) error {
	id := *slot
	if id == 0 {
		return nil
	}
	b, err := f.blocks.Get(id)
	if err != nil {
		return err
	}
	*slot = 0
	f.countInFile(inode, b, -1)
	if b.References--; b.References == 0 {
		f.countInSegment(id, b, -1)
	}
	return f.blocks.Set(id, b)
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
