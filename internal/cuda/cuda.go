// Package cuda is the small part of the CUDA driver API that gpufs uses.
//
// It has two bindings. The default loads libcuda.so.1 at run time, so the binary starts on any machine. The
// build tag "cu" selects gorgonia.org/cu, whose binaries do not start without a driver.
package cuda

import (
	"time"
	"unsafe"
)

// Pointer is an address in device memory.
type Pointer uint64

// Function is the driver's handle of a kernel.
type Function uintptr

// Stream is the handle of a queue of work. Zero is the default stream.
type Stream uintptr

// Event is the handle of a point in a stream.
type Event uintptr

// Card describes a GPU.
type Card struct {
	Name            string
	Multiprocessors int
	SharedMemory    int // the most bytes that one thread block may ask for
}

// Shape is the size of a launch.
type Shape struct {
	Blocks, Threads, SharedBytes int
}

// Arguments are what every kernel takes. All are 64 bits wide, because gorgonia.org/cu copies that much.
type Arguments [6]uint64

// Context is one GPU, with one module loaded.
//
// The driver keeps its context in the thread: call Bind from a goroutine that is locked to its thread, before
// any other method. Only copies of pinned memory run in the background. Close frees all that the context made.
type Context interface {
	Card() Card
	Bind() error
	Close() error

	Function(name string) (Function, error)
	// Occupancy lets the function use that much shared memory, and returns how many of its thread blocks
	// one multiprocessor holds.
	Occupancy(f Function, threads, sharedBytes int) (int, error)

	Allocate(size int) (Pointer, error)
	Pin(memory []byte) error

	NewStream() (Stream, error)
	CopyUp(to Pointer, from []byte, s Stream) error
	CopyDown(to []byte, from Pointer, s Stream) error
	Launch(f Function, shape Shape, args Arguments, s Stream) error

	// NewEvent makes an event for which Wait sleeps, and does not spin.
	NewEvent() (Event, error)
	Record(e Event, s Stream) error
	Wait(e Event) error
	Elapsed(from, to Event) (time.Duration, error)
}

// Opener makes a Context on the numbered device, with the PTX loaded, and binds it to the calling thread.
type Opener func(device int, ptx string) (Context, error)

func (a *Arguments) pointers() []unsafe.Pointer {
	pointers := make([]unsafe.Pointer, len(a))
	for i := range a {
		pointers[i] = unsafe.Pointer(&a[i])
	}
	return pointers
}

// AsSmallCard makes a context admit to only the 64 KiB of shared memory of a Turing card, so that the kernels
// for such cards can be tested and timed on any other.
func AsSmallCard(c Context) Context { return smallCard{c} }

type smallCard struct{ Context }

func (c smallCard) Card() Card {
	card := c.Context.Card()
	card.SharedMemory = 64 << 10
	return card
}
