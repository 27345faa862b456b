package tests

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

type snapshot struct {
	Name string
	Time time.Time
	Own  int64 `json:"own_bytes"`
}

func (m *mount) snapshot(verb, name string) string {
	return gpufs(m.t, "snapshot", verb, m.point, name).ok(m.t)
}

func (m *mount) snapshots() (all []snapshot) {
	require.NoError(m.t, json.Unmarshal([]byte(gpufs(m.t, "snapshot", "list", m.point, "--json").ok(m.t)), &all))
	return all
}

func TestSnapshotIsOneInstantAndCannotChange(t *testing.T) {
	for _, mode := range ioModes {
		m, random := mounted(t, mode), sample.Random.Make(1, 1<<20)
		m.write("big", random)
		m.shell(`mkdir -p d/e; echo old > d/a; ln d/a d/b; ln -s a d/link; setfattr -n user.k -v old d/a; truncate -s 4096 mapped`)
		file := m.open("mapped", os.O_RDWR)
		mapping, err := unix.Mmap(int(file.Fd()), 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
		require.NoError(t, err)
		copy(mapping, "only in the kernel")
		require.NoDirExists(t, m.path(".snapshots/día 1"))
		m.snapshot("create", "día 1")
		want := describeTree(t, m.point)
		copy(mapping, "changed afterwards")
		require.NoError(t, errors.Join(unix.Munmap(mapping), file.Close()))
		m.shell(`rm big; echo new > d/a; setfattr -n user.k -v new d/a; mv d moved; touch later`)

		m.twice(func() {
			require.Equal(t, want, describeTree(t, m.path(".snapshots/día 1")))
			require.Equal(t, "later\nmapped\nmoved\ndía 1\nold", m.shell(`ls -A; ls .snapshots; getfattr --only-values -n user.k .snapshots/*/d/b`))
			require.NotContains(t, m.shell(`find .`), "snapshots")
		})
		for _, change := range []string{
			"echo x >> d/a", "touch d/a", "touch new", "rm big", "chmod 0 big", "mv big ../../", "ln big ../../", "rmdir d/e",
			"setfattr -n user.k -v x big", "truncate -s 0 big", "mkdir ../new", "rmdir ../../.snapshots", "mv ../../later .",
		} {
			require.Contains(t, m.shell(`cd .snapshots/*; (`+change+`) 2>&1 || true`), "Read-only file system", change)
		}
		listed := m.snapshots()
		require.Len(t, listed, 1)
		require.InDelta(t, len(random), listed[0].Own, 1000)
		require.WithinDuration(t, time.Now(), listed[0].Time, 10*time.Minute)

		held := m.open(".snapshots/día 1/big", os.O_RDONLY)
		require.Contains(t, m.snapshot("delete", "día 1"), "frees 1.0 MiB")
		require.NoDirExists(t, m.path(".snapshots/día 1"))
		require.NoError(t, unix.Fadvise(int(held.Fd()), 0, 0, unix.FADV_DONTNEED))
		_, err = held.Read(make([]byte, 1))
		require.ErrorIs(t, err, syscall.ESTALE)
		require.NoError(t, held.Close())
		require.Less(t, m.stats().Stored, int64(1000))
	}
}

func TestRestoreCanBeUndone(t *testing.T) {
	m := mounted(t, "codec=lz4,noexec")
	m.shell(`mkdir d; seq 100000 > d/a; echo gone > d/b`)
	then, pid := describeTree(t, m.point), m.stats().PID
	m.snapshot("create", "then")
	m.shell(`seq 5 > d/a; rm d/b; echo new > c`)
	now := describeTree(t, m.point)

	held := m.open("c", os.O_RDONLY)
	require.Contains(t, gpufs(t, "snapshot", "restore", m.point, "then").stderr, fmt.Sprintf("(pid %d)", os.Getpid()))
	require.NoError(t, held.Close())
	if os.Geteuid() == 0 {
		bind := tempDir(t)
		require.NoError(t, unix.Mount(m.path("d"), bind, "", unix.MS_BIND, ""))
		refused := gpufs(t, "snapshot", "restore", m.point, "then")
		require.NoError(t, unix.Unmount(bind, 0))
		require.Contains(t, refused.stderr, "also mounted at "+bind)
	}
	require.Len(t, m.snapshots(), 1)

	said := m.snapshot("restore", "then")
	require.Equal(t, then, describeTree(t, m.point))
	undo := m.snapshots()[1].Name
	require.Contains(t, said, undo)
	require.Equal(t, pid, m.stats().PID)
	require.Contains(t, m.shell(`findmnt -no OPTIONS .`), "noexec")
	m.write("d/b", []byte("it takes writes"))
	m.snapshot("restore", undo)
	m.twice(func() { require.Equal(t, now, describeTree(t, m.point)) })
}

func TestDeletingEverythingFreesAFullDisk(t *testing.T) {
	m := mountedOnSmallDisk(t, "128m")
	m.shell(`mkdir d; cd d; seq -f 'a-file-with-a-rather-long-name-%g' 5000 | xargs touch`)
	files := fill(t, func(n int) error {
		if n%50 == 0 {
			gpufs(t, "snapshot", "create", m.point, fmt.Sprint(n))
		}
		return os.WriteFile(m.path(fmt.Sprint(n)), sample.Random.Make(uint64(n), 300<<10), 0o644)
	})
	require.Greater(t, files, 350)
	require.Error(t, os.WriteFile(m.store+"/../hog", make([]byte, 128<<20), 0o644))
	require.Contains(t, gpufs(t, "snapshot", "restore", m.point, "0").stderr, "disk is full")
	m.shell(`rm -r *`)
	m.remount()
	m.requireHas(".snapshots/100/7", sample.Random.Make(7, 300<<10))
	for _, s := range m.snapshots() {
		m.snapshot("delete", s.Name)
	}
	require.Zero(t, m.stats().Stored)
	eventually(t, func() bool { return diskUsage(m.store) < 6<<20 })
	require.NoError(t, writeDurably(m.path("new"), sample.Random.Make(1, 110<<20)))
}

func TestRefusedCommandsChangeNothing(t *testing.T) {
	m, other, outside := mounted(t), mounted(t), tempDir(t)
	m.shell(`mkdir -p d/e; echo text > d/a; echo text > b; ln -s nowhere dangling`)
	m.snapshot("create", "s")
	before := describeTree(t, m.point)
	for line, want := range map[string]struct {
		status int
		says   string
	}{
		"snapshot create . s": {1, "already"}, "snapshot create . a/b": {2, "cannot name"}, "snapshot create . ..": {2, "cannot name"},
		"snapshot create . \x1b[0m": {2, "cannot name"}, "snapshot create . " + strings.Repeat("n", 256): {2, "cannot name"},
		"snapshot delete . t": {1, "no snapshot"}, "snapshot restore . t": {1, "no snapshot"}, "snapshot delete .": {2, "arg"},
		"snapshot": {2, "create, delete"}, "snapshot make .": {2, "make"}, "snapshot list " + outside: {1, "not in a gpufs mount"},
		"clone d b": {1, "exists"}, "clone b d/": {1, "exists"}, "clone b dangling": {1, "exists"}, "clone d d/e/f": {1, "into itself"},
		"clone . x": {1, "into itself"}, "clone missing x": {1, "check the path"}, "clone b missing/x": {1, "check the path"},
		"clone b .snapshots/s/x": {1, "in a snapshot"}, "clone b " + other.path("x"): {1, "different mounts"},
		"clone b " + outside + "/x": {1, "not in a gpufs mount"},
		"set d level=9 codec=gzip":  {2, "unknown codec"}, "set d level=9 colour=red": {2, "unknown key"}, "set d level=10": {2, "out of range"},
		"set d colour=": {2, "unknown key"}, "set d level": {2, "level=VALUE"}, "set .snapshots/s/d level=1": {1, "cannot be changed"},
		"set " + outside + " level=1": {1, "not in a gpufs mount"}, "du " + outside: {1, "not in a gpufs mount"},
		"dedup . " + outside: {1, "not in a gpufs mount"}, "recompress . .snapshots/s": {1, "in a snapshot"},
	} {
		command := exec.Command(binary, strings.Fields(line)...)
		command.Dir = m.point
		result := execute(t, command)
		require.Equal(t, want.status, result.status, "%s: %s", line, result.stderr)
		require.Contains(t, result.stderr, want.says, line)
	}
	require.ErrorIs(t, unix.Setxattr(m.path("d"), "user.gpufs.codec", []byte("gzip"), 0), unix.EINVAL)
	require.Equal(t, before, describeTree(t, m.point))
	require.Empty(t, m.shell(`getfattr -d d`))
	require.Len(t, m.snapshots(), 1)

	m.options = append(m.options, "ro")
	m.remount()
	for _, line := range [][]string{{"snapshot", "create"}, {"dedup"}, {"recompress"}} {
		require.Contains(t, gpufs(t, append(line, m.point)...).stderr, "read-only")
	}
	require.Contains(t, gpufs(t, "snapshot", "restore", m.point, "s").stderr, "read-only")
	require.Contains(t, gpufs(t, "snapshot", "delete", m.point, "s").stderr, "read-only")
}
