package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/internal/api"
)

// prepareTimeout is how long a standby daemon may take. A busy machine can need minutes to compile the CUDA kernels.
const prepareTimeout = 5 * time.Minute

type restartInProgress struct {
	cause        api.RestartCause
	old, standby *child
	binary       *os.File
	// state and restarts are what the standby was started with.
	state    json.RawMessage
	restarts api.Restarts
	// mayHaveServed is set once a standby has crashed after it was given the mount. crashLoop counts the deaths from then on.
	mayHaveServed bool
	crashLoop     crashLoop
	// timer runs until the standby is prepared, and is nil afterwards.
	timer *time.Timer
	// failure is set once the restart has failed, if the old daemon cannot be told yet.
	failure error
}

// timeout returns nil, which is never ready, unless a standby is preparing. The receiver may be nil.
func (r *restartInProgress) timeout() <-chan time.Time {
	if r == nil || r.timer == nil {
		return nil
	}
	return r.timer.C
}

// conclude answers the old daemon. The error may be nil.
func (r *restartInProgress) conclude(err error) {
	m := message{Kind: outcome}
	if err != nil {
		m.Error = api.Text(err.Error())
	}
	r.old.tell(m)
	_ = r.binary.Close() // It is nil if it could not be opened.
}

func (s *supervisor) beginRestart(m message) {
	r := &restartInProgress{cause: m.Cause, old: s.daemon}
	var err error
	switch {
	case s.stopSignal != 0:
		err = errors.New("the mount is being unmounted")
	case m.Cause == api.RestartRequested:
		r.binary, err = openInstalled(string(s.Program))
	default:
		r.binary, err = openBinary(pathOfDescriptor(descriptorOf(s.binary)))
	}
	if err != nil {
		r.conclude(err)
		return
	}
	r.state, r.restarts = m.State, maps.Clone(s.restarts)
	r.restarts[m.Cause]++
	r.standby, err = s.spawn(r.binary, Briefing{Standby: true, Cause: m.Cause, Restarts: r.restarts}, r.state)
	if err != nil {
		r.conclude(fmt.Errorf("%s cannot start: %w", s.Program, err))
		return
	}
	r.timer = time.NewTimer(prepareTimeout)
	s.restart = r
}

func (s *supervisor) standbyIsPrepared(c *child) {
	if r := s.restart; r != nil && c == r.standby && r.timer != nil {
		r.timer = nil
		r.old.tell(message{Kind: handOver})
	}
}

// cancelRestart ends the standby, unless it has been given the mount. A daemon that is handing over cannot be stopped, so the
// restart then lasts until it has answered.
func (s *supervisor) cancelRestart(reason error) {
	r := s.restart
	if r == nil || r.old != s.daemon {
		return
	}
	if r.timer != nil {
		r.standby.signal(syscall.SIGKILL)
	} else {
		// A prepared standby may have a lease to release.
		r.standby.tell(message{Kind: outcome, Error: api.Text(reason.Error())})
	}
	isHandingOver := r.timer == nil && !r.old.hasEnded && r.old.farewell == nil
	if isHandingOver {
		r.failure = reason
		return
	}
	r.conclude(reason)
	s.restart = nil
}

func (s *supervisor) daemonHasReleased(m message) error {
	r := s.restart
	switch {
	case r == nil:
	case m.Error != "":
		r.standby.tell(message{Kind: outcome, Error: m.Error})
		r.conclude(errors.New(string(m.Error)))
		s.restart = nil
	case r.failure != nil:
		return s.fallBack(r.failure)
	default:
		s.daemon = r.standby
		s.daemon.tell(message{Kind: proceed})
	}
	return nil
}

// replaceDeadStandby is for a standby that has been given the mount, and has died before it said that it serves. Unless it has
// left with a farewell, it may have acknowledged changes, which only the same binary with the same options can replay. So that is
// started again for as long as it would be after any other crash. The old binary comes only in place of giving the mount up.
func (s *supervisor) replaceDeadStandby() error {
	r, dead := s.restart, s.daemon
	r.mayHaveServed = r.mayHaveServed || dead.farewell == nil
	holdsUpUnmount := dead.farewell != nil && s.stopSignal != 0
	if r.mayHaveServed && !holdsUpUnmount && !r.crashLoop.record(0, dead.wasKilledOnPurpose()) {
		if dead.farewell != nil {
			r.crashLoop.backOff()
		}
		reason := api.Text(fmt.Sprintf("pid %d: %s", dead.pid, dead.fate()))
		if next, err := s.spawn(r.binary, Briefing{Cause: api.RestartCrash, Reason: reason, Restarts: r.restarts}, r.state); err == nil {
			r.standby, s.daemon = next, next
			return nil
		}
	}
	return s.fallBack(fmt.Errorf("%s could not take over: %s", s.Program, dead.fate()))
}

// fallBack starts the old binary again, after the old daemon has released the mount.
func (s *supervisor) fallBack(reason error) error {
	s.restart.failure = reason
	return s.startAgain(s.restart.cause, reason.Error())
}

// finishRestart is called when a new daemon has begun to serve.
func (s *supervisor) finishRestart() {
	r := s.restart
	if r == nil {
		return
	}
	s.restart = nil
	if r.failure != nil {
		r.conclude(r.failure)
		return
	}
	s.restarts[r.cause]++
	s.crashLoop = crashLoop{}
	s.binary, r.binary = r.binary, s.binary
	if IsRunningBinary(pathOfDescriptor(descriptorOf(s.binary))) {
		r.conclude(nil)
		return
	}
	s.beginReexec(r)
}
