package vfs

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
)

// burstBatches is how many batches must be waiting before an idle engine is started. Running them in parallel costs the
// GPU's other users less than running them one after another. A remote store does not wait, because its link would be idle meanwhile.
const burstBatches = 3

// Only a GPU and a remote store need large batches. Without either, writeback is eager: compressing and the disk's own work then
// overlap with the writes and with each other, and an fsync finds little left to do.
const (
	// eagerBytes is enough to start a batch. A larger batch is compressed and appended in pieces of this size.
	eagerBytes = 4 << 20
	// eagerBatches lets one batch be compressed while another is appended. More start only when they are full, which keeps each
	// file's blocks together when there are many writers.
	eagerBatches = 2
)

// writeback owns the write buffers, and takes submitted blocks from them to the segments.
//
// Blocks queue in the order of their submission, and so of their epochs. A batch starts when it is full, when a commit
// needs its first block, or when a writer waits for buffers and nothing else would free any. Eager writeback starts it sooner.
type writeback struct {
	txn         *txn.Manager
	batchBlocks int
	eagerBlocks int
	loans       bufferLoans
	compressing atomic.Int32 // the number of batches that the engine has
	eager       atomic.Bool

	mu       sync.Mutex // guards all below
	progress wait.Cond  // signals free buffers, and the end of a batch
	buffers  blocks.Pool
	waiting  int // the number of writers that need buffers
	queue    []*dirtyBlock
	slabs    [][]byte // memory for compressed bytes, one for each batch that could start now
	// Blocks whose dirtySet has a serial below this one are needed by a commit.
	neededBelow uint64
}

func newWriteback(m *txn.Manager) *writeback {
	memory, blockSize := m.Blocks.Memory, m.Store.Superblock.BlockSize
	w := &writeback{
		txn: m, buffers: blocks.NewPool(memory.WriteBuffers, blockSize), batchBlocks: memory.BatchBytes / blockSize,
		slabs: slices.Collect(slices.Chunk(memory.Slabs, memory.BatchBytes)),
		loans: newBufferLoans(memory, blockSize, m.Store.Remote), eagerBlocks: eagerBytes / blockSize,
	}
	w.chooseEagerness()
	return w
}

// chooseEagerness is called again for each batch, since a GPU can fail and come back. Pacing sets its limit from the time that
// commits take, so it would allow too much if part of their work were done beforehand.
func (w *writeback) chooseEagerness() {
	w.eager.Store(!w.txn.Store.Remote && w.txn.Blocks.LacksGPU() && !w.txn.IsPacing())
}

func (w *writeback) isIdle() bool { return len(w.slabs) == blocks.BatchesInFlight }

func (w *writeback) freeBuffers() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.buffers.FreeCount()
}

// isShortOfBuffers reports whether over half of the buffers are in use.
func (w *writeback) isShortOfBuffers() bool {
	return w.freeBuffers() < len(w.txn.Blocks.Memory.WriteBuffers)/int(w.txn.Store.BlockSize())/2
}

// takeBuffers claims disk space for a number of blocks, and then waits for that many empty buffers.
func (w *writeback) takeBuffers(ctx context.Context, count int, claim func(context.Context, int64) error) ([][]byte, error) {
	if count == 0 {
		return nil, nil
	}
	bytes := w.txn.Claims.ForBlocks(count)
	if err := claim(ctx, bytes); err != nil {
		return nil, err
	}
	buffers, err := w.waitForBuffers(ctx, count)
	if err != nil {
		w.txn.Claims.ReleasePayloads(bytes)
		return nil, err
	}
	// The last buffer is the highest.
	w.txn.Blocks.Memory.WillFill((w.buffers.NumberOf(buffers[count-1]) + 1) * cap(buffers[0]))
	return buffers, nil
}

func (w *writeback) waitForBuffers(ctx context.Context, count int) ([][]byte, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.buffers.FreeCount() < count {
		if err := w.txn.CheckWritable(); err != nil {
			return nil, err
		}
		w.waiting++
		err := w.waitForProgress(ctx)
		w.waiting--
		if err != nil {
			return nil, err
		}
	}
	buffers := make([][]byte, count)
	for i := range buffers {
		buffers[i] = w.buffers.Take()
	}
	return buffers, nil
}

