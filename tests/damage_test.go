package tests

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func flipByte(t *testing.T, path string, choose func(content []byte) int, mask byte) {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	content[choose(content)] ^= mask
	require.NoError(t, os.WriteFile(path, content, 0o600))
}

func TestDamagedBlockIsNamedAndCanBeDeleted(t *testing.T) {
	needFolder(t)
	inEachIOMode(t, func(t *testing.T, m *mount) {
		data := sample.Random.Make(1, 5*blockSize)
		m.write("bad\nname", data)
		m.unmount()
		flipByte(t, filepath.Join(m.store, "segments", "0000000000000001"), func([]byte) int { return 2*blockSize + 99 }, 1)
		m.mount()

		file, got := m.open("bad\nname", os.O_RDONLY), make([]byte, blockSize)
		for block := range 5 {
			_, err := file.ReadAt(got, int64(block*blockSize))
			if block == 2 {
				require.ErrorIs(t, err, syscall.EIO)
			} else {
				require.NoError(t, err)
				require.True(t, bytes.Equal(data[block*blockSize:][:blockSize], got))
			}
		}
		require.NoError(t, file.Close())
		result := gpufs(t, "fsck", m.point)
		require.Equal(t, 1, result.status)
		require.Contains(t, result.stdout, `damaged: bad\nname: bytes 131072-196607`)
		require.Contains(t, gpufs(t, "fsck", m.point, "--json").stdout, `"bad\nname"`)
		require.NoError(t, os.Remove(m.path("bad\nname")))
	})
}

// populate writes files of every kind of sample data, so that the store has both a checkpoint and a journal. It returns
// the content of each file.
func populate(m *mount) map[string][]byte {
	files := map[string][]byte{}
	for i := range 120 {
		name := fmt.Sprintf("dir%d/file%d", i%5, i)
		require.NoError(m.t, os.MkdirAll(filepath.Dir(m.path(name)), 0o755))
		files[name] = sample.Kinds[i%len(sample.Kinds)].Make(uint64(i), i*i*37%40000)
		m.write(name, files[name])
		if i == 60 {
			gpufs(m.t, "compact", m.point).ok(m.t)
		}
	}
	return files
}

func TestRepairRebuildsALostIndex(t *testing.T) {
	needFolder(t)
	m := mounted(t)
	populate(m)
	m.shell(`ln dir0/file0 hard; ln -s x soft; setfattr -n user.a -v b hard`)
	want := describeTree(t, m.point)
	m.unmount()
	require.NoError(t, os.Remove(filepath.Join(m.store, "index.db")))

	result := gpufs(t, "fsck", m.store)
	require.Equal(t, 1, result.status)
	require.Contains(t, result.stderr, "gpufs fsck --repair")
	require.Contains(t, gpufs(t, "fsck", m.store, "--repair").ok(t), "rebuilt the index")
	gpufs(t, "fsck", m.store).ok(t)
	m.mount()
	require.Equal(t, want, describeTree(t, m.point))
	require.Equal(t, "b", m.shell(`getfattr --only-values -n user.a dir0/file0`))
}

// readable returns how many of the files can be read. It requires every listing and read to be correct or to fail with
// EIO.
func readable(m *mount, files map[string][]byte) (count int) {
	listed, complete := 0, true
	_ = filepath.WalkDir(m.point, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			require.ErrorIs(m.t, err, syscall.EIO)
			complete = false
		} else if !entry.IsDir() {
			require.Contains(m.t, files, path[len(m.point)+1:])
			listed++
		}
		return nil
	})
	require.True(m.t, !complete || listed == len(files), "a listing omitted files without an error")
	for name, want := range files {
		got, err := os.ReadFile(m.path(name))
		if err != nil {
			require.ErrorIs(m.t, err, syscall.EIO)
			want = want[:len(got)]
		} else {
			count++
		}
		require.True(m.t, bytes.Equal(want, got), "%s has wrong bytes", name)
	}
	return count
}

func TestFlippedBytesAreNeverWrongAnswers(t *testing.T) {
	needFolder(t)
	m, r := mounted(t, "block_size=4K,engine=cpu,memory=64M"), rand.New(rand.NewPCG(1, 1))
	files := populate(m)
	m.unmount()
	intact := m.store + ".sound"
	require.NoError(t, os.Rename(m.store, intact))
	execute(t, exec.Command("bash", "-c", `cd "$0" && rm -r reserve spare-*`, intact)).ok(t)
	targets := strings.Fields(execute(t, exec.Command("find", intact, "-type", "f", "-size", "+0", "-printf", "%P ")).ok(t))
	// The index gets extra rounds, because its file can be damaged in the most ways.
	targets = append(targets, "index.db", "index.db")

	noticed := 0
	for round := range rounds(40, 1500) {
		require.NoError(t, os.RemoveAll(m.store))
		execute(t, exec.Command("cp", "-a", intact, m.store)).ok(t)
		target := targets[round%len(targets)]
		flipByte(t, filepath.Join(m.store, target), func(content []byte) int {
			at := r.IntN(len(bytes.TrimRight(content, "\x00")))
			if target == "index.db" && r.IntN(3) == 0 {
				at = at/4096*4096 + r.IntN(48)
			}
			t.Log("round", round, "flips byte", at, "of", target)
			return at
		}, byte(1+r.IntN(255)))

		m.mount()
		count := readable(m, files)
		// Writing must not crash either, though it may fail.
		_ = errors.Join(writeDurably(m.path("dir0/new"), []byte("new")), os.Remove(m.path("dir0/new")))
		result := gpufs(t, "unmount", m.point)
		require.NotContains(t, result.stderr, "daemon")

		result = gpufs(t, "fsck", m.store, "--repair")
		if strings.HasPrefix(target, "segments/") {
			require.Equal(t, len(files)-1, count)
			require.Equal(t, 1, strings.Count(result.stdout, "damaged: dir"), result.stdout)
			noticed++
			continue
		}
		noticed += strings.Count(result.ok(t), "repaired:")
		m.mount()
		if err := os.Remove(m.path("dir0/new")); !errors.Is(err, fs.ErrNotExist) {
			require.NoError(t, err)
		}
		require.Equal(t, len(files), readable(m, files))
		m.unmount()
	}
	require.Positive(t, noticed)
}

func TestFailingDiskReachesFsyncAndUnmount(t *testing.T) {
	m, data := mountedOnSmallDisk(t, "64m"), sample.Text.Make(1, 1<<20)
	require.NoError(t, writeDurably(m.path("kept"), data))
	m.remount()
	// A read-only bind mount keeps the daemon from creating segments.
	segments := filepath.Join(m.store, "segments")
	require.NoError(t, syscall.Mount(segments, segments, "", syscall.MS_BIND, ""))
	require.NoError(t, syscall.Mount("", segments, "", syscall.MS_BIND|syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))

	require.ErrorIs(t, writeDurably(m.path("new"), data), syscall.EIO)
	require.NoError(t, syscall.Unmount(segments, 0))
	require.ErrorIs(t, os.Mkdir(m.path("dir"), 0o755), syscall.EROFS)
	kept := m.open("kept", os.O_RDONLY)
	require.ErrorIs(t, errors.Join(kept.Sync(), kept.Close()), syscall.EIO)
	require.Contains(t, gpufs(t, "stats", m.point).ok(t), "READ-ONLY")
	result := gpufs(t, "unmount", m.point)
	require.Equal(t, 1, result.status)
	require.Contains(t, result.stderr, "cannot be stored")
	m.mount()
	m.requireHas("kept", data)
}
