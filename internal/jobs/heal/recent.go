package heal

import (
	"sync"

	"github.com/gpufs/gpufs/index"
)

// maxRecentBytes bounds the memory of recentBlocks.
const maxRecentBytes = 32 << 20

// recentBlocks keeps the blocks that were fetched last, until they are stored again. So neither the small reads of a block nor its
// repair fetch it a second time. The zero value is ready, and it is safe for concurrent use.
type recentBlocks struct {
	mu    sync.Mutex // guards all below
	byID  map[index.BlockID]goodCopy
	order []index.BlockID // the oldest first; it may name blocks that are gone
	bytes int
}

func (c goodCopy) size() int {
	const overhead = 256
	return overhead + len(c.plain) + len(c.stored.Bytes)
}

func (r *recentBlocks) find(id index.BlockID) (goodCopy, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, found := r.byID[id]
	return c, found
}

func (r *recentBlocks) add(id index.BlockID, c goodCopy) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.removeLocked(id)
	if r.byID == nil {
		r.byID = map[index.BlockID]goodCopy{}
	}
	r.byID[id], r.order, r.bytes = c, append(r.order, id), r.bytes+c.size()
	for r.bytes > maxRecentBytes {
		oldest := r.order[0]
		r.order = r.order[1:]
		r.removeLocked(oldest)
	}
}

func (r *recentBlocks) remove(id index.BlockID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.removeLocked(id)
}

func (r *recentBlocks) removeLocked(id index.BlockID) {
	if c, found := r.byID[id]; found {
		delete(r.byID, id)
		r.bytes -= c.size()
	}
	if len(r.byID) == 0 {
		r.order = nil
	}
}
