// Package gpu compresses and decompresses batches of blocks on an NVIDIA GPU. It writes and reads standard LZ4 blocks,
// Zstandard frames and raw DEFLATE streams. Encode and Decode work on byte slices. Compress and Decompress implement
// codec.Engine: they add checksums, the byte-plane filter, floats and deltas, and reuse the caller's buffers. A batch of
// about 32 MiB keeps a large GPU busy.
//
// # Lanes
//
// An Engine owns one CUDA context and a few lanes. A lane is a CUDA stream with its own buffers and events, all
// allocated when the Engine opens. A call takes a free lane and processes as much of its batch as fits, so one call's
// copies overlap with another call's kernels.
//
// # Locks
//
// A lane belongs to the goroutine that received it from Engine.free, and needs no lock. The only mutexes are those of the
// queue of blocks to decode and of the burst. Neither is held during a driver call, or together with the other.
//
// # Invariants
//
// Nothing that the GPU returns is trusted. Each compressed block is decoded on the device and compared with its input,
// the host checks every size against its bound, and checksums cover the copies in both directions.
//
// A CUDA call cannot be cancelled, and a fault makes its context unusable. So a call stops waiting after a timeout,
// memory that the device might still write to is never reused, and an Engine that has failed once fails every later
// call. After a fault in a kernel, such as an illegal address, the driver also refuses every later Open in the same
// process.
package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/cuda"
	"github.com/gpufs/gpufs/internal/cuda/launch"
	"github.com/gpufs/gpufs/internal/sys/hostmem"
	"github.com/gpufs/gpufs/kernels"
)

const (
	// DefaultMemory is the limit on device memory when Options.Memory is zero.
	DefaultMemory = 512 << 20

	defaultTimeout = 10 * time.Second
	// Open may take openTimeouts times Options.Timeout, because the driver compiles the PTX unless it has a cached
	// result. Compiling takes tens of CPU-seconds, which can be minutes on a busy machine.
	openTimeouts = 30
)

var errClosed = errors.New("the GPU engine is closed")

// Options configure an Engine. The zero value takes the first GPU.
type Options struct {
	// Device is the GPU's number, as CUDA counts them.
	Device int
	// Memory limits the device memory that the Engine allocates, in bytes. The driver's own context is not counted.
	Memory int
	// Timeout is how long the GPU may take for one lane's work before it is treated as hung. Zero means 10 seconds.
	Timeout time.Duration
	// Pinned is optional memory outside Go's heap, which the Engine pins (page-locks) until it is closed. Plain blocks
	// that are adjacent in it go to and from the GPU without an extra copy on the host.
	Pinned []byte
}

// Engine is a codec.Engine on one GPU.
type Engine struct {
	options  Options
	context  cuda.Context
	program  *launch.Program
	lanes    []*lane
	free     chan *lane
	decodes  decodeQueue
	burst    burst
	counters counters

	// alive is cancelled, with the cause, when the Engine fails or is closed.
	alive context.Context
	fail  context.CancelCauseFunc
	// inDriver counts the goroutines that are inside the driver, including those whose callers have timed out.
	// driverCalls waits for the same goroutines.
	inDriver    atomic.Int32
	driverCalls sync.WaitGroup
	// awaitTearDown runs tearDown once, and returns its result to every caller.
	awaitTearDown func() error
}

// Open starts an Engine, and tests it on a few blocks.
func Open(options Options) (*Engine, error) { return open(cuda.Open, options) }

func open(opener cuda.Opener, options Options) (*Engine, error) {
	options.Memory = cmp.Or(options.Memory, DefaultMemory)
	options.Timeout = cmp.Or(options.Timeout, defaultTimeout)
	e := &Engine{options: options}
	e.alive, e.fail = context.WithCancelCause(context.Background())
	e.awaitTearDown = sync.OnceValue(e.tearDown)

	err := e.onThread(openTimeouts*options.Timeout, func() error { return e.setUp(opener) })
	if err == nil {
		err = e.selfTest()
	}
	if err == nil {
		return e, nil
	}
	if closeErr := e.Close(); closeErr != nil {
		return nil, fmt.Errorf("%w, and %w", err, closeErr)
	}
	return nil, err
}

