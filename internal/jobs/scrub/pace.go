package scrub

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

const (
	// restFactor leaves a scrub a tenth of the time on a busy volume. It does not stop altogether, or it would never end there.
	restFactor = 9
	// maxRest keeps a step that has waited out an outage from costing many times that.
	maxRest = 10 * time.Second
)

// pacer slows a scrub down while programs use the volume.
type pacer struct {
	// traffic returns a number that changes whenever files are read or written, and whether any change awaits its commit.
	traffic func() (count int64, hasChanges bool)
	count   int64
	since   time.Time // when the present step began
}

func newPacer(m *txn.Manager, files *vfs.FS) pacer {
	p := pacer{since: time.Now(), traffic: func() (int64, bool) {
		a := files.Activity()
		return a.BytesRead + a.BytesWritten, !m.IsIdle()
	}}
	p.count, _ = p.traffic()
	return p
}

// giveWay follows each step. It returns early if the context ends.
func (p *pacer) giveWay(ctx context.Context) {
	if rest := p.restAfter(time.Since(p.since)); rest > 0 {
		select {
		case <-time.After(rest):
		case <-ctx.Done():
		}
	}
	p.since = time.Now()
}

// restAfter returns zero unless the volume was used during a step, or during the rest before it.
func (p *pacer) restAfter(step time.Duration) time.Duration {
	count, hasChanges := p.traffic()
	if count == p.count && !hasChanges {
		return 0
	}
	p.count = count
	return min(restFactor*step, maxRest)
}
