package daemon

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/gpufs/gpufs/internal/api"
)

// state is a stage in the life of a daemon. The package comment has a diagram.
type state int

const (
	// starting means that the daemon is opening the store, the engine and the volume. No user has written anything, and a
	// store survives a kill at any point, so a signal may end the process at once.
	starting state = iota
	// cancelled means that a signal came during the start. The start gives up at its next step.
	cancelled
	// mounting means that the start can no longer be cancelled. A signal waits, and then causes an orderly unmount.
	mounting
	// serving means that the volume is mounted, and that commands may use it.
	serving
	// restoring means that the daemon unmounts, restores a snapshot and mounts again. Commands are refused meanwhile.
	restoring
	// handingOver means that the daemon is letting go of the mount for a restart. Commands are sent on to the next daemon.
	handingOver
	// finishing means that the daemon is making everything durable, and will then exit. Commands are refused.
	finishing
)

// forClients returns the state as the protocol names it. The daemon does not listen before it is serving.
func (s state) forClients() api.State {
	switch s {
	case serving, handingOver:
		return api.Serving
	case restoring:
		return api.Restoring
	}
	return api.Finishing
}

// lifecycle holds a daemon's state, and lists the commands that are using the volume.
type lifecycle struct {
	mu    sync.Mutex // guards the fields below
	state state
	// users describes each command that is using the volume.
	users []string
	// unused is closed when the last user leaves. It is nil unless somebody has waited for that.
	unused chan struct{}
	// commands ends when the daemon begins to finish or to hand over.
	commands       context.Context
	cancelCommands context.CancelFunc
}

func (l *lifecycle) current() state {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state
}

// advance changes the state if it is from and no command is using the volume. It reports whether it did.
func (l *lifecycle) advance(from, to state) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state != from || len(l.users) > 0 {
		return false
	}
	l.state = to
	return true
}

// finish enters the last state. Commands that are using the volume may go on, but no other can begin.
func (l *lifecycle) finish() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.state = finishing
}

// beginHandingOver cancels the commands that are using the volume, and lets no other begin.
func (l *lifecycle) beginHandingOver() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.state = handingOver
	l.cancelCommands()
}

// resumeServing undoes beginHandingOver. ctx is the daemon's.
func (l *lifecycle) resumeServing(ctx context.Context) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.state = serving
	l.commands, l.cancelCommands = context.WithCancel(ctx)
}

func (l *lifecycle) commandsContext() context.Context {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.commands
}

// acquire returns the state. If that is serving, the caller may use the volume, and must call release afterwards,
// with the same description of itself.
func (l *lifecycle) acquire(user string) state {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state == serving {
		l.users = append(l.users, user)
	}
	return l.state
}

func (l *lifecycle) release(user string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.users, user)
	l.users = slices.Delete(l.users, i, i+1)
	if len(l.users) == 0 && l.unused != nil {
		close(l.unused)
		l.unused = nil
	}
}

func (l *lifecycle) currentUsers() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.users)
}

// whenUnused returns a channel that is closed once no command is using the volume.
func (l *lifecycle) whenUnused() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	unused := make(chan struct{})
	if len(l.users) == 0 {
		close(unused)
	} else {
		l.unused = unused
	}
	return unused
}

// awaitUnused returns once no command is using the volume. The caller must have called finish.
func (l *lifecycle) awaitUnused() { <-l.whenUnused() }

// awaitUnusedWithin reports whether a moment came when no command was using the volume.
func (l *lifecycle) awaitUnusedWithin(timeout time.Duration) bool {
	select {
	case <-l.whenUnused():
		return true
	case <-time.After(timeout):
		return false
	}
}
