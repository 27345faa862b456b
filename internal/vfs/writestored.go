package vfs

import (
	"context"
	"errors"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/sys/hostmem"
	"github.com/gpufs/gpufs/internal/sys/parallel"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/transfer"
	"github.com/gpufs/gpufs/internal/txn"
)

// A client that has compressed its own blocks skips writeback. Its payloads are cut into runs, which are copied into write
// buffers, checked and appended in parallel. One change then adds all the blocks to the dirty layer as stored blocks. Their
// places stay pinned until that epoch's commit, which also flushes them. If anything fails first, they are dead space.

// storedWrite is one call of WriteStored.
type storedWrite struct {
	fs    *FS
	batch *transfer.Batch
	claim writeClaim
	// blocks has an element for each entry. Those with a record are pinned.
	blocks []dirtyBlock
}

// WriteStored replaces blocks inside the file with those of a batch, whose table has been checked. It does not decode them.
func (f *File) WriteStored(ctx context.Context, batch *transfer.Batch) error {
	fs, n := f.fs, f.node
	if n.ino.InSnapshot() {
		return errno.ReadOnly
	}
	if err := fs.txn.CheckWritable(); err != nil {
		return err
	}
	// The change checks again. This check keeps a request that is bound to fail from leaving dead space.
	offset, end, err := fs.checkStoredWrite(new(n.current()), batch)
	if err != nil {
		return err
	}
	if err := fs.checkRoom(ctx, n, func() (int64, error) { return fs.growth(n, spanOf(batch), sizesIn(batch)) }); err != nil {
		return err
	}
	bases, err := fs.basesOfStoredWrite(batch)
	if err != nil {
		return err
	}
	w := &storedWrite{fs: fs, batch: batch, claim: fs.claimToWrite(n.ino, offset, end), blocks: make([]dirtyBlock, len(batch.Entries))}
	for _, b := range bases {
		w.claim.records += txn.RecordClaim(b) - txn.BlockRecordClaim
	}
	if err := w.appendUnlessCancelled(ctx); err != nil {
		return err
	}

	var epoch *txn.Epoch
	places := w.places()
	err = fs.update(ctx, w.claim.records, func(c change) error {
		epoch = c.epoch
		if err := c.holdBases(w); err != nil {
			return err
		}
		c.lock(n)
		c.completes(n.ino)
		return c.installStored(n, w, places)
	})
	if err != nil {
		if errors.Is(err, txn.ErrBadBase) {
			err = w.writeDecoded(ctx, f)
		}
		w.discard(ctx)
		return err
	}
	f.noteWriter()
	f.unsyncedBytes.Add(end - offset)
	fs.bytesWritten.Add(end - offset)
	epoch.Pace(ctx, int(end-offset))
	epoch.CommitEarly()
	return nil
}

// checkStoredWrite checks a batch against a file's size and flags and the store's features. It returns the range of bytes that
// the batch replaces.
func (fs *FS) checkStoredWrite(inode *index.Inode, batch *transfer.Batch) (offset, end int64, err error) {
	if err := checkUnflagged(inode.Flags); err != nil {
		return 0, 0, err
	}
	if batch.First < 0 || len(batch.Entries) == 0 {
		return 0, 0, errno.Invalid
	}
	var bytes int64
	enabled := fs.txn.State().Features
	for i, e := range batch.Entries {
		length := fs.lengthOfBlock(batch.First+int64(i), inode.Size)
		lacksFeature := e.Codec == codec.Float && !enabled.Has(features.Floats) || e.Codec == codec.Delta && !enabled.Has(features.Deltas)
		if length == 0 || lacksFeature || e.Kind == transfer.Stored && int64(e.PlainSize) != length {
			return 0, 0, errno.Invalid
		}
		bytes += length
	}
	offset = batch.First * fs.blockSize
	return offset, offset + bytes, nil
}

// sizesIn gives the sizes of a batch's blocks.
func sizesIn(batch *transfer.Batch) resizing {
	return func(number int64, _ int) int {
		if e := &batch.Entries[number-batch.First]; e.Kind == transfer.Stored {
			return int(e.PlainSize)
		}
		return 0
	}
}

// installStored puts the blocks into a locked node, and hands their pins to the epoch.
func (c change) installStored(n *node, w *storedWrite, places []blockstore.Place) error {
	offset, end, err := c.checkStoredWrite(&n.inode, w.batch)
	if err != nil {
		return err
	}
	if err := c.admitBlocks(n, spanOf(w.batch), sizesIn(w.batch)); err != nil {
		return err
	}
	if _, err := c.hide(n, spanOf(w.batch)); err != nil {
		return err
	}

	// Nothing fails from here on.
	for i := range w.blocks {
		w.blocks[i].number = w.batch.First + int64(i)
		c.install(n, &w.blocks[i])
	}
	c.releaseAllocation(n, offset, end)
	c.markModified(n)
	c.dirty.mu.Lock()
	defer c.dirty.mu.Unlock()
	c.dirty.appended = append(c.dirty.appended, places...)
	return nil
}

