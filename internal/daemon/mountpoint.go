package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// checkMountpoint refuses a mountpoint that cannot work, and reports whether it has files that a mount would hide.
func (d *daemon) checkMountpoint() (hasFiles bool, err error) {
	location, point := d.config.Store, d.config.Mountpoint
	if mounttable.Within(string(location), point) || mounttable.Within(point, string(location)) {
		return false, fmt.Errorf("store %s and mountpoint %s lie one within the other; keep them apart", location, point)
	}
	if location.IsBucket() {
		if err := d.checkCacheDir(d.config.Options.Bucket.CacheDir); err != nil {
			return false, err
		}
	}
	if err := d.clearDeadMounts(); err != nil {
		return false, err
	}
	if location.IsVacantFolder() && store.IsStoreFolder(point) {
		return false, fmt.Errorf("mountpoint %s is a store, and %s is not; name the store first, as in gpufs mount %[1]s %[2]s", point, location)
	}

	directory, err := os.OpenFile(point, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return false, fmt.Errorf("mountpoint %s does not exist; create it with mkdir -p", point)
	case errors.Is(err, syscall.ENOTDIR):
		return false, fmt.Errorf("mountpoint %s is not a directory; name an empty one", point)
	case err != nil:
		return false, fmt.Errorf("cannot use the mountpoint: %w; name a directory of your own", err)
	}
	// The error is io.EOF for an empty directory. Only a warning depends on the result.
	names, _ := directory.Readdirnames(1)
	return len(names) > 0, directory.Close()
}

func (d *daemon) checkCacheDir(dir string) error {
	if !filepath.IsAbs(dir) {
		return errors.New("the daemon needs an absolute path as cache_dir=")
	}
	cache, _ := mounttable.Resolve(dir) // It fails only for a relative path.
	if mounttable.Within(cache, d.config.Mountpoint) {
		return fmt.Errorf("the cache %s would lie within the mount; name another folder with cache_dir=", cache)
	}
	return nil
}

// clearDeadMounts detaches the mounts that dead daemons have left on the mountpoint. It fails if a live mount is there.
func (d *daemon) clearDeadMounts() error {
	for {
		m, found, err := mounttable.At(d.config.Mountpoint)
		if err != nil || !found {
			return err
		}
		if !m.IsStale() {
			return fmt.Errorf("%s is in use, as the mount of store %s; run gpufs unmount on it first", m.Point, m.Source)
		}
		if err := m.Detach(); err != nil {
			return err
		}
		human.Tell(d.user, "cleared the mount that a dead daemon left on "+m.Point)
	}
}

// findOwnMount finds nothing unless the mount on the mountpoint is this daemon's. The device number alone does not show that,
// because Linux may give it to another mount once this one has gone.
func (d *daemon) findOwnMount() (m mounttable.Mount, found bool, err error) {
	m, found, err = mounttable.At(d.config.Mountpoint)
	return m, err == nil && found && m.Device == d.mount.Device && m.Source == d.mount.Source, err
}
