package txn

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/sys/measure"
)

// A volume counts as full from the first change that it refuses, until it has had plenty of room and refused nothing for a
// while. A program that keeps deleting a little and filling it again therefore causes one line in the daemon's log.
const (
	plentyOfRoom = 4 << 20
	roomInterval = time.Second
	// roomChecks is how many checks in a row must find room.
	roomChecks = 3
)

// fullness tracks that state.
type fullness struct {
	// since is the measure.Now of the first refusal, or zero if the volume is not full.
	since atomic.Int64

	mu      sync.Mutex // guards the fields below, and the changes of since
	timer   *time.Timer
	stopped bool
	// goodChecks counts the checks that have found room since the last refusal.
	goodChecks int
}

// RefusesChanges reports whether the volume counts as full, or has no free space. The latter covers a volume that was opened
// full, as after a restart. It waits neither for a commit nor for a remote store.
func (c *Claims) RefusesChanges() bool {
	return c.full.since.Load() != 0 || !c.manager.options.ReadOnly && c.IsFull()
}

// IsFull reports whether the volume has no free space at this moment, apart from root's room.
func (c *Claims) IsFull() bool {
	usage, err := c.manager.Usage()
	return err == nil && usage.AvailableBytes == 0
}

// logIfFull returns its argument. It writes one line to the daemon's log each time that the volume fills up.
func (c *Claims) logIfFull(err error) error {
	if !errors.Is(err, errno.NoSpace) {
		return err
	}
	f, m := &c.full, c.manager
	f.mu.Lock()
	defer f.mu.Unlock()
	f.goodChecks = 0
	if !f.since.CompareAndSwap(0, int64(measure.Now())) {
		return err
	}
	f.timer = time.AfterFunc(roomInterval, c.checkForRoom)
	if fault := c.space.Fault(); fault != nil {
		m.logger.Error("no disk space can be held, so changes are refused with ENOSPC", "error", fault)
		return err
	}
	m.logger.Warn(m.whyFull() + ", so changes are refused with ENOSPC; delete files or snapshots")
	return err
}

// whyFull names the limit that the store has met.
func (m *Manager) whyFull() string {
	if usage, _ := m.Usage(); m.Store.MaxSize() > 0 && usage.DiskBytes+usage.FreeBytes >= m.Store.MaxSize() {
		return "the store has reached its max_size"
	}
	return "the store's disk is full"
}

// checkForRoom runs on a timer, because another program may free the disk while the volume is idle.
func (c *Claims) checkForRoom() {
	f := &c.full
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.stopped {
		return
	}
	f.goodChecks++
	if usage, err := c.manager.Usage(); err != nil || usage.AvailableBytes <= plentyOfRoom {
		f.goodChecks = 0
	}
	if f.goodChecks >= roomChecks {
		lasted := measure.Now() - time.Duration(f.since.Swap(0))
		c.manager.logger.Info("the store has room again", "after", lasted.Round(time.Second))
		return
	}
	f.timer.Reset(roomInterval)
}

// stop returns once no check is running, and none will.
func (f *fullness) stop() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stopped = true
	if f.timer != nil {
		f.timer.Stop()
	}
}
