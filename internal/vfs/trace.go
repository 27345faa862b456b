package vfs

import (
	"context"
	"slices"
	"sync"

	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/redo"
	"github.com/gpufs/gpufs/internal/txn"
)

// A change writes no redo record itself. The few methods through which it can alter anything leave a trace, and its end turns that
// into a record. It holds the lock of each node that it changes until the record is published. So no record has a part of another
// change, and writeback cannot free a buffer that the log still needs.
//
// A change that panics keeps its locks, so that nothing builds on its unfinished work while the process ends.

// trace is what a change has touched so far.
type trace struct {
	locked []*node
	// touched has the blocks that the change has installed or opened.
	touched []*dirtyBlock
	// freed has the write buffers that become free once the record is published.
	freed [][]byte
	// result is the inode of the request that the change completes, or zero.
	result Ino

	// record is nil if the volume has no redo log, and otherwise points to the first of records. The second is for an undo.
	record  *redo.Record
	records [2]redo.Record
}

var traces = sync.Pool{New: func() any { return new(trace) }}

func (fs *FS) begin(e *txn.Epoch) change {
	t := traces.Get().(*trace)
	if e.Redo != nil {
		t.record = &t.records[0]
	}
	return change{fs, e, t}
}

// lock locks a node until the change ends. Only a change that holds name locks may lock a second one.
func (c change) lock(n *node) {
	if !slices.Contains(c.locked, n) {
		n.mu.Lock()
		c.openCharge(n)
		c.locked = append(c.locked, n)
	}
}

// completes says that the caller's request has taken full effect if this change succeeds, and must then not be run again.
func (c change) completes(result Ino) { c.result = result }

// end publishes the change's record, and releases what the change holds. It returns its last argument.
func (c change) end(ctx context.Context, claim int64, err error) error {
	if c.record != nil {
		c.publish(ctx, claim, err == nil)
	}
	for _, n := range c.locked {
		c.recharge(n)
		n.mu.Unlock()
	}
	c.writeback.releaseBuffers(c.freed...)
	clear(c.locked)
	clear(c.touched)
	c.locked, c.touched, c.freed, c.result, c.record = c.locked[:0], c.touched[:0], c.freed[:0], 0, nil
	traces.Put(c.trace)
	return err
}

// publish also records a change that has failed, since that may have opened blocks.
func (c change) publish(ctx context.Context, claim int64, succeeded bool) {
	for _, b := range c.touched {
		c.recordBlock(b)
	}
	for _, n := range c.locked {
		if n.dirtyIn == c.dirty {
			c.record.Inode(n.ino.InIndex(), &n.inode, n.deleted, n.reclaiming)
		}
	}
	if c.record.IsEmpty() {
		return
	}
	if claim > 0 && succeeded {
		c.record.Claim(claim)
	}
	if request := kept.RequestOf(ctx); request != nil && c.result != 0 && succeeded {
		c.epoch.Redo.PublishWithReceipt(c.record, request, uint64(c.result))
	} else {
		c.epoch.Redo.Publish(c.record)
	}
}

func (c change) recordBlock(b *dirtyBlock) {
	switch ino := b.node.ino.InIndex(); {
	case b.replaced:
	case b.shared != 0:
		c.record.Shared(ino, b.number, b.shared)
	case b.data == nil:
		c.record.Stored(ino, b.number, &b.stored)
	default:
		c.record.Buffered(ino, b.number, redo.BufferedBlock{
			Buffer: c.writeback.buffers.NumberOf(b.data), Length: len(b.data), Setting: b.setting, Sum: b.stored.PlainSum, HasSum: b.hasChecksum,
		})
	}
}

// reopen is for an open block that the change is about to alter in place. The log names that buffer already, so the bytes that the
// edge overwrites are first saved in the buffer that the edge would otherwise have needed.
func (c change) reopen(b *dirtyBlock, e edge, p *partialBlocks) {
	c.touched = append(c.touched, b)
	to := min(e.to, len(b.data))
	onlyShortens := e.erasing && to == len(b.data)
	if c.record == nil || e.from >= to || onlyShortens {
		return
	}
	spare, pool := p.takeBuffer(), &c.writeback.buffers
	c.freed = append(c.freed, spare)
	copy(spare[e.from:to], b.data[e.from:to])
	undo := &c.records[1]
	undo.Undo(pool.NumberOf(b.data), pool.NumberOf(spare), e.from, to)
	c.epoch.Redo.Publish(undo)
}

// recordWriteback publishes the records of stored blocks, which must come before their buffers are freed. A batch can have blocks
// of two epochs.
func (w *writeback) recordWriteback(batch []*dirtyBlock, buffers [][]byte) {
	if batch[0].set.redo == nil {
		return
	}
	t := traces.Get().(*trace)
	for i, b := range batch {
		t.records[0].WrittenBack(w.buffers.NumberOf(buffers[i]), &b.stored)
		if i == len(batch)-1 || batch[i+1].set != b.set {
			b.set.redo.Publish(&t.records[0])
		}
	}
	traces.Put(t)
}
