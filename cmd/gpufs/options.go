package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/fs"
	"github.com/gpufs/gpufs/gpu"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/volume"
)

const optionsHelp = `Options:
  engine=auto|gpu|cpu     where to compress; gpu refuses to mount without one (auto)
  device=N                which GPU (0)
  codec=zstd|lz4|deflate|none   how to store new blocks (zstd)
  level=1..9              higher is smaller and slower (3)
  filter=auto|none        split arrays of numbers into byte planes (auto)
  block_size=4K..64K      of a new store (64K)
  memory=SIZE             for buffers and cache (1G)
  gpu_memory=SIZE         on the GPU, besides the driver's context (512M)
  io=auto|cached|direct   use of the kernel's page cache (auto)
  ro, allow_other, nosuid, nodev, noexec, and mount(8)'s other usual ones`

type mountOptions struct {
	engine            string
	device            int
	setting           codec.Setting
	blockSize         int // zero unless it was given
	memory, gpuMemory int
	io                fs.IOMode
	allowOther        bool
	flags             uintptr
}

func defaultOptions() mountOptions {
	return mountOptions{
		engine: "auto", setting: codec.Default(),
		memory: volume.DefaultMemory, gpuMemory: gpu.DefaultMemory, io: fs.IOAuto, allowOther: os.Geteuid() == 0,
	}
}

func (o *mountOptions) readOnly() bool { return o.flags&syscall.MS_RDONLY != 0 }

var valueOptions = map[string]func(o *mountOptions, value string) error{
	"engine": func(o *mountOptions, value string) error { return choose(&o.engine, value, "auto", "gpu", "cpu") },
	"io": func(o *mountOptions, value string) error {
		return choose(&o.io, value, fs.IOAuto, fs.IOCached, fs.IODirect)
	},
	"device": func(o *mountOptions, value string) error { return parseNumber(&o.device, value) },
	"level":  settingOption("level"), "codec": settingOption("codec"), "filter": settingOption("filter"),
	"block_size": func(o *mountOptions, value string) error {
		return cmp.Or(parseSize(&o.blockSize, value, 0), blockstore.CheckBlockSize(o.blockSize))
	},
	"memory":     func(o *mountOptions, value string) error { return parseSize(&o.memory, value, volume.MinMemory) },
	"gpu_memory": func(o *mountOptions, value string) error { return parseSize(&o.gpuMemory, value, 32<<20) },
}

func settingOption(key string) func(*mountOptions, string) error {
	return func(o *mountOptions, value string) error { return policy.Apply(&o.setting, key, value) }
}

// mountFlags each have a word that sets them, and one that clears them.
var mountFlags = map[uintptr][2]string{
	syscall.MS_RDONLY: {"ro", "rw"}, syscall.MS_NOSUID: {"nosuid", "suid"},
	syscall.MS_NODEV: {"nodev", "dev"}, syscall.MS_NOEXEC: {"noexec", "exec"},
}

// Words that are for mount(8) itself, or that ask for what gpufs does anyway or leaves undone: it keeps no access times.
var ignoredOptions = []string{
	"", "defaults", "auto", "noauto", "nofail", "_netdev", "user", "users", "nouser", "owner", "group", "comment",
	"async", "default_permissions", "atime", "noatime", "diratime", "nodiratime", "relatime", "norelatime",
	"lazytime", "nolazytime",
}

// parseOptions takes comma-separated lists. A later option wins over an earlier one.
func parseOptions(lists []string) (mountOptions, error) {
	o := defaultOptions()
	for option := range strings.SplitSeq(strings.Join(lists, ","), ",") {
		if err := o.apply(strings.TrimSpace(option)); err != nil {
			return o, usageError{err}
		}
	}
	return o, nil
}

func (o *mountOptions) apply(option string) error {
	key, value, _ := strings.Cut(option, "=")
	if set := valueOptions[key]; set != nil {
		if err := set(o, strings.ToLower(value)); err != nil {
			return fmt.Errorf("option %s: %w", option, err)
		}
		return nil
	}
	for flag, words := range mountFlags {
		switch option {
		case words[0]:
			o.flags |= flag
			return nil
		case words[1]:
			o.flags &^= flag
			return nil
		}
	}
	if option == "allow_other" {
		o.allowOther = true
	} else if !slices.Contains(ignoredOptions, key) && !strings.HasPrefix(strings.ToLower(key), "x-") {
		return fmt.Errorf("unknown option %q; use %s=, ro or allow_other, as gpufs mount --help explains",
			option, strings.Join(slices.Sorted(maps.Keys(valueOptions)), "=, "))
	}
	return nil
}

func choose[T ~string](to *T, value string, choices ...T) error {
	if !slices.Contains(choices, T(value)) {
		return fmt.Errorf("use one of %s", strings.Trim(fmt.Sprint(choices), "[]"))
	}
	*to = T(value)
	return nil
}

func parseNumber(to *int, value string) error {
	n, err := strconv.ParseUint(value, 10, 31)
	if err != nil {
		return fmt.Errorf("%q is not a number; use one such as 1", value)
	}
	*to = int(n)
	return nil
}

// parseSize takes lower-case sizes such as 4096, 64k, 1.5g, 1gb and 1gib. All units are powers of 1024.
func parseSize(to *int, value string, least int) error {
	digits := strings.TrimRight(value, "kmgtib")
	suffix := strings.TrimSuffix(strings.TrimSuffix(value[len(digits):], "ib"), "b")
	unit := slices.Index([]string{"", "k", "m", "g", "t"}, suffix)
	number, err := strconv.ParseFloat(digits, 64)
	size := math.Ldexp(number, 10*unit)
	if err != nil || unit < 0 || strings.Trim(digits, "0123456789.") != "" || size > 1<<60 {
		return fmt.Errorf("%q is not a size; use one such as 64K, 512M or 2G", value)
	}
	if *to = int(size); *to < least {
		return fmt.Errorf("that is too little; use %dM or more", least>>20)
	}
	return nil
}
