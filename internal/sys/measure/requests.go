package measure

import (
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/cpu"
)

// Operation is a kind of request whose duration is measured.
type Operation int

// The operations.
const (
	Read Operation = iota
	Write
	Fsync
	operations
)

const (
	// stripes exceeds the number of goroutines that usually serve a mount.
	stripes = 32
	// errnos exceeds the highest errno that Linux gives to programs.
	errnos = 134
)

// Requests counts the requests of one mount. Each goroutine counts in a stripe, so that cores do not compete for cache
// lines. The zero value is ready for use.
type Requests struct {
	stripes [stripes]Stripe
	next    atomic.Uint32
}

// Stripe is a part of Requests. It is safe for concurrent use.
type Stripe struct {
	_       cpu.CacheLinePad
	Latency [operations]Histogram
	errors  [errnos]atomic.Int64
}

// NextStripe returns the stripes in turn. A goroutine calls it once.
func (r *Requests) NextStripe() *Stripe { return &r.stripes[r.next.Add(1)%stripes] }

// CountError counts a reply with an errno. A number that is no errno counts as EIO.
func (s *Stripe) CountError(errno syscall.Errno) {
	if errno >= errnos {
		errno = syscall.EIO
	}
	s.errors[errno].Add(1)
}

// RequestCounts is the sum of all stripes.
type RequestCounts struct {
	Latency [operations]Durations
	// Errors counts the replies by their errno.
	Errors [errnos]int64
}

// Counts returns what has been counted so far.
func (r *Requests) Counts() (c RequestCounts) {
	for i := range r.stripes {
		s := &r.stripes[i]
		for op := range s.Latency {
			c.Latency[op].Add(&s.Latency[op])
		}
		for errno := range s.errors {
			c.Errors[errno] += s.errors[errno].Load()
		}
	}
	return c
}
