package vfs

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/internal/blocks"
)

const (
	// The window is how far ahead of its reader a stream is decoded. It starts at the minimum, and doubles with each step.
	minWindow = 2 << 20
	maxWindow = 48 << 20
	// remoteWindowFactor widens the window over a network, to have more requests in flight.
	remoteWindowFactor = 4
	// deepWindowFactor widens the window, but not its steps, in two cases. A step with deltas takes a round trip to the engine for its
	// bases too. And once a reader has read as much as the wider window, that window keeps the disk busy while steps are decoded.
	deepWindowFactor = 2
	// The window is refilled in this many steps. Each should be large enough for the GPU.
	stepsPerWindow = 4
	// Over a network, the window grows by this much for each byte that was read. All requests share the link, so a window that
	// opened at once would delay the bytes that are needed first, and waste downloads on a reader that stops early.
	remoteGrowth = 4
)

// readAhead decodes ahead of a file's sequential readers, in batches that are large enough for a GPU. All open Files of an inode
// share it, and it needs no closing.
type readAhead struct {
	mu   sync.Mutex // guards runs; no lock of this package is taken under it
	runs runs
	// hasDeltas says whether the latest step had any.
	hasDeltas atomic.Bool
	// isCrowded is set while crowdedFiles lists it.
	isCrowded atomic.Bool
}

// crowdedFiles bounds the memory of all runs together. Any node may keep a few, but only the latest files to need more may keep those.
type crowdedFiles struct {
	added  atomic.Uint64
	latest [512]atomic.Pointer[readAhead]
}

// fewRuns is how many runs a file can have without counting as crowded.
const fewRuns = 2

// add lists a file unless it is listed, and makes the file that it displaces forget its runs. No lock may be held.
func (c *crowdedFiles) add(a *readAhead) {
	if a.isCrowded.Swap(true) {
		return
	}
	old := c.latest[c.added.Add(1)%uint64(len(c.latest))].Swap(a)
	if old == nil {
		return
	}
	old.mu.Lock()
	defer old.mu.Unlock()
	old.runs = runs{}
	old.isCrowded.Store(false)
}

// readAheadOf is told of each read before it is made, and of the file's size.
func (f *File) readAheadOf(offset, length, size int64) {
	read := byteRange{offset, offset + min(length, size-offset)}
	if read.length() <= 0 || size <= sequentialRun || read.length() == size {
		return
	}
	a := &f.node.readAhead
	a.mu.Lock()
	step := a.nextStep(f.fs, read, size)
	count := len(a.runs.all)
	a.mu.Unlock()
	if count > fewRuns {
		f.fs.crowded.add(a)
	}
	if len(step) > 0 {
		a.hasDeltas.Store(f.prefetch(step))
	}
}

// nextStep records a read, and returns what should be decoded now. The caller holds a.mu.
func (a *readAhead) nextStep(fs *FS, read byteRange, size int64) []byteRange {
	r := a.runs.add(read)
	if r.end >= size {
		r.stream.End()
		r.stream = nil
		return nil
	}
	if !r.isSequential() || r.end-read.end > toleranceOf(read) {
		return nil
	}
	if r.stream == nil {
		r.stream = fs.blocks.NewStream()
	}
	share := r.stream.Share()
	if share < read.length() {
		// The requests themselves fill the cache, and would evict what is decoded ahead before it is read.
		return nil
	}
	factor := int64(1)
	if fs.txn.Store.Remote {
		factor = remoteWindowFactor
	}
	if read.end < r.end {
		r.fetchedTo = max(r.fetchedTo, r.end)
	} else {
		// The read itself joins the first batch.
		r.fetchedTo = max(r.fetchedTo, read.start)
	}
	steps := int64(stepsPerWindow)
	if fs.txn.Store.Remote {
		r.window = min(factor*minWindow+remoteGrowth*min(r.length(), factor*maxWindow), factor*maxWindow)
		if r.window < share {
			// No byte of a step can be read until all of it has arrived.
			steps *= 2
		}
	}
	r.window = max(min(max(r.window, factor*minWindow), share), fs.blockSize)
	step, ahead := min(max(r.window/steps, minWindow), r.window), r.fetchedTo-r.end
	if r.fetchedTo >= size || ahead > r.window-step {
		return nil
	}
	from := r.fetchedTo
	r.fetchedTo += min(r.window-ahead, factor*maxWindow/stepsPerWindow, size-from)
	if a.hasDeltas.Load() || r.length() >= deepWindowFactor*maxWindow {
		factor = max(factor, deepWindowFactor)
	}
	r.window = min(2*r.window, factor*maxWindow)
	return a.runs.unread(byteRange{from, r.fetchedTo}, r)
}

func (f *File) prefetch(ranges []byteRange) (hasDeltas bool) {
	f.node.mu.RLock()
	defer f.node.mu.RUnlock()
	var parts []blocks.Part
	for _, r := range ranges {
		parts = slices.Grow(parts, int(blocksIn(r.length(), f.fs.blockSize))+1)
		// If this fails, a read that gets as far fails in the same way.
		_ = f.fs.visit(f.node, f.fs.blocksOf(r.start, r.end), func(c content) error {
			if c.data == nil {
				parts = append(parts, blocks.Part{Ref: c.stored})
				hasDeltas = hasDeltas || c.stored.Bases != ""
			}
			return nil
		})
	}
	f.fs.blocks.Prefetch(parts)
	return hasDeltas
}
