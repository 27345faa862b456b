// Package jobs runs a volume's long work. Each kind of job has a package below this one.
//
// The Scheduler owns every goroutine and timer that works on a volume's behalf above the commit. Once Stop has returned,
// no job is running, and the volume's files can be closed. Its mutexes are leaves.
//
// A job is a function that takes a context. It must look at the context between its steps, commit in steps of bounded
// size, and leave the volume consistent after each, so that it can be ended or killed at any time.
package jobs

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/internal/sys/wait"
)

// ErrClosing is the error of a job that Interrupt has ended.
var ErrClosing = errors.New("it was cut short, since the volume is closing")

// Scheduler runs the jobs of one volume.
type Scheduler struct {
	ctx     context.Context // ends with Interrupt
	cancel  context.CancelFunc
	running sync.WaitGroup
	counts  [kinds]atomic.Int64

	mu      sync.Mutex // guards stopped, and orders additions to running before Stop's wait
	stopped bool
}

// NewScheduler returns a scheduler without jobs.
func NewScheduler() *Scheduler {
	s := new(Scheduler)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// Context returns a context that ends with Interrupt.
func (s *Scheduler) Context() context.Context { return s.ctx }

// Interrupt ends the contexts of all jobs, present and future, except those of RunUninterrupted.
func (s *Scheduler) Interrupt() { s.cancel() }

// Stop interrupts all jobs, and waits for them.
func (s *Scheduler) Stop() {
	s.Interrupt()
	s.mu.Lock()
	s.stopped = true
	s.mu.Unlock()
	s.running.Wait()
}

// begin counts a job as running, unless the scheduler has been stopped.
func (s *Scheduler) begin() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopped {
		s.running.Add(1)
	}
	return !s.stopped
}

// Run runs a job for a caller. The job's context ends with the caller's, and with Interrupt.
//
// If the caller's context ends, Run returns at once, even if the job is waiting for a stalled store. The job then stops
// at its next step.
func Run[T any](ctx context.Context, s *Scheduler, kind Kind, job func(context.Context) (T, error)) (T, error) {
	return RunUninterrupted(ctx, s, func() (T, error) {
		defer s.count(kind)()
		jobCtx, cancel := context.WithCancel(s.ctx)
		defer cancel()
		defer context.AfterFunc(ctx, cancel)()
		result, err := job(jobCtx)
		if jobCtx.Err() != nil && errors.Is(err, context.Canceled) {
			err = cmp.Or(ctx.Err(), ErrClosing)
		}
		return result, err
	})
}

// RunUninterrupted is like Run, for short work that must not be interrupted. The caller's context ends only the wait for it.
func RunUninterrupted[T any](ctx context.Context, s *Scheduler, job func() (T, error)) (T, error) {
	var none T
	if err := ctx.Err(); err != nil {
		return none, err
	}
	if !s.begin() {
		return none, ErrClosing
	}
	if ctx.Done() == nil {
		defer s.running.Done()
		return job()
	}
	var result T
	var err error
	finished := make(chan struct{})
	go func() {
		defer s.running.Done()
		result, err = job()
		close(finished)
	}()
	if waitErr := wait.For(ctx, finished); waitErr != nil {
		return none, waitErr
	}
	return result, err
}

// Do is Run for a job without a result.
func (s *Scheduler) Do(ctx context.Context, kind Kind, job func(context.Context) error) error {
	_, err := Run(ctx, s, kind, func(ctx context.Context) (struct{}, error) { return struct{}{}, job(ctx) })
	return err
}

// DoUninterrupted is RunUninterrupted for a job without a result.
func (s *Scheduler) DoUninterrupted(ctx context.Context, job func() error) error {
	_, err := RunUninterrupted(ctx, s, func() (struct{}, error) { return struct{}{}, job() })
	return err
}
