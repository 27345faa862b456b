package gpu

import (
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/launch"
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
	return e.onLanes(len(encoded), func(l *lane, first int) (int, error) { return l.decompress(encoded[first:]) })
}

// decompress takes as many blocks as fit the lane, and returns their number.
func (l *lane) decompress(blocks []*codec.Block) (int, error) {
	jobs, program := launch.JobsIn(l.table), l.engine.program
	kernels, filtered := map[*launch.Kernel]bool{}, false
	count, plainSize, storedSize := 0, 0, 0
	for _, b := range blocks[:min(len(blocks), len(jobs))] {
		if plainSize+len(b.Plain) > l.size.bytes || storedSize+len(b.Stored) > l.size.bytes {
			break
		}
		jobs[count] = launch.Job{
			PlainAt: uint32(plainSize), PlainLength: uint32(len(b.Plain)),
			StoredAt: uint32(storedSize), StoredLength: uint32(len(b.Stored)), Codec: b.Codec, Filter: b.Filter,
		}
		kernels[program.Decode[b.Codec]], filtered = true, filtered || b.Filter != codec.NoFilter
		copy(l.staging[storedSize:], b.Stored)
		if b.Err = nil; codec.Checksum(b.Stored) != b.StoredSum {
			b.Err = codec.ErrStoredSum
			jobs[count].Status = launch.Damaged
		}
		count, plainSize, storedSize = count+1, plainSize+launch.Align(len(b.Plain)), storedSize+launch.Align(len(b.Stored))
	}

	err := l.run(func() {
		l.copyUp(l.batch.Stored, l.staging[:storedSize])
		l.compute(count, func(batch launch.Batch) {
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
		return 0, err
	}

	at := 0
	for i, b := range blocks[:count] {
		at += launch.Align(copy(b.Plain, l.staging[at:]))
		switch {
		case b.Err != nil:
		case jobs[i].Status != launch.Done:
			b.Err = codec.ErrStream
		case codec.Checksum(b.Plain) != b.PlainSum:
			b.Err = codec.ErrPlainSum
		}
	}
	return count, nil
}
