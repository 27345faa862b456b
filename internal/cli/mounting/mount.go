package mounting

import (
	"context"
	"os"
	"slices"
	"syscall"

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
// the programs that use it carry on. Otherwise it ends the old mount first.

// Mount starts a mount in the background, and returns once it works. If the user interrupts it, nothing is mounted.
func Mount(ctx context.Context, config daemon.Config) error {
	if old := replaceableAt(config.Mountpoint); old != nil {
		if done, err := restartInPlace(ctx, old, config); done {
			return err
		}
		if err := makeWay(ctx, old, config); err != nil {
			return err
		}
	}
	ctx, stop := interrupt.Context(ctx)
	defer stop()
	return daemon.Spawn(ctx, config, os.Stderr)
}

// MountInForeground makes this process the supervisor of a mount, as daemon.Run does.
func MountInForeground(ctx context.Context, config daemon.Config) error {
	if !daemon.IsSpawned() {
		if old := replaceableAt(config.Mountpoint); old != nil {
			if err := makeWay(ctx, old, config); err != nil {
				return err
			}
		}
	}
	return daemon.Run(config)
}

// replaceableAt returns nil unless a daemon that mounted there may be taken over. It waits for a recovery that is in progress.
func replaceableAt(mountpoint string) *control.Daemon {
	var old *control.Daemon
	m, found, err := mounttable.At(mountpoint)
	if found {
		old, err = control.ForMount(m)
	} else if err == nil {
		// A lazy unmount leaves the daemon running while files are open.
		old, err = control.ForMountpoint(mountpoint)
	}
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

// makeWay removes the old mount. Another store may be a typing error, so for that it never takes a mount from its users.
func makeWay(ctx context.Context, old *control.Daemon, config daemon.Config) error {
	if string(old.Status.Store) == string(config.Store) {
		return end(ctx, old)
	}
	if !old.IsMountedHere() || !config.Options.Create && config.Store.IsVacantFolder() {
		// Either nothing is in the way, or the new mount is refused as on any other live one.
		return nil
	}
	m, _, err := mounttable.At(config.Mountpoint)
	if err != nil {
		return err
	}
	return m.Unmount()
}

// end returns once a daemon has unmounted, even if the mount is busy, and has closed its store.
func end(ctx context.Context, old *control.Daemon) error {
	exit, err := control.Start(ctx, old, api.AwaitExit, api.None{})
	if err != nil {
		return nil //nolint:nilerr // It has just exited. If not, the new mount says what is in its way.
	}
	defer exit.Cancel()
	pidfd, pidfdErr := openLastProcess(old)
	if err := syscall.Kill(old.Status.PID, syscall.SIGTERM); err != nil && err != syscall.ESRCH {
		return err
	}
	_, err = explainWait(ctx, old, func() (bool, error) {
		// What the old mount could not store is no reason to refuse the new one.
		if err := awaitClosed(exit, string(old.Status.Mountpoint)); target.IsLoss(err) {
			human.Tell(os.Stderr, "warning: "+err.Error())
		}
		return true, nil
	})
	if err != nil {
		return err
	}
	if pidfdErr == nil {
		awaitProcess(pidfd)
	}
	human.Tell(os.Stderr, "ended the mount on "+string(old.Status.Mountpoint)+", which had survived the death of its daemon or its supervisor")
	return nil
}