// places returns the places of the payloads that have been appended.
func (w *storedWrite) places() []blockstore.Place {
	places := make([]blockstore.Place, 0, len(w.blocks))
	for i := range w.blocks {
		if stored := &w.blocks[i].stored; stored.References > 0 {
			places = append(places, blocks.PlaceOf(*stored))
		}
	}
	return places
}

// discard turns the payloads that have been appended into dead space. Only a commit flushes their segments and wakes the
// cleaner, so it asks for one. Otherwise an idle volume would keep that space, and could refuse all changes for lack of it.
func (w *storedWrite) discard(ctx context.Context) {
	places := w.places()
	if len(places) == 0 {
		return
	}
	w.fs.blocks.Unpin(places)
	// This fails only if the volume takes no more changes, and the next mount then cleans.
	_ = w.fs.update(ctx, 0, func(c change) error {
		c.epoch.AddWeight(txn.BlockWeight)
		return nil
	})
}

// appendUnlessCancelled is like appendAll. A remote store can stall, so it is written in the background, and the caller can
// stop waiting.
func (w *storedWrite) appendUnlessCancelled(ctx context.Context) error {
	if !w.fs.txn.Store.Remote {
		return w.appendAll(ctx)
	}
	var err error
	done, release := make(chan struct{}), w.batch.Hold()
	w.fs.storedWrites.Go(func() {
		defer close(done)
		defer release()
		err = w.appendAll(ctx)
	})
	cancelled := wait.For(ctx, done)
	if cancelled == nil {
		return err
	}
	w.fs.storedWrites.Go(func() {
		<-done
		if err == nil {
			w.discard(ctx)
		}
	})
	return cancelled
}

// appendAll appends all the payloads, and gives their blocks their records. After an error nothing is pinned.
func (w *storedWrite) appendAll(ctx context.Context) error {
	runs := w.cutIntoRuns()
	err := parallel.Wait(len(runs), cap(w.fs.writeback.loans.turns), func(i int) error { return w.appendRun(ctx, runs[i]) })
	if err != nil {
		w.discard(ctx)
	}
	return err
}

// cutIntoRuns returns the positions of the entries that have payloads, in groups that are each appended with one call.
func (w *storedWrite) cutIntoRuns() (runs [][]int) {
	positions := make([]int, 0, len(w.blocks))
	first, bytes := 0, 0
	for i, e := range w.batch.Entries {
		if e.Kind != transfer.Stored {
			continue
		}
		// Each append to a remote store costs a request, so its runs are as long as the buffers allow.
		tooLong := bytes+int(e.StoredSize) > blocks.RunBytes && !w.fs.txn.Store.Remote
		if tooLong || len(positions)-first == w.fs.writeback.loans.maxBuffers {
			runs = append(runs, slices.Clip(positions[first:]))
			first, bytes = len(positions), 0
		}
		positions, bytes = append(positions, i), bytes+int(e.StoredSize)
	}
	if first < len(positions) {
		runs = append(runs, positions[first:])
	}
	return runs
}

func (w *storedWrite) appendRun(ctx context.Context, positions []int) error {
	var bytes int64
	for _, i := range positions {
		bytes += int64(w.batch.Entries[i].StoredSize) + w.fs.blocks.Overhead()
	}
	return w.fs.writeback.lendBuffers(ctx, len(positions), bytes, w.claim.payloads, func(buffers [][]byte) error {
		payloads, err := w.copyAndCheck(positions, buffers)
		if err != nil {
			return err
		}
		_, err = w.fs.blocks.Append(payloads, blockstore.Promised)
		if blockstore.IsFull(err) {
			return errno.NoSpace
		}
		if err != nil {
			return err
		}
		for k, i := range positions {
			w.blocks[i].stored = payloads[k].Block
		}
		return nil
	})
}

// copyAndCheck copies payloads out of the client's reach, and compares the copies with their checksums. The cleaner and
// copies check that checksum too, so a wrong one would look like damage to the whole segment.
func (w *storedWrite) copyAndCheck(positions []int, buffers [][]byte) ([]blocks.Payload, error) {
	payloads := make([]blocks.Payload, len(positions))
	intact := true
	fault := hostmem.Guard(func() {
		for k, i := range positions {
			e := w.batch.Entries[i]
			payloads[k] = blocks.Payload{Bytes: append(buffers[k], w.batch.Payload(e)...), Block: index.Block{
				Codec: e.Codec, Filter: e.Filter, Recipe: blocks.ClientRecipe(e.Codec), References: 1,
				StoredSize: e.StoredSize, StoredSum: e.StoredSum, PlainSize: e.PlainSize, PlainSum: e.PlainSum,
			}}
			// The payload is in the CPU's cache now.
			intact = intact && codec.Checksum(payloads[k].Bytes) == e.StoredSum
		}
	})
	switch {
	case fault != nil:
		return nil, errno.Fault
	case !intact:
		return nil, errno.BadMessage
	}
	return payloads, nil
}
