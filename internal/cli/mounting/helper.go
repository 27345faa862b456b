package mounting

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/user"
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/daemon"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// RestoreEnvironment sets PATH and HOME if they are missing, because mount(8) and umount(8) remove them for their helpers.
func RestoreEnvironment() {
	defaults := map[string]string{"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
	if account, err := user.Current(); err == nil {
		defaults["HOME"] = account.HomeDir
	}
	for name, value := range defaults {
		_ = os.Setenv(name, cmp.Or(os.Getenv(name), value)) // The names are valid.
	}
}

// MountHelper holds the arguments of mount.gpufs.
type MountHelper struct {
	Source, Mountpoint string
	OptionLists        []string
	// Sloppy ignores unknown options. Fake checks the arguments, and mounts nothing.
	Sloppy, Fake bool
	// Args is the unparsed command line, without the program's name.
	Args []string
}

// Run mounts or remounts. If mount(8) is only guessing the filesystem type, Run replaces this process and does not return.
func (h MountHelper) Run(ctx context.Context) error {
	options := mountopt.Split(h.OptionLists)
	call := readMountCall(h.Mountpoint)
	if slices.Contains(options, "remount") {
		if call.byMount {
			// mount(8) names every flag that is to be set, and drops the words that clear one.
			options = slices.Insert(options, 0, "suid", "dev", "exec", "async")
		}
		return remount(ctx, h.Mountpoint, options, h.Fake)
	}
	source := call.sourceAsTyped(h.Source)
	if source != daemon.DefaultSource && call.isGuess() {
		// mount(8) stops at the first helper that it finds. So it is run again, to try the types other than gpufs.
		return syscall.Exec("/bin/mount", append([]string{"mount", "-t", "nogpufs"}, h.Args...), os.Environ())
	}
	if h.Sloppy {
		options = slices.DeleteFunc(options, mountopt.IsUnknown)
	}
	config, err := daemon.NewConfig(source, h.Mountpoint, options)
	if err != nil || h.Fake {
		return err
	}
	// mount -a cannot tell that a line with the default store is mounted, because the mount table has that store's path.
	if m, found, _ := mounttable.At(config.Mountpoint); call.all && found && m.Source == string(config.Store) && !m.IsStale() {
		return nil
	}
	return Mount(ctx, config)
}

// UnmountHelper holds the arguments of umount.fuse.gpufs.
type UnmountHelper struct {
	Mountpoint  string
	Lazy, Force bool
	// OrReadOnly makes a mount that cannot be unmounted read-only.
	OrReadOnly bool
}

// Run unmounts.
func (h UnmountHelper) Run(ctx context.Context) error {
	if h.Force {
		return Abort(h.Mountpoint)
	}
	err := Unmount(ctx, h.Mountpoint, h.Lazy)
	if err == nil || !h.OrReadOnly || errors.As(err, new(*finishingError)) {
		return err
	}
	remountErr := remountReadOnly(ctx, h.Mountpoint)
	if remountErr != nil && !target.IsLoss(remountErr) {
		return err
	}
	human.Tell(os.Stderr, err.Error()+"; it is read-only now")
	return remountErr
}
