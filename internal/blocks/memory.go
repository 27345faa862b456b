package blocks

import (
	"fmt"
	"sync/atomic"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/sys/hostmem"
)

// MinMemory is the smallest memory budget.
const MinMemory = 16 << 20

const (
	// maxBatchBytes is large because every kernel launch interrupts the GPU's other users.
	maxBatchBytes = 32 << 20
	// BatchesInFlight is high enough for some batches to be appended while others are compressed.
	BatchesInFlight = 7
)

// Memory divides a volume's memory budget. Of 32 parts, 10 are write buffers, 11 are the read cache, 2 are for the bases
// of deltas that are being decoded, and up to 7 hold compressed batches on their way to the disk. The rest is left for
// read-ahead and metadata.
type Memory struct {
	// Budget is the total in bytes. BatchBytes is the uncompressed size of a full batch.
	Budget, BatchBytes int
	// WriteBuffers holds dirty blocks. Slabs has room for the output of BatchesInFlight batches.
	WriteBuffers, Slabs []byte
	// Kept is nil unless Keep has been called.
	Kept *kept.Memory

	cache, scratch []byte
	mapping        []byte // all of the above
	// populated is how many bytes of the write buffers WillFill has asked for.
	populated atomic.Int64
}

// NewMemory maps the buffers. A page costs nothing until it is used.
func NewMemory(budget int) (*Memory, error) {
	if budget < MinMemory {
		return nil, fmt.Errorf("%d bytes of memory are too few; allow %dM or more", budget, MinMemory>>20)
	}
	part := budget / 32 / codec.MaxBlockSize * codec.MaxBlockSize
	batch := min(part, maxBatchBytes)
	mapping, err := hostmem.Map(23*part + BatchesInFlight*batch)
	if err != nil {
		return nil, err
	}
	return &Memory{
		Budget: budget, BatchBytes: batch, mapping: mapping,
		WriteBuffers: mapping[:10*part], cache: mapping[10*part : 21*part], scratch: mapping[21*part : 23*part], Slabs: mapping[23*part:],
	}, nil
}

// Keep moves the write buffers into kept memory, at the same addresses. It changes nothing in that memory.
func (m *Memory) Keep(k *kept.Memory) error {
	if err := k.Grow(kept.Buffers, int64(len(m.WriteBuffers))); err != nil {
		return err
	}
	if err := hostmem.Replace(m.WriteBuffers, k.File(kept.Buffers)); err != nil {
		return err
	}
	m.Kept = k
	return nil
}

// WillFill comes before the first use of the write buffers up to an offset. It gives kept buffers the huge pages that private ones
// get when they are first touched, at the cost of two system calls for each in the life of the process.
func (m *Memory) WillFill(end int) {
	from := m.populated.Load()
	if int64(end) <= from || m.Kept == nil {
		return
	}
	to := min((end+hostmem.HugePageSize-1)/hostmem.HugePageSize*hostmem.HugePageSize, len(m.WriteBuffers))
	if m.populated.CompareAndSwap(from, int64(to)) {
		hostmem.Populate(m.WriteBuffers[from:to])
	}
}

// PlainBuffers returns the memory that holds uncompressed blocks: the write buffers, the cache and the bases.
func (m *Memory) PlainBuffers() []byte { return m.mapping[:len(m.mapping)-len(m.Slabs)] }

// Free unmaps the buffers.
func (m *Memory) Free() { hostmem.Unmap(m.mapping) }
