package gpu

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cuda"
	"github.com/gpufs/gpufs/internal/cuda/launch"
	"github.com/gpufs/gpufs/internal/sys/crc"
	"github.com/gpufs/gpufs/internal/sys/parallel"
)

// Compress implements codec.Engine. After an error from the GPU, the blocks' plain bytes are unchanged and their
// payloads are undefined.
func (e *Engine) Compress(blocks []codec.Block, setting codec.Setting) error {
	if setting.Codec == codec.None {
		return codec.CPU{}.Compress(blocks, setting)
	}
	if err := setting.Check(); err != nil {
		return err
	}
	if err := codec.CheckSizes(blocks); err != nil {
		return err
	}
	return e.onLanes(len(blocks), func(l *lane, first int) (int, error) {
		return l.compress(blocks[first:], setting)
	})
}

// compress compresses as many leading blocks as fit in the lane, and returns their number.
func (l *lane) compress(blocks []codec.Block, setting codec.Setting) (int, error) {
	hasBase := func(b codec.Block) bool { return setting.Floats && b.Base != nil }
	room := l.size.bytes
	if slices.ContainsFunc(blocks, hasBase) {
		// The base bytes follow the plain bytes in the same buffer.
		room /= 2
	}
	jobs, size := launch.JobsIn(l.table), 0
	var pieces, bases [][]byte
	for i := 0; i < min(len(blocks), len(jobs)) && size+len(blocks[i].Plain) <= room; i++ {
		b := &blocks[i]
		jobs[i] = launch.EncodeJob(size, len(b.Plain), b.PlainSum, setting)
		pieces = append(pieces, b.Plain)
		if hasBase(*b) {
			jobs[i].Flags |= launch.HasBase
			// Earlier blocks that have no base fill their places with their own bytes.
			bases = append(append(bases, pieces[len(bases):i]...), b.Base)
		}
		size += launch.Align(len(b.Plain))
	}
	blocks, jobs = blocks[:len(pieces)], jobs[:len(pieces)]
	inputs := slices.Concat(pieces, bases)
	transfers := plan(inputs, toDevice, l.engine.options.Pinned, l.staging)
	copyEach(stagingPlaces(transfers, len(inputs)), inputs)

	var packed int
	err := l.run(func() {
		l.uploadPlain(transfers)
		l.compute(len(jobs), func(batch launch.Batch) {
			batch.Bases = batch.Plain + cuda.Pointer(size)
			l.encodeAndVerify(batch, setting)
		})
		l.wait()
		if l.err != nil {
			return
		}
		packed, l.err = checkPacked(jobs, pieces)
		l.copyDown(l.staging[:packed], l.batch.Stored)
		l.wait()
	})
	if err != nil {
		return 0, err
	}

	var changed atomic.Bool
	parallel.For(len(blocks), grain(len(blocks), packed), func(i int) {
		b, job := &blocks[i], &jobs[i]
		if job.Status == launch.NotSmaller {
			b.KeepPlain()
			return
		}
		b.Codec, b.Filter, b.StoredSum = job.Codec, job.Filter, job.PayloadSum()
		var sum uint32
		b.Stored, sum = crc.Append(b.Room(), l.staging[job.StoredAt:][:job.StoredLength])
		allowed := b.Codec == setting.Codec || b.Codec == codec.Float && setting.Floats || b.Codec == codec.Delta && hasBase(*b)
		if !allowed || sum != b.StoredSum {
			changed.Store(true)
		}
	})
	if changed.Load() {
		return 0, errors.New("the GPU returned wrong bytes: a batch changed on its way to the host")
	}
	return len(blocks), nil
}

// encodeAndVerify queues the kernels of a batch. The encoders write to l.work, and Pack moves their output from there to
// batch.Stored. The decoders then overwrite l.work, and Verify compares the result with the input.
func (l *lane) encodeAndVerify(batch launch.Batch, setting codec.Setting) {
	program := l.engine.program
	encode, decode, fromWork := batch, batch, batch
	encode.Stored, decode.Plain, fromWork.Scratch = l.work, l.work, l.work
	for _, kernel := range program.Encoders(setting) {
		l.start(kernel, encode)
	}
	l.start(program.Pack, fromWork)
	for _, kernel := range program.Decoders(setting) {
		l.start(kernel, decode)
	}
	l.start(program.Verify, fromWork)
}

// checkPacked validates the status, size and offset that the GPU reported for each job, and returns the total size of
// the packed payloads.
func checkPacked(jobs []launch.Job, plain [][]byte) (int, error) {
	packed := 0
	for i, job := range jobs {
		size := int(job.StoredLength)
		switch {
		case job.Status == launch.NotSmaller && size == 0:
		case job.Status != launch.Done:
			return 0, fmt.Errorf("the GPU returned wrong bytes: block %d does not decode to its input", i)
		case size == 0 || size >= len(plain[i]) || int(job.StoredAt) != packed:
			return 0, fmt.Errorf("the GPU returned a wrong size: %d bytes at %d for block %d of %d bytes",
				size, job.StoredAt, i, len(plain[i]))
		}
		packed += launch.Align(size)
	}
	return packed, nil
}
