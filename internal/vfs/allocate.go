package vfs

import (
	"context"
	"errors"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/txn"
)

// fallocate claims disk space for the holes of a range, and keeps that claim until they are written, the range is erased
// or the volume is unmounted. A write into the range may use the claim where any other write would be refused.

const (
	// Space is preallocated and released a page at a time.
	pageSize     = 4 << 10
	pagesPerWord = 64
	// pageClaim also covers the tag of an encrypted payload, and the dead space that a segment may have without being worth cleaning.
	pageClaim = pageSize * 9 / 8
)

// allocations records the pages that fallocate has preallocated.
type allocations struct {
	pages atomic.Int64 // the total, which spares most writes the mutex
	kept  *kept.Table[allocatedRange]

	mu    sync.Mutex // guards files and its values
	files map[Ino]*allocation
}

type allocation struct {
	words map[int64]uint64 // a bitmap of the preallocated pages
	pages int64
	end   int64 // the highest offset that a range has reached
	// ranges cover the preallocated pages, and perhaps more.
	ranges []*kept.Slot[allocatedRange]
}

// allocatedRange is a record in kept memory. The next process preallocates the holes that the range has then.
type allocatedRange struct {
	ino         Ino
	offset, end int64
}

// keep adds a range to a file's records. The caller holds all.mu.
func (all *allocations) keep(a *allocation, added allocatedRange) {
	const maxRanges = 1024
	if count := len(a.ranges); count > 0 {
		if last := &a.ranges[count-1].Record; count == maxRanges || added.offset <= last.end && last.offset <= added.end {
			last.offset, last.end = min(last.offset, added.offset), max(last.end, added.end)
			return
		}
	}
	a.ranges = append(a.ranges, all.kept.Add(added))
}

// restoreAllocations claims the space of an earlier process's preallocations again.
func (fs *FS) restoreAllocations() {
	for _, slot := range slices.Collect(fs.allocations.kept.All()) {
		if err := fs.restoreAllocation(slot.Record); !errors.Is(err, errno.Stale) {
			fs.txn.Report("preallocating the space of an earlier fallocate", err)
		}
		fs.allocations.kept.Remove(slot)
	}
	if fs.allocations.pages.Load() > 0 {
		fs.txn.Claims.FitReserve()
	}
}

func (fs *FS) restoreAllocation(r allocatedRange) error {
	n, err := fs.nodes.pin(r.ino)
	if err != nil {
		return err
	}
	defer fs.nodes.unpin(n)
	if r.offset >= r.end || n.isDeleted() {
		return nil
	}
	holes, err := fs.holesOf(n, r.offset, r.end)
	if err != nil {
		return err
	}
	claimed, err := fs.claimPages(context.Background(), n, holes)
	n.mu.Lock()
	fs.openCharge(n)
	marked := fs.markAllocated(n, holes, r.end, claimed)
	fs.recharge(n)
	n.mu.Unlock()
	fs.releasePageClaims(claimed - marked)
	return err
}

// pageRange is the pages from first up to but not including end.
type pageRange struct{ first, end int64 }

func pagesOf(offset, end int64) pageRange {
	return pageRange{offset / pageSize, blocksIn(end, pageSize)}
}

// eachWord lists the words of a bitmap that the range touches, with the bits that lie within it.
func (r pageRange) eachWord(each func(word int64, mask uint64)) {
	for word := r.first / pagesPerWord; word*pagesPerWord < r.end; word++ {
		each(word, r.maskIn(word))
	}
}

func (r pageRange) maskIn(word int64) uint64 {
	from, to := max(r.first-word*pagesPerWord, 0), min(r.end-word*pagesPerWord, pagesPerWord)
	if from >= to {
		return 0
	}
	return ^uint64(0) >> (pagesPerWord - (to - from)) << from
}

// recordClaimPerPage is a page's share of the claim for its block's records.
func (fs *FS) recordClaimPerPage() int64 {
	return fs.txn.Claims.ForNewRecord() * pageSize / fs.blockSize
}

// Allocate preallocates disk space for the holes of a range, as much as they would take uncompressed. It fails if the disk has
// no room for them. If the room exists but other ranges have it, it succeeds and preallocates nothing. With grow, the file is
// extended to the range's end.
func (f *File) Allocate(ctx context.Context, offset, length int64, grow bool) error {
	if err := checkRange(offset, length); err != nil {
		return err
	}
	fs, n, end := f.fs, f.node, offset+length
	holes, err := fs.holesOf(n, offset, end)
	if err != nil {
		return err
	}
	needed := func() (int64, error) { return fs.allocations.unmarkedBytes(n.ino, holes), nil }
	if err := fs.checkRoom(ctx, n, needed); err != nil {
		return err
	}
	claimed, err := fs.claimPages(ctx, n, holes)
	if err != nil {
		return err
	}
	marked := int64(0)
	err = fs.updateNode(ctx, n, txn.MetadataClaim, func(c change) error {
		if err := checkMutable(n.inode.Flags); err != nil {
			return err
		}
		if err := c.admitBytes(n, claimed*pageSize); err != nil {
			return err
		}
		c.markModified(n)
		c.completes(n.ino)
		if grow {
			n.inode.Size = max(n.inode.Size, end)
		}
		marked = fs.markAllocated(n, holes, end, claimed)
		return nil
	})
	fs.releasePageClaims(claimed - marked)
	if marked*pageSize >= txn.NoticeableBytes {
		// Writing the range leaves dead blocks, so the room to clean them is taken now too.
		fs.txn.Claims.FitReserve()
	}
	return err
}

