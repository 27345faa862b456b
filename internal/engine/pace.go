package engine

import (
	"sync"
	"time"

	"github.com/gpufs/gpufs/codec"
)

// A GPU that others keep busy can be slower than the CPU. While it is fast, the CPU is never tried, since leaving the
// CPU free is worth more than a little speed. Once it is slow, both are timed, and the quicker gets the batches.

const (
	// A GPU that does more bytes in a second than this is not busy.
	fastEnough = 1.5e9
	// The time of a shorter batch says little.
	shortestTimed = 4 << 20
	// The slower of the two gets one batch so often, to see whether it still is.
	probeInterval = 2 * time.Second
)

type side int

const (
	gpuSide side = iota
	cpuSide
)

// task is compressing with a setting, or with the zero one decoding.
type task = codec.Setting

type speed struct {
	bytesPerSecond float64 // zero until it is known
	tried          time.Time
}

type pace struct {
	mu      sync.Mutex // guards all below
	speeds  map[task]*[2]speed
	running [2]int // bytes
}

func (p *pace) speedsOf(t task) *[2]speed {
	if p.speeds == nil {
		p.speeds = map[task]*[2]speed{}
	}
	if p.speeds[t] == nil {
		p.speeds[t] = new([2]speed)
	}
	return p.speeds[t]
}

func (p *pace) choose(t task, size int, now time.Time) side {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.speedsOf(t)
	onGPU := s[gpuSide].bytesPerSecond
	if onGPU == 0 || onGPU > fastEnough {
		return gpuSide
	}
	quicker, slower := gpuSide, cpuSide
	if s[cpuSide].bytesPerSecond > onGPU {
		quicker, slower = cpuSide, gpuSide
	}
	if size < shortestTimed || now.Sub(s[slower].tried) < probeInterval {
		return quicker
	}
	s[slower].tried = now
	return slower
}

// time runs a batch. It shares its side with those that run beside it, so their bytes count towards its speed.
func (p *pace) time(on side, t task, size int, now func() time.Time, run func() error) error {
	p.mu.Lock()
	p.running[on] += size
	before, start := p.running[on], now()
	p.mu.Unlock()

	err := run()

	p.mu.Lock()
	defer p.mu.Unlock()
	end := now()
	if seconds := end.Sub(start).Seconds(); err == nil && size >= shortestTimed && seconds > 0 {
		s, measured := &p.speedsOf(t)[on], float64(max(before, p.running[on]))/seconds
		// One slow batch is not a busy GPU, but one fast batch shows that it is free. Old figures count for nothing.
		if measured < s.bytesPerSecond && end.Sub(s.tried) < 2*probeInterval {
			measured += (s.bytesPerSecond - measured) * 0.6
		}
		s.bytesPerSecond, s.tried = measured, end
	}
	p.running[on] -= size
	return err
}
