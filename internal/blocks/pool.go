package blocks

import (
	"math/bits"
	"unsafe"
)

// Pool divides a region of memory into buffers of one block each. Its user must lock it.
//
// It hands out the lowest free buffer first. Buffers that are taken together therefore tend to be adjacent, which lets
// an engine copy them in one piece, and a light load touches little memory.
type Pool struct {
	memory    []byte
	size      int
	free      []uint64 // a bit for each buffer
	freeCount int
	lowest    int // no word of free before this one has a bit set
}

// NewPool returns a pool in which every buffer is free.
func NewPool(memory []byte, blockSize int) Pool {
	p := Pool{memory: memory, size: blockSize, free: make([]uint64, len(memory)/blockSize/64+1)}
	for slot := range len(memory) / blockSize {
		p.putSlot(slot)
	}
	return p
}

// FreeCount returns the number of free buffers.
func (p *Pool) FreeCount() int { return p.freeCount }

// Take returns an empty buffer with room for a block. One must be free.
func (p *Pool) Take() []byte { return p.buffer(p.takeLowestSlot()) }

// Put frees a buffer that Take returned.
func (p *Pool) Put(buffer []byte) { p.putSlot(p.NumberOf(buffer)) }

// TakeAgain takes a particular buffer, which must be free, and leaves its bytes as they are.
func (p *Pool) TakeAgain(buffer []byte) { p.takeSlot(p.NumberOf(buffer)) }

func (p *Pool) takeLowestSlot() int {
	word := p.lowestFreeWord()
	slot := word*64 + bits.TrailingZeros64(p.free[word])
	p.takeSlot(slot)
	return slot
}

func (p *Pool) lowestFreeWord() int {
	for p.free[p.lowest] == 0 {
		p.lowest++
	}
	return p.lowest
}

// takeForBatch takes a buffer for the next block of a batch, which has so many blocks left. It continues after the previous one, or
// else starts where several are free in a row. Taking the lowest would fill ever smaller gaps, and the GPU needs a transfer
// for each of those. One buffer must be free.
func (p *Pool) takeForBatch(previous, left int) int {
	// The search is under the cache's lock, so it must not grow with the cache.
	const longEnough, maxWords = 16, 128
	if previous != noSlot && p.isFree(previous+1) {
		p.takeSlot(previous + 1)
		return previous + 1
	}
	first := p.lowestFreeWord()
	for word := first; word < min(first+maxWords, len(p.free)) && p.freeCount > 1; word++ {
		starts := p.free[word]
		for length := 1; length < min(left, longEnough); length *= 2 {
			starts &= starts >> length
		}
		if starts != 0 {
			slot := word*64 + bits.TrailingZeros64(starts)
			p.takeSlot(slot)
			return slot
		}
	}
	return p.takeLowestSlot()
}

func (p *Pool) isFree(slot int) bool { return p.free[slot/64]>>(slot%64)&1 != 0 }

// takeSlot takes a particular buffer, which must be free.
func (p *Pool) takeSlot(slot int) {
	p.free[slot/64] &^= 1 << (slot % 64)
	p.freeCount--
}

func (p *Pool) putSlot(slot int) {
	p.free[slot/64] |= 1 << (slot % 64)
	p.freeCount++
	p.lowest = min(p.lowest, slot/64)
}

func (p *Pool) buffer(slot int) []byte { return p.memory[slot*p.size:][:0:p.size] }

// NumberOf returns the position of a buffer among all of them. It needs no lock.
func (p *Pool) NumberOf(buffer []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(buffer)))-uintptr(unsafe.Pointer(&p.memory[0]))) / p.size
}
