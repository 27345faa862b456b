package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
)

// A daemon starts with these descriptors. Its standard error is at first a file in memory, from which the supervisor
// quotes if the binary dies before it has attached.
const (
	linkDescriptor = 3 + iota
	binaryDescriptor
	stderrDescriptor
)

// ErrLost means that the supervisor has died.
var ErrLost = errors.New("the mount's supervisor has died")

var errNotForUsers = errors.New("only gpufs itself uses --" + RoleFlag + "; leave that flag out")

// Link is a daemon's connection to its supervisor. It is safe for concurrent use. Once the supervisor has died, the methods
// that wait for it return ErrLost, and the others do nothing.
type Link struct {
	Briefing
	// Files and State are as earlier daemons have left them. The files belong to the caller.
	Files Files
	State json.RawMessage
	// PID is the supervisor's.
	PID int

	conn     *net.UnixConn
	messages chan message
	lost     chan struct{}
	// isReexecuting is set while a stop signal would kill the supervisor.
	isReexecuting atomic.Bool
}

// Attach connects a process that a supervisor has started.
func Attach() (*Link, error) {
	if socketType, err := unix.GetsockoptInt(linkDescriptor, unix.SOL_SOCKET, unix.SO_TYPE); err != nil || socketType != unix.SOCK_SEQPACKET {
		return nil, errNotForUsers
	}
	nameProcess()
	// The socket names its creator. The parent would be another process if the supervisor had died already.
	creator, err := unix.GetsockoptUcred(linkDescriptor, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return nil, err
	}
	l := &Link{PID: int(creator.Pid), messages: make(chan message, 4), lost: make(chan struct{})}
	l.conn, err = connOf(os.NewFile(linkDescriptor, "link"))
	if err != nil {
		return nil, err
	}
	first, err := receive(l.conn)
	if err != nil {
		return nil, fmt.Errorf("%w (%w)", ErrLost, err)
	}
	if first.Start == nil || first.Start.Version != linkVersion {
		return nil, errors.New("this gpufs cannot take over a mount of that release; unmount, and mount again")
	}
	l.Briefing, l.Files, l.State = *first.Start, first.files, first.State
	if err := errors.Join(unix.Dup3(stderrDescriptor, unix.Stderr, 0), unix.Close(stderrDescriptor), unix.Close(binaryDescriptor)); err != nil {
		return nil, err
	}
	l.tell(message{Kind: watch, Thread: startIdleThread()})
	go func() {
		defer close(l.lost)
		defer close(l.messages)
		for {
			m, err := receive(l.conn)
			if err != nil {
				return
			}
			switch m.Kind {
			case handOver, proceed, outcome:
				l.messages <- m
			case reexecuting, resumed:
				l.isReexecuting.Store(m.Kind == reexecuting)
			default:
			}
		}
	}()
	return l, nil
}

// startIdleThread returns the id of a thread that sleeps until the process ends. It is not the main thread, whose end
// Linux reports only after that of all others.
func startIdleThread() int {
	ids := make(chan int)
	for {
		go func() {
			runtime.LockOSThread()
			ids <- unix.Gettid()
			select {}
		}()
		if id := <-ids; id != os.Getpid() {
			return id
		}
	}
}

// send does not fail for a supervisor that has died.
func (l *Link) send(m message) error {
	if err := send(l.conn, m); !errors.Is(err, unix.EPIPE) && !errors.Is(err, unix.ECONNRESET) {
		return err
	}
	return nil
}

// tell is for a short message without files, which only the supervisor's death can stop.
func (l *Link) tell(m message) { _ = l.send(m) }

// ask sends a message, and returns the error in the supervisor's next one.
func (l *Link) ask(m message) error { return l.askUntil(nil, m) }

// askUntil is ask, but sends cancel if done is closed first. The supervisor answers in any case.
func (l *Link) askUntil(done <-chan struct{}, m message) error {
	if err := l.send(m); err != nil {
		return err
	}
	var answer message
	var ok bool
	select {
	case answer, ok = <-l.messages:
	case <-done:
		l.tell(message{Kind: cancel})
		answer, ok = <-l.messages
	}
	switch {
	case !ok:
		return ErrLost
	case answer.Error != "":
		return errors.New(string(answer.Error))
	}
	return nil
}

// Lost returns a channel that is closed when the supervisor has died.
func (l *Link) Lost() <-chan struct{} { return l.lost }

// IsLost reports whether the supervisor has died.
func (l *Link) IsLost() bool {
	select {
	case <-l.lost:
		return true
	default:
		return false
	}
}

// DiedOfStopSignal reports whether a supervisor that is lost has died at a moment when it could not pass a stop signal on.
func (l *Link) DiedOfStopSignal() bool { return l.isReexecuting.Load() }

// Keep makes the supervisor hold duplicates of the files, in place of any with the same names.
func (l *Link) Keep(files Files) error { return l.send(message{Kind: keep, files: files}) }

// Drop makes the supervisor close files.
func (l *Link) Drop(names ...string) { l.tell(message{Kind: drop, Names: names}) }

// Prepared says that a standby daemon is ready, and returns once the old one has released the mount. If that never happens,
// it returns an error.
func (l *Link) Prepared() error { return l.ask(message{Kind: prepared}) }

// Serving says that the mount works, and leaves the state for a daemon that takes over after a crash. A later call
// replaces that state.
func (l *Link) Serving(state json.RawMessage) error {
	return l.send(message{Kind: serving, State: state})
}

// Restart starts a standby daemon with the given state, and returns once that is prepared. Unless there is an error, the
// caller must then call Release or Decline. One restart runs at a time. For the cause api.RestartRequested, the new daemon
// is the installed binary, and otherwise this one. If ctx ends, a standby that is not prepared yet is killed.
func (l *Link) Restart(ctx context.Context, cause api.RestartCause, state json.RawMessage) error {
	return l.askUntil(ctx.Done(), message{Kind: restart, Cause: cause, State: state})
}

// Release says that this daemon has let go of the mount and the store. It returns once another one is serving, or none can.
func (l *Link) Release() error { return l.ask(message{Kind: released}) }

// Decline ends a restart, and says that this daemon goes on.
func (l *Link) Decline(reason error) {
	_ = l.ask(message{Kind: released, Error: api.Text(reason.Error())}) // The answer only repeats the reason.
}

// Stopping says that the mount is ending.
func (l *Link) Stopping() { l.tell(message{Kind: stopping}) }

// Exiting says that the coming exit is no crash. The error may be nil.
func (l *Link) Exiting(err error) {
	m := message{Kind: exiting}
	if err != nil {
		m.Error = api.Text(err.Error())
	}
	l.tell(m)
}
