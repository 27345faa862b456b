package txn

import (
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/sys/measure"
)

// ages has the moments that show whether commits keep up. They are values of measure.Now.
type ages struct {
	published atomic.Int64
	// firstChange is indexed by the parity of an epoch's number, since only two epochs can be uncommitted: the current one,
	// and the one whose commit is running. An element is zero while its epoch has no change.
	firstChange [2]atomic.Int64
}

func (a *ages) noteChange(e *Epoch) {
	a.firstChange[e.number%2].CompareAndSwap(0, int64(measure.Now()))
}
func (a *ages) noteCommit(e *Epoch) { a.firstChange[e.number%2].Store(0) }
func (a *ages) notePublished()      { a.published.Store(int64(measure.Now())) }

// Ages returns the time since the last commit, or since Open if there has been none, and the age of the oldest change that
// is not committed, or zero. It never waits.
func (m *Manager) Ages() (lastCommit, uncommitted time.Duration) {
	for i := range m.ages.firstChange {
		if at := time.Duration(m.ages.firstChange[i].Load()); at != 0 {
			uncommitted = max(uncommitted, measure.Now()-at)
		}
	}
	published := time.Duration(m.ages.published.Load())
	return measure.Now() - published, uncommitted
}

// UsesIntentLog reports whether a small fsync can use the intent log now.
func (m *Manager) UsesIntentLog() bool { return m.intentLog.isOpen.Load() }
