package vfs

import (
	"cmp"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/txn"
)

// layer is one epoch's changes to a file's data. A file has up to two: the dirty layer of the current epoch, and below it
// the frozen layer of the epoch that is being committed. Each hides what lies below it, down to the block map.
type layer struct {
	// holes are in ascending order, and do not touch each other. The blocks lie on top of them.
	holes  []txn.Span
	blocks map[int64]*dirtyBlock
	// These estimate the file's stored size until the commit: what the blocks take, and what they and the holes hide.
	ownBytes, hiddenBytes int64

	recount *txn.Recount
	// needsKernelInvalidation says that a background job changed st_blocks, which the kernel did not see.
	needsKernelInvalidation bool
}

// dirtyBlock is a written block that no commit has entered in a block map yet.
//
// It starts open, and writes change its buffer. It is then submitted to writeback, and its buffer never changes again.
// Once its payload is in a segment it is stored, and gives the buffer back. The node's mutex guards its fields, but
// writeback reads a submitted buffer without it.
type dirtyBlock struct {
	node   *node
	layer  *layer
	set    *dirtySet
	number int64

	// data is nil once the block is stored. The bytes between its end and the block size read as zeros.
	data    []byte
	setting codec.Setting
	// stored is the record of a stored block. It is empty for a block of zeros.
	stored index.Block
	// shared is the id of an existing block that the file now shares. stored then only gives its size.
	shared index.BlockID

	// writtenPages has a bit for each page of an open block whose last byte has been written since the block was opened.
	writtenPages uint64

	hasChecksum bool // stored.PlainSum is already set, and data is not all zeros
	submitted   bool
	replaced    bool // the block is no longer in its layer
}

func (b *dirtyBlock) isOpen() bool { return b.data != nil && !b.submitted }

// footprint is the block's stored size, or its plain size until it is compressed.
func (b *dirtyBlock) footprint() int64 { return int64(len(b.data)) + int64(b.stored.StoredSize) }

// size is the block's plain size.
func (b *dirtyBlock) size() int { return max(len(b.data), int(b.stored.PlainSize)) }

// resize changes the length of an open block. New bytes are not cleared.
func (b *dirtyBlock) resize(size int) {
	b.layer.ownBytes += int64(size - len(b.data))
	b.node.logicalBytes += int64(size - len(b.data))
	b.data = b.data[:size]
}

// dirtyLayer returns a locked node's dirty layer, and creates it if needed.
func (n *node) dirtyLayer() *layer {
	if n.dirty == nil {
		n.dirty = &layer{blocks: map[int64]*dirtyBlock{}}
	}
	return n.dirty
}

// openBlock returns a locked node's open block with that number, or nil.
func (n *node) openBlock(number int64) *dirtyBlock {
	if n.dirty == nil {
		return nil
	}
	if b := n.dirty.blocks[number]; b != nil && b.isOpen() {
		return b
	}
	return nil
}

// The next methods accept a nil layer, which has no changes.

func (l *layer) openBlocks() (open []*dirtyBlock) {
	if l == nil {
		return nil
	}
	for _, b := range l.blocks {
		if b.isOpen() {
			open = append(open, b)
		}
	}
	return open
}

// hasHole reports whether one hole covers all of a span.
func (l *layer) hasHole(s txn.Span) bool {
	if l == nil {
		return false
	}
	i := l.firstHoleEndingAfter(s.First)
	return i < len(l.holes) && l.holes[i].First <= s.First && s.End <= l.holes[i].End
}

// appendNumbers appends the numbers of the layer's blocks within a span, in no particular order.
func (l *layer) appendNumbers(numbers []int64, s txn.Span) []int64 {
	switch {
	case l == nil:
	case s.End-s.First < int64(len(l.blocks)):
		for number := s.First; number < s.End; number++ {
			if l.blocks[number] != nil {
				numbers = append(numbers, number)
			}
		}
	default:
		for number := range l.blocks {
			if s.First <= number && number < s.End {
				numbers = append(numbers, number)
			}
		}
	}
	return numbers
}

func (l *layer) firstHoleEndingAfter(number int64) int {
	i, _ := slices.BinarySearchFunc(l.holes, number+1, func(s txn.Span, end int64) int { return cmp.Compare(s.End, end) })
	return i
}