// markAllocated preallocates up to maxPages of a locked node's holes, and returns how many that is.
func (fs *FS) markAllocated(n *node, holes []pageRange, end, maxPages int64) (marked int64) {
	marked = fs.allocations.mark(n.ino, holes, end, maxPages)
	fs.countPreallocated(marked)
	n.allocatedBytes, n.allocatedEnd = fs.allocations.extentOf(n.ino)
	return marked
}

// holesOf returns the pages of a range that have no data.
func (fs *FS) holesOf(n *node, offset, end int64) (holes []pageRange, err error) {
	addHoleUpTo := func(to int64) {
		if offset < to {
			holes = append(holes, pagesOf(offset, to))
		}
	}
	err = fs.scan(n, fs.blocksOf(offset, end), func(c content) error {
		addHoleUpTo(c.number * fs.blockSize)
		offset = max(offset, c.number*fs.blockSize+int64(c.size()))
		return nil
	}, nil)
	addHoleUpTo(end)
	return holes, err
}

// claimPages claims space for those pages of the holes that are not preallocated yet, and returns their number.
func (fs *FS) claimPages(ctx context.Context, n *node, holes []pageRange) (pages int64, err error) {
	for _, hole := range holes {
		pages += hole.end - hole.first
	}
	free, fits, err := fs.roomForPages(ctx, pages)
	if err == nil && !fits {
		if err := fs.txn.Claims.MakeRoom(ctx); err != nil {
			return 0, err
		}
		free, fits, err = fs.roomForPages(ctx, pages)
	}
	if err != nil {
		return 0, err
	}
	if !fits {
		return 0, errno.NoSpace
	}
	pages -= fs.allocations.countMarked(n.ino, holes...)

	cannotFillUp := fs.txn.Store.Elastic && fs.txn.Store.MaxSize() == 0 && !fs.isLimited(n)
	// The bitmaps may take an eighth of the memory budget.
	const pagesPerByte = 2
	tooMany := pages+fs.allocations.pages.Load() > int64(fs.blocks.Memory.Budget)/8*pagesPerByte
	if pages == 0 || cannotFillUp || tooMany || pages*pageClaim > free*pageSize {
		return 0, nil
	}
	if !fs.txn.Claims.Preallocate(ctx, pages*pageClaim, pages*fs.recordClaimPerPage()) {
		return 0, ctx.Err()
	}
	return pages, nil
}

// roomForPages returns the number of free pages, and whether some pages would fit if nothing were preallocated.
func (fs *FS) roomForPages(ctx context.Context, pages int64) (free int64, fits bool, err error) {
	usage, err := fs.txn.Usage()
	free = (usage.FreeFor(ctx) + txn.UnusableBytes) / pageSize
	return free, pages <= free+fs.allocations.pages.Load()*pageClaim/pageSize, err
}

func (fs *FS) releasePageClaims(pages int64) {
	fs.txn.Claims.ReleasePayloads(pages * pageClaim)
	fs.txn.Claims.ReleaseRecords(pages * fs.recordClaimPerPage())
}

func (fs *FS) countPreallocated(change int64) {
	fs.allocations.pages.Add(change)
	fs.txn.Claims.CountPreallocated(change*pageSize, change*pageClaim)
}

// releaseAllocation ends the preallocation of the pages whose last byte lies in a range that was written or erased. It returns
// their size.
func (c change) releaseAllocation(n *node, offset, end int64) (bytes int64) {
	if n.allocatedBytes == 0 {
		return 0
	}
	released := c.allocations.release(n.ino, offset, end)
	n.allocatedBytes -= released * pageSize
	c.countPreallocated(-released)
	c.txn.Claims.ReleasePayloads(released * pageClaim)
	c.epoch.KeepClaim(released * c.recordClaimPerPage())
	return released * pageSize
}

// ReleaseAllocations ends all preallocations, for a volume that is closing. Their records stay in kept memory.
func (fs *FS) ReleaseAllocations() {
	fs.allocations.mu.Lock()
	defer fs.allocations.mu.Unlock()
	clear(fs.allocations.files)
	pages := fs.allocations.pages.Load()
	fs.releasePageClaims(pages)
	fs.countPreallocated(-pages)
}

// AllocatedBytes returns the size of all the pages that fallocate has preallocated.
func (fs *FS) AllocatedBytes() int64 { return fs.allocations.pages.Load() * pageSize }

// writeClaim says how a write gets its disk space.
type writeClaim struct {
	fs           *FS
	ino          Ino
	preallocated bool
	// records is what the write's change must claim. It is zero if fallocate has claimed that room.
	records int64
}

