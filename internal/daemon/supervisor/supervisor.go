package supervisor

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/gpufs/gpufs/internal/api"
)

// RoleFlag is the hidden flag of gpufs mount with which a supervisor starts a daemon, or replaces itself.
const (
	RoleFlag       = "role"
	RoleDaemon     = "daemon"
	RoleSupervisor = "supervisor"
)

// Config describes a mount to its supervisor.
type Config struct {
	// Program is the path that a restart runs.
	Program api.Text `json:"program"`
	// Arguments follow the role on the command line of each process. They are only there to be shown by ps.
	Arguments []api.Text `json:"arguments"`
	// NotifiesSystemd is set if this may be the main process of a service.
	NotifiesSystemd bool `json:"notifies_systemd"`
}

// Hooks are the parts of a supervisor that depend on what a daemon is.
type Hooks struct {
	// Begin is called once in each binary that the supervisor runs as.
	Begin func()
	// Buried is called after a daemon has died, with the last state and the files.
	Buried func(state json.RawMessage, files Files)
	// Abandon is called when the supervisor gives the mount up, with the last state and the files, which it closes afterwards. It
	// must tell the user. If lingers is set, a dead daemon still has the files, so closing them will not end the connection.
	Abandon func(state json.RawMessage, files Files, reason error, lingers bool)
}

var stopSignals = []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP}

// ExitError is the result of a daemon that has failed, and has said why itself. The supervisor exits with the same status.
type ExitError struct{ Status int }

func (e *ExitError) Error() string { return fmt.Sprintf("the daemon exited with status %d", e.Status) }

type supervisor struct {
	Config
	hooks Hooks

	// files and state are what the next daemon gets. state is that of the last daemon that served.
	files    Files
	state    json.RawMessage
	restarts api.Restarts
	// binary is that of the last daemon that served.
	binary *os.File
	// hasServed is false until the first daemon has mounted.
	hasServed bool

	// daemon is the child that has the mount, or is about to take it.
	daemon   *child
	unreaped map[int]*child
	// restart is nil unless one is in progress.
	restart *restartInProgress
	// awaitsReexec is a restart that has succeeded, and whose binary the supervisor is about to become.
	awaitsReexec *restartInProgress
	crashLoop    crashLoop
	// stopSignal is the signal that has asked for an unmount, or zero.
	stopSignal syscall.Signal

	events       chan event
	stopSignals  chan os.Signal
	childSignals chan os.Signal
}

func newSupervisor(config Config, hooks Hooks) (*supervisor, error) {
	s := &supervisor{
		Config: config, hooks: hooks, files: Files{}, restarts: api.Restarts{}, unreaped: map[int]*child{},
		events: make(chan event), stopSignals: make(chan os.Signal, 1), childSignals: make(chan os.Signal, 1),
	}
	signal.Notify(s.stopSignals, stopSignals...)
	signal.Notify(s.childSignals, syscall.SIGCHLD)
	signal.Ignore(syscall.SIGPIPE, syscall.SIGXFSZ)
	hooks.Begin()
	var err error
	s.binary, err = openBinary(runningBinary)
	return s, err
}

// Run starts the first daemon with the state and the files, and supervises the mount until it has ended.
func Run(config Config, state json.RawMessage, files Files, hooks Hooks) error {
	s, err := newSupervisor(config, hooks)
	if err != nil {
		return err
	}
	s.state = state
	maps.Copy(s.files, files)
	s.daemon, err = s.spawn(s.binary, Briefing{}, state)
	if err != nil {
		return fmt.Errorf("cannot start the daemon: %w", err)
	}
	// These files are for the first daemon alone.
	s.files.Close()
	return s.run()
}

func (s *supervisor) arguments(role string) []string {
	return slices.Concat([]string{"gpufs", "mount", "--" + RoleFlag + "=" + role}, api.Strings(s.Arguments))
}

// errEnded is how the handler of an event says that the mount has ended well.
var errEnded = errors.New("the mount has ended")

