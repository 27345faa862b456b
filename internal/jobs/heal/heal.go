// Package heal replaces damaged blocks with those of a backup, which is a store that gpufs copy has made.
//
// A reader gets the bytes straight from the backup (rescue.go). Storing them again is a separate step (store.go), which a
// background task or a scrub runs. A read-only volume never takes that step.
//
// # Invariants
//
// A block of the backup is used only if all of these hold:
//
//   - The backup belongs to the same line of copies (source.go).
//   - The two histories prove that the id means the same bytes in both stores (identity.go). Equal checksums do not prove that.
//   - The block decodes there, and has the size and the checksum of this store's record (fetch.go).
//
// The backup is never locked or written, so it can be updated or mounted at any time. All its I/O runs in goroutines that use
// nothing of the volume, so a backup that hangs delays neither a commit nor Close.
//
// # Locks
//
// The lock of a Job's repairs comes before the recompressor's and txn's. The mutexes of a Source, of the recent blocks and of the
// pending ids are leaves, and are not held during I/O.
package heal

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/recompress"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
)

// These say why a block was not healed.
var (
	ErrNoBackup    = errors.New("no backup is named")
	ErrUnavailable = errors.New("the backup cannot be used")
	ErrNotInBackup = errors.New("the backup has no good copy of it")
	ErrReadOnly    = errors.New("the backup has it, but this store cannot be written now")
)

// Job heals one volume. It is safe for concurrent use.
type Job struct {
	txn *txn.Manager
	// source is the volume's own backup. It may be nil.
	source *Source
	// Start sets these. The task is nil for a volume without background work.
	recompressor *recompress.Job
	task         atomic.Pointer[jobs.Task]

	isFrozen atomic.Pointer[func() bool] // may be nil

	recent    recentBlocks
	repairing wait.Mutex // lets one goroutine store blocks at a time

	pendingMu sync.Mutex
	pending   map[index.BlockID]bool // damaged blocks that the task has yet to look at

	fetched, healed, healedBytes, failed atomic.Int64
}

// New returns a job, and makes the volume's reads use the source, which may be nil. Call it before the first read.
func New(m *txn.Manager, source *Source) *Job {
	j := &Job{txn: m, source: source, pending: map[index.BlockID]bool{}}
	if source != nil {
		m.Blocks.SetRescuer(j)
	}
	return j
}

// Start lets the job store blocks. With a scheduler, it does so by itself for the damage that reads and other jobs find. Only a
// writer calls it, once it can commit.
func (j *Job) Start(recompressor *recompress.Job, scheduler *jobs.Scheduler) {
	j.recompressor = recompressor
	if scheduler == nil || j.source == nil {
		return
	}
	task := scheduler.NewTask(jobs.Heal, j.HealPending)
	j.task.Store(task)
	// Recovery may have met damage already.
	task.Wake(pendingDelay)
}

// PauseWhile keeps the job from storing blocks while a function, which may be nil, returns true. That is for a volume that is open
// for writing, but is mounted read-only.
func (j *Job) PauseWhile(isFrozen func() bool) {
	if isFrozen != nil {
		j.isFrozen.Store(&isFrozen)
	}
}

// MayWrite reports whether mended blocks may be stored now.
func (j *Job) MayWrite() bool {
	isFrozen := j.isFrozen.Load()
	return j.txn.CheckWritable() == nil && (isFrozen == nil || !(*isFrozen)())
}

// CheckBackup returns why the volume's own backup does not open, or nil if it does or there is none. Status then says the same.
func (j *Job) CheckBackup(ctx context.Context) error {
	if j.source == nil {
		return nil
	}
	v, err := j.source.acquire(ctx, j.txn, nil)
	if err == nil {
		j.source.release(v)
	}
	return err
}

// Close ends the use of the volume's own backup. No other call may be running.
func (j *Job) Close() { j.source.Close() }

// Status describes the healing of a volume since it was opened.
type Status struct {
	// From names the volume's own backup, or is empty. Problem is why that could not be used the last time, or nil.
	From    string
	Problem error
	// FetchedBlocks counts the blocks that a backup has supplied, and HealedBlocks and HealedBytes those that were stored again.
	FetchedBlocks, HealedBlocks, HealedBytes int64
	// Failures counts the attempts to fetch a block that have failed.
	Failures int64
}

// Status never waits.
func (j *Job) Status() Status {
	s := Status{FetchedBlocks: j.fetched.Load(), HealedBlocks: j.healed.Load(), HealedBytes: j.healedBytes.Load(), Failures: j.failed.Load()}
	if j.source != nil {
		s.From, s.Problem = j.source.backup.Name, j.source.problem()
	}
	return s
}
