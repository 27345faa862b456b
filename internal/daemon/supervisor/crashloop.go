package supervisor

import "time"

// crashLoop decides when to give up. A daemon that fails by itself soon after its start will probably do so again, perhaps
// on the very request that the kernel resends. That includes running out of memory (oom.go). Any other kill comes from outside,
// so it counts only if it leaves the daemon no time to do any work.
type crashLoop struct{ failures, kills int }

const (
	maxFailures, quickFailure = 5, 10 * time.Second
	maxKills, quickKill       = 20, 250 * time.Millisecond
)

// record takes the time for which a dead daemon has served, and reports whether to give up.
func (l *crashLoop) record(served time.Duration, wasKilled bool) (giveUp bool) {
	if served >= quickFailure {
		l.failures = 0
	}
	if served >= quickKill {
		l.kills = 0
	}
	switch {
	case wasKilled && served < quickKill:
		l.kills++
	case !wasKilled && served < quickFailure:
		l.failures++
	}
	return l.failures >= maxFailures || l.kills >= maxKills
}

// backOff waits after a failed start, since its cause, such as a lack of memory, may pass.
func (l *crashLoop) backOff() { time.Sleep(time.Duration(l.failures) * 200 * time.Millisecond) }
