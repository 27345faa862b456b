package fs

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// A thread cannot die while the daemon holds a request of its: the kernel waits for the reply, even after SIGKILL
// (request_wait_answer in fs/fuse/dev.c). All that the kernel does is send one INTERRUPT, for the first signal of any
// kind. It does not say which signal that was, and it sends nothing for later ones.
//
// The usual reply to an INTERRUPT is EINTR. But programs do not expect EINTR from a regular file, and the kernel does not
// restart the call, whatever SA_RESTART says. So here an INTERRUPT only starts a watch on the caller's pending signals,
// and the request is cancelled once one of them is fatal. The caller then never sees the reply.

// request is one FUSE request in progress, and the context of the volume calls that serve it. The context ends only if
// the caller is being killed.
type request struct {
	fs *filesystem
	// interrupted is closed when the kernel sends an INTERRUPT for this request.
	interrupted <-chan struct{}
	// done is made by the first call of Done. signalWatcher.mu guards it.
	done chan struct{}
	// directWrite is set for a write that bypasses the page cache, before it can block.
	directWrite struct {
		inode *openInode
		end   int64
	}
	// thread is the caller's thread id in the daemon's PID namespace, or 0 if it has none there.
	thread uint32
	// owner has the caller's ids as the request gives them, which may be noID.
	owner fuse.Owner
	// state holds the flags below.
	state atomic.Uint32

	// receipt has the request's id. See resend.go for the other two. appliedTo is the inode that the request has created.
	receipt           kept.Request
	repeated, applied bool
	appliedTo         volume.Ino
}

const (
	requestBlocked   = 1 << iota // Done has been called
	requestCancelled             // the caller is being killed
	requestEnded                 // the handler has returned
)

// begin starts a request. The handler must call end before it returns, because the channel is used again for another request.
func (f *filesystem) begin(interrupted <-chan struct{}, header *fuse.InHeader) *request {
	r := &request{fs: f, interrupted: interrupted, thread: header.Pid, owner: header.Owner, repeated: f.mayBeRepeated(header.Unique)}
	r.receipt.ID = header.Unique &^ resendBit
	if r.repeated {
		ino, applied := f.kept.Applied(&r.receipt)
		r.appliedTo, r.applied = volume.Ino(ino), applied
	}
	return r
}

func (r *request) end() {
	r.fs.receipts.add(&r.receipt)
	if r.state.Or(requestEnded)&requestBlocked != 0 {
		r.fs.signals.remove(r)
	}
}

func (r *request) hasEnded() bool { return r.state.Load()&requestEnded != 0 }

func (r *request) wasInterrupted() bool {
	select {
	case <-r.interrupted:
		return true
	default:
		return false
	}
}

// volume returns a view of the volume whose calls stop waiting when the request is cancelled.
func (r *request) volume() *volume.Volume { return r.fs.volume.WithContext(r) }

// file returns such a view of an open file.
func (r *request) file(h *handle) *volume.File { return h.file.WithContext(r) }

// Deadline implements context.Context.
func (r *request) Deadline() (time.Time, bool) { return time.Time{}, false }

// Value implements context.Context.
func (r *request) Value(key any) any {
	switch key.(type) {
	case kept.RequestKey:
		return &r.receipt
	case private.ClaimantKey:
		return r
	}
	return nil
}

// Done implements context.Context. The volume calls it only when it is about to block, so a request that never blocks is
// never watched.
func (r *request) Done() <-chan struct{} { return r.fs.signals.add(r) }

// Err implements context.Context.
func (r *request) Err() error {
	if r.state.Load()&requestCancelled != 0 {
		return context.Canceled
	}
	return nil
}

// wasCancelled reports whether a volume call returned err because this request was cancelled.
func (r *request) wasCancelled(err error) bool {
	return r.Err() != nil && errors.Is(err, context.Canceled)
}

// status turns the result of a volume call into the status of the reply. A cancellation is no failure, and is not logged.
func (r *request) status(err error) fuse.Status {
	if r.wasCancelled(err) {
		return fuse.EINTR
	}
	return r.fs.status(err)
}

// signalCheckInterval is about how long a caller outlives a fatal signal.
const signalCheckInterval = 20 * time.Millisecond

// signalWatcher cancels the blocked requests whose callers are being killed. One timer serves the whole mount, and it runs
// only while some request is blocked. So a request that blocks, as every fsync does, costs no goroutine or timer of its
// own, and /proc is read only for requests that were interrupted. The zero value is ready for use.
type signalWatcher struct {
	mu      sync.Mutex // guards the fields below, and the field done of every request
	blocked map[*request]struct{}
	// running is set while a check is scheduled or in progress.
	running bool
}

// add watches a request until it ends, and returns the channel that is closed if it is cancelled.
func (w *signalWatcher) add(r *request) <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	if r.done != nil {
		return r.done
	}
	r.done = make(chan struct{})
	if r.state.Or(requestBlocked)&requestEnded != 0 {
		// Work that outlives the request has kept its context.
		return r.done
	}
	if w.blocked == nil {
		w.blocked = map[*request]struct{}{}
	}
	w.blocked[r] = struct{}{}
	if !w.running {
		w.running = true
		time.AfterFunc(signalCheckInterval, w.check)
	}
	return r.done
}

func (w *signalWatcher) remove(r *request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.blocked, r)
}

func (w *signalWatcher) check() {
	start := time.Now()
	for _, r := range w.find((*request).wasInterrupted) {
		if isBeingKilled(r.thread) {
			w.cancel(r)
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.running = len(w.blocked) > 0
	if w.running {
		// With thousands of interrupted callers, the checks still take at most a tenth of one CPU.
		time.AfterFunc(max(signalCheckInterval, 9*time.Since(start)), w.check)
	}
}

// find returns the blocked requests that match. It calls matches with w.mu held.
func (w *signalWatcher) find(matches func(*request) bool) (requests []*request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for r := range w.blocked {
		if matches(r) {
			requests = append(requests, r)
		}
	}
	return requests
}

// cancel does nothing if the request has ended meanwhile, in which case its thread id may have been another thread's.
func (w *signalWatcher) cancel(r *request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, blocked := w.blocked[r]; blocked {
		delete(w.blocked, r)
		r.state.Or(requestCancelled)
		close(r.done)
	}
}