func (fs *FS) claimToWrite(ino Ino, offset, end int64) writeClaim {
	if fs.allocations.covers(ino, offset, end) {
		return writeClaim{fs: fs, ino: ino, preallocated: true}
	}
	touched := fs.blocksOf(offset, end)
	return writeClaim{fs: fs, ino: ino, records: (touched.End - touched.First) * fs.txn.Claims.ForNewRecord()}
}

// payloads claims space in segments.
func (c writeClaim) payloads(ctx context.Context, bytes int64) error {
	if !c.preallocated {
		return c.fs.txn.Claims.Payloads(ctx, bytes)
	}
	return c.fs.txn.Claims.PayloadsPreallocated(ctx, bytes, func() int64 { return c.fs.allocations.claimOf(c.ino) })
}

// countMarked returns how many pages of some ranges are preallocated for a file.
func (all *allocations) countMarked(ino Ino, ranges ...pageRange) (marked int64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	a := all.files[ino]
	if a == nil {
		return 0
	}
	for _, r := range ranges {
		r.end = min(r.end, blocksIn(a.end, pageSize))
		r.eachWord(func(word int64, mask uint64) { marked += int64(bits.OnesCount64(a.words[word] & mask)) })
	}
	return marked
}

// unmarkedBytes returns the size of the pages in some ranges that are not preallocated for a file.
func (all *allocations) unmarkedBytes(ino Ino, ranges []pageRange) int64 {
	pages := -all.countMarked(ino, ranges...)
	for _, r := range ranges {
		pages += r.end - r.first
	}
	return min(pages, MaxFileSize/pageSize) * pageSize
}

// bytesWithin returns how many bytes of a range lie in pages that are preallocated for a file.
func (all *allocations) bytesWithin(ino Ino, offset, end int64) int64 {
	pages := pagesOf(offset, end)
	first, last := pageRange{pages.first, pages.first + 1}, pageRange{pages.end - 1, pages.end}
	return all.countMarked(ino, pages)*pageSize -
		all.countMarked(ino, first)*(offset%pageSize) - all.countMarked(ino, last)*(pages.end*pageSize-end)
}

// mark marks the pages of the holes as preallocated, up to maxPages of them, and returns how many it has marked.
func (all *allocations) mark(ino Ino, holes []pageRange, end, maxPages int64) (added int64) {
	if maxPages == 0 {
		return 0
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.files == nil {
		all.files = map[Ino]*allocation{}
	}
	if all.files[ino] == nil {
		all.files[ino] = &allocation{words: map[int64]uint64{}}
	}
	a := all.files[ino]
	for _, hole := range holes {
		hole.eachWord(func(word int64, mask uint64) {
			if fresh := int64(bits.OnesCount64(mask &^ a.words[word])); added+fresh <= maxPages {
				a.words[word] |= mask
				added += fresh
			}
		})
	}
	a.pages += added
	a.end = max(a.end, end)
	all.keep(a, allocatedRange{ino, holes[0].first * pageSize, end})
	return added
}

// covers reports whether a write to a range may use the file's claim. Each piece of the size of an ordinary write must have a
// preallocated page, so that one such page does not admit a long direct write.
func (all *allocations) covers(ino Ino, offset, end int64) bool {
	for offset < end {
		pieceEnd := offset + min(end-offset, maxWriteBytes)
		if all.pages.Load() == 0 || all.countMarked(ino, pagesOf(offset, pieceEnd)) == 0 {
			return false
		}
		offset = pieceEnd
	}
	return true
}

// claimOf returns the whole claim that is preallocated for a file.
func (all *allocations) claimOf(ino Ino) int64 {
	bytes, _ := all.extentOf(ino)
	return bytes / pageSize * pageClaim
}

// extentOf returns the size of the pages that are preallocated for a file, and the highest offset that a range has reached.
func (all *allocations) extentOf(ino Ino) (bytes, end int64) {
	if all.pages.Load() == 0 {
		return 0, 0
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	if a := all.files[ino]; a != nil {
		return a.pages * pageSize, a.end
	}
	return 0, 0
}

// release unmarks the pages whose last byte lies in a range, and returns how many were marked.
func (all *allocations) release(ino Ino, offset, end int64) (released int64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	a := all.files[ino]
	if a == nil {
		return 0
	}
	pages := pageRange{offset / pageSize, end / pageSize}
	if end >= a.end {
		pages.end = blocksIn(a.end, pageSize)
		for _, slot := range a.ranges {
			slot.Record.end = min(slot.Record.end, offset)
		}
	}
	unmark := func(word int64, mask uint64) {
		released += int64(bits.OnesCount64(a.words[word] & mask))
		a.words[word] &^= mask
		if a.words[word] == 0 {
			delete(a.words, word)
		}
	}
	// Iterate over the range or over the bitmap, whichever is shorter.
	if (pages.end-pages.first)/pagesPerWord < int64(len(a.words)) {
		pages.eachWord(unmark)
	} else {
		for word := range a.words {
			unmark(word, pages.maskIn(word))
		}
	}
	a.pages -= released
	if a.pages == 0 {
		for _, slot := range a.ranges {
			all.kept.Remove(slot)
		}
		delete(all.files, ino)
	}
	return released
}