// waitForProgress releases the mutex until some buffers may have become free.
func (w *writeback) waitForProgress(ctx context.Context) error {
	w.startBatches()
	if !w.isIdle() || w.loans.open > 0 {
		return w.progress.Wait(ctx, &w.mu)
	}
	// Open blocks hold the buffers, and a commit submits them. The caller checks whether the commit has failed.
	w.mu.Unlock()
	defer w.mu.Lock()
	_ = w.txn.Sync(ctx)
	runtime.Gosched()
	return ctx.Err()
}

// releaseBuffers frees buffers, and the disk space that was claimed with each.
func (w *writeback) releaseBuffers(buffers ...[]byte) {
	if len(buffers) == 0 {
		return
	}
	w.txn.Claims.ReleasePayloads(w.txn.Claims.ForBlocks(len(buffers)))
	w.mu.Lock()
	defer w.mu.Unlock()
	w.putBuffers(buffers)
}

// putBuffers frees buffers. The caller holds the mutex.
func (w *writeback) putBuffers(buffers [][]byte) {
	for _, buffer := range buffers {
		w.buffers.Put(buffer)
	}
	w.progress.Broadcast()
}

// submit queues open blocks, whose node is locked.
func (w *writeback) submit(open ...*dirtyBlock) {
	if len(open) == 0 {
		return
	}
	for _, b := range open {
		b.submitted = true
		b.set.inWriteback.Add(1)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.queue = append(w.queue, open...)
	w.startBatches()
}

// drain returns once all blocks of a frozen set are stored, or the volume has failed.
func (w *writeback) drain(set *dirtySet) {
	w.mu.Lock()
	w.neededBelow = set.serial + 1
	// The first batch runs in this goroutine, so that a small commit does not wait for another thread to wake.
	batch, slab := w.nextBatch()
	w.startBatches()
	w.mu.Unlock()
	if batch != nil {
		w.run(batch, slab)
	}
	set.inWriteback.Wait()
}

// waitUntilIdle returns once no batch is running.
func (w *writeback) waitUntilIdle() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for !w.isIdle() {
		_ = w.progress.Wait(context.Background(), &w.mu)
	}
}

// nextBatch takes a batch from the queue, with a slab for it. It returns nil unless one is due and can start.
func (w *writeback) nextBatch() (batch []*dirtyBlock, slab []byte) {
	if len(w.slabs) == 0 || len(w.queue) == 0 {
		return nil, nil
	}
	enough := w.batchBlocks
	if w.isIdle() && !w.txn.Store.Remote {
		enough *= burstBatches
	}
	if w.eager.Load() && blocks.BatchesInFlight-len(w.slabs) < eagerBatches {
		enough = min(enough, w.eagerBlocks)
	}
	needed := w.queue[0].set.serial < w.neededBelow
	starving := w.isIdle() && w.waiting > 0
	if len(w.queue) < enough && !needed && !starving {
		return nil, nil
	}
	batch = slices.Clone(w.queue[:min(len(w.queue), w.batchBlocks)])
	w.queue = slices.Delete(w.queue, 0, len(batch))
	slab = w.slabs[len(w.slabs)-1]
	w.slabs = w.slabs[:len(w.slabs)-1]
	return batch, slab
}

func (w *writeback) startBatches() {
	for batch, slab := w.nextBatch(); batch != nil; batch, slab = w.nextBatch() {
		go w.run(batch, slab)
	}
}

