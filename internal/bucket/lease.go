package bucket

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/blockstore"
)

const leaseKey = "writer"

// holder is the content of the lease.
type holder struct {
	Host string `json:"host"`
	PID  int    `json:"pid"`
	// Machine tells one boot and one namespace of process ids from all others.
	Machine      string   `json:"machine"`
	Seconds      float64  `json:"seconds"`
	GraceSeconds *float64 `json:"grace_seconds"`
	// Renewal differs each time, and so then does the ETag.
	Renewal  string `json:"renewal"`
	Released bool   `json:"released"`
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func thisMachine() string {
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, err := os.Readlink("/proc/self/ns/pid")
	if bootErr != nil || err != nil {
		return ""
	}
	return strings.TrimSpace(string(boot)) + " " + namespace
}

// hasDied can tell only of a process on this machine.
func (h holder) hasDied() bool {
	if h.Machine == "" || h.Machine != thisMachine() {
		return false
	}
	// /proc may hide other users' processes, and a signal of zero does not.
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", h.PID))
	return errors.Is(syscall.Kill(h.PID, 0), syscall.ESRCH) || bytes.Contains(status, []byte("\nState:\tZ"))
}

// lease is the right to write, which its holder renews three times in each term.
type lease struct {
	*client
	term, grace time.Duration
	tookOver    bool
	// fenced is set by this writer's first commit.
	fenced atomic.Bool
	lost   chan struct{}
	// validUntil is when another writer could first take over.
	validUntil atomic.Pointer[time.Time]

	mu    sync.Mutex // guards all below; held across a renewal
	etag  string
	timer *time.Timer
	ended bool
}

// acquireLease waits until the holder has renewed it, and so is alive, or has let a term pass.
func acquireLease(c *client, options Options, created bool) (*lease, error) {
	l := &lease{client: c, term: options.Lease, lost: make(chan struct{})}
	var watched string
	for start := time.Now(); ; {
		raw, o, err := c.get(leaseKey)
		h, when := holder{Seconds: l.term.Seconds()}, condition(o.etag)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			h, when = holder{Released: created}, ifAbsent
		case err != nil:
			return nil, err
		default:
			// A lease that makes no sense runs out like any other.
			_ = json.Unmarshal(raw, &h)
		}
		// The service gives times in whole seconds.
		left := seconds(h.Seconds) - max(o.age-time.Second, time.Since(start))
		switch {
		case h.Released || left <= 0 || h.hasDied():
			if l.grace = options.Grace; options.KeepGrace && h.GraceSeconds != nil {
				l.grace = seconds(*h.GraceSeconds)
			}
			if err := l.write(when, false); !errors.Is(err, errCondition) {
				l.tookOver = !h.Released
				return l, err
			}
			watched, start = "another's", time.Now()
		case watched == "":
			watched = o.etag
			options.Waiting(fmt.Sprintf("waiting up to %v to see whether pid %d on %s still writes to %v", left.Round(time.Second), h.PID, h.Host, c.Location))
		case o.etag != watched:
			return nil, fmt.Errorf("store %v is %w by pid %d on %s; unmount it there first, or mount with ro", c.Location, blockstore.ErrOtherWriter, h.PID, h.Host)
		}
		time.Sleep(min(l.term/10, time.Second))
	}
}

func (l *lease) write(when condition, released bool) error {
	host, _ := os.Hostname() // it is only for messages
	raw, err := json.Marshal(holder{host, os.Getpid(), thisMachine(), l.term.Seconds(), new(l.grace.Seconds()), randomWord(), released})
	if err != nil {
		return err
	}
	until := time.Now().Add(l.term)
	o, err := l.put(leaseKey, bodyOf(raw), when)
	if err == nil {
		l.etag = o.etag
		l.validUntil.Store(&until)
	}
	return err
}

func (l *lease) errLost() error {
	return fmt.Errorf("%v is %w by another, which has taken it over", l.Location, blockstore.ErrOtherWriter)
}

// renew proves that nobody has taken over.
func (l *lease) renew() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return l.errLost()
	}
	err := l.write(condition(l.etag), false)
	if errors.Is(err, errCondition) {
		l.ended, err = true, l.errLost()
		close(l.lost)
	}
	return err
}

// check asks the service only if somebody could have taken over.
func (l *lease) check() error {
	if l == nil {
		return errors.New("the bucket was opened read-only")
	}
	select {
	case <-l.lost:
		return l.errLost()
	default:
	}
	if time.Now().Before(*l.validUntil.Load()) {
		return nil
	}
	return l.renew()
}

func (l *lease) keepAlive() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return
	}
	l.timer = time.AfterFunc(l.term/3, func() {
		if err := l.renew(); err != nil && !errors.Is(err, blockstore.ErrOtherWriter) {
			l.log.Warn("the lease is not renewed, so another writer could take over", "error", err)
		}
		l.keepAlive()
	})
}

// release tells the next writer that it need not wait, and need not fence anybody off. So it says nothing while a put
// of this writer, or of the one before, could still arrive.
func (l *lease) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.timer != nil {
		l.timer.Stop()
	}
	if !l.ended && !l.uncertain.Load() && (!l.tookOver || l.fenced.Load()) {
		if err := l.write(condition(l.etag), true); err != nil {
			l.log.Warn("the next writer may have to wait for the lease", "error", err)
		}
	}
	l.ended = true
}
