// Package engine gives a mount one codec.Engine over the GPU and the CPU. A GPU that is missing, full, failing or
// hung costs speed and nothing else: its batch is redone on the CPU.
package engine

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/gpu"
)

// The CPU answers a batch smaller than this sooner than a trip to the GPU would.
const smallestGPUBatch = 1 << 20

// A GPU that has failed is tried again after the first pause, and then after twice as long each time.
const (
	firstPause   = 30 * time.Second
	longestPause = 30 * time.Minute
)

// A GPU that has had no batch for this long is closed, which gives its memory back, until the next batch.
const restAfter = 3 * time.Minute

// Device is what the Engine needs of a gpu.Engine.
type Device interface {
	codec.Engine
	Name() string
	Counters() gpu.Counters
	Close() error
}

// Engine is safe for concurrent use.
type Engine struct {
	open func() (Device, error) // nil if the GPU is never to be used
	log  *slog.Logger
	now  func() time.Time
	// yields is whether a busy GPU's batches may go to the CPU.
	yields bool
	pace   pace

	onCPU, onGPU work
	fallbacks    atomic.Int64

	mu      sync.Mutex // guards all below
	current *session   // nil while the CPU does everything
	name    string
	past    gpu.Counters // of devices that are closed
	problem string       // why there is no device
	opening bool
	retryAt time.Time
	pause   time.Duration
}

type session struct {
	device Device
	users  sync.WaitGroup
	idle   *time.Timer
}

type work struct {
	compressed, decompressed atomic.Int64
}

// CPUOnly returns an Engine that leaves the GPU alone.
func CPUOnly() *Engine { return &Engine{now: time.Now} }

// Start opens the device. If that fails it returns the error, and an Engine that works on the CPU.
// If it yields, the CPU also takes over while it is the quicker.
func Start(open func() (Device, error), yields bool, log *slog.Logger) (*Engine, error) {
	e := &Engine{open: open, yields: yields, log: log, now: time.Now, pause: firstPause}
	return e, e.connect()
}

func (e *Engine) connect() error {
	device, err := e.open()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.opening = false
	if e.problem = ""; err != nil {
		e.problem = err.Error()
		e.backOff()
		return err
	}
	s := &session{device: device}
	s.idle = time.AfterFunc(restAfter, func() { e.rest(s) })
	e.current, e.name = s, device.Name()
	e.log.Info("using the GPU", "name", e.name)
	return nil
}

func (e *Engine) backOff() {
	e.retryAt, e.pause = e.now().Add(e.pause), min(2*e.pause, longestPause)
}

func sizeOf(blocks []codec.Block, needsWork func(*codec.Block) bool) (size int) {
	for i := range blocks {
		if needsWork(&blocks[i]) {
			size += len(blocks[i].Plain)
		}
	}
	return size
}

// acquire returns the device for a batch that is worth it, and nil otherwise. It never waits for the driver.
func (e *Engine) acquire(t task, size int) *session {
	if e.open == nil || size < smallestGPUBatch || e.yields && e.pace.choose(t, size, e.now()) == cpuSide {
		return nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.current != nil {
		e.current.users.Add(1)
		e.current.idle.Reset(restAfter)
	} else if !e.opening && !e.now().Before(e.retryAt) {
		e.opening = true
		// The outcome is kept, for stats.
		go func() { _ = e.connect() }()
	}
	return e.current
}

// giveUp stops using a device that has failed.
func (e *Engine) giveUp(s *session, cause error) {
	e.fallbacks.Add(1)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.current != s {
		return
	}
	e.log.Error("the GPU has failed, so the CPU takes over; no data is affected", "error", cause, "retry_in", e.pause)
	e.problem = cause.Error()
	e.backOff()
	e.disconnect(s)
}

func (e *Engine) rest(s *session) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.current == s {
		e.log.Info("giving the GPU's memory back while it is idle")
		e.disconnect(s)
	}
}

