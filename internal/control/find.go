package control

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
)

// ErrNoDaemon means that no daemon for the mount or the store can be reached, or that it exited during a command.
var ErrNoDaemon = errors.New("no daemon answers")

// DeadError is the error for a mount whose daemon has died.
type DeadError struct{ Mountpoint string }

func (e *DeadError) Error() string {
	return fmt.Sprintf("the daemon of %s is dead; run gpufs mount again", e.Mountpoint)
}

// Daemon is a daemon that has answered. It holds no connection, and is safe for concurrent use.
type Daemon struct {
	// Status is as of the time when the daemon was found.
	Status api.Status
	// Limited is set if this user is no administrator of the mount. Most commands are then refused, and most of Status is zero.
	Limited bool

	socket string
	owner  int // a user whose process may be trusted as this daemon, besides root and this user
	ticket string
	// path is a file in the mount, from which a user who may not read the mountpoint can get a ticket. It may be empty.
	path string
}

// ForMount finds the daemon of a mount. If the daemon has died, the error is a *DeadError.
func ForMount(m mounttable.Mount) (*Daemon, error) {
	daemon, err := find(mountKey(m.Device), m.Owner)
	switch {
	case IsNotResponding(err):
		return nil, fmt.Errorf("%s: %w", m.Point, err)
	case err == nil && daemon.Status.State != api.Serving && string(daemon.Status.Mountpoint) != m.Point && m.IsStale():
		// That daemon is still finishing an earlier mount, whose device number this one has got.
		return nil, &DeadError{m.Point}
	case !errors.Is(err, ErrNoDaemon):
		return daemon, err
	case m.IsStale():
		return nil, &DeadError{m.Point}
	}
	return nil, fmt.Errorf("%w for %s; run this in the container or network namespace that mounted it", err, m.Point)
}

// ForMountAsAnyUser is ForMount for a command that other users may run too. path is the file in the mount that the user has named.
func ForMountAsAnyUser(m mounttable.Mount, path string) (*Daemon, error) {
	daemon, err := ForMount(m)
	if api.CodeOf(err) != api.CodeWrongUser {
		return daemon, err
	}
	return findLike(mountKey(m.Device), Daemon{Limited: true, owner: m.Owner, path: path})
}

// ForMountpoint finds a daemon that once mounted on a path. It may no longer be mounted there, and still serve a container.
func ForMountpoint(path string) (*Daemon, error) { return find(mountpointKey(path), os.Geteuid()) }

// ForStore finds a daemon that has the store open.
func ForStore(location store.Location) (*Daemon, error) {
	key, owner, err := storeKey(location)
	if err != nil {
		return nil, ErrNoDaemon
	}
	return find(key, owner)
}

func find(key string, owner int) (*Daemon, error) { return findLike(key, Daemon{owner: owner}) }

// findLike completes a Daemon that lacks its socket. It prefers a daemon that is serving. The kernel reuses a mount's device
// number at once, so a daemon that is finishing can have the same key as a new one.
func findLike(key string, template Daemon) (*Daemon, error) {
	sockets, err := socketsWith(key)
	if err != nil {
		return nil, err
	}
	var found *Daemon
	var ticketRefusal error
	failure := ErrNoDaemon
	for _, socket := range sockets {
		daemon := new(template)
		daemon.socket = socket
		err := daemon.introduce()
		refusal, refused := errors.AsType[*api.Error](err)
		switch {
		case err == nil && daemon.Status.State == api.Serving:
			return daemon, nil
		case err == nil:
			found = daemon
		case refused && refusal.Code == api.CodeTicketNeeded && refusal.State == api.Serving:
			// This daemon is serving too, and its refusal says what to do.
			ticketRefusal = err
		case !errors.Is(err, ErrNoDaemon):
			failure = err
		}
	}
	if ticketRefusal != nil {
		return nil, ticketRefusal
	}
	if found == nil {
		return nil, failure
	}
	return found, nil
}

// introduce gets the daemon's status, and first a ticket if the daemon asks for one.
func (d *Daemon) introduce() (err error) {
	d.Status, err = d.Describe()
	refusal, refused := errors.AsType[*api.Error](err)
	if !refused || refusal.Code != api.CodeTicketNeeded {
		return err
	}
	if refusal.State != api.Serving {
		// There is no mount to read a ticket from. The caller only needs to know that it should wait for the store.
		d.Status.State = refusal.State
		return nil
	}
	mounts, _ := mounttable.All() // Without a mount table there is no ticket, and the daemon refuses again.
	mounts = slices.DeleteFunc(mounts, func(m mounttable.Mount) bool { return !strings.Contains(d.socket, mountKey(m.Device)) })
	if d.path != "" {
		mounts = append(mounts, mounttable.Mount{Point: d.path, Subtree: true})
	}
	d.ticket = fetchTicket(d.socket, mounts)
	d.Status, err = d.Describe()
	return err
}

// Describe returns the daemon's present status. It does not wait for the store, and gives up after answerTimeout.
func (d *Daemon) Describe() (api.Status, error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	command := api.Describe
	if d.Limited {
		command = api.Greet
	}
	pending, err := Start(ctx, d, command, api.None{})
	if err != nil {
		return api.Status{}, err
	}
	watchdog := time.AfterFunc(answerTimeout, cancel)
	_, status, err := pending.Wait(nil)
	if !watchdog.Stop() {
		err = &NotRespondingError{PID: pending.conn.pid}
	}
	return status, err
}
