package gpu

import (
	"context"
	"sync"
	"time"

	"github.com/gpufs/gpufs/internal/cuda"
)

// quietTime is longer than any gap between the batches of an Engine that is the bottleneck of its callers.
const quietTime = 20 * time.Millisecond

// burst makes the batches that wake an idle Engine start their kernels together.
//
// The GPU runs one context at a time, so its other users stand still from this context's first kernel to its last. The kernels of
// one batch do not fill a large GPU, and those of several can overlap. But the batches' uploads share one link, and end one
// after another. So each batch waits for the uploads of the others. A busy Engine does not do that, since its copies should
// overlap with its kernels.
type burst struct {
	mu        sync.Mutex // guards all below
	lastBatch time.Time
	uploading int
	uploaded  chan struct{} // closed when uploading becomes zero
}

// join is called before a batch's upload, and returns nil unless the batch is part of a burst. Otherwise the caller must call
// arrive after its upload, even if that has failed, and the channel is closed once all have done so. Callers hold their lanes
// meanwhile, which bounds their number.
func (b *burst) join(now time.Time) <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	wasQuiet := now.Sub(b.lastBatch) >= quietTime
	b.lastBatch = now
	if b.uploading == 0 {
		if !wasQuiet {
			return nil
		}
		b.uploaded = make(chan struct{})
	}
	b.uploading++
	return b.uploaded
}

func (b *burst) arrive() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.uploading--
	if b.uploading == 0 {
		close(b.uploaded)
	}
}

// uploadPlain queues the transfers to batch.Plain. In a burst, it also waits for them, and for those of the other lanes.
func (l *lane) uploadPlain(transfers []transfer) {
	e := l.engine
	uploaded := e.burst.join(time.Now())
	for _, t := range transfers {
		l.copyUp(l.batch.Plain+cuda.Pointer(t.at), t.host)
	}
	if uploaded == nil {
		return
	}
	l.wait()
	e.burst.arrive()
	select {
	case <-uploaded:
	case <-e.alive.Done():
		// Another lane has failed or hangs, so this one must not give the device more work.
		if l.err == nil {
			l.err = context.Cause(e.alive)
		}
	}
}