// disconnect closes the device in the background, once its batches are done.
func (e *Engine) disconnect(s *session) {
	s.idle.Stop()
	e.current, e.opening = nil, true
	e.past = sum(e.past, s.device.Counters())
	go func() {
		s.users.Wait()
		err := s.device.Close()
		e.mu.Lock()
		defer e.mu.Unlock()
		// A driver that does not let go of one context is not given another.
		if e.opening = err != nil; err != nil {
			e.problem = cmp.Or(e.problem, err.Error())
			e.log.Error("the GPU stays unused until the next mount", "error", err)
		}
	}()
}

// Compress implements codec.Engine.
func (e *Engine) Compress(blocks []codec.Block, setting codec.Setting) error {
	size := sizeOf(blocks, func(*codec.Block) bool { return setting.Codec != codec.None })
	if s := e.acquire(setting, size); s != nil {
		// The device works on a copy of the list: if it fails, a block's Stored may be its Plain.
		attempt := slices.Clone(blocks)
		err := e.pace.time(gpuSide, setting, size, e.now, func() error { return s.device.Compress(attempt, setting) })
		if s.users.Done(); err == nil {
			e.onGPU.compressed.Add(int64(copy(blocks, attempt)))
			return nil
		}
		e.giveUp(s, err)
	}
	e.onCPU.compressed.Add(int64(len(blocks)))
	return e.pace.time(cpuSide, setting, size, e.now, func() error { return codec.CPU{}.Compress(blocks, setting) })
}

// Decompress implements codec.Engine. A block is damaged only if the CPU says so.
func (e *Engine) Decompress(blocks []codec.Block) error {
	size := sizeOf(blocks, func(b *codec.Block) bool { return b.Codec != codec.None })
	if s := e.acquire(task{}, size); s != nil {
		err := e.pace.time(gpuSide, task{}, size, e.now, func() error { return s.device.Decompress(blocks) })
		if s.users.Done(); err == nil {
			err = confirmDamage(blocks)
		}
		if err == nil {
			e.onGPU.decompressed.Add(int64(len(blocks)))
			return nil
		}
		e.giveUp(s, err)
	}
	e.onCPU.decompressed.Add(int64(len(blocks)))
	return e.pace.time(cpuSide, task{}, size, e.now, func() error { return codec.CPU{}.Decompress(blocks) })
}

var errWrongBytes = errors.New("the GPU returned wrong bytes for a block that is sound")

// Distrust is for a caller that has found an Unchecked block wrong, and sound when it was decoded again.
func (e *Engine) Distrust() {
	e.mu.Lock()
	s := e.current
	if e.mu.Unlock(); s != nil {
		e.giveUp(s, errWrongBytes)
	}
}

func confirmDamage(blocks []codec.Block) error {
	for i := range blocks {
		if blocks[i].Err == nil {
			continue
		}
		if err := (codec.CPU{}).Decompress(blocks[i : i+1]); err != nil {
			return err
		}
		if blocks[i].Err == nil {
			return errWrongBytes
		}
	}
	return nil
}

// Work counts blocks.
type Work struct {
	Compressed, Decompressed int64
}

func (w *work) load() Work { return Work{w.compressed.Load(), w.decompressed.Load()} }

// Status is what an Engine has done, and whether it works on a GPU. One that is resting counts.
type Status struct {
	OnGPU     bool
	GPUName   string
	Problem   string // why it has none, unless it was never to
	CPU, GPU  Work
	Fallbacks int64
	Device    gpu.Counters
}

// Status never waits for the driver.
func (e *Engine) Status() Status {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := Status{
		OnGPU: e.open != nil && e.problem == "", GPUName: e.name, Problem: e.problem, Device: e.past,
		CPU: e.onCPU.load(), GPU: e.onGPU.load(), Fallbacks: e.fallbacks.Load(),
	}
	if s.Device.DeviceBytes = 0; e.current != nil {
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
