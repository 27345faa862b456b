// Package engine gives a mount one codec.Engine that chooses the GPU or the CPU for each batch. It owns the GPU device:
// it opens it, closes it when it is idle or has failed, and retries later (connection.go). It also measures which
// processor is faster while other programs use the GPU (pace.go).
//
// Invariants:
//   - A GPU that is missing, full, failing or hung costs only speed. A batch that fails on it is redone on the CPU.
//   - A block is reported as damaged only if the CPU also fails to decode it.
//   - At most one device is open at a time.
//
// Engine.mu guards the state of the device, and pace.mu guards the measured speeds. They are never held together, and
// neither is held during a batch or a driver call.
package engine

import (
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/gpu"
	"github.com/gpufs/gpufs/internal/cuda"
)

// minGPUBatchBytes is the size below which the CPU finishes a batch sooner than a round trip to the GPU would.
const minGPUBatchBytes = 1 << 20

// Device is the part of a gpu.Engine that an Engine uses.
type Device interface {
	codec.Engine
	Name() string
	Counters() gpu.Counters
	Close() error
}

// Engine is a codec.Engine that uses the GPU when it can, and the CPU otherwise. It is safe for concurrent use.
type Engine struct {
	open func() (Device, error) // nil if the GPU is never to be used
	log  *slog.Logger
	now  func() time.Time
	// yields is true if batches may go to the CPU while other programs keep the GPU busy.
	yields bool
	pace   pace

	onCPU, onGPU work
	fallbacks    atomic.Int64

	mu         sync.Mutex // guards the fields below
	current    *session   // nil while no device is open
	name       string
	past       gpu.Counters  // the totals of the devices that have been closed
	problem    string        // why the GPU cannot be used; empty if it can
	retryAt    time.Time     // the earliest time of the next attempt to open the device
	retryDelay time.Duration // the delay after the next failure
	// openingOrClosing is true while a device is being opened or closed in the background.
	openingOrClosing bool
	// needsRemount is true once this process can never open the device again.
	needsRemount bool
	// poisoned is closed when needsRemount is set. It is nil for an Engine that never uses the GPU.
	poisoned chan struct{}
}

type work struct {
	compressed, decompressed atomic.Int64
}

// CPUOnly returns an Engine that never uses the GPU.
func CPUOnly() *Engine { return &Engine{now: time.Now} }

// Start opens the device. If that fails, Start returns the error together with a usable Engine, which works on the CPU
// and tries the GPU again later.
//
// If yields is true, the Engine gives way to the GPU's other users: the CPU takes over while it is faster, a GPU in
// exclusive-process mode is not used, and Start does not wait long for a slow driver.
func Start(open func() (Device, error), yields bool, log *slog.Logger) (*Engine, error) {
	e := newEngine(open, yields, log)
	if yields {
		return e, e.connectWithin(maxStartWait)
	}
	return e, e.connect()
}

// StartInBackground is Start without the wait. The Engine works on the CPU until the device is open.
func StartInBackground(open func() (Device, error), yields bool, log *slog.Logger) *Engine {
	e := newEngine(open, yields, log)
	_ = e.connectWithin(0) // Status reports the outcome.
	return e
}

func newEngine(open func() (Device, error), yields bool, log *slog.Logger) *Engine {
	cuda.AvoidExclusive(yields)
	return &Engine{open: open, yields: yields, log: log, now: time.Now, retryDelay: firstRetryDelay, poisoned: make(chan struct{})}
}

// Poisoned returns a channel that is closed once only a new process can use the GPU.
func (e *Engine) Poisoned() <-chan struct{} { return e.poisoned }

// sizeOf returns the total plain size of the blocks that need work.
func sizeOf(blocks []codec.Block, needsWork func(*codec.Block) bool) (size int) {
	for i := range blocks {
		if needsWork(&blocks[i]) {
			size += len(blocks[i].Plain)
		}
	}
	return size
}

