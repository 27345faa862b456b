package gpu

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cuda"
	"github.com/gpufs/gpufs/internal/cuda/launch"
	"github.com/gpufs/gpufs/internal/sys/parallel"
)

// maxStreamBytes is the longest payload that the GPU decodes; the CPU takes longer ones. No encoder comes near it.
const maxStreamBytes = 2 * codec.MaxBlockSize

// Decompress implements codec.Engine.
func (e *Engine) Decompress(blocks []codec.Block) error {
	if err := codec.CheckSizes(blocks); err != nil {
		return err
	}
	encoded, storedSize := make([]*codec.Block, 0, len(blocks)), 0
	for i := range blocks {
		if b := &blocks[i]; e.canDecode(b) {
			encoded, storedSize = append(encoded, b), storedSize+len(b.Stored)
		} else if err := (codec.CPU{}).Decompress(blocks[i : i+1]); err != nil {
			return err
		}
	}
	// The payloads are checked first, and the plain bytes last, so that neither check holds a lane.
	parallel.For(len(encoded), grain(len(encoded), storedSize), func(i int) {
		b := encoded[i]
		b.Err = nil
		if codec.Checksum(b.Stored) != b.StoredSum {
			b.Err = codec.ErrStoredSum
		}
	})
	encoded = slices.DeleteFunc(encoded, func(b *codec.Block) bool { return b.Err != nil })
	if len(encoded) == 0 {
		return context.Cause(e.alive)
	}

	// Whichever caller gets a lane decodes the oldest queued blocks, which may belong to other callers.
	call := e.decodes.add(encoded)
	for taken := false; !taken && e.alive.Err() == nil; {
		select {
		case l := <-e.free:
			blocks, calls := e.decodes.take(l.size)
			e.release(l, l.decompress(blocks))
			for _, served := range calls {
				served.inLanes.Done()
			}
		case <-call.allTaken:
			taken = true
		case <-e.alive.Done():
		}
	}
	e.decodes.leave(call)
	if e.alive.Err() != nil {
		return context.Cause(e.alive)
	}

	encoded = slices.DeleteFunc(encoded, func(b *codec.Block) bool { return b.Unchecked || b.Err != nil })
	parallel.For(len(encoded), 4*grain(1, codec.MaxBlockSize), func(i int) {
		if b := encoded[i]; codec.Checksum(b.Plain) != b.PlainSum {
			b.Err = codec.ErrPlainSum
		}
	})
	return nil
}

// canDecode reports whether a block is one for the GPU. The CPU takes all others, and explains what is wrong with them.
func (e *Engine) canDecode(b *codec.Block) bool {
	lacksBase := b.Codec == codec.Delta && b.Base == nil
	return e.program.Decode[b.Codec] != nil && b.Filter.Known() && len(b.Stored) <= maxStreamBytes && !lacksBase
}

// baseOf returns the base bytes that the device needs to decode a block.
func baseOf(b *codec.Block) []byte {
	if b.Codec == codec.Delta {
		return b.Base
	}
	return nil
}

// decompress decodes blocks, which must fit in the lane. It verifies neither of their checksums.
func (l *lane) decompress(blocks []*codec.Block) error {
	if len(blocks) == 0 {
		return nil
	}
	jobs, program := launch.JobsIn(l.table), l.engine.program
	kernels, filtered := map[*launch.Kernel]bool{}, false
	// Deltas go first, so that their base bytes can lie before the payloads, at the same offsets as their plain bytes.
	inputs := make([][]byte, 0, len(blocks))
	plainSize, storedSize := 0, 0
	for i, b := range blocks {
		if b.Codec == codec.Delta {
			blocks[i], blocks[len(inputs)] = blocks[len(inputs)], b
			inputs = append(inputs, b.Base)
			storedSize += launch.Align(len(b.Base))
		}
	}
	pieces := make([][]byte, len(blocks))
	for i, b := range blocks {
		jobs[i] = launch.Job{
			PlainAt: uint32(plainSize), PlainLength: uint32(len(b.Plain)),
			StoredAt: uint32(storedSize), StoredLength: uint32(len(b.Stored)), Codec: b.Codec, Filter: b.Filter,
		}
		kernels[program.Decode[b.Codec]] = true
		filtered = filtered || b.Filter != codec.NoFilter
		pieces[i], inputs = b.Plain, append(inputs, b.Stored)
		plainSize += launch.Align(len(b.Plain))
		storedSize += launch.Align(len(b.Stored))
	}
	uploads := plan(inputs, toDevice, l.engine.options.Pinned, l.staging)
	copyEach(stagingPlaces(uploads, len(inputs)), inputs)
	transfers := plan(pieces, toHost, l.engine.options.Pinned, l.staging)

	// The copy into the callers' memory must not start after a timeout has returned that memory to them. The driver
	// thread sets decided before it starts the copy, and this goroutine sets it after an error. If this goroutine is
	// first, the copy never starts. If the driver thread is first, the memory is abandoned.
	var decided atomic.Bool
	err := l.run(func() {
		for _, t := range uploads {
			l.copyUp(l.batch.Stored+cuda.Pointer(t.at), t.host)
		}
		l.compute(len(blocks), func(batch launch.Batch) {
			batch.Bases = batch.Stored
			for kernel := range kernels {
				l.start(kernel, batch)
			}
			if filtered {
				l.start(program.Join, batch)
			}
		})
		l.wait()
		if l.err != nil || decided.Swap(true) {
			return
		}
		for _, t := range transfers {
			l.copyDown(t.host, l.batch.Plain+cuda.Pointer(t.at))
		}
		l.wait()
	})
	if err != nil {
		if decided.Swap(true) {
			abandon(blocks, l.engine.options.Pinned)
		}
		return err
	}

	copyEach(pieces, stagingPlaces(transfers, len(pieces)))
	for i, b := range blocks {
		if jobs[i].Status != launch.Done {
			b.Err = codec.ErrStream
		}
	}
	return nil
}

// abandon gives new memory to each block whose Plain is pinned, because a failed device might still write to the old.
func abandon(blocks []*codec.Block, pinned []byte) {
	for _, b := range blocks {
		if _, run := pinnedRun([][]byte{b.Plain}, toHost, pinned); len(run) > 0 {
			b.Plain = make([]byte, len(b.Plain))
		}
	}
}
