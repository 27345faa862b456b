// Package mounttable finds gpufs mounts, and unmounts them, without asking anything of their daemons.
package mounttable

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const fsType = "fuse.gpufs"

// Mount is a gpufs mount that this process can see.
type Mount struct {
	Point, Source string
	Device        uint64
	Owner         int
}

func fromInfo(info *mountinfo.Info) Mount {
	m := Mount{Point: info.Mountpoint, Source: info.Source, Device: unix.Mkdev(uint32(info.Major), uint32(info.Minor))}
	for option := range strings.SplitSeq(info.VFSOptions, ",") {
		if number, ok := strings.CutPrefix(option, "user_id="); ok {
			m.Owner, _ = strconv.Atoi(number) // the kernel wrote it
		}
	}
	return m
}

// All lists the mounts.
func All() ([]Mount, error) {
	infos, err := mountinfo.GetMounts(mountinfo.FSTypeFilter(fsType))
	mounts := make([]Mount, len(infos))
	for i, info := range infos {
		mounts[i] = fromInfo(info)
	}
	return mounts, err
}

// Resolve makes a path absolute and follows its links, as far as it exists and answers.
func Resolve(path string) (string, error) {
	if !filepath.IsAbs(path) {
		// Not filepath.Abs, which would apply ".." before links are followed.
		directory, err := unix.Getwd()
		if err != nil {
			return "", fmt.Errorf("the current directory is gone: %w; give an absolute path", err)
		}
		path = directory + "/" + path
	}
	return resolve(path, 40), nil
}

func resolve(path string, linksLeft int) string {
	resolved := "/"
	for name := range strings.SplitSeq(path, "/") {
		next := filepath.Join(resolved, name)
		if target, err := os.Readlink(next); err == nil && linksLeft > 0 {
			if !filepath.IsAbs(target) {
				target = resolved + "/" + target
			}
			next = resolve(target, linksLeft/2)
		}
		resolved = next
	}
	return resolved
}

// Within reports whether a resolved path is the directory, or under it.
func Within(path, directory string) bool {
	return path == directory || strings.HasPrefix(path, strings.TrimSuffix(directory, "/")+"/")
}

// Holding returns the gpufs mount that a resolved path lies in, if it does.
func Holding(path string) (m Mount, found bool, err error) {
	infos, err := mountinfo.GetMounts(func(info *mountinfo.Info) (skip, stop bool) {
		return !Within(path, info.Mountpoint), false
	})
	var top *mountinfo.Info
	for _, info := range infos {
		if top == nil || len(info.Mountpoint) >= len(top.Mountpoint) {
			top = info
		}
	}
	if top == nil || top.FSType != fsType {
		return Mount{}, false, err
	}
	return fromInfo(top), true, err
}

// At returns the gpufs mount at a resolved path, if there is one and nothing covers it.
func At(path string) (Mount, bool, error) {
	m, found, err := Holding(path)
	return m, found && m.Point == path, err
}

// IsStale reports whether the mount's daemon is dead. Unlike stat, statfs is never answered from a cache.
func (m Mount) IsStale() bool {
	err := unix.Statfs(m.Point, new(unix.Statfs_t))
	return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
}

// Unmount fails if the mount is in use, and names the processes that use it.
func (m Mount) Unmount() error {
	err := m.unmount(0, "-u")
	if err == nil || !errors.Is(err, unix.EBUSY) && !strings.Contains(err.Error(), "busy") {
		return err
	}
	if users := m.users(); len(users) > 0 {
		return fmt.Errorf("%s is busy, in use by %s; end them or move them out of it first", m.Point, strings.Join(users, ", "))
	}
	return fmt.Errorf("%s is busy; unmount what is mounted inside it, or end other users' processes there", m.Point)
}

// Detach takes the mount out of sight even if it is in use.
func (m Mount) Detach() error { return m.unmount(unix.MNT_DETACH, "-uz") }

// Abort is Detach, and for root also cuts the daemon off: the calls that wait for it fail.
func (m Mount) Abort() error { return m.unmount(unix.MNT_FORCE|unix.MNT_DETACH, "-uz") }

func (m Mount) unmount(flags int, helperFlags string) error {
	if os.Geteuid() == 0 {
		if err := unix.Unmount(m.Point, flags|unix.UMOUNT_NOFOLLOW); err != nil {
			return fmt.Errorf("cannot unmount %s: %w", m.Point, err)
		}
		m.forgetHelper()
		return nil
	}
	helper := exec.Command("fusermount3", helperFlags, "--", m.Point)
	helper.Env = append(os.Environ(), "LC_ALL=C")
	if output, err := helper.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot unmount %s: %s (%w)", m.Point, bytes.TrimSpace(output), err)
	}
	return nil
}

// Elsewhere returns a place that would keep the filesystem in use if it were unmounted here: a bind mount, or a mount
// namespace that does not follow this one. It returns "" if it can see none.
func (m Mount) Elsewhere() string {
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is sound
	seen := map[string]bool{}
	for i, process := range append([]string{"/proc/self"}, processes...) {
		namespace, err := os.Readlink(process + "/ns/mnt")
		if err != nil || seen[namespace] {
			continue
		}
		seen[namespace] = true
		// A process that is gone has nothing to show.
		table, _ := os.ReadFile(process + "/mountinfo")
		infos, _ := mountinfo.GetMountsFromReader(bytes.NewReader(table), mountinfo.FSTypeFilter(fsType))
		for _, info := range infos {
			follows := i == 0 || strings.Contains(info.Optional, "shared:") || strings.Contains(info.Optional, "master:")
			if fromInfo(info).Device != m.Device || info.Mountpoint == m.Point && follows {
				continue
			} else if i == 0 {
				return info.Mountpoint
			}
			return fmt.Sprintf("%s for pid %s", info.Mountpoint, filepath.Base(process))
		}
	}
	return ""
}

// users lists the processes, of those that can be seen, that have a file or directory of the mount open or mapped.
func (m Mount) users() []string {
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is sound
	var users []string
	for _, process := range processes {
		links, _ := filepath.Glob(process + "/fd/*")
		holds := slices.ContainsFunc(append(links, process+"/cwd", process+"/root"), func(link string) bool {
			target, err := os.Readlink(link)
			return err == nil && Within(target, m.Point)
		})
		// A process that is gone, or not ours, has nothing to show.
		maps, _ := os.ReadFile(process + "/maps")
		if holds || bytes.Contains(maps, []byte(" "+m.Point+"/")) {
			name, _ := os.ReadFile(process + "/comm")
			users = append(users, fmt.Sprintf("%s (pid %s)", bytes.TrimSpace(name), filepath.Base(process)))
		}
	}
	return users
}
