package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/mounttable"
)

// checkMountpoint returns whether the mountpoint has files that a mount would hide. It clears a dead daemon's mount.
func (d *daemon) checkMountpoint() (hasFiles bool, err error) {
	if mounttable.Within(d.store, d.mountpoint) || mounttable.Within(d.mountpoint, d.store) {
		return false, fmt.Errorf("store %s and mountpoint %s lie one within the other; keep them apart", d.store, d.mountpoint)
	}
	for {
		m, found, err := mounttable.At(d.mountpoint)
		if err != nil {
			return false, err
		} else if !found {
			break
		}
		if !m.IsStale() {
			return false, fmt.Errorf("%s is in use, as the mount of store %s; run gpufs unmount on it first", m.Point, m.Source)
		}
		if err := m.Detach(); err != nil {
			return false, err
		}
		tell(d.user, "cleared the mount that a dead daemon left on "+m.Point)
	}

	directory, err := os.OpenFile(d.mountpoint, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return false, fmt.Errorf("mountpoint %s does not exist; create it with mkdir -p", d.mountpoint)
	case errors.Is(err, syscall.ENOTDIR):
		return false, fmt.Errorf("mountpoint %s is not a directory; name an empty one", d.mountpoint)
	case err != nil:
		return false, fmt.Errorf("cannot use the mountpoint: %w; name a directory of your own", err)
	}
	// Its error is io.EOF for an empty directory, and only a warning depends on it.
	names, _ := directory.Readdirnames(1)
	return len(names) > 0, directory.Close()
}

// openFolder opens a store. It waits for a daemon that has been unmounted and is still writing, however long that
// takes, and a little for one that is only just starting or ending.
func openFolder(path string, writable bool) (*blockstore.Folder, error) {
	const grace = 3 * time.Second
	for deadline := time.Now().Add(grace); ; time.Sleep(20 * time.Millisecond) {
		folder, err := blockstore.OpenFolder(path, writable)
		if !errors.Is(err, blockstore.ErrInUse) {
			return folder, err
		}
		holder, findErr := control.ForStore(path)
		switch expired := time.Now().After(deadline); {
		case findErr == nil && holder.Status.Finishing:
			deadline = time.Now().Add(grace)
		case findErr == nil && (expired || isMountedHere(holder)):
			return nil, fmt.Errorf("%w by pid %d; unmount %s first", err, holder.Status.PID, holder.Status.Mountpoint)
		case expired:
			return nil, fmt.Errorf("%w by another process; unmount it, or wait for gpufs fsck or compact to end", err)
		}
	}
}

func isMountedHere(d *control.Daemon) bool {
	m, found, _ := mounttable.At(d.Status.Mountpoint) // without a table it is not known to be
	return found && m.Device == d.Status.Device && m.Source == d.Status.Store
}
