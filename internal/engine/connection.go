package engine

import (
	"errors"
	"sync"
	"time"

	"github.com/gpufs/gpufs/internal/cuda"
)

// This file opens and closes the device. It follows three rules:
//
//   - There is one context at a time. No attempt starts until the driver has released the previous context, however
//     long that takes, so retries never pile up contexts or threads.
//   - A failure that can pass is retried. That includes a driver that was missing, out of memory or hung.
//   - A failure that only a new process can clear ends the retries, and the daemon log and the Status say so.

// The delay before a failed GPU is tried again starts at firstRetryDelay, and doubles after each failure.
const (
	firstRetryDelay = 30 * time.Second
	maxRetryDelay   = 30 * time.Minute
)

// A device that has had no batch for idleTimeout is closed, to free its memory. The next large batch reopens it.
const idleTimeout = 3 * time.Minute

// maxStartWait is how long a mount that does not require the GPU waits for it. On a busy machine the driver may need
// minutes to compile the kernels, and systemd allows an fstab entry only 90 seconds.
const maxStartWait = 30 * time.Second

// remountAdvice is appended to Status.Problem when NeedsRemount is set.
const remountAdvice = "only a new daemon brings the GPU back, which gpufs restart starts"

var errStillStarting = errors.New("the NVIDIA driver is still starting, or compiling the kernels")

// session is one open device. users counts the batches that are running on it, and idle closes it after idleTimeout.
type session struct {
	device Device
	users  sync.WaitGroup
	idle   *time.Timer
}

// connectWithin makes the first attempt to open the device. After the timeout it returns errStillStarting, and the
// attempt continues in the background.
func (e *Engine) connectWithin(timeout time.Duration) error {
	e.openingOrClosing, e.problem = true, errStillStarting.Error()
	done := make(chan error, 1)
	go func() { done <- e.connect() }()
	select {
	case err := <-done:
		return err
	case <-time.After(timeout):
		return errStillStarting
	}
}

// connectIfDue starts an attempt in the background, unless one is running or it is too early to retry. The caller holds
// e.mu, and no device is open.
func (e *Engine) connectIfDue() {
	if e.openingOrClosing || e.needsRemount || e.now().Before(e.retryAt) {
		return
	}
	e.openingOrClosing = true
	// connect records its error in e.problem, where Status finds it.
	go func() { _ = e.connect() }()
}

// connect opens the device and makes it the current one, or records why it could not.
func (e *Engine) connect() error {
	device, err := e.open()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.openingOrClosing = false
	if err != nil {
		e.recordFailure(err)
		if _, busy := errors.AsType[*cuda.BusyError](err); busy {
			e.openingOrClosing = true
			go e.finishClosing(err)
		}
		return err
	}
	s := &session{device: device}
	s.idle = time.AfterFunc(idleTimeout, func() { e.closeIdle(s) })
	e.current, e.name, e.problem = s, device.Name(), ""
	e.log.Info("using the GPU", "gpu", e.name)
	return nil
}

// recordFailure schedules the next attempt, or stops retrying if the error needs a new process. The caller holds e.mu.
func (e *Engine) recordFailure(cause error) {
	e.problem = cause.Error()
	if errors.Is(cause, cuda.ErrNeedsNewProcess) {
		e.stopRetrying(cause)
	} else {
		e.retryAt = e.now().Add(e.retryDelay)
		e.retryDelay = min(2*e.retryDelay, maxRetryDelay)
	}
}

// stopRetrying gives up on the GPU for the life of the process. The caller holds e.mu.
func (e *Engine) stopRetrying(cause error) {
	if e.needsRemount {
		return
	}
	e.needsRemount = true
	close(e.poisoned)
	if e.problem == "" {
		e.problem = cause.Error()
	}
	e.problem += "; " + remountAdvice
	e.log.Error("this process cannot use the GPU again, so the CPU takes over; no data is affected, and "+remountAdvice, "error", cause)
}

// deviceFailed counts a fallback to the CPU, and closes the session's device unless another batch has already done so.
func (e *Engine) deviceFailed(s *session, cause error) {
	e.fallbacks.Add(1)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.current != s {
		return
	}
	retryDelay := e.retryDelay
	e.recordFailure(cause)
	if !e.needsRemount {
		e.log.Error("the GPU has failed, so the CPU takes over; no data is affected", "error", cause, "retry_in", retryDelay)
	}
	e.disconnect(s)
}

func (e *Engine) closeIdle(s *session) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.current == s {
		e.log.Info("giving the GPU's memory back while it is idle")
		e.disconnect(s)
	}
}

// disconnect closes the device in the background, once its batches are done. The caller holds e.mu.
func (e *Engine) disconnect(s *session) {
	s.idle.Stop()
	e.current, e.openingOrClosing = nil, true
	e.past = sum(e.past, s.device.Counters())
	go func() {
		s.users.Wait()
		e.finishClosing(s.device.Close())
	}()
}

// finishClosing takes the error from closing a device. It waits until the context is really gone, and then allows the
// next attempt.
func (e *Engine) finishClosing(err error) {
	if busy, ok := errors.AsType[*cuda.BusyError](err); ok {
		e.mu.Lock()
		if e.problem == "" {
			e.problem = busy.Error()
		}
		e.mu.Unlock()
		e.log.Warn("the NVIDIA driver is not answering; the GPU stays unused until it does")
		err = busy.Wait()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.openingOrClosing = false
	if err != nil {
		e.stopRetrying(err)
	}
}
