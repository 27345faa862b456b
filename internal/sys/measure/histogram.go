// Package measure counts durations and FUSE replies for the daemon's status. Counting takes no lock and allocates nothing,
// and reading the counts never waits.
package measure

import (
	"sync/atomic"
	"time"
)

// Bounds are the upper bounds of a histogram's buckets. They reach from a cached read to the end of an outage.
var Bounds = [...]time.Duration{
	10 * time.Microsecond, 25 * time.Microsecond, 50 * time.Microsecond, 100 * time.Microsecond, 250 * time.Microsecond,
	500 * time.Microsecond, time.Millisecond, 2500 * time.Microsecond, 5 * time.Millisecond, 10 * time.Millisecond,
	25 * time.Millisecond, 50 * time.Millisecond, 100 * time.Millisecond, 250 * time.Millisecond, 500 * time.Millisecond,
	time.Second, 2500 * time.Millisecond, 5 * time.Second, 10 * time.Second, 30 * time.Second, time.Minute, 5 * time.Minute,
}

var processStart = time.Now()

// Now returns the time on a monotonic clock, which is never zero. It costs half as much as time.Now.
func Now() time.Duration { return time.Since(processStart) + 1 }

// Histogram counts durations. The zero value is ready for use.
type Histogram struct {
	sum    atomic.Int64
	counts [len(Bounds) + 1]atomic.Int64
}

// Observe counts one duration.
func (h *Histogram) Observe(d time.Duration) {
	bucket := 0
	for bucket < len(Bounds) && d > Bounds[bucket] {
		bucket++
	}
	h.counts[bucket].Add(1)
	h.sum.Add(int64(d))
}

// Durations are the contents of one or more histograms.
type Durations struct {
	// Counts[i] is the number of durations above Bounds[i-1], and up to Bounds[i]. The last bucket has no upper bound.
	Counts [len(Bounds) + 1]int64
	Sum    time.Duration
}

// Add adds what a histogram has counted so far.
func (d *Durations) Add(h *Histogram) {
	for i := range h.counts {
		d.Counts[i] += h.counts[i].Load()
	}
	d.Sum += time.Duration(h.sum.Load())
}
