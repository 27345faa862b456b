package supervisor

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// The kernel's OOM killer sends a plain SIGKILL, so an exit status cannot tell it from a person. But Linux counts each victim
// before it sends the signal. A daemon is taken to be one if it got SIGKILL, and the count has risen since its start. The victim
// may have been a neighbour, but a mount is given up only if that coincidence repeats with several short-lived daemons.

var rootDirectory = os.DirFS("/")

// countOOMKills returns the number of the OOM killer's victims in the smallest group of processes that has this one and a count.
// Daemons are in the same cgroup as their supervisor. It returns zero if Linux does not tell.
func countOOMKills(root fs.FS) uint64 {
	for _, name := range oomCountFiles(root) {
		text, _ := fs.ReadFile(root, name) // A file that cannot be read has no count.
		for line := range strings.Lines(string(text)) {
			if number, ok := strings.CutPrefix(line, "oom_kill "); ok {
				count, _ := strconv.ParseUint(strings.TrimSpace(number), 10, 64)
				return count
			}
		}
	}
	return 0
}

// oomCountFiles lists the files of this process's memory cgroup, of its ancestors, and of the whole machine. An ancestor serves if
// the cgroup has no memory controller, or if a container sees only its own part of the hierarchy.
func oomCountFiles(root fs.FS) (names []string) {
	cgroups, _ := fs.ReadFile(root, "proc/self/cgroup") // Without it, the machine's count is left.
	for line := range strings.Lines(string(cgroups)) {
		_, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		hierarchy, file := "sys/fs/cgroup", "memory.events"
		if slices.Contains(strings.Split(controllers, ","), "memory") {
			hierarchy, file = "sys/fs/cgroup/memory", "memory.oom_control"
		} else if controllers != "" {
			continue
		}
		for group = path.Clean("/" + group); group != "/"; group = path.Dir(group) {
			names = append(names, path.Join(hierarchy, group, file))
		}
		names = append(names, path.Join(hierarchy, file))
	}
	return append(names, "proc/vmstat")
}
