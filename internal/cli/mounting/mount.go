package mounting

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/interrupt"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon"
	"github.com/gpufs/gpufs/internal/daemon/supervisor"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// A script may kill a daemon and then mount again, not knowing that the supervisor has brought the mount back. So for a while
// after a crash, one mount on the same mountpoint takes the old one over. If it can, it restarts that with its own options, and
// the programs that use it carry on. Otherwise it unmounts the old one first, but never while that is in use.

// Mount starts a mount in the background, and returns once it works. If the user interrupts it, nothing is mounted.
func Mount(ctx context.Context, config daemon.Config) error {
	if err := config.ReadKey(); err != nil {
		return err
	}
	if old := replaceableAt(config.Mountpoint); old != nil {
		if err := config.CheckKey(); err != nil {
			return err
		}
		if done, err := restartInPlace(ctx, old, config); done {
			return err
		}
		if err := makeWay(old, config); err != nil {
			return err
		}
	}
	ctx, stop := interrupt.Context(ctx)
	defer stop()
	return daemon.Spawn(ctx, config, os.Stderr)
}

// MountInForeground makes this process the supervisor of a mount, as daemon.Run does.
func MountInForeground(config daemon.Config) error {
	if !daemon.IsSpawned() {
		if err := config.ReadKey(); err != nil {
			return err
		}
		if old := replaceableAt(config.Mountpoint); old != nil {
			if err := config.CheckKey(); err != nil {
				return err
			}
			if err := makeWay(old, config); err != nil {
				return err
			}
		}
	}
	return daemon.Run(config)
}

// replaceableAt returns nil unless a daemon that mounted there may be taken over. It waits for a recovery that is in progress.
func replaceableAt(mountpoint string) *control.Daemon {
	m, found, _ := mounttable.At(mountpoint) // Without a mount table, the daemon fails to start and says why.
	if !found {
		return nil
	}
	old, err := control.ForMount(m)
	if err != nil || !old.Status.Replaceable || string(old.Status.Mountpoint) != mountpoint || !old.SharesView() {
		return nil
	}
	return old
}

// restartInPlace reports false if only a new mount can be what the user has asked for.
func restartInPlace(ctx context.Context, old *control.Daemon, config daemon.Config) (done bool, err error) {
	m, _, err := mounttable.At(config.Mountpoint)
	if err != nil {
		return true, err
	}
	flags := config.Options.Flags | forcedFlags(m)
	canSetFlags := flags == m.Flags || os.Geteuid() == 0
	// A writer stays one in a restart, and would keep other readers out of the store.
	staysWriter := config.Options.ReadOnly() && !old.Status.ReadOnly
	if !old.IsMountedHere() || string(old.Status.Store) != string(config.Store) || m.Owner != os.Geteuid() || !canSetFlags || staysWriter ||
		!supervisor.IsRunningBinary(string(old.Status.Program)) {
		return false, nil
	}
	t := target.Target{Store: config.Store, Daemon: old, Path: m.Point, Mount: m}
	err = restartWithFlags(ctx, t, api.RestartArgs{Options: api.Texts(config.OptionLists), Replace: true}, flags)
	if slices.Contains([]api.Code{api.CodeNeedsMount, api.CodeNotServing}, api.CodeOf(err)) {
		return false, nil
	}
	if target.IsLoss(err) {
		// The mount works, as it would after a crash that had lost those writes.
		human.Tell(os.Stderr, "warning: "+err.Error())
		err = nil
	}
	if err == nil {
		human.Tell(os.Stderr, "took over the mount on "+m.Point+", which had survived the death of its daemon")
	}
	return true, err
}

// makeWay unmounts the old mount, unless something uses it. The new daemon then waits for the store, as after any unmount.
func makeWay(old *control.Daemon, config daemon.Config) error {
	if !old.IsMountedHere() || !config.Options.Create && config.Store.IsVacantFolder() {
		// The new mount is refused as beside any other daemon, if this one stays in its way.
		return nil
	}
	m, _, err := mounttable.At(config.Mountpoint)
	if err != nil {
		return err
	}
	if elsewhere := m.Elsewhere(); elsewhere != "" {
		err = fmt.Errorf("it is also mounted at %s; unmount that, or stop that container, first", elsewhere)
	} else {
		err = m.Unmount()
	}
	// A daemon that has lost its supervisor may have unmounted by itself.
	if err != nil && old.IsMountedHere() {
		return fmt.Errorf("the mount on %s has survived a crash and still works, and cannot be replaced: %w", m.Point, err)
	}
	human.Tell(os.Stderr, "unmounted the idle mount on "+m.Point+", which had survived a crash")
	return nil
}