// acquire returns the open device if the batch should run on it, and nil otherwise. The caller must call users.Done on
// the result after the batch. acquire never waits for the driver.
func (e *Engine) acquire(t task, size int) *session {
	if e.open == nil || size < minGPUBatchBytes || e.yields && e.pace.choose(t, size, e.now()) == cpuProcessor {
		return nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.current != nil {
		e.current.users.Add(1)
		e.current.idle.Reset(idleTimeout)
	} else {
		e.connectIfDue()
	}
	return e.current
}

// Compress implements codec.Engine.
func (e *Engine) Compress(blocks []codec.Block, setting codec.Setting) error {
	size := sizeOf(blocks, func(*codec.Block) bool { return setting.Codec != codec.None })
	if s := e.acquire(setting, size); s != nil {
		// The device works on a copy of the slice, so that a failed attempt leaves the blocks' Stored fields as they
		// were. It may have pointed some of them at Plain.
		attempt := slices.Clone(blocks)
		err := e.pace.measure(gpuProcessor, setting, size, e.now, func() error { return s.device.Compress(attempt, setting) })
		s.users.Done()
		if err == nil {
			e.onGPU.compressed.Add(int64(copy(blocks, attempt)))
			return nil
		}
		e.deviceFailed(s, err)
	}
	e.onCPU.compressed.Add(int64(len(blocks)))
	return e.pace.measure(cpuProcessor, setting, size, e.now, func() error { return codec.CPU{}.Compress(blocks, setting) })
}

// Decompress implements codec.Engine. If the GPU reports a block as damaged, the CPU decodes it again to confirm that.
func (e *Engine) Decompress(blocks []codec.Block) error {
	size := sizeOf(blocks, func(b *codec.Block) bool { return b.Codec != codec.None })
	if s := e.acquire(task{}, size); s != nil {
		err := e.pace.measure(gpuProcessor, task{}, size, e.now, func() error { return s.device.Decompress(blocks) })
		s.users.Done()
		if err == nil {
			err = confirmDamage(blocks)
		}
		if err == nil {
			e.onGPU.decompressed.Add(int64(len(blocks)))
			return nil
		}
		e.deviceFailed(s, err)
	}
	e.onCPU.decompressed.Add(int64(len(blocks)))
	return e.pace.measure(cpuProcessor, task{}, size, e.now, func() error { return codec.CPU{}.Decompress(blocks) })
}

var errWrongBytes = errors.New("the GPU returned wrong bytes for an undamaged block")

// Distrust treats the current device as failed. A caller uses it when a block that came back Unchecked failed its
// checksum, but was correct when it was decoded again.
func (e *Engine) Distrust() {
	e.mu.Lock()
	s := e.current
	e.mu.Unlock()
	if s != nil {
		e.deviceFailed(s, errWrongBytes)
	}
}

// confirmDamage decodes on the CPU each block that the GPU reported as damaged. It returns errWrongBytes if one of them
// is not damaged after all, unless its payload is untrusted: any user could otherwise take the GPU from all others.
func confirmDamage(blocks []codec.Block) error {
	for i := range blocks {
		if blocks[i].Err == nil {
			continue
		}
		if err := (codec.CPU{}).Decompress(blocks[i : i+1]); err != nil {
			return err
		}
		if blocks[i].Err == nil && !blocks[i].Untrusted {
			return errWrongBytes
		}
	}
	return nil
}

// Work counts the blocks that one processor has handled.
type Work struct {
	Compressed, Decompressed int64
}

func (w *work) load() Work { return Work{w.compressed.Load(), w.decompressed.Load()} }

// Status reports an Engine's totals and the state of its GPU. OnGPU stays true while the device is closed only because
// it is idle.
type Status struct {
	OnGPU     bool
	GPUName   string
	Problem   string // why the GPU cannot be used; empty if it can, or if the Engine is CPU-only
	CPU, GPU  Work
	Fallbacks int64
	Device    gpu.Counters
	// NeedsRemount is true if this process can never use the GPU again.
	NeedsRemount bool
}

// Status returns the current status. It never waits for the driver.
func (e *Engine) Status() Status {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := Status{
		OnGPU: e.open != nil && e.problem == "", GPUName: e.name, Problem: e.problem, Device: e.past,
		CPU: e.onCPU.load(), GPU: e.onGPU.load(), Fallbacks: e.fallbacks.Load(), NeedsRemount: e.needsRemount,
	}
	s.Device.DeviceBytes = 0 // closed devices hold no memory
	if e.current != nil {
		s.Device = sum(s.Device, e.current.device.Counters())
	}
	return s
}

func sum(a, b gpu.Counters) gpu.Counters {
	return gpu.Counters{
		Batches:           a.Batches + b.Batches,
		TransfersToDevice: a.TransfersToDevice + b.TransfersToDevice, BytesToDevice: a.BytesToDevice + b.BytesToDevice,
		TransfersFromDevice: a.TransfersFromDevice + b.TransfersFromDevice, BytesFromDevice: a.BytesFromDevice + b.BytesFromDevice,
		BuffersAllocated: a.BuffersAllocated + b.BuffersAllocated, BuffersReused: a.BuffersReused + b.BuffersReused,
		EventsCreated: a.EventsCreated + b.EventsCreated, EventsReused: a.EventsReused + b.EventsReused,
		DeviceBytes: a.DeviceBytes + b.DeviceBytes, KernelTime: a.KernelTime + b.KernelTime,
	}
}
