package blocks

import (
	"container/list"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
)

// cache holds decoded blocks, keyed by the place of their payload. The bytes at a place never change, so no entry ever
// has to be invalidated. Only someone who rolls a bucket back under a follower can change them. An encrypted store must withstand
// that, so a lookup also compares the seal.
//
// An entry without users is in one of two states. Normally it is in the LRU list. If it was consumed, that is, read to
// its end, it is unlikely to be wanted again: its buffer counts as free, and lookups find it only until that is reused.
type cache struct {
	size int

	mu      sync.Mutex // guards all below, and each entry's users, element and consumed
	entries map[blockstore.Place]*entry
	lru     list.List // the front is evicted first
	buffers Pool
	owners  []*entry // the entry that last had each buffer
	// wanted counts the blocks that reads have asked for, and hits those of them that had an entry.
	wanted, hits int64
}

// entry is a block that is decoded, or is being decoded.
type entry struct {
	place blockstore.Place
	seal  index.Seal
	slot  int // its buffer in the cache's pool, or noSlot
	// overflow is its memory, if that came from overflowBuffers.
	overflow *[codec.MaxBlockSize]byte

	users    int
	element  *list.Element
	consumed bool

	// Whoever added the entry sets data or err, and then closes ready.
	data  []byte
	err   error
	ready chan struct{}
	// unchecked is set while data has yet to be compared with the block's checksum.
	unchecked atomic.Bool
}

const noSlot = -1

func newEntry(data []byte) *entry {
	return &entry{slot: noSlot, data: data, ready: make(chan struct{})}
}

// overflowBuffers serve reads that find the whole cache in use. With many readers and a small budget most reads do, and
// allocating a buffer for each would keep the heap at twice its size.
var overflowBuffers = sync.Pool{New: func() any { return new([codec.MaxBlockSize]byte) }}

// newOverflowEntry returns an entry outside the cache. It has one user, who must release it.
func newOverflowEntry(b index.Block) *entry {
	buffer, _ := overflowBuffers.Get().(*[codec.MaxBlockSize]byte)
	e := newEntry(buffer[:b.PlainSize])
	e.overflow = buffer
	return e
}

func newCache(memory []byte, blockSize int) *cache {
	return &cache{
		size: len(memory), buffers: NewPool(memory, blockSize),
		owners: make([]*entry, len(memory)/blockSize), entries: map[blockstore.Place]*entry{},
	}
}

// acquire gives each part its entry, or leaves that nil if the whole cache is in use. It returns the new entries, which
// the caller must load. The caller must release all of them.
func (c *cache) acquire(parts []Part) (missing []load) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acquireLocked(parts)
}

// acquireAndCount is acquire for a read, as opposed to a prefetch.
func (c *cache) acquireAndCount(parts []Part) (missing []load) {
	c.mu.Lock()
	defer c.mu.Unlock()
	missing = c.acquireLocked(parts)
	c.wanted += int64(len(parts))
	c.hits -= int64(len(missing))
	for i := range parts {
		if parts[i].entry != nil {
			c.hits++
		}
	}
	return missing
}

// CacheCounts returns how many blocks reads have found in the cache, which includes those that were prefetched, and how
// many they had to load.
func (s *Store) CacheCounts() (hits, misses int64) {
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	return s.cache.hits, s.cache.wanted - s.cache.hits
}

func (c *cache) acquireLocked(parts []Part) (missing []load) {
	// Hits are taken first, so that their buffers are not reused for the misses.
	for i := range parts {
		parts[i].entry = c.use(&parts[i].Block)
	}
	previous := noSlot
	for i := range parts {
		p := &parts[i]
		if p.entry == nil {
			// An earlier part may have added the same block.
			p.entry = c.use(&p.Block)
		}
		if p.entry != nil {
			continue
		}
		p.entry = c.add(p.Block, previous, len(parts)-i)
		if p.entry != nil {
			if missing == nil {
				missing = make([]load, 0, len(parts)-i)
			}
			previous = p.entry.slot
			missing = append(missing, load{Ref: p.Ref, entry: p.entry})
		}
	}
	return missing
}

func (c *cache) use(b *index.Block) *entry {
	e := c.entries[PlaceOf(*b)]
	switch {
	case e == nil || e.seal != b.Seal:
		return nil
	case e.element != nil:
		c.lru.Remove(e.element)
		e.element = nil
	case e.users == 0:
		c.buffers.takeSlot(e.slot)
	}
	e.consumed = e.consumed && e.users > 0
	e.users++
	return e
}

// add returns a new entry, or nil if there is no room. The other arguments are those of Pool.takeForBatch.
func (c *cache) add(b index.Block, previous, left int) *entry {
	if oldest := c.lru.Front(); c.buffers.freeCount == 0 && oldest != nil {
		evicted, _ := c.lru.Remove(oldest).(*entry)
		evicted.element = nil
		c.buffers.putSlot(evicted.slot)
	}
	if c.buffers.freeCount == 0 || int(b.PlainSize) > c.buffers.size {
		return nil
	}
	slot := c.buffers.takeForBatch(previous, left)
	c.unlist(c.owners[slot])
	e := newEntry(c.buffers.buffer(slot)[:b.PlainSize])
	e.place, e.seal, e.slot, e.users = PlaceOf(b), b.Seal, slot, 1
	c.entries[e.place] = e
	c.owners[slot] = e
	return e
}

func (c *cache) unlist(e *entry) {
	if e != nil && c.entries[e.place] == e {
		delete(c.entries, e.place)
	}
}

// hide keeps later lookups from finding an entry.
func (c *cache) hide(e *entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unlist(e)
}

// release ends the use of the parts' entries, which must be ready.
func (c *cache) release(parts []Part) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range parts {
		if p := &parts[i]; p.entry != nil {
			size := int(p.PlainSize)
			c.releaseLocked(p.entry, p.Skip+p.Length == size && p.Length > size/4)
		}
	}
}

// discard releases an entry whose bytes are wrong, and hides it.
func (c *cache) discard(e *entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unlist(e)
	c.releaseLocked(e, true)
}

// releaseLocked never reuses a buffer that the engine has kept. An engine whose device hangs decodes into other memory,
// since the device may still write to the original buffer.
func (c *cache) releaseLocked(e *entry, consumed bool) {
	if e.overflow != nil && unsafe.SliceData(e.data) == &e.overflow[0] {
		overflowBuffers.Put(e.overflow)
	}
	if e.slot == noSlot {
		return
	}
	keptByEngine := c.buffers.NumberOf(e.data) != e.slot
	if keptByEngine {
		c.unlist(e)
	}
	e.users--
	e.consumed = e.consumed || consumed || e.err != nil
	switch {
	case e.users > 0 || keptByEngine:
	case e.consumed:
		c.buffers.putSlot(e.slot)
	default:
		e.element = c.lru.PushBack(e)
	}
}
