package kept

import (
	"fmt"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// Table is an unordered set of records that fills one file. T must hold no pointer. A record is either in the set with all
// that Add was given, or not in it, wherever the process dies. A field that changes later should be a single word.
//
// The file is a row of chunks. Each has a header, which only the first uses, and then slots. Chunks stay mapped until the
// process ends, so a pointer to a slot is always valid.
type Table[T any] struct {
	memory *Memory
	name   Name

	mu     sync.Mutex // guards all below
	chunks [][]Slot[T]
	free   []*Slot[T]
}

// Slot holds one record.
type Slot[T any] struct {
	used   atomic.Uint64
	Record T
}

// chunkBytes is a multiple of every page size.
const chunkBytes, tableHeaderBytes = 64 << 10, 64

// OpenTable returns the table in a file. The version names the layout of T, and is above zero. Without kept memory, the table is
// in ordinary memory.
func OpenTable[T any](m *Memory, name Name, version uint32) (*Table[T], error) {
	t := &Table[T]{memory: m, name: name}
	if m == nil {
		return t, nil
	}
	size, err := m.Size(name)
	if err != nil {
		return nil, err
	}
	all, err := m.Map(name, 0, max(int(size), chunkBytes))
	if err != nil {
		return nil, err
	}
	layout, wanted := (*atomic.Uint64)(unsafe.Pointer(&all[0])), uint64(unsafe.Sizeof(Slot[T]{}))<<32|uint64(version)
	if !layout.CompareAndSwap(0, wanted) && layout.Load() != wanted {
		defer Unmap(all)
		return nil, fmt.Errorf("this gpufs cannot read the mount's table of %s, which has version %d; unmount, and mount again",
			name, uint32(layout.Load()))
	}
	for ; len(all) >= chunkBytes; all = all[chunkBytes:] {
		t.addChunk(all)
	}
	return t, nil
}

func (t *Table[T]) addChunk(chunk []byte) {
	count := (chunkBytes - tableHeaderBytes) / unsafe.Sizeof(Slot[T]{})
	slots := unsafe.Slice((*Slot[T])(unsafe.Pointer(&chunk[tableHeaderBytes])), count)
	t.chunks = append(t.chunks, slots)
	for i := len(slots) - 1; i >= 0; i-- {
		if slots[i].used.Load() == 0 {
			t.free = append(t.free, &slots[i])
		}
	}
}

// Add stores a record. Like any allocation, it panics if the process can get no more memory.
func (t *Table[T]) Add(record T) *Slot[T] {
	s := t.takeFree()
	s.Record = record
	s.used.Store(1)
	return s
}

func (t *Table[T]) takeFree() *Slot[T] {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case len(t.free) > 0:
	case t.memory == nil:
		t.addChunk(make([]byte, chunkBytes))
	default:
		t.addChunk(t.memory.MustMap(t.name, int64(len(t.chunks))*chunkBytes, chunkBytes))
	}
	s := t.free[len(t.free)-1]
	t.free = t.free[:len(t.free)-1]
	return s
}

// MustMap is like Map, for a caller that cannot go on without the memory. It panics as a failed allocation does.
func (m *Memory) MustMap(name Name, offset int64, length int) []byte {
	mapping, err := m.Map(name, offset, length)
	if err != nil {
		panic(err)
	}
	return mapping
}

// Remove takes a record out. Its slot may be used again at once.
func (t *Table[T]) Remove(s *Slot[T]) {
	s.used.Store(0)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.free = append(t.free, s)
}

// All lists the records. The caller may remove those that it has been given.
func (t *Table[T]) All() iter.Seq[*Slot[T]] {
	t.mu.Lock()
	defer t.mu.Unlock()
	chunks := slices.Clone(t.chunks)
	return func(yield func(*Slot[T]) bool) {
		for _, slots := range chunks {
			for i := range slots {
				if slots[i].used.Load() != 0 && !yield(&slots[i]) {
					return
				}
			}
		}
	}
}

// RemoveAll empties the table. No other call may be running.
func (t *Table[T]) RemoveAll() {
	for s := range t.All() {
		t.Remove(s)
	}
}
