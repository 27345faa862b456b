package vfs

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/quota"
)

// A deleted file counts towards its quotas until the kernel forgets it. unlink(2) does not wait for that, so the program's next call
// can arrive first. If one of those quotas refuses that call, it waits for the file to go.

// maxDeparture is the time after which a deleted file that is still there is taken to be in use.
const maxDeparture = time.Second

// departures has the files under a quota that have lost their last name, but still have lookups.
type departures struct {
	// used spares a volume without limits the mutex.
	used atomic.Bool

	mu    sync.Mutex // guards files
	files map[Ino]departure
}

type departure struct {
	accounts quota.Accounts
	since    time.Time
	gone     chan struct{}
}

// noteDeparture is for a locked node that has become an orphan.
func (fs *FS) noteDeparture(n *node) {
	if !fs.options.ForgetsLate || !n.charge.accounts.MayRefuse() {
		return
	}
	all := &fs.departures
	all.mu.Lock()
	defer all.mu.Unlock()
	if !all.used.Swap(true) {
		all.files = map[Ino]departure{}
	}
	all.files[n.ino] = departure{n.charge.accounts, time.Now(), make(chan struct{})}
}

// endDeparture is for an inode that has been deleted, or queued for that.
func (fs *FS) endDeparture(ino Ino) {
	all := &fs.departures
	if !all.used.Load() {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	if d, found := all.files[ino]; found {
		fs.reclaim.finished.Add(1)
		delete(all.files, ino)
		close(d.gone)
	}
}

// await waits for the files whose quotas have refused a change since they were deleted.
func (all *departures) await(ctx context.Context) {
	for _, d := range all.inTheWay() {
		select {
		case <-d.gone:
		case <-time.After(maxDeparture - time.Since(d.since)):
		case <-ctx.Done():
			return
		}
	}
}

func (all *departures) inTheWay() (found []departure) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for ino, d := range all.files {
		if time.Since(d.since) > maxDeparture {
			delete(all.files, ino)
		} else if d.accounts.HaveRefusedSince(d.since) {
			found = append(found, d)
		}
	}
	return found
}
