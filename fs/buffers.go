package fs

import (
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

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
	mu     sync.Mutex // guards all below
	// mappings has the memory of each buffer. The buffers in free are ready for use, and those in released have no pages.
	mappings       map[*[]byte][]byte
	free, released []*[]byte
}

// maxFreeBuffers is more than a busy mount uses at once.
const maxFreeBuffers = 64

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
	b.pool.New = func() any { return mapPages(bufferIn(make([]byte, b.size))) }
	return b
}

// bufferIn returns the part of some memory that takes a request. The data of a WRITE then starts on a page, so that the kernel
// copies whole pages.
func bufferIn(memory []byte) *[]byte { return new(memory[smallestPage-unsafe.Sizeof(fuse.WriteIn{}):]) }

const smallestPage = 4096

// mapPages touches each page of a buffer, and changes nothing. The kernel takes no page fault for a process that is being killed,
// and would fail the request that it was copying with EIO.
func mapPages(buffer *[]byte) *[]byte {
	for at := 0; at < len(*buffer); at += smallestPage {
		atomic.AddUint32((*uint32)(unsafe.Pointer(&(*buffer)[at])), 0)
	}
	return buffer
}

// keepIn makes the buffers part of kept memory, and returns the requests that are there. It comes before any other call.
func (b *requestBuffers) keepIn(memory *kept.Memory) (found []heldRequest, err error) {
	b.memory, b.mappings = memory, map[*[]byte][]byte{}
	b.short, err = kept.OpenTable[shortRequest](memory, kept.ShortRequests, 1)
	if err != nil {
		return nil, err
	}
	for slot := range b.short.All() {
		found = append(found, heldRequest{message: messageIn(bytesOf(&slot.Record)), slot: slot})
	}
	size, err := memory.Size(kept.Requests)
	for int64(len(b.mappings)+1)*int64(b.size) <= size {
		buffer := mapPages(b.mapNext())
		found = append(found, heldRequest{message: messageIn(*buffer), buffer: buffer})
	}
	return found, err
}

// messageIn returns the request at the start of some memory. It is empty if there is none.
func messageIn(memory []byte) message {
	return memory[:min(int(message(memory).header().Length), len(memory))]
}

func (b *requestBuffers) mapNext() *[]byte {
	mapping := b.memory.MustMap(kept.Requests, int64(len(b.mappings))*int64(b.size), b.size)
	buffer := bufferIn(mapping)
	b.mappings[buffer] = mapping
	return buffer
}

// get returns room for any request. The caller passes it to put or to hold.
func (b *requestBuffers) get() *[]byte {
	if b.memory == nil {
		return b.pool.Get().(*[]byte)
	}
	buffer, hasPages := b.takeKept()
	if !hasPages {
		mapPages(buffer)
	}
	return buffer
}

func (b *requestBuffers) takeKept() (buffer *[]byte, hasPages bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case len(b.free) > 0:
		buffer, b.free = b.free[len(b.free)-1], b.free[:len(b.free)-1]
		return buffer, true
	case len(b.released) > 0:
		buffer, b.released = b.released[len(b.released)-1], b.released[:len(b.released)-1]
		return buffer, false
	}
	return b.mapNext(), false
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
	if len(b.free) < maxFreeBuffers {
		b.free = append(b.free, buffer)
		return
	}
	_ = unix.Madvise(b.mappings[buffer], unix.MADV_REMOVE) // if it fails, the pages only stay
	b.released = append(b.released, buffer)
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
