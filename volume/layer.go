package volume

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/gpufs/gpufs/index"
)

// layer is one epoch's changes to a file's data. It hides what lies below it: the layer being committed, and
// then the map.
type layer struct {
	// erased are the stretches that became holes, in order and apart. blocks were written after that.
	erased []span
	blocks map[int64]*block

	// For the file's stored size before the commit: what the blocks take, and what they and the holes hide.
	bytes, hidden int64
	// recount has the commit add that size up anew.
	recount bool
	// unasked changes were not made through a File, so callers must be told of the new size.
	unasked bool
}

// span is the block numbers from first up to end.
type span struct{ first, end int64 }

var everything = span{0, math.MaxInt64}

// block is a written block that no commit has entered in a map yet.
//
// It is open while writes change its buffer; then sealed, and queued for compression; then stored, when it gives
// the buffer back. Its fields are guarded by its node's mutex, but a sealed buffer never changes, and can be read
// without it by the writeback that owns it.
type block struct {
	node   *node
	layer  *layer
	epoch  *epoch
	number int64

	data   []byte        // the plain bytes, in a buffer of the block size; what follows them reads as zeros
	stored index.Block   // once data is nil; a block of zeros stays empty
	shared index.BlockID // of a block that exists already; stored then only tells its size
	summed bool          // stored.PlainSum is set, and data is not all zeros
	sealed bool
	// replaced blocks are no longer in their layer.
	replaced bool
}

func (b *block) footprint() int64 { return int64(len(b.data)) + int64(b.stored.StoredSize) }

func (n *node) pendingLayer() *layer {
	if n.pending == nil {
		n.pending = &layer{blocks: map[int64]*block{}}
	}
	return n.pending
}

// covering returns the first erased span that ends after a block.
func (l *layer) covering(number int64) int {
	i, _ := slices.BinarySearchFunc(l.erased, number+1, func(s span, end int64) int { return cmp.Compare(s.end, end) })
	return i
}

func (l *layer) erases(s span) bool {
	if l == nil {
		return false
	}
	i := l.covering(s.first)
	return i < len(l.erased) && l.erased[i].first <= s.first && s.end <= l.erased[i].end
}

func (l *layer) addErased(s span) {
	from := l.covering(s.first - 1)
	to := from
	for ; to < len(l.erased) && l.erased[to].first <= s.end; to++ {
		s = span{min(s.first, l.erased[to].first), max(s.end, l.erased[to].end)}
	}
	l.erased = slices.Replace(l.erased, from, to, s)
}

// appendNumbers appends the numbers of its blocks within a span, in no order.
func (l *layer) appendNumbers(numbers []int64, s span) []int64 {
	switch {
	case l == nil:
	case s.end-s.first < int64(len(l.blocks)):
		for number := s.first; number < s.end; number++ {
			if l.blocks[number] != nil {
				numbers = append(numbers, number)
			}
		}
	default:
		for number := range l.blocks {
			if s.first <= number && number < s.end {
				numbers = append(numbers, number)
			}
		}
	}
	return numbers
}

// find returns the newest layer's block, and whether the layers settle what is there: a hole, if there is no block.
func (n *node) find(number int64) (b *block, settled bool) {
	for _, l := range [...]*layer{n.pending, n.committing} {
		if l != nil && l.blocks[number] != nil {
			return l.blocks[number], true
		}
		if l.erases(span{number, number + 1}) {
			return nil, true
		}
	}
	return nil, false
}

// content is a block of a file that is not a hole: in a buffer, or else stored.
type content struct {
	number int64
	data   []byte
	stored index.Block
	id     index.BlockID // zero until its first commit
}

func (c content) footprint() int64 { return int64(len(c.data)) + int64(c.stored.StoredSize) }
func (c content) size() int        { return max(len(c.data), int(c.stored.PlainSize)) }

// visit lists, in order, the blocks that a locked node has within a span. each may return index.ErrStop.
func (v *Volume) visit(n *node, s span, each func(content) error) error {
	if n.deleted && v.Follows() {
		return n.visitRemains(s, each)
	}
	layered := n.committing.appendNumbers(n.pending.appendNumbers(nil, s), s)
	slices.Sort(layered)
	layered = slices.Compact(layered)
	var stop error
	table := v.index.BlockTable()
	visitStored := func(number int64, id index.BlockID) {
		var stored index.Block
		if stored, stop = table.Get(id); stop == nil {
			stop = each(content{number: number, stored: stored, id: id})
		}
	}
	visitLayered := func(below int64) {
		for ; stop == nil && len(layered) > 0 && layered[0] < below; layered = layered[1:] {
			if b, _ := n.find(layered[0]); b != nil && b.shared != 0 {
				visitStored(b.number, b.shared)
			} else if b != nil && b.footprint() > 0 {
				stop = each(content{number: b.number, data: b.data, stored: b.stored})
			}
		}
	}

	if mapped := (span{s.first, min(s.end, n.mappedBlocks)}); mapped.first < mapped.end &&
		!n.pending.erases(mapped) && !n.committing.erases(mapped) {
		err := eachMapped(n.records.Reader, n.ino.stored(), mapped, func(number int64, id index.BlockID) error {
			visitLayered(number)
			if _, settled := n.find(number); stop == nil && !settled {
				visitStored(number, id)
			}
			return stop
		})
		if err != nil {
			return n.records.explainLoss(err)
		}
	}
	if visitLayered(s.end); errors.Is(stop, index.ErrStop) {
		return nil
	}
	return stop
}

// eachMapped lists the ids that a map has within a span.
func eachMapped(r index.Reader, ino index.Ino, s span, each func(number int64, id index.BlockID) error) error {
	const size = index.MapPageSize
	return r.MapPages(ino, s.first/size, (s.end-1)/size, func(number int64, page *index.MapPage) error {
		for i := max(s.first-number*size, 0); i < min(s.end-number*size, size); i++ {
			if page[i] == 0 {
				continue
			}
			if err := each(number*size+i, page[i]); err != nil {
				return err
			}
		}
		return nil
	})
}

// storedBytes is exact after a commit. Before it, blocks that are not compressed yet count in full.
func (n *node) storedBytes() int64 {
	bytes := n.inode.StoredBytes
	for _, l := range [...]*layer{n.committing, n.pending} {
		if l != nil {
			// Programs take a size of zero for a file that is one hole, so an estimate never goes that low.
			bytes = max(max(bytes-l.hidden, 0)+l.bytes, min(n.inode.Size, 1))
		}
	}
	return bytes
}
