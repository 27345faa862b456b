package fs

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/kept"
)

// A daemon that crashes leaves requests that it has read and not answered. The next daemon gets each of them again, from the kernel
// or else from kept memory (buffers.go). Such a request must take effect only once:
//
//   - A change to the volume leaves a receipt (package kept). If a request finds one, its handler skips the change, and does all the
//     rest: the notifications, any sync, and the reply.
//   - A copy and a borrow are simply made again. The first gives the same result, and the second only lengthens an unnamed file.
//   - An open closes the handle that its first attempt has left, and a release may find its handle gone.
//   - A lookup needs nothing, since lookups are not counted for the inodes of an earlier daemon.

// resendBit marks the id of a request that the kernel has sent again.
const resendBit = 1 << 63

// recoverRequests makes the loop get the requests that a crashed daemon has left. It comes before the loop runs. found is the result
// of keepIn, if requests are kept.
func (f *filesystem) recoverRequests(l *requestLoop, found []heldRequest) {
	if f.kernel.resends {
		// It fails only after an unmount, which the loop then finds.
		_ = f.server.send(fuse.NOTIFY_RESEND, nil)
		return
	}
	// A short request is in two places while it is being moved, so the same id may come twice.
	starts := map[uint64]func(){}
	for _, held := range found {
		header := held.header()
		source, isAwaited := l.sourceOf(header)
		if !isAwaited || starts[header.Unique] != nil {
			l.buffers.release(held)
			continue
		}
		f.lastRecovered = max(f.lastRecovered, header.Unique)
		starts[header.Unique] = func() { l.serveAside(held, source, sendNow) }
	}
	for _, unique := range slices.Sorted(maps.Keys(starts)) {
		starts[unique]()
	}
}

// sourceOf returns the descriptor on which the kernel awaits the reply to a request, if it still does. It asks by refusing an
// INTERRUPT of that request, to which the kernel says ENOENT if it has no such request. As a side effect, the kernel repeats any
// INTERRUPT that the crashed daemon has read.
func (l *requestLoop) sourceOf(header fuse.InHeader) (descriptor int, isAwaited bool) {
	const interruptBit = 1
	refusal := fuse.OutHeader{Length: uint32(outHeaderSize), Status: -int32(unix.EAGAIN), Unique: header.Unique | interruptBit}
	for _, descriptor := range []int{l.device, l.poller} {
		if descriptor < 0 || header.Unique == 0 || header.Opcode == opInterrupt {
			break
		}
		if _, err := unix.Write(descriptor, bytesOf(&refusal)); !errors.Is(err, unix.ENOENT) {
			return descriptor, true
		}
	}
	return -1, false
}

// mayBeRepeated reports whether an earlier daemon may have begun a request.
func (f *filesystem) mayBeRepeated(unique uint64) bool {
	return unique&resendBit != 0 || unique <= f.lastRecovered
}

// once makes a request's change, unless an earlier daemon has made it.
func (r *request) once(change func() error) error {
	if r.applied {
		return nil
	}
	return change()
}

// unansweredReceipts has the receipts of the requests whose handlers have returned, until their replies have been sent.
type unansweredReceipts [16]struct {
	count    atomic.Int32 // spares most requests the mutex
	mu       sync.Mutex   // guards requests
	requests map[uint64]*kept.Request
	_        [40]byte // gives each shard its own cache line
}

// shardOf spreads the kernel's ids, which go up in steps of two.
func (u *unansweredReceipts) shardOf(id uint64) uint64 { return id / 2 % uint64(len(u)) }

func (u *unansweredReceipts) add(r *kept.Request) {
	if *r == (kept.Request{ID: r.ID}) {
		return
	}
	s := &u[u.shardOf(r.ID)]
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.requests == nil {
		s.requests = map[uint64]*kept.Request{}
	}
	s.requests[r.ID] = r
	s.count.Store(int32(len(s.requests)))
}

func (u *unansweredReceipts) answered(unique uint64) {
	id := unique &^ resendBit
	s := &u[u.shardOf(id)]
	if s.count.Load() == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.requests[id]; r != nil {
		r.Answered()
		delete(s.requests, id)
		s.count.Store(int32(len(s.requests)))
	}
}