func (w *writeback) run(batch []*dirtyBlock, slab []byte) {
	w.chooseEagerness()
	if w.txn.Failure() == nil {
		if err := w.store(batch, slab); err != nil {
			// The blocks keep their buffers, so that they can still be read.
			_ = w.txn.Fail(err)
		}
	}
	for _, b := range batch {
		b.set.inWriteback.Done()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.slabs = append(w.slabs, slab)
	w.startBatches()
	w.progress.Broadcast()
}

// store compresses a batch, appends it to the segments, and frees its buffers.
func (w *writeback) store(batch []*dirtyBlock, slab []byte) error {
	// A file's blocks then lie in order on the disk.
	slices.SortFunc(batch, compareBlocks)
	if !w.eager.Load() {
		return w.storeAtOnce(batch, slab)
	}
	for piece := range slices.Chunk(batch, w.eagerBlocks) {
		if err := w.storeAtOnce(piece, slab); err != nil {
			return err
		}
		w.txn.Blocks.FlushAhead()
	}
	return nil
}

func compareBlocks(a, b *dirtyBlock) int {
	return cmp.Or(cmp.Compare(a.node.ino, b.node.ino), cmp.Compare(a.number, b.number))
}

// storeAtOnce is store with one call of the engine, and one append.
func (w *writeback) storeAtOnce(batch []*dirtyBlock, slab []byte) error {
	plain, hasPayload := make([]blocks.Plain, 0, len(batch)), make([]bool, len(batch))
	for i, b := range batch {
		if p, needed := b.toCompress(); needed {
			plain = append(plain, p)
			hasPayload[i] = true
		}
	}
	w.compressing.Add(1)
	payloads, err := w.txn.Blocks.Compress(plain, slab)
	isLast := w.compressing.Add(-1) == 0
	if err != nil {
		return err
	}
	if _, err := w.txn.Blocks.AppendBatch(payloads, blockstore.Promised, isLast && w.endsCommit(batch)); err != nil {
		return err
	}
	buffers := make([][]byte, len(batch))
	for i, b := range batch {
		var stored index.Block
		if hasPayload[i] {
			stored, payloads = payloads[0].Block, payloads[1:]
		}
		buffers[i] = b.markStored(stored)
	}
	w.recordWriteback(batch, buffers)
	w.releaseBuffers(buffers...)
	return nil
}

// endsCommit reports whether a commit waits for a running batch, and for none that has yet to start.
func (w *writeback) endsCommit(batch []*dirtyBlock) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return batch[0].set.serial < w.neededBelow && (len(w.queue) == 0 || w.queue[0].set.serial >= w.neededBelow)
}

// toCompress returns a submitted block as input for the engine. A block that is all zeros, or has been replaced, needs no
// payload.
func (b *dirtyBlock) toCompress() (p blocks.Plain, needed bool) {
	b.node.mu.RLock()
	replaced, growing := b.replaced, b.isGrowingTail()
	b.node.mu.RUnlock()
	if replaced || !b.hasChecksum && isZero(b.data) {
		return p, false
	}
	p = blocks.Plain{Bytes: b.data, Checksum: b.stored.PlainSum, Setting: b.setting}
	if !b.hasChecksum {
		p.Checksum = codec.Checksum(b.data)
	}
	if growing {
		p.Setting.Codec = codec.None
	}
	return p, true
}

// markStored gives a submitted block its record, which is empty if it has no payload, and returns its buffer.
func (b *dirtyBlock) markStored(stored index.Block) (buffer []byte) {
	if stored.References > 0 {
		b.set.mu.Lock()
		b.set.appended = append(b.set.appended, blocks.PlaceOf(stored))
		b.set.mu.Unlock()
	}
	b.node.mu.Lock()
	defer b.node.mu.Unlock()
	return b.setStored(stored)
}

// setStored is the part of markStored that changes the block. Its node must be locked.
func (b *dirtyBlock) setStored(stored index.Block) (buffer []byte) {
	if !b.replaced {
		b.layer.ownBytes += int64(stored.StoredSize) - b.footprint()
	}
	if !b.replaced && b.layer == b.node.dirty {
		// A block of zeros has become a hole. For a frozen block, the commit finds that out.
		b.node.logicalBytes += int64(stored.PlainSize) - int64(len(b.data))
	}
	buffer = b.data
	b.data, b.stored = nil, stored
	return buffer
}
