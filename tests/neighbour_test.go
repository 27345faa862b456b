package tests

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// crowdOut acts as a neighbour, which is another program on the store's disk. It returns once it has filled the disk,
// and keeps taking any space that is freed until the test ends.
func (m *mount) crowdOut() {
	hog, err := os.Create(filepath.Join(m.store, "../hog"))
	require.NoError(m.t, err)
	chunk := make([]byte, 256<<10)
	for err == nil {
		_, err = hog.Write(chunk)
	}
	require.ErrorIs(m.t, err, syscall.ENOSPC)
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for !stopped.Load() {
			_, _ = hog.Write(chunk) // this usually fails with ENOSPC
		}
	})
	m.t.Cleanup(func() {
		stopped.Store(true)
		running.Wait()
		require.NoError(m.t, errors.Join(hog.Close(), os.Remove(hog.Name())))
	})
}

// mountedOnExt4 keeps the store on a small ext4 disk. Unlike tmpfs, ext4 also needs free blocks for directories.
func mountedOnExt4(t *testing.T, size string) *mount {
	needFolder(t)
	needRoot(t)
	dir, m := tempDir(t), unmounted(t)
	made := execute(t, exec.Command("bash", "-ec", `cd "$0"; truncate -s $1 image; mkfs.ext4 -q -b 4096 -m 0 image; mkdir disk; mount -o loop image disk`, dir, size))
	if made.status != 0 {
		t.Skip("this needs mkfs.ext4 and a loop device: ", made.stderr)
	}
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir+"/disk", unix.MNT_DETACH)) })
	m.store = dir + "/disk/store"
	return m.start()
}

func onEachSmallDisk(t *testing.T, test func(*testing.T, *mount)) {
	t.Run("tmpfs", func(t *testing.T) { test(t, mountedOnSmallDisk(t, "64m")) })
	t.Run("ext4", func(t *testing.T) { test(t, mountedOnExt4(t, "80m")) })
}

func TestAcceptedWritesSurviveANeighbourThatKeepsFillingTheDisk(t *testing.T) {
	onEachSmallDisk(t, func(t *testing.T, m *mount) {
		data, file := sample.Random.Make(1, 32<<20), m.open("file", os.O_WRONLY|os.O_CREATE)
		accepted, err := file.Write(data[:6<<20])
		require.NoError(t, err)
		m.crowdOut()
		for err == nil {
			var n int
			n, err = file.Write(data[accepted:][:blockSize])
			accepted += n
		}
		require.ErrorIs(t, err, syscall.ENOSPC)
		require.NoError(t, errors.Join(file.Sync(), file.Close()))
		m.remount()
		m.requireHas("file", data[:accepted])
	})
}

func TestDeletingWorksBesideANeighbourThatKeepsFillingTheDisk(t *testing.T) {
	onEachSmallDisk(t, func(t *testing.T, m *mount) {
		const files = 1500
		name := func(n int) string { return fmt.Sprintf("%x", sample.Random.Make(uint64(n), 100)) }
		for n := range files {
			m.write(name(n), []byte(name(n)))
		}
		m.remount()
		m.crowdOut()
		for n := range files {
			require.NoError(t, os.Remove(m.path(name(n))), "file %d", n)
			dir := m.open(".", os.O_RDONLY)
			require.NoError(t, errors.Join(dir.Sync(), dir.Close()), "file %d", n)
			if n%400 == 399 {
				m.remount()
			}
		}
		m.run("fsck", m.point).ok(t)
	})
}

func TestAllocatedRangeIsHeldWhileTheDiskFills(t *testing.T) {
	for name, fillDisk := range map[string]func(*mount){
		"by a neighbour": func(m *mount) { m.crowdOut() },
		"by another file": func(m *mount) {
			require.ErrorIs(m.t, os.WriteFile(m.path("other"), sample.Random.Make(2, 64<<20), 0o644), syscall.ENOSPC)
		},
	} {
		t.Run(name, func(t *testing.T) {
			m, data := mountedOnSmallDisk(t, "64m"), sample.Random.Make(1, 20<<20)
			file := m.open("file", os.O_WRONLY|os.O_CREATE)
			require.NoError(t, errors.Join(unix.Fallocate(int(file.Fd()), 0, 0, int64(len(data))), file.Close()))
			fillDisk(m)
			file = m.open("file", os.O_WRONLY)
			_, err := file.Write(data)
			require.NoError(t, errors.Join(err, file.Sync(), file.Close()))
			m.twice(func() { m.requireHas("file", data) })
		})
	}
}

