package volume

import (
	"container/list"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/blockstore"
)

// cache holds decoded blocks by their place. What is at a place never changes, so nothing is ever invalidated.
type cache struct {
	size int

	// Read-ahead shares the cache between the streams, and runs in so many goroutines at most.
	streams  atomic.Int64
	fetchers chan struct{}
	fetching sync.WaitGroup

	mu      sync.Mutex // guards all below, and each entry's users and element
	entries map[blockstore.Place]*entry
	unused  list.List // of *entry; the front is reused first
	fresh   []byte    // buffers that were never used
	block   int
}

type entry struct {
	place   blockstore.Place
	users   int
	element *list.Element

	// Whoever got the entry as new sets these, and then closes ready.
	data  []byte
	err   error
	ready chan struct{}
	// spent entries are reused before the cache grows, while their memory is still near the CPU.
	spent bool
}

func newEntry(data []byte) *entry { return &entry{data: data, ready: make(chan struct{})} }

func newCache(m *Memory, blockSize int) *cache {
	return &cache{
		size: len(m.cache), fresh: m.cache, block: blockSize,
		entries: map[blockstore.Place]*entry{}, fetchers: make(chan struct{}, mostFetchers),
	}
}

// acquire returns the entry for a place, and whether it is new and must be filled. It returns nil if the cache is
// all in use.
func (c *cache) acquire(place blockstore.Place, size int) (e *entry, isNew bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e = c.entries[place]; e != nil {
		if e.users++; e.element != nil {
			c.unused.Remove(e.element)
			e.element, e.spent = nil, false
		}
		return e, false
	}
	var buffer []byte
	switch oldest := c.oldest(); {
	case oldest != nil && (oldest.spent || len(c.fresh) == 0):
		c.unused.Remove(oldest.element)
		if buffer = oldest.data; c.entries[oldest.place] == oldest {
			delete(c.entries, oldest.place)
		}
	case len(c.fresh) > 0:
		buffer, c.fresh = slices.Clip(c.fresh[:c.block]), c.fresh[c.block:]
	default:
		return nil, false
	}
	e = newEntry(buffer[:size])
	e.place, e.users, c.entries[place] = place, 1, e
	return e, true
}

func (c *cache) oldest() *entry {
	if front := c.unused.Front(); front != nil {
		e, _ := front.Value.(*entry)
		return e
	}
	return nil
}

// release ends a use of entries that are ready.
func (c *cache) release(entries []*entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range entries {
		c.releaseLocked(e, false)
	}
}

// A spent entry was read to its end, and is unlikely to be wanted again.
func (c *cache) releaseLocked(e *entry, spent bool) {
	if e.err != nil && c.entries[e.place] == e {
		delete(c.entries, e.place)
	}
	e.spent = e.spent || spent || e.err != nil
	if e.users--; e.users > 0 {
		return
	}
	if e.spent {
		e.element = c.unused.PushFront(e)
	} else {
		e.element = c.unused.PushBack(e)
	}
}

// wait returns once no read-ahead is running.
func (c *cache) wait() { c.fetching.Wait() }
