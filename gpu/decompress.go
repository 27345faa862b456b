package gpu

import (
	"context"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/launch"
	"github.com/gpufs/gpufs/internal/parallel"
)

// No valid stream of a block comes near this length.
const longestStream = 2 * codec.MaxBlockSize

// Decompress implements codec.Engine.
func (e *Engine) Decompress(blocks []codec.Block) error {
	if err := codec.CheckSizes(blocks); err != nil {
		return err
	}
	var encoded []*codec.Block
	for i := range blocks {
		if b := &blocks[i]; e.program.Decode[b.Codec] != nil && b.Filter.Known() && len(b.Stored) <= longestStream {
			encoded = append(encoded, b)
		} else if err := (codec.CPU{}).Decompress(blocks[i : i+1]); err != nil {
			return err
		}
	}
	if len(encoded) == 0 {
		return context.Cause(e.alive)
	}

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
	return context.Cause(e.alive)
}

// Copying this many bytes is worth waking another core.
const bytesPerCore = 2 << 20

// decompress takes blocks that fit the lane.
func (l *lane) decompress(blocks []*codec.Block) error {
	if len(blocks) == 0 {
		return nil
	}
	jobs, program := launch.JobsIn(l.table), l.engine.program
	kernels, filtered := map[*launch.Kernel]bool{}, false
	// The table comes back from the device, so it cannot be trusted to say where the blocks are.
	plainAt, plainSize, storedSize := make([]int, len(blocks)), 0, 0
	for i, b := range blocks {
		jobs[i] = launch.Job{
			PlainAt: uint32(plainSize), PlainLength: uint32(len(b.Plain)),
			StoredAt: uint32(storedSize), StoredLength: uint32(len(b.Stored)), Codec: b.Codec, Filter: b.Filter,
		}
		kernels[program.Decode[b.Codec]], filtered = true, filtered || b.Filter != codec.NoFilter
		plainAt[i], plainSize, storedSize = plainSize, plainSize+launch.Align(len(b.Plain)), storedSize+launch.Align(len(b.Stored))
	}
	grain := func(size int) int { return max(len(blocks)*bytesPerCore/max(size, 1), 1) }
	parallel.For(len(blocks), grain(storedSize), func(i int) {
		b := blocks[i]
		copy(l.staging[jobs[i].StoredAt:], b.Stored)
		if b.Err = nil; codec.Checksum(b.Stored) != b.StoredSum {
			b.Err, jobs[i].Status = codec.ErrStoredSum, launch.Damaged
		}
	})

	err := l.run(func() {
		l.copyUp(l.batch.Stored, l.staging[:storedSize])
		l.compute(len(blocks), func(batch launch.Batch) {
			for kernel := range kernels {
				l.start(kernel, batch)
			}
			if filtered {
				l.start(program.Join, batch)
			}
		})
		l.copyDown(l.staging[:plainSize], l.batch.Plain)
		l.wait()
	})
	if err != nil {
		return err
	}

	parallel.For(len(blocks), grain(plainSize), func(i int) {
		b := blocks[i]
		switch copy(b.Plain, l.staging[plainAt[i]:]); {
		case b.Err != nil:
		case jobs[i].Status != launch.Done:
			b.Err = codec.ErrStream
		case codec.Checksum(b.Plain) != b.PlainSum:
			b.Err = codec.ErrPlainSum
		}
	})
	return nil
}