func (m *mount) available() int64 {
	var stat unix.Statfs_t
	require.NoError(m.t, unix.Statfs(m.point, &stat))
	return int64(stat.Bavail) * stat.Frsize
}

func TestFullMountShowsNoFreeSpaceAndSaysSoOnce(t *testing.T) {
	for name, start := range map[string]func(*testing.T) *mount{
		"max_size":     func(t *testing.T) *mount { return mounted(t, "max_size=32M,nosuid,nodev") },
		"disk is full": func(t *testing.T) *mount { return mountedOnSmallDisk(t, "32m") },
	} {
		t.Run(name, func(t *testing.T) {
			m := start(t)
			file := m.open("file", os.O_WRONLY|os.O_CREATE|os.O_APPEND)
			for _, size := range []int{1 << 20, 20000} {
				fill(t, func(n int) error {
					_, err := file.Write(sample.Random.Make(uint64(n), size))
					return err
				})
			}
			var s struct {
				Free int64 `json:"free_bytes"`
				Log  string
			}
			require.NoError(t, json.Unmarshal([]byte(m.run("stats", m.point, "--json").ok(t)), &s))
			require.Zero(t, s.Free)
			require.Zero(t, m.available())
			log, err := os.ReadFile(s.Log)
			require.NoError(t, err)
			require.Equal(t, 1, strings.Count(string(log), "level=WARN"), "%s", log)
			require.Contains(t, string(log), name)

			// After a deletion, the free space that df reports can really be written.
			require.NoError(t, errors.Join(file.Close(), os.Remove(m.path("file"))))
			eventually(t, func() bool { return m.available() > 24<<20 })
			require.NoError(t, writeDurably(m.path("new"), sample.Random.Make(1, int(m.available())*9/10)))
		})
	}
}

// This reports how long df takes to reflect a write and a deletion. It is a benchmark because tests must not assert
// times.
func BenchmarkFreeSpaceFollows(b *testing.B) {
	m, data := mounted(b, "max_size=256M"), sample.Text.Make(1, 64<<20)
	empty := m.available()
	for b.Loop() {
		m.write("file", data)
		start := time.Now()
		eventually(b, func() bool { return m.available() > empty-int64(len(data))/2 })
		b.ReportMetric(time.Since(start).Seconds(), "s-after-write")
		require.NoError(b, os.Remove(m.path("file")))
		start = time.Now()
		eventually(b, func() bool { return m.available() > empty-4<<20 })
		b.ReportMetric(time.Since(start).Seconds(), "s-after-rm")
	}
}

// The neighbour leaves no free space, so the daemon log can use only what it has preallocated.
func TestLogNamesEachLostFileThoughTheDiskIsFull(t *testing.T) {
	m := mountedOnSmallDisk(t, "32m")
	const files, size = 40, 1 << 20
	for n := range files {
		require.NoError(t, errors.Join(os.WriteFile(m.path(fmt.Sprint("file", n)), nil, 0o644), os.Truncate(m.path(fmt.Sprint("file", n)), size)))
	}
	log := m.stats().Log
	m.crowdOut()
	for n := range files {
		file := m.open(fmt.Sprint("file", n), os.O_RDWR)
		pages, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_WRITE, unix.MAP_SHARED)
		require.NoError(t, err)
		copy(pages, sample.Random.Make(1, size))
		require.NoError(t, unix.Munmap(pages))
		require.ErrorIs(t, file.Close(), syscall.ENOSPC)
	}
	lines, err := os.ReadFile(log)
	require.NoError(t, err)
	for n := range files {
		name := fmt.Sprint("file", n)
		logged := name
		if allEncrypted {
			logged = "[hidden]"
		}
		require.Contains(t, string(lines), fmt.Sprintf("file=%s inode=%d ", logged, m.stat(name).Ino))
	}
	m.shell(`rm file*`)
}
