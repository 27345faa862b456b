package daemon

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// DefaultSource is the word that stands for a mountpoint's default store.
const DefaultSource = "gpufs"

var errBucketOptions = usage.Errorf("cache_dir, cache_size, timeout, lease, grace and poll are for a store in S3; leave them out")

// Config says what a daemon mounts, where and how. It does not depend on the working directory.
type Config struct {
	Store          store.Location
	IsDefaultStore bool
	Mountpoint     string
	Options        mountopt.Options
	// OptionLists are the lists that Options was parsed from.
	OptionLists []string

	// secret is nil unless ReadKey has read one.
	secret []byte
}

// NewConfig checks and resolves the arguments of a mount. The source is a store's name or DefaultSource.
func NewConfig(source, mountpoint string, optionLists []string) (Config, error) {
	optionLists, err := mountopt.WithAbsoluteHealPaths(optionLists)
	if err != nil {
		return Config{}, err
	}
	options, err := mountopt.Parse(optionLists)
	if err != nil {
		return Config{}, err
	}
	optionLists = slices.DeleteFunc(slices.Clone(optionLists), func(list string) bool { return list == "" })
	optionLists, err = options.WithAbsoluteKeyFile(optionLists)
	if err != nil {
		return Config{}, err
	}
	c := Config{IsDefaultStore: source == DefaultSource, Options: options, OptionLists: optionLists}
	c.Mountpoint, err = store.ResolveLocalPath(mountpoint)
	if err != nil {
		return c, err
	}
	if c.IsDefaultStore {
		if source, err = DefaultStore(c.Mountpoint); err != nil {
			return c, err
		}
	}
	c.Store, err = store.Resolve(source)
	if err != nil {
		return c, err
	}
	if err := c.checkHealOptions(options.Heal); err != nil {
		return c, err
	}

	switch {
	case c.Store.IsBucket():
		err = c.resolveCacheDir()
	case filepath.Dir(string(c.Store)) == "/dev" && c.Store != "/dev/shm":
		err = fmt.Errorf("a store is a folder, and not a device such as %s; mount the disk first, and name a folder on it", c.Store)
	case options.Bucket != mountopt.Defaults().Bucket:
		err = errBucketOptions
	}
	return c, err
}

// resolveCacheDir makes the cache's path absolute, because the daemon runs in another directory. It leaves symbolic links
// as they are, because package bucket decides which of them root may follow.
func (c *Config) resolveCacheDir() error {
	dir := c.Options.Bucket.CacheDir
	if dir == "" {
		dir = store.DefaultCacheDir()
	}
	dir, err := filepath.Abs(dir)
	c.Options.Bucket.CacheDir = dir
	c.OptionLists = append(slices.Clip(c.OptionLists), "cache_dir="+mountopt.Quote(dir))
	return err
}

// DefaultStore returns the default store of a resolved mountpoint. Its name is the mountpoint's last element, followed by
// a hash of the whole path.
func DefaultStore(mountpoint string) (string, error) {
	base, err := dataHome()
	if err != nil {
		return "", fmt.Errorf("there is no default store, since %w; name a STORE", err)
	}
	return filepath.Join(base, "gpufs", fmt.Sprintf("%.40s-%.6x", filepath.Base(mountpoint), sha256.Sum256([]byte(mountpoint)))), nil
}

func dataHome() (string, error) {
	if os.Geteuid() == 0 {
		return "/var/lib", nil
	}
	if base := os.Getenv("XDG_DATA_HOME"); filepath.IsAbs(base) {
		return base, nil
	}
	home, err := os.UserHomeDir()
	return filepath.Join(home, ".local/share"), err
}
