package volume

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/blockstore"
)

const (
	// upkeepDelay lets many small commits share one bbolt transaction.
	upkeepDelay = time.Second
	// flushBacklog is the number of changes that is worth a transaction at once.
	flushBacklog = 32 << 10
	// A transaction needs a free page for each one that it changes, so on a full disk it must be small.
	smallTransaction = 64

	// Less than this is not worth a checkpoint, or a new index file.
	slack = 1 << 20
	// A commit counts as 4 KiB at least.
	longestRemoteJournal = 32 << 20
)

// effort is how hard upkeep tries to give space back.
type effort int

const (
	routine  effort = iota
	pressed         // the disk is full
	thorough        // the user has asked
)

// upkeep is the work that follows commits: cleaning, and keeping the index file and the log in shape. It runs only
// when a commit has woken it, so an idle volume does nothing.
type upkeep struct {
	unflushedClaims atomic.Int64  // of epochs that are committed
	removals        atomic.Uint64 // of segments, counted just before each
	holds           atomic.Int32  // while there are any, no segment is cleaned or removed
	stopped         atomic.Bool
	running         sync.Mutex

	mu    sync.Mutex // guards all below
	timer *time.Timer
	due   bool
}

func (v *Volume) wakeUpkeep() {
	u := &v.upkeep
	u.mu.Lock()
	defer u.mu.Unlock()
	if v.options.manual || v.options.ReadOnly || u.stopped.Load() {
		return
	}
	if !u.due {
		u.due, u.timer = true, time.AfterFunc(upkeepDelay, v.runUpkeep)
	}
	if _, backlog := v.index.Progress(); backlog > flushBacklog && u.timer.Stop() {
		u.timer.Reset(0)
	}
}

func (v *Volume) runUpkeep() {
	u := &v.upkeep
	u.running.Lock()
	defer u.running.Unlock()
	u.mu.Lock()
	u.due = false
	u.mu.Unlock()
	if u.stopped.Load() || v.Failure() != nil {
		return
	}
	v.report("upkeep", errors.Join(v.tend(routine), v.resume()))

	// Writers that are still busy would only make the reserve grow again.
	v.gate.RLock()
	idle := v.epoch.weight.Load() == 0
	v.gate.RUnlock()
	if idle {
		v.space.Fit()
	}
}

// resume finishes the work of commands that were cut short.
func (v *Volume) resume() error {
	var err error
	if v.sweeping.TryLock() {
		if v.published.Load().Sweeping {
			err = v.sweep(nil)
		}
		v.sweeping.Unlock()
	}
	if v.recounting.TryLock() {
		if s := v.published.Load(); s.Recounting && s.Restoring == 0 {
			err = errors.Join(err, v.recountAll())
		}
		v.recounting.Unlock()
	}
	if errors.Is(err, errClosing) {
		return nil
	}
	return err
}

func (u *upkeep) stop() {
	u.stopped.Store(true)
	u.running.Lock()
	defer u.running.Unlock()
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.timer != nil {
		u.timer.Stop()
	}
}

// tend goes on after a step fails, since one step may free the space that another lacked.
func (v *Volume) tend(how effort) error {
	defer v.setReserve()
	return errors.Join(v.removeEmptySegments(), v.tendIndex(how), v.clean(how))
}

// Compact gives back all the dead space that it can, in segments, the log and the index file.
func (v *Volume) Compact() error {
	if err := v.admit(0); err != nil {
		return err
	}
	defer v.space.Fit()
	defer v.setReserve()
	if err := v.Sync(); err != nil {
		return err
	}
	return errors.Join(v.resume(), v.removeEmptySegments(), v.clean(thorough), v.tendIndex(thorough))
}

// Settle is Sync, after which Usage is exact: no space is held for changes any more.
func (v *Volume) Settle() error {
	if err := v.Sync(); err != nil || v.options.ReadOnly {
		return err
	}
	v.flushing.Lock()
	defer v.flushing.Unlock()
	v.report("updating the index", v.flushIndex())
	v.setReserve()
	v.space.Fit()
	return nil
}

// makeRoom ends all claims that it can, and gives dead space back. Only a failed volume is an error.
func (v *Volume) makeRoom() error {
	if v.Sync() == nil {
		if err := v.tend(pressed); !blockstore.IsFull(err) {
			v.report("making room", err)
		}
	}
	return v.admit(0)
}

func (v *Volume) setReserve() {
	s := v.published.Load()
	v.space.SetBase(v.reserveFor(len(s.snapshots) > 0, s.Restoring != 0))
}

// reserveFor is room to clean one segment, and to write a checkpoint and the records of deleting everything. With a
// snapshot, those records move to the history. A restore also copies the snapshot's own.
func (v *Volume) reserveFor(snapshots, restoring bool) int64 {
	segments, segmentLimit := v.segments.Usage()
	indexBytes, _ := v.index.Usage()
	room := min(segments, segmentLimit) + indexBytes/2 + slack
	if snapshots {
		room += indexBytes
	}
	if restoring {
		room += 2 * indexBytes
	}
	return room
}

// keepUpWithCommits makes the caller wait while the index file is far behind.
func (v *Volume) keepUpWithCommits() {
	if _, backlog := v.index.Progress(); backlog > 4*flushBacklog {
		v.flushing.Lock()
		defer v.flushing.Unlock()
		v.report("updating the index", v.flushIndex())
	}
}

// flushIndex needs the flushing lock. If it fails the changes stay in memory, and in the journal.
func (v *Volume) flushIndex() error {
	claims := v.upkeep.unflushedClaims.Swap(0)
	// The room is now to be used, not held.
	v.space.Release(claims)
	err := v.index.Flush(flushBacklog)
	if blockstore.IsFull(err) {
		err = v.space.Spend(blockstore.Optional, func() error { return v.index.Flush(smallTransaction) })
	}
	return err
}

func (v *Volume) tendIndex(how effort) error {
	v.flushing.Lock()
	defer v.flushing.Unlock()
	if err := v.flushIndex(); err != nil {
		return err
	}
	live, used := v.index.Usage()
	journal, checkpoint := v.log.Usage()

	// A checkpoint is about a third of the index. So one is due when the journal has outgrown the last, and also
	// when that is as large as the index, of which most must then have been deleted.
	due := journal > max(slack, checkpoint, live/2) || checkpoint > max(slack, live)
	// Each commit in a bucket is a request for the next machine that mounts it.
	due = due || v.writeOnce && journal > longestRemoteJournal
	sparse := used-live > max(slack, live)
	switch how {
	case routine:
	case pressed:
		due = due || journal > max(slack, checkpoint/2)
	case thorough:
		due, sparse = journal > 0 || due, used-live > live/16
	}
	var checkpointErr, compactErr error
	if due && !v.options.ReadOnly {
		checkpointErr = v.checkpointFlushed()
	}
	if sparse {
		compactErr = v.space.Spend(blockstore.Optional, v.index.Compact)
	}
	return errors.Join(checkpointErr, compactErr)
}

func (v *Volume) checkpoint() error {
	v.flushing.Lock()
	defer v.flushing.Unlock()
	if err := v.flushIndex(); err != nil {
		return err
	}
	return v.checkpointFlushed()
}

func (v *Volume) checkpointFlushed() error {
	view, err := v.index.View()
	if err != nil {
		return err
	}
	return errors.Join(v.log.WriteCheckpoint(view.Commit, view.Export), view.Close())
}
