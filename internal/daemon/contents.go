package daemon

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// contentsCache keeps the result of the last scan of the index, so that not every stats command causes a scan.
type contentsCache struct {
	// semaphore guards the fields below, and is held during a scan. Unlike a mutex, it can be waited for with a context.
	semaphore chan struct{}
	contents  private.Contents
	// nextScan is the earliest time at which a slow scan may be repeated.
	nextScan time.Time
}

func newContentsCache() contentsCache { return contentsCache{semaphore: make(chan struct{}, 1)} }

// get returns up-to-date figures unless a scan takes over a second. Such scans are limited to a twentieth of the time,
// however often they are requested. ctx bounds only the wait for another caller's scan.
func (c *contentsCache) get(ctx context.Context, v *volume.Volume) (private.Contents, error) {
	select {
	case c.semaphore <- struct{}{}:
		defer func() { <-c.semaphore }()
	case <-ctx.Done():
		return private.Contents{}, ctx.Err()
	}
	start := time.Now()
	if start.Before(c.nextScan) {
		return c.contents, nil
	}
	contents, err := private.VolumeOf(v).Contents(c.contents)
	if err != nil {
		return contents, err
	}
	c.contents = contents
	if took := time.Since(start); took > time.Second {
		c.nextScan = start.Add(20 * took)
	}
	return contents, nil
}
