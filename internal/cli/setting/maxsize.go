package setting

import (
	"context"
	"fmt"
	"strings"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// MaxSizeKey is the key of the stored cap. Unlike the other keys, it belongs to the store and not to a file.
const MaxSizeKey = "max_size"

// ParseMaxSize reports whether the arguments set the stored cap, and to what. Zero means none.
func ParseMaxSize(args []string) (bytes int64, found bool, err error) {
	words := mountopt.Split(args)
	for _, word := range words {
		key, value, hasValue := strings.Cut(strings.ToLower(strings.TrimSpace(word)), "=")
		switch {
		case key != MaxSizeKey:
			continue
		case len(words) > 1:
			return 0, true, usage.Errorf("%s applies to the whole store; set it in a command of its own", key)
		case !hasValue:
			return 0, true, usage.Errorf("write %s=SIZE, or %[1]s=none to remove the cap", key)
		case value == "" || value == "none":
			return 0, true, nil
		}
		bytes, err = mountopt.ParseMaxSize(value)
		if err != nil {
			return 0, true, usage.Errorf("%s: %w, or none", word, err)
		}
		return bytes, true, nil
	}
	return 0, false, nil
}

// SetMaxSize stores a cap with a store, which is named by itself or by its mountpoint. It returns the caps that then apply.
func SetMaxSize(ctx context.Context, name string, key keysource.Source, bytes int64) (api.MaxSize, error) {
	t, err := target.Find(name)
	if err != nil {
		return api.MaxSize{}, err
	}
	if t.Daemon == nil {
		t.Key = key
		return api.MaxSize{Stored: bytes}, t.WithStore(true, func(o target.Offline) error { return o.StoreMaxSize(bytes) })
	}
	if t.Path != t.Mount.Point || t.Mount.Subtree {
		return api.MaxSize{}, fmt.Errorf("%s applies to the whole store, and not to %s; name the mountpoint %s", MaxSizeKey, name, t.Mountpoint())
	}
	if err := t.CheckWritable(); err != nil {
		return api.MaxSize{}, err
	}
	_, status, err := target.Do(ctx, t.Daemon, api.SetMaxSize, api.MaxSizeArgs{Bytes: &bytes}, nil)
	return status.MaxSize, err
}
