package engine

import (
	"math"
	"sync"
	"time"

	"github.com/gpufs/gpufs/codec"
)

// A GPU that others keep busy can be slower than the CPU. While it is fast, the CPU is never tried, since leaving the
// CPU free is worth more than a little speed. Once it is slow, both are timed, and the quicker gets the batches.

const (
	// A GPU that does more bytes in a second than this is not busy.
	fastEnough = 1.5e9
	// The time of fewer bytes says little.
	shortestTimed = 4 << 20
	longestStint  = 250 * time.Millisecond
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
	mu     sync.Mutex // guards all below
	speeds map[task]*[2]speed
	stints [2]stint
}

// stint is a stretch of time in which a side always had a batch. Batches overlap and wait for each other, so only
// their sum over such a stretch gives its speed.
type stint struct {
	running, bytes int
	start          time.Time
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

// time runs a batch.
func (p *pace) time(on side, t task, size int, now func() time.Time, run func() error) error {
	st := &p.stints[on]
	p.mu.Lock()
	if st.running++; st.running == 1 {
		st.start, st.bytes = now(), 0
	}
	p.mu.Unlock()

	err := run()

	p.mu.Lock()
	defer p.mu.Unlock()
	st.running, st.bytes = st.running-1, st.bytes+size
	end := now()
	if took := end.Sub(st.start); err == nil && st.bytes >= shortestTimed && took > 0 && (st.running == 0 || took > longestStint) {
		s, measured := &p.speedsOf(t)[on], float64(st.bytes)/took.Seconds()
		// One slow stint is not a busy GPU, but one fast one shows that it is free. Old figures count for nothing.
		if measured < s.bytesPerSecond && end.Sub(s.tried) < 2*probeInterval {
			measured = math.Sqrt(measured * s.bytesPerSecond)
		}
		s.bytesPerSecond, s.tried, st.start, st.bytes = measured, end, end, 0
	}
	return err
}
