package mounting

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/daemon"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
)

// remount changes the flags that the kernel keeps, and restarts the daemon if another option changes. The options include those
// that mount(8) took from fstab or from the mount table. With fake, it only checks them.
func remount(ctx context.Context, path string, options []string, fake bool) error {
	t, err := target.FindMounted(path)
	if err != nil {
		return err
	}
	options = slices.DeleteFunc(options, func(option string) bool {
		key, value, _ := strings.Cut(option, "=")
		// A relative path, which comes from fstab, meant another directory when it was first given.
		isRelative := (key == "cache_dir" || key == "key_file") && !filepath.IsAbs(strings.Trim(value, `"`))
		return isRelative || slices.Contains([]string{"remount", "user_id", "group_id", "max_read"}, key)
	})
	running, wanted, err := parseChange(t, options)
	if err != nil {
		return err
	}
	if err := daemon.CheckChange(&running, &wanted); err != nil || fake {
		return err
	}
	flags := wanted.Flags
	becomesWriter := running.ReadOnly() && !wanted.ReadOnly()
	// The option create has had its effect.
	wanted.Flags, wanted.Create = running.Flags, running.Create
	if wanted == running && !becomesWriter {
		return changeFlags(ctx, t, flags)
	}
	return restartWithFlags(ctx, t, api.RestartArgs{Options: api.Texts(options)}, flags)
}

// parseChange returns the daemon's options, without and with some more.
func parseChange(t target.Target, more []string) (running, wanted mountopt.Options, err error) {
	startedWith := api.Strings(t.Daemon.Status.Options)
	if running, err = mountopt.Parse(startedWith); err != nil {
		return running, wanted, err
	}
	wanted, err = mountopt.Parse(append(startedWith, more...))
	return running, wanted, err
}

// remountReadOnly keeps all other flags as they are.
func remountReadOnly(ctx context.Context, path string) error {
	t, err := target.FindMounted(path)
	if err != nil {
		return err
	}
	return changeFlags(ctx, t, t.Mount.Flags|unix.MS_RDONLY)
}

// changeFlags returns once the daemon has applied the new flags, and everything is durable.
func changeFlags(ctx context.Context, t target.Target, flags uintptr) error {
	if err := setKernelFlags(t, flags); err != nil {
		return err
	}
	return applyFlags(ctx, t)
}

// forcedFlags returns the flags that a mount has whatever its options are.
func forcedFlags(m mounttable.Mount) uintptr {
	if m.Owner == 0 {
		return 0
	}
	// An ordinary user's daemon can report any owner and mode for a file.
	return unix.MS_NOSUID | unix.MS_NODEV
}

func setKernelFlags(t target.Target, flags uintptr) error {
	flags |= forcedFlags(t.Mount)
	// The flags have none about access times, so Linux keeps the one that the mount has.
	switch err := unix.Mount("", t.Mount.Point, "", flags|unix.MS_REMOUNT, ""); {
	case errors.Is(err, unix.EBUSY):
		return fmt.Errorf("%s is busy; close the files that are open for writing", t.Mount.Point)
	case err != nil:
		return fmt.Errorf("cannot remount %s: %w; run this as root", t.Mount.Point, err)
	}
	return nil
}

func applyFlags(ctx context.Context, t target.Target) error {
	_, status, err := target.Do(ctx, t.Daemon, api.Sync, api.SyncArgs{WithMappings: true}, nil)
	if err != nil {
		return err
	}
	return target.LossIn(status)
}
