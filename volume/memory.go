package volume

import (
	"fmt"

	"github.com/gpufs/gpufs/internal/hostmem"
)

// Bounds of a memory budget.
const (
	DefaultMemory = 1 << 30
	MinMemory     = 16 << 20
)

const (
	// Every launch interrupts the GPU's other users, so batches are few and large.
	largestBatch = 32 << 20
	// Enough for some to be appended while others are compressed.
	batchesInFlight = 7
)

// Memory is a volume's buffers. Three eighths of the budget hold written blocks, a quarter is the read cache, and
// a little less holds batches on their way to the disk. The rest is left for read-ahead, metadata and the engine.
type Memory struct {
	budget, batch        int
	all                  []byte
	write, cache, stored []byte
}

// NewMemory maps the buffers. They cost nothing until they are used.
func NewMemory(budget int) (*Memory, error) {
	if budget < MinMemory {
		return nil, fmt.Errorf("%d bytes of memory are too few; allow %dM or more", budget, MinMemory>>20)
	}
	const unit = 256 << 10
	eighth := budget / 8 / unit * unit
	m := &Memory{budget: budget, batch: min(eighth/4, largestBatch)}
	var err error
	if m.all, err = hostmem.Map(5*eighth + batchesInFlight*m.batch); err != nil {
		return nil, err
	}
	m.write, m.cache, m.stored = m.all[:3*eighth], m.all[3*eighth:5*eighth], m.all[5*eighth:]
	return m, nil
}

// WriteBuffers is the memory from which blocks are given to the engine, which may want to pin it.
func (m *Memory) WriteBuffers() []byte { return m.write }

// Free unmaps the buffers, once the volume and the engine are closed.
func (m *Memory) Free() { hostmem.Unmap(m.all) }
