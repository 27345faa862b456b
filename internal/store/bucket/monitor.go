package bucket

import (
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/sys/measure"
)

// An outage begins when a call has made no progress for outageAfter, whether its attempts fail or hang, or when it is given
// up. It ends once the service has answered again, and several checks in a row have found no call in trouble. Successful
// calls alone do not end it, because a service may refuse writes and still serve reads.
const (
	outageAfter   = 10 * time.Second
	checkInterval = time.Second
	// calmChecks is the number of those checks.
	calmChecks = 3
	// suspectAfter is how long a call may be silent before it keeps an outage from ending.
	suspectAfter = 2 * time.Second
	// retryLogInterval limits how often the log mentions a retry outside an outage.
	retryLogInterval = time.Minute
)

// operation is a kind of request.
type operation int

const (
	opGet operation = iota
	opPut
	opHead
	opList
	opDelete
	opCopy
	operations
)

// operationNames are labels of metrics, so they never change.
var operationNames = [operations]string{opGet: "get", opPut: "put", opHead: "head", opList: "list", opDelete: "delete", opCopy: "copy"}

// call is one request with all its attempts.
type call struct {
	operation operation
	doing     string
	// progressAt is the measure.Now at which the call began, or last moved some data.
	progressAt atomic.Int64
	failures   atomic.Int64
	// lastError explains the latest failure. monitor.mu guards it.
	lastError error
}

// progress notes that data has moved. That stops counting after the second failure, since an upload that is refused again
// and again sends its data each time.
func (c *call) progress() {
	if c.failures.Load() < 2 {
		c.progressAt.Store(int64(measure.Now()))
	}
}

func (c *call) silence() time.Duration { return measure.Now() - time.Duration(c.progressAt.Load()) }

// watchedBody is the body of an upload, which tells its call when it is read.
type watchedBody struct {
	io.ReadSeeker
	call *call
}

func (b watchedBody) Read(data []byte) (int, error) {
	b.call.progress()
	return b.ReadSeeker.Read(data)
}

// monitor counts a client's requests, and finds its outages. Its timer runs only while there is a call or an outage.
type monitor struct {
	client *client
	counts [operations]struct {
		latency           measure.Histogram
		failures, retries atomic.Int64
	}
	cacheHits, cacheMisses atomic.Int64
	// outage says how the present outage began, or is nil. It changes under mu.
	outage atomic.Pointer[string]

	mu       sync.Mutex // guards all below
	calls    map[*call]struct{}
	checking bool
	// outageStart and retryLoggedAt are values of measure.Now.
	outageStart, retryLoggedAt time.Duration
	// answered and calm are reset whenever a call is in trouble.
	answered bool
	calm     int
}

func newMonitor(c *client) *monitor { return &monitor{client: c, calls: map[*call]struct{}{}} }

// begin starts a call. The caller must end it.
func (m *monitor) begin(op operation, doing string) *call {
	c := &call{operation: op, doing: doing}
	c.progress()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.calls[c] = struct{}{}
	if !m.checking {
		m.checking = true
		time.AfterFunc(checkInterval, m.check)
	}
	return c
}

// attempt runs and counts one attempt of a call.
func (m *monitor) attempt(c *call, run func(*call) error) error {
	counts := &m.counts[c.operation]
	if c.failures.Load() > 0 {
		counts.retries.Add(1)
	}
	start := measure.Now()
	err := run(c)
	counts.latency.Observe(measure.Now() - start)
	return err
}

func (m *monitor) noteAnswer() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.answered = true
}

func (m *monitor) noteFailure(c *call, explained error) {
	m.counts[c.operation].failures.Add(1)
	c.failures.Add(1)
	m.mu.Lock()
	defer m.mu.Unlock()
	c.lastError = explained
	isDue := m.retryLoggedAt == 0 || measure.Now()-m.retryLoggedAt > retryLogInterval
	if isDue && m.client.running.Load() && m.outage.Load() == nil {
		m.retryLoggedAt = measure.Now()
		m.client.log.Info("repeating a request", "error", explained)
	}
}

// giveUp is for a call that has failed for too long.
func (m *monitor) giveUp(c *call) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.beginOutage(c)
}

func (m *monitor) end(c *call) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.calls, c)
}

// beginOutage needs m.mu. While the store is being opened or closed, the user gets the error instead.
func (m *monitor) beginOutage(c *call) {
	m.answered, m.calm = false, 0
	if m.outage.Load() != nil || !m.client.running.Load() {
		return
	}
	cause := fmt.Sprintf("%s in %v gets no answer; check the network and the service", c.doing, m.client.Location)
	if c.lastError != nil {
		cause = c.lastError.Error()
	}
	m.outageStart = measure.Now() - c.silence()
	m.outage.Store(&cause)
	m.client.log.Warn("an outage of the bucket has begun, so calls that need it wait", "error", cause)
}

func (m *monitor) check() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.client.ctx.Err() != nil {
		return
	}
	m.calm++
	for c := range m.calls {
		if c.silence() > outageAfter {
			m.beginOutage(c)
		} else if c.silence() > suspectAfter || c.failures.Load() > 1 {
			m.calm = 0
		}
	}
	if m.outage.Load() != nil && m.answered && m.calm >= calmChecks {
		m.outage.Store(nil)
		m.client.log.Info("the outage of the bucket has ended", "after", (measure.Now() - m.outageStart).Round(time.Second))
	}
	m.checking = len(m.calls) > 0 || m.outage.Load() != nil
	if m.checking {
		time.AfterFunc(checkInterval, m.check)
	}
}

// Health is what a bucket has done since it was opened.
type Health struct {
	// Outage says how the present outage began, or is empty.
	Outage string
	// Requests has an entry for each kind of request.
	Requests map[string]RequestCounts
	// CacheHits and CacheMisses count the granules that reads have found in the local cache, and those that they had to wait for.
	CacheHits, CacheMisses int64
}

// RequestCounts counts attempts. A missing object or a failed condition is an answer, and no failure.
type RequestCounts struct {
	Latency           measure.Durations
	Failures, Retries int64
}

// Health never waits.
func (b *Bucket) Health() Health {
	m := b.monitor
	h := Health{Requests: map[string]RequestCounts{}, CacheHits: m.cacheHits.Load(), CacheMisses: m.cacheMisses.Load()}
	if cause := m.outage.Load(); cause != nil {
		h.Outage = *cause
	}
	for op, name := range operationNames {
		counts := RequestCounts{Failures: m.counts[op].failures.Load(), Retries: m.counts[op].retries.Load()}
		counts.Latency.Add(&m.counts[op].latency)
		h.Requests[name] = counts
	}
	return h
}