// setUp creates the context and the lanes. If it fails, tearDown frees what it has created.
func (e *Engine) setUp(opener cuda.Opener) (err error) {
	e.context, err = opener(e.options.Device, kernels.PTX())
	if err != nil {
		return err
	}
	e.program, err = launch.Load(e.context)
	if err != nil {
		return err
	}
	if e.alive.Err() != nil {
		// Open has timed out, and its caller may have freed the memory that was to be pinned.
		return context.Cause(e.alive)
	}
	if len(e.options.Pinned) > 0 {
		// Pages cannot be merged once they are pinned.
		hostmem.Populate(e.options.Pinned)
		if err := e.context.Pin(e.options.Pinned); err != nil {
			return err
		}
	}
	size, err := laneSizeWithin(e.options.Memory/laneCount, e.program)
	if err != nil {
		return err
	}
	e.free = make(chan *lane, laneCount)
	for range laneCount {
		l := &lane{engine: e, size: size}
		e.lanes = append(e.lanes, l)
		if err := l.allocate(); err != nil {
			return err
		}
		e.free <- l
	}
	return nil
}

// Name returns the GPU's model.
func (e *Engine) Name() string { return e.context.Card().Name }

// Close frees the device and host memory. No other call may be running. If the driver is hung, Close returns an error
// without waiting, and the memory is freed when the driver answers.
func (e *Engine) Close() error {
	e.fail(errClosed)
	done := make(chan error, 1)
	go func() { done <- e.awaitTearDown() }()
	if e.inDriver.Load() == 0 {
		select {
		case err := <-done:
			return err
		case <-time.After(e.options.Timeout):
		}
	}
	return &cuda.BusyError{Wait: e.awaitTearDown}
}

// tearDown frees everything that the Engine allocated. It first waits, without a timeout, for driver calls whose
// callers have timed out. Those calls still use the context and the lanes, and a late setUp may yet create the context.
func (e *Engine) tearDown() error {
	e.driverCalls.Wait()
	if e.context == nil {
		return nil
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := e.context.Close(); err != nil {
		return err
	}
	for _, l := range e.lanes {
		if l.host != nil {
			hostmem.Unmap(l.host)
		}
	}
	return nil
}

// onThread runs work in a goroutine that is locked to its thread, as the driver requires. After the timeout, onThread
// returns an error and work goes on running.
func (e *Engine) onThread(timeout time.Duration, work func() error) error {
	done := make(chan error, 1)
	e.inDriver.Add(1)
	e.driverCalls.Go(func() {
		runtime.LockOSThread()
		err := work()
		runtime.UnlockOSThread()
		e.inDriver.Add(-1)
		done <- err
	})
	deadline := time.NewTimer(timeout)
	defer deadline.Stop()
	select {
	case err := <-done:
		return err
	case <-deadline.C:
		return fmt.Errorf("the GPU did not answer within %v", timeout)
	}
}

// release returns a lane to the free list. If the lane's work failed, release fails the Engine instead, because the
// device might still write to the lane's buffers.
func (e *Engine) release(l *lane, err error) {
	if err != nil {
		e.fail(err)
	} else {
		e.free <- l
	}
}

// onLanes calls step with a free lane until no jobs are left. Each step starts at job number first, and returns how
// many jobs it processed.
func (e *Engine) onLanes(jobs int, step func(l *lane, first int) (int, error)) error {
	for first := 0; first < jobs && e.alive.Err() == nil; {
		select {
		case l := <-e.free:
			taken, err := step(l, first)
			e.release(l, err)
			first += taken
		case <-e.alive.Done():
		}
	}
	return context.Cause(e.alive)
}