// addHole merges a span with the holes that it overlaps or touches.
func (l *layer) addHole(s txn.Span) {
	from := l.firstHoleEndingAfter(s.First - 1)
	to := from
	for ; to < len(l.holes) && l.holes[to].First <= s.End; to++ {
		s.First, s.End = min(s.First, l.holes[to].First), max(s.End, l.holes[to].End)
	}
	l.holes = slices.Replace(l.holes, from, to, s)
}

// findInLayers returns the newest dirty block with a number. If there is none, hidden says whether a hole hides the map.
func (n *node) findInLayers(number int64) (b *dirtyBlock, hidden bool) {
	for _, l := range [...]*layer{n.dirty, n.frozen} {
		if l != nil && l.blocks[number] != nil {
			return l.blocks[number], true
		}
		if l.hasHole(oneBlock(number)) {
			return nil, true
		}
	}
	return nil, false
}

func oneBlock(number int64) txn.Span { return txn.Span{First: number, End: number + 1} }

// storedBytes is exact after a commit. Before that, blocks that are not compressed yet count at their plain size.
func (n *node) storedBytes() int64 {
	bytes := n.inode.StoredBytes
	for _, l := range [...]*layer{n.frozen, n.dirty} {
		if l != nil {
			// Programs take a file with no stored bytes for one hole, so an estimate never goes that low.
			bytes = max(max(bytes-l.hiddenBytes, 0)+l.ownBytes, min(n.inode.Size, 1))
		}
	}
	return bytes
}

// hide prepares a span of a locked node to be covered by new blocks or by a hole. It removes the dirty layer's blocks in
// the span, and counts the size of what lies below. It returns about how many committed blocks that is.
func (c change) hide(n *node, s txn.Span) (committed int64, err error) {
	l := n.dirtyLayer()
	c.markDirty(n)
	if s == txn.WholeFile {
		l.hiddenBytes, n.logicalBytes = MaxFileSize/2, 0
		c.dropDirtyBlocks(n, s)
		return blocksIn(n.inode.DataBytes, c.blockSize), nil
	}
	var hiddenBytes, logicalBytes int64
	err = c.visit(n, s, func(old content) error {
		logicalBytes += int64(old.size())
		if l.blocks[old.number] == nil {
			hiddenBytes += old.footprint()
			committed++
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	l.hiddenBytes += hiddenBytes
	n.logicalBytes -= logicalBytes
	c.dropDirtyBlocks(n, s)
	return committed, nil
}

// hideBlock is hide for one block whose content the caller has just looked up.
func (c change) hideBlock(n *node, number int64, old *content) {
	l := n.dirtyLayer()
	c.markDirty(n)
	if l.blocks[number] == nil {
		l.hiddenBytes += old.footprint()
	}
	n.logicalBytes -= int64(old.size())
	c.dropDirtyBlocks(n, oneBlock(number))
}

func (c change) dropDirtyBlocks(n *node, s txn.Span) {
	l := n.dirty
	n.dataVersion++
	for _, number := range l.appendNumbers(nil, s) {
		b := l.blocks[number]
		delete(l.blocks, number)
		l.ownBytes -= b.footprint()
		b.replaced = true
		if b.isOpen() {
			c.freed = append(c.freed, b.data)
		}
	}
}

// punchHole turns a span of a locked node into a hole.
func (c change) punchHole(n *node, s txn.Span) error {
	committed, err := c.hide(n, s)
	if err != nil {
		return err
	}
	n.dirty.addHole(s)
	c.record.Hole(n.ino.InIndex(), s.First, s.End)
	c.epoch.AddBlockWork(committed)
	return nil
}

// install adds a block to a locked node's dirty layer. The caller has called hide for its number.
func (c change) install(n *node, b *dirtyBlock) {
	b.node, b.layer, b.set = n, n.dirty, c.dirty
	b.layer.blocks[b.number] = b
	b.layer.ownBytes += b.footprint()
	n.logicalBytes += int64(b.size())
	c.touched = append(c.touched, b)
	c.epoch.AddWeight(txn.BlockWeight)
}
