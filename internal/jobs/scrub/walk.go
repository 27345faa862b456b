package scrub

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/txn"
)

const (
	// listedBytes is about how much stored data one search of the block table covers. The index has no table by place, so the
	// blocks of some segments are collected from their ranges of ids, and sorted.
	listedBytes = 4 << 30
	// maxBatchBlocks bounds a batch of tiny blocks.
	maxBatchBlocks = 4096
)

// place orders blocks as they lie on the disk. The id only breaks ties.
type place struct {
	Segment uint64        `json:"segment"`
	Offset  int64         `json:"offset"`
	ID      index.BlockID `json:"id"`
}

func (p place) compare(other place) int {
	return cmp.Or(cmp.Compare(p.Segment, other.Segment), cmp.Compare(p.Offset, other.Offset), cmp.Compare(p.ID, other.ID))
}

func (p place) successor() place { return place{p.Segment, p.Offset, p.ID + 1} }

type segment struct {
	index.Segment
	number uint64
}

// listSegments returns the segments with live blocks, in order. It asks the index and not the disk, to include lost ones.
func listSegments(m *txn.Manager) ([]segment, error) {
	records, err := m.Index.Durable().Segments()
	all := make([]segment, 0, len(records))
	for number, record := range records {
		all = append(all, segment{record, number})
	}
	slices.SortFunc(all, func(a, b segment) int { return cmp.Compare(a.number, b.number) })
	return all, err
}

// walk visits the blocks of the wanted segments in batches, from a place on. each also gets the place at which to continue.
// Between batches, walk reports progress and gives way to other work.
func (s *scrub) walk(ctx context.Context, segments []segment, wanted func(uint64) bool, from place, each func([]blocks.Ref, place) error) error {
	segments = slices.DeleteFunc(slices.Clone(segments), func(g segment) bool { return !wanted(g.number) })
	for {
		for len(segments) > 0 && segments[0].number < from.Segment {
			segments = segments[1:]
		}
		if len(segments) == 0 {
			return nil
		}
		count := 0
		for bytes := int64(0); count < len(segments) && bytes < listedBytes; count++ {
			bytes += segments[count].LiveBytes
		}
		places, err := firstPlaces(ctx, s.txn.Index.Durable(), segments[:count], from, s.ListedBlocks)
		if err != nil {
			return err
		}
		if len(places) < s.ListedBlocks {
			segments = segments[count:]
		} else {
			from = places[len(places)-1].successor()
		}
		if err := s.visit(ctx, places, each); err != nil {
			return err
		}
	}
}

// visit looks each block up only when its turn has come, since the list may be minutes old by then.
func (s *scrub) visit(ctx context.Context, places []place, each func([]blocks.Ref, place) error) error {
	var batch []blocks.Ref
	for len(places) > 0 {
		batch = batch[:0]
		table, count := s.txn.Index.BlockTable(), 0
		for room := s.BatchBytes; count < min(len(places), maxBatchBlocks) && room > 0; count++ {
			b, err := table.Find(places[count].ID)
			if err != nil {
				return err
			}
			if b.References > 0 {
				batch, room = append(batch, blocks.Ref{ID: places[count].ID, Block: b}), room-int(b.StoredSize)
			}
		}
		if err := each(batch, places[count-1].successor()); err != nil {
			return err
		}
		places = places[count:]
		s.pacer.giveWay(ctx)
		if err := s.progress.Report(ctx, s.Bytes, s.TotalBytes); err != nil {
			return err
		}
	}
	return nil
}

// firstPlaces returns the first blocks of some segments from a place on, in order and up to a limit. Its memory is bounded by
// that limit, though a segment can have millions of blocks.
func firstPlaces(ctx context.Context, reader index.Reader, segments []segment, from place, limit int) ([]place, error) {
	wanted := make(map[uint64]bool, len(segments))
	for _, g := range segments {
		wanted[g.number] = true
	}
	var places []place
	keepFirst := func() {
		slices.SortFunc(places, place.compare)
		places = places[:min(len(places), limit)]
	}
	byFirstID := slices.SortedFunc(slices.Values(segments), func(a, b segment) int { return cmp.Compare(a.First, b.First) })
	var searchedTo index.BlockID
	for _, g := range byFirstID {
		if g.Last <= searchedTo {
			continue
		}
		err := reader.Blocks(max(g.First, searchedTo+1), g.Last, func(id index.BlockID, b index.Block) error {
			if p := (place{b.Segment, b.Offset, id}); wanted[b.Segment] && p.compare(from) >= 0 {
				places = append(places, p)
			}
			if len(places) == 2*limit {
				keepFirst()
			}
			return ctx.Err()
		})
		if err != nil {
			return nil, err
		}
		searchedTo = g.Last
	}
	keepFirst()
	return places, nil
}
