// Package target finds what a command's argument refers to: a mount and its daemon, or a store that is not mounted. It also
// has the operations that work on either, by asking the daemon or else by opening the store in this process.
//
// The package holds no shared state. It writes warnings to standard error, and leaves all other output to its callers.
package target

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
)

// Target is what a command works on.
type Target struct {
	Store store.Location
	// Key is the key that the user has named, if any. Find leaves it empty.
	Key keysource.Source
	// Daemon is nil if the store is not mounted. The fields below are then zero too.
	Daemon *control.Daemon
	// Path is the resolved path that the user named, and Mount is the mount that contains it. The name of a mounted store
	// stands for its mountpoint, so that both names go through the same checks.
	Path  string
	Mount mounttable.Mount
}

// Find takes a path in a mount, or the name of a store. It does not check that the store exists.
func Find(name string) (Target, error) {
	return unlessDaemonHangs(func() (Target, error) { return find(name) })
}

func find(name string) (Target, error) {
	location, err := store.Resolve(name)
	if err != nil {
		return Target{}, err
	}
	daemon, err := control.ForStore(location)
	switch {
	case err == nil && daemon.IsMountedHere():
		m, _, err := mounttable.At(string(daemon.Status.Mountpoint))
		return Target{Store: location, Daemon: daemon, Path: m.Point, Mount: m}, err
	case location.IsBucket():
		return Target{Store: location}, nil
	case control.IsNotResponding(err):
		return Target{}, fmt.Errorf("store %s is in use, and %w", location, err)
	}

	path := string(location)
	m, mounted, err := mounttable.Holding(path)
	if err != nil || !mounted {
		return Target{Store: location}, err
	}
	if daemon, err = control.ForMount(m); err != nil {
		return Target{}, err
	}
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return Target{}, fmt.Errorf("%s does not exist; check the path", path)
	}
	return Target{Store: store.Location(daemon.Status.Store), Daemon: daemon, Path: path, Mount: m}, nil
}

// Mountpoint returns the path on which the daemon mounted. The target must be mounted.
func (t Target) Mountpoint() string { return string(t.Daemon.Status.Mountpoint) }

// CheckWritable refuses a change through a read-only bind mount. If all the mounts are read-only, it leaves the refusal to
// the daemon, which knows the cure. The target must be mounted.
func (t Target) CheckWritable() error {
	if t.Mount.ReadOnly() && !t.Daemon.Status.MountedReadOnly {
		return fmt.Errorf("%s is mounted read-only; name a mount of the volume that is writable", t.Mount.Point)
	}
	return nil
}
