package volume

import "sync"

const (
	// A stream starts with the shortest window, and the window doubles with each step.
	shortestWindow = 2 << 20
	longestWindow  = 16 << 20
	// A reader counts as sequential once it has read this much in order.
	sequentialRun = 128 << 10
	// The kernel sends its own read-ahead in parallel, so requests come a little out of order.
	disorder = 8

	mostFetchers = 32
)

// readAhead decodes ahead of a sequential reader, in batches large enough for a GPU.
type readAhead struct {
	mu        sync.Mutex
	next      int64 // where the reader is expected
	run       int64 // how much it has read in order
	fetchedTo int64
	window    int64 // zero unless it is streaming
}

func (r *readAhead) observe(f *File, offset, length int64) {
	c := f.volume.cache
	r.mu.Lock()
	defer r.mu.Unlock()
	if offset < r.next-disorder*length || offset-disorder*length > r.next {
		r.stop(c)
		r.next = offset
	}
	r.next, r.run = max(r.next, offset+min(length, MaxFileSize-offset)), r.run+length
	if r.run < sequentialRun {
		return
	}
	if r.window == 0 {
		c.streams.Add(1)
		r.window, r.fetchedTo = shortestWindow/2, offset
	}
	size := f.node.current().Size
	r.fetchedTo = max(r.fetchedTo, offset)
	if r.fetchedTo >= size || r.fetchedTo-r.next > r.window {
		return
	}
	// Each stream has up to two windows in the cache.
	r.window = max(min(2*r.window, longestWindow, int64(c.size)/3/c.streams.Load()), f.volume.blockSize)
	from := r.fetchedTo
	r.fetchedTo += min(r.window, size-from)
	f.prefetch(span{from / f.volume.blockSize, blocksIn(r.fetchedTo, f.volume.blockSize)})
}

func (r *readAhead) stop(c *cache) {
	if r.window > 0 {
		c.streams.Add(-1)
	}
	r.run, r.window = 0, 0
}

func (r *readAhead) close(c *cache) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stop(c)
}

// prefetch enters blocks in the cache at once, so that readers wait for them, and fills them in the background.
func (f *File) prefetch(s span) {
	v, c := f.volume, f.volume.cache
	var loads []load
	var held []*entry
	f.node.mu.RLock()
	// A reader that gets this far meets the error for itself.
	_ = v.visit(f.node, s, func(block content) error {
		if block.data != nil {
			return nil
		}
		e, isNew := v.acquire(block.stored)
		if isNew {
			loads = append(loads, load{block.stored, e})
		}
		if e != nil {
			held = append(held, e)
		}
		return nil
	})
	f.node.mu.RUnlock()
	if len(held) == 0 {
		return
	}

	c.fetching.Go(func() {
		c.fetchers <- struct{}{}
		v.load(loads)
		<-c.fetchers
		for _, e := range held {
			<-e.ready
		}
		c.release(held)
	})
}
