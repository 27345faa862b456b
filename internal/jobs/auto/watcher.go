// Package auto does the background work of delta=auto and dedup=auto.
//
// The file layer notes which files have changed, and records that in each commit (vfs.Pending). The Watcher takes those
// that are closed, have a name and have been quiet for a moment. It first shares their equal blocks, which costs no space,
// and then offers each to the delta job, together with the files that are its likeliest bases (candidates.go).
//
// A file stays pending until its work is committed. Work that fails on a full disk or in an outage is tried again, at
// growing intervals. The Watcher runs only when it has been woken, so an idle volume does nothing. Its mutex is a leaf.
package auto

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/dedup"
	"github.com/gpufs/gpufs/internal/jobs/delta"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

const (
	// quietTime lets a program rename a file that it has just closed, or open it again.
	quietTime = time.Second
	// The wait after a failure doubles from firstRetry up to lastRetry.
	firstRetry, lastRetry = 2 * time.Second, time.Minute

	doing = "delta=auto or dedup=auto"
)

// These are reasons to do no work.
var (
	errPaused = errors.New("the mount is read-only")
	errCopy   = errors.New("the store is an unchanged copy, which must stay equal to its source")
)

// Watcher works on the pending files of one volume.
type Watcher struct {
	// QuietTime is how long a file must have been unchanged.
	QuietTime time.Duration

	txn   *txn.Manager
	files *vfs.FS
	dedup *dedup.Job
	delta *delta.Job

	task   *jobs.Task // nil until Start
	paused atomic.Pointer[func() bool]

	// Only the task uses these three.
	retryDelay time.Duration
	retryAt    time.Time
	hasShared  bool // some blocks have been shared, and that may not be committed yet

	mu      sync.Mutex // guards problem
	problem error      // why some files are waiting, or nil
}

// New returns a watcher that does nothing until Start or Run is called.
func New(m *txn.Manager, files *vfs.FS, sharing *dedup.Job, deltas *delta.Job) *Watcher {
	return &Watcher{QuietTime: quietTime, txn: m, files: files, dedup: sharing, delta: deltas}
}

// Start makes the watcher of a writable volume work in the background. Call it before the volume is used concurrently.
func (w *Watcher) Start(s *jobs.Scheduler) {
	w.task = s.NewTask(jobs.Auto, w.runInBackground)
	if w.files.Pending().Count() > 0 {
		w.Wake()
	}
}

// Wake is for a file that has become pending. It does not block.
func (w *Watcher) Wake() { w.task.Wake(w.QuietTime) }

// Resume follows commits. It wakes a watcher that has left a copy alone, once the copy has changes of its own.
func (w *Watcher) Resume() {
	if errors.Is(w.currentProblem(), errCopy) && w.txn.State().CopyOf == 0 {
		w.Wake()
	}
}

// PauseWhile registers a function that returns true while the watcher must do nothing.
func (w *Watcher) PauseWhile(paused func() bool) { w.paused.Store(&paused) }

// Status returns about how many files are pending and, if they cannot be worked on now, the reason.
func (w *Watcher) Status() (pending int64, problem string) {
	pending = w.files.Pending().Count()
	if err := w.currentProblem(); pending > 0 && err != nil {
		problem = w.txn.Explain(err).Error()
	}
	return pending, problem
}

func (w *Watcher) currentProblem() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.problem
}

// Run works on all files that are pending and quiet. It is for a watcher that has not been started.
func (w *Watcher) Run(ctx context.Context) error {
	w.files.Pending().RetryFailed()
	return w.runRound(ctx)
}

func (w *Watcher) runInBackground(ctx context.Context) {
	isRetry := !time.Now().Before(w.retryAt)
	if isRetry {
		w.files.Pending().RetryFailed()
	}
	err := w.runRound(ctx)
	if ctx.Err() != nil {
		return
	}
	earlier := w.currentProblem()
	if isRetry || err != nil {
		w.mu.Lock()
		w.problem = err
		w.mu.Unlock()
	}
	switch {
	case errors.Is(err, errCopy):
		// The first change may have been committed since the round looked.
		w.Resume()
		return
	case errors.Is(err, errno.ReadOnly):
		// The volume has failed, or is about to be restored. Neither ends before it is opened again.
		return
	case isRetry && err == nil:
		w.retryDelay = 0
		return
	case isRetry:
		w.retryDelay = min(max(2*w.retryDelay, firstRetry), lastRetry)
		w.retryAt = time.Now().Add(w.retryDelay)
	}
	// A failure that lasts is logged only once.
	if isExpected(earlier) && !isExpected(err) {
		w.txn.Report(doing, err)
	}
	w.task.Wake(time.Until(w.retryAt))
}

// isExpected reports whether the outcome of a round needs no line in the log.
func isExpected(err error) bool {
	return err == nil || isFull(err) || errors.Is(err, errPaused) || errors.Is(err, errCopy)
}

func isFull(err error) bool { return errors.Is(err, errno.NoSpace) || blockstore.IsFull(err) }

// checkMayWork returns why the watcher must not change the volume now, or nil.
func (w *Watcher) checkMayWork(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := w.txn.CheckWritable(); err != nil {
		return err
	}
	if w.txn.State().CopyOf != 0 {
		return errCopy
	}
	if paused := w.paused.Load(); paused != nil && (*paused)() {
		return errPaused
	}
	return nil
}
