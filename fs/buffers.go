package fs

import (
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/gpufs/gpufs/internal/kept"
)

// requestBuffers holds each request from its read until its reply.
//
// Linux before 6.9 cannot send a request again. So there the kernel copies each request straight into kept memory, where the next
// daemon finds those that were not answered (resend.go). A buffer then holds a request if the length in its header is not zero.
type requestBuffers struct {
	// size has room for the largest request, and is a multiple of the page size.
	size int
	pool sync.Pool // of *[]byte

	// The rest is used only if the requests are kept.
	memory *kept.Memory
	short  *kept.Table[shortRequest]
	mu     sync.Mutex // guards the two below
	free   []*[]byte
	mapped int
}

// shortRequest has room for most requests but writes.
type shortRequest [64]uint64

// heldRequest is a request, and the memory that it must give back.
type heldRequest struct {
	message
	buffer *[]byte
	slot   *kept.Slot[shortRequest]
}

func newRequestBuffers(maxData int) *requestBuffers {
	b := &requestBuffers{size: maxData + 2*os.Getpagesize()}
	b.pool.New = func() any {
		memory := make([]byte, b.size)
		return prepareBuffer(memory)
	}
	return b
}

// prepareBuffer returns the part of some memory that takes a request. The data of a WRITE then starts on a page, so that the kernel
// copies whole pages.
//
// It also maps all the pages. The kernel takes no page fault for a process that is being killed, and would fail the request that it
// was copying with EIO.
func prepareBuffer(memory []byte) *[]byte {
	const page = 4096
	for at := 0; at < len(memory); at += page {
		atomic.AddUint32((*uint32)(unsafe.Pointer(&memory[at])), 0)
	}
	return new(memory[page-unsafe.Sizeof(fuse.WriteIn{}):])
}

// keepIn makes the buffers part of kept memory, and returns the requests that are there. It comes before any other call.
func (b *requestBuffers) keepIn(memory *kept.Memory) (found []heldRequest, err error) {
	b.memory = memory
	b.short, err = kept.OpenTable[shortRequest](memory, kept.ShortRequests, 1)
	if err != nil {
		return nil, err
	}
	for slot := range b.short.All() {
		found = append(found, heldRequest{message: messageIn(bytesOf(&slot.Record)), slot: slot})
	}
	size, err := memory.Size(kept.Requests)
	for int64(b.mapped+1)*int64(b.size) <= size {
		buffer := b.mapNext()
		found = append(found, heldRequest{message: messageIn(*buffer), buffer: buffer})
	}
	return found, err
}

// messageIn returns the request at the start of some memory. It is empty if there is none.
func messageIn(memory []byte) message {
	return memory[:min(int(message(memory).header().Length), len(memory))]
}

func (b *requestBuffers) mapNext() *[]byte {
	b.mapped++
	return prepareBuffer(b.memory.MustMap(kept.Requests, int64(b.mapped-1)*int64(b.size), b.size))
}

// get returns room for any request. The caller passes it to put or to hold.
func (b *requestBuffers) get() *[]byte {
	if b.memory == nil {
		return b.pool.Get().(*[]byte)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.free) == 0 {
		return b.mapNext()
	}
	buffer := b.free[len(b.free)-1]
	b.free = b.free[:len(b.free)-1]
	return buffer
}

func (b *requestBuffers) put(buffer *[]byte) {
	if b.memory == nil {
		b.pool.Put(buffer)
		return
	}
	header, _ := split[fuse.InHeader](*buffer)
	atomic.StoreUint32(&header.Length, 0)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.free = append(b.free, buffer)
}

// hold takes over a buffer that has a request. It moves a short request, to the given room unless requests are kept. Thousands of
// requests can be blocked, and they must not each hold a large buffer.
func (b *requestBuffers) hold(buffer *[]byte, m message, room *shortRequest) heldRequest {
	if len(m) > int(unsafe.Sizeof(*room)) {
		return heldRequest{message: m, buffer: buffer}
	}
	held := heldRequest{message: append(bytesOf(room)[:0], m...)}
	if b.memory != nil {
		held.slot = b.short.Add(*room)
	}
	b.put(buffer)
	return held
}

// release follows the reply.
func (b *requestBuffers) release(held heldRequest) {
	if held.buffer != nil {
		b.put(held.buffer)
	}
	if held.slot != nil {
		b.short.Remove(held.slot)
	}
}
