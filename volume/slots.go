package volume

import (
	"math/bits"
	"unsafe"
)

// slots hands out the block buffers of some memory, the lowest free one first. So buffers that are taken together tend
// to be neighbours, which an engine can move in one piece, and a light load touches little memory. Its user locks it.
type slots struct {
	memory    []byte
	size      int
	free      []uint64 // a bit for each buffer
	freeCount int
	lowest    int // no word of free before this one has a bit set
}

func newSlots(memory []byte, size int) slots {
	s := slots{memory: memory, size: size, free: make([]uint64, len(memory)/size/64+1)}
	for i := range len(memory) / size {
		s.put(i)
	}
	return s
}

// take needs a free one.
func (s *slots) take() int {
	for s.free[s.lowest] == 0 {
		s.lowest++
	}
	i := s.lowest*64 + bits.TrailingZeros64(s.free[s.lowest])
	s.takeBack(i)
	return i
}

// takeBack takes that very one, which must be free.
func (s *slots) takeBack(i int) {
	s.free[i/64] &^= 1 << (i % 64)
	s.freeCount--
}

func (s *slots) put(i int) {
	s.free[i/64] |= 1 << (i % 64)
	s.freeCount, s.lowest = s.freeCount+1, min(s.lowest, i/64)
}

// buffer is empty, with room for a block.
func (s *slots) buffer(i int) []byte { return s.memory[i*s.size:][:0:s.size] }

func (s *slots) numberOf(buffer []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(buffer)))-uintptr(unsafe.Pointer(&s.memory[0]))) / s.size
}
