package mountopt

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpufs/gpufs/internal/store"
)

// HealOptions are heal_from= and heal_key_file=. An empty value turns either off.
type HealOptions struct {
	From, KeyFile string
}

// parseHealFrom does not look at a folder, since a backup that is out of reach must not keep a store from mounting.
func parseHealFrom(o *Options, value string) error {
	o.Heal.From = value
	if !strings.Contains(value, "://") {
		return nil
	}
	_, err := store.Resolve(value)
	return err
}

func parseHealKeyFile(o *Options, value string) error { //nolint:unparam // All options' parsers have this type.
	o.Heal.KeyFile = value
	return nil
}

// WithAbsoluteHealPaths returns lists of options in which the paths of heal_from= and heal_key_file= do not depend on the working
// directory.
func WithAbsoluteHealPaths(lists []string) ([]string, error) {
	var o Options
	for _, option := range Split(lists) {
		if key := keyOf(option); key == "heal_from" || key == "heal_key_file" {
			// Parse reports a wrong value.
			_ = o.apply(option)
		}
	}
	var errs []error
	for _, option := range [][2]string{{"heal_from", o.Heal.From}, {"heal_key_file", o.Heal.KeyFile}} {
		if name, path := option[0], option[1]; isRelative(path) {
			path, err := filepath.Abs(path)
			lists, errs = append(slices.Clip(lists), name+"="+Quote(path)), append(errs, err)
		}
	}
	return lists, errors.Join(errs...)
}

func isRelative(path string) bool {
	return path != "" && !filepath.IsAbs(path) && !strings.Contains(path, "://")
}