func (s *supervisor) run() error {
	for {
		var err error
		select {
		case received := <-s.stopSignals:
			s.stop(received)
		case <-s.childSignals:
			s.reap()
		case <-s.restart.timeout():
			s.cancelRestart(fmt.Errorf("%s was not ready within %v", s.Program, prepareTimeout))
		case e := <-s.events:
			err = s.handle(e)
		}
		if err == nil {
			err = s.finishIfExited()
		}
		if errors.Is(err, errEnded) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// stop passes a signal on. A daemon that is still taking the mount over gets it again once it serves.
func (s *supervisor) stop(received os.Signal) {
	s.stopSignal, _ = received.(syscall.Signal)
	if s.restart.timeout() != nil {
		s.cancelRestart(errors.New("the mount is being unmounted"))
	}
	s.daemon.signal(s.stopSignal)
}

func (s *supervisor) notifySystemd(state string) {
	if s.NotifiesSystemd {
		_, _ = systemd.SdNotify(false, state) // If systemd cannot be reached, it times the service out and says so.
	}
}

func (s *supervisor) handle(e event) error {
	c := e.from
	if e.message == nil {
		return s.linkEnded(c)
	}
	m := *e.message
	defer m.files.Close()
	switch {
	case m.Kind == watch:
		c.thread = m.Thread
		watchThread(c)
	case m.Kind == exiting:
		c.farewell = &m
	case m.Kind == prepared:
		s.standbyIsPrepared(c)
	case c != s.daemon:
	case m.Kind == keep:
		for name, file := range m.files {
			s.files[name], m.files[name] = file, s.files[name]
		}
	case m.Kind == drop:
		for _, name := range m.Names {
			m.files[name] = s.files[name]
			delete(s.files, name)
		}
	case m.Kind == serving:
		s.daemonIsServing(m)
	case m.Kind == stopping:
		s.stopSignal = cmp.Or(s.stopSignal, syscall.SIGTERM)
		s.notifySystemd(systemd.SdNotifyStopping)
	case m.Kind == restart:
		s.beginRestart(m)
	case m.Kind == cancel && s.restart.timeout() != nil:
		s.cancelRestart(errors.New("the restart was interrupted"))
	case m.Kind == released:
		return s.daemonHasReleased(m)
	}
	return nil
}

func (s *supervisor) daemonIsServing(m message) {
	if !s.hasServed {
		s.notifySystemd(systemd.SdNotifyReady)
	}
	s.state, s.hasServed = m.State, true
	if !s.daemon.servingSince.IsZero() {
		return
	}
	s.daemon.servingSince = time.Now()
	if s.stopSignal != 0 {
		s.daemon.signal(s.stopSignal)
	}
	s.finishRestart()
}

// isLeaving reports whether the daemon has ended the mount of its own accord, or has failed to make it.
func (s *supervisor) isLeaving() bool {
	return s.daemon.farewell != nil && (!s.daemon.servingSince.IsZero() || !s.hasServed)
}

// finishIfExited lets go of everything once the daemon is leaving, and passes its exit status on.
func (s *supervisor) finishIfExited() error {
	if !s.isLeaving() {
		return nil
	}
	s.cancelRestart(errors.New("the mount has been unmounted"))
	s.files.Close()
	switch status := s.daemon.status; {
	case status == nil:
		return nil
	case status.Exited() && status.ExitStatus() != 0:
		return &ExitError{status.ExitStatus()}
	case s.daemon.farewell.Error != "":
		return &ExitError{1}
	}
	return errEnded
}

func (s *supervisor) linkEnded(c *child) error {
	if c == s.daemon && s.awaitsReexec != nil {
		s.reexec()
		return nil
	}
	c.hasEnded = true
	defer c.close()
	switch {
	case s.restart != nil && c == s.restart.standby && c != s.daemon:
		s.bury(c)
		s.hooks.Buried(s.state, s.files)
		if c.farewell != nil {
			// The binary works, and has refused an option or the store.
			s.cancelRestart(errors.New(c.fate()))
		} else {
			s.cancelRestart(fmt.Errorf("%s cannot start: %s", s.Program, c.fate()))
		}
	case c == s.daemon && !s.isLeaving():
		s.bury(c)
		s.hooks.Buried(s.state, s.files)
		return s.replaceDeadDaemon()
	}
	return nil
}

func (s *supervisor) replaceDeadDaemon() error {
	dead := s.daemon
	if !s.hasServed {
		return fmt.Errorf("the daemon died: %s", dead.fate())
	}
	if s.restart != nil && dead == s.restart.standby {
		return s.replaceDeadStandby()
	}
	s.cancelRestart(errors.New("the daemon has died"))

	var served time.Duration
	if !dead.servingSince.IsZero() {
		served = time.Since(dead.servingSince)
	}
	switch {
	case s.crashLoop.record(served, dead.wasKilledOnPurpose()):
		return s.giveUp(fmt.Errorf("the daemon keeps failing (%s)", dead.fate()))
	case dead.farewell != nil && s.stopSignal != 0:
		return s.giveUp(fmt.Errorf("no daemon could take over before the unmount (%s)", dead.fate()))
	case dead.farewell != nil:
		s.crashLoop.backOff()
	default:
		s.restarts[api.RestartCrash]++
	}
	return s.startAgain(api.RestartCrash, fmt.Sprintf("pid %d: %s", dead.pid, dead.fate()))
}

// startAgain starts the binary that served last, with its last state.
func (s *supervisor) startAgain(cause api.RestartCause, reason string) error {
	next, err := s.spawn(s.binary, Briefing{Cause: cause, Reason: api.Text(reason), Restarts: s.restarts}, s.state)
	if err != nil {
		return s.giveUp(fmt.Errorf("no daemon can be started: %w", err))
	}
	s.daemon = next
	return nil
}

// giveUp closes the FUSE device, so that every call on the mount fails.
func (s *supervisor) giveUp(reason error) error {
	s.reap()
	s.hooks.Abandon(s.state, s.files, reason, len(s.unreaped) > 0)
	s.files.Close()
	if r := s.restart; r != nil {
		r.conclude(errors.Join(r.failure, fmt.Errorf("the mount is dead, because %w; mount again", reason)))
	}
	return &ExitError{1}
}
