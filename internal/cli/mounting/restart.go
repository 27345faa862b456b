package mounting

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/daemon/supervisor"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// Restart hands a mount to the binary that is now installed at the path that it was started from, with some options changed.
func Restart(ctx context.Context, path string, optionLists []string) error {
	given, err := mountopt.Parse(optionLists)
	if err != nil {
		return err
	}
	options := mountopt.Split(optionLists)
	if dir := given.Bucket.CacheDir; dir != "" && !filepath.IsAbs(dir) {
		// The daemon runs in another directory.
		if dir, err = filepath.Abs(dir); err != nil {
			return err
		}
		options = append(options, "cache_dir="+mountopt.Quote(dir))
	}
	if options, err = given.WithAbsoluteKeyFile(options); err != nil {
		return err
	}
	t, err := findMounted(path)
	if err != nil {
		return err
	}
	if len(options) == 0 {
		return restart(ctx, t.Daemon, api.RestartArgs{})
	}
	// The flags are those of the daemon's own mount, and not those of a bind mount that the user may have named.
	named := t.Mount
	if t.Daemon.IsMountedHere() {
		t.Mount, _, err = mounttable.At(t.Mountpoint())
		if err != nil {
			return err
		}
	}
	flags, err := mountopt.ChangeFlags(t.Mount.Flags, options)
	if err != nil {
		return err
	}
	namedFlags, _ := mountopt.ChangeFlags(named.Flags, options) // The options have just been checked.
	if named.Point != t.Mount.Point && (flags != t.Mount.Flags || namedFlags != named.Flags) {
		return fmt.Errorf("%s is a bind mount, which has flags of its own; change those with mount -o remount,bind, or name %s", named.Point, t.Mount.Point)
	}
	// The daemon has accepted its options, but this binary may not know them all.
	running, _ := mountopt.Parse(slices.DeleteFunc(mountopt.Split(api.Strings(t.Daemon.Status.Options)), mountopt.IsUnknown))
	if running.Snapshot != "" {
		// As in a new mount, snapshot= overrides rw.
		flags |= unix.MS_RDONLY
	}
	return restartWithFlags(ctx, t, api.RestartArgs{Options: api.Texts(options)}, flags)
}

// findMounted does not look inside a mountpoint, since Linux may keep even root out of an ordinary user's mount.
func findMounted(path string) (target.Target, error) {
	resolved, _ := mounttable.Resolve(path) // FindMounted reports what is wrong with the path.
	m, found, _ := mounttable.At(resolved)
	if path == "" || !found {
		return target.FindMounted(path)
	}
	d, err := control.ForMount(m)
	if err != nil {
		return target.Target{}, err
	}
	return target.Target{Store: store.Location(d.Status.Store), Daemon: d, Path: m.Point, Mount: m}, nil
}

// RestartAll restarts each mount that was started from this binary's path and that this user may control. It calls restarted
// with each one's mountpoint, and goes on after a failure.
func RestartAll(ctx context.Context, restarted func(mountpoint string)) error {
	mounts, err := target.OwnMounts()
	failures := []error{err}
	for _, m := range mounts {
		if m.Err != nil {
			failures = append(failures, m.Err)
			continue
		}
		// A daemon that names no program is too old, which restart then reports.
		if program := string(m.Daemon.Status.Program); program != "" && !supervisor.IsRunningBinary(program) {
			continue
		}
		// A restart of a failed writer gives up the changes that were not stored, which a package upgrade must not decide.
		if s := m.Daemon.Status; s.Failure != "" && !s.ReadOnly {
			failures = append(failures, fmt.Errorf("%s has failed, so it restarts only if you name it; gpufs stats says why", m.Point))
			continue
		}
		if err := restart(ctx, m.Daemon, api.RestartArgs{}); err != nil {
			// The error is not wrapped, since no one mount decides the exit status.
			failures = append(failures, fmt.Errorf("%s: %s", m.Point, err.Error()))
			continue
		}
		restarted(m.Point)
	}
	return errors.Join(failures...)
}

// restartWithFlags also gives the mount new flags. The kernel never lets programs write before the daemon can take that, and
// if it refuses the flags, nothing restarts.
func restartWithFlags(ctx context.Context, t target.Target, args api.RestartArgs, flags uintptr) error {
	before := t.Mount.Flags
	if flags|forcedFlags(t.Mount) == before {
		return restart(ctx, t.Daemon, args)
	}
	if os.Geteuid() != 0 {
		return api.Errorf(api.CodeNeedsMount, "Linux lets only root change ro, nosuid, nodev, noexec and sync on a live mount; "+
			"run this as root, or unmount and mount again")
	}
	if err := setKernelFlags(t, flags|before&unix.MS_RDONLY); err != nil {
		return err
	}
	if err := restart(ctx, t.Daemon, args); err != nil {
		return errors.Join(err, setKernelFlags(t, before))
	}
	return changeFlags(ctx, t, flags)
}

// restart returns once a new daemon is serving, and updates d to be that one.
func restart(ctx context.Context, d *control.Daemon, args api.RestartArgs) error {
	old := d.Status
	done := notice.IfSlow(fmt.Sprintf("the new daemon of %s to get ready; if this lasts, read the log, %s", old.Mountpoint, old.Log))
	_, _, err := control.Do(ctx, d, api.Restart, args, nil)
	done()
	switch {
	case api.CodeOf(err) == api.CodeUnknownCommand:
		return api.Errorf(api.CodeNeedsMount, "the daemon of %s is too old to restart or to change its options; "+
			"unmount and mount again, and later upgrades will not need that", old.Mountpoint)
	case api.CodeOf(err) == api.CodeBadRequest:
		return usage.Mark(err)
	case err != nil:
		return err
	}
	// A follower that has become a writer has a new socket.
	mounts := mounttable.Of(old.Device)
	if !slices.ContainsFunc(mounts, func(m mounttable.Mount) bool { return m.Source == string(old.Store) }) {
		return nil
	}
	next, err := control.ForMount(mounts[0])
	if err != nil {
		return err
	}
	*d = *next
	if warning := daemon.MaxSizeWarning(next.Status.MaxSize); warning != "" && len(args.Options) > 0 {
		human.Tell(os.Stderr, "warning: "+warning)
	}
	if failure := next.Status.Failure; failure != "" {
		return fmt.Errorf("%s has a new daemon, but is read-only: %s", old.Mountpoint, failure)
	}
	return nil
}
