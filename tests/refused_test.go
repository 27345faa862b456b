package tests

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func TestMappedWritesThatDoNotFitAreReported(t *testing.T) {
	const size = 96 << 20
	m := mountedOnSmallDisk(t, "64m")
	log := m.stats().Log
	require.NoError(t, os.Mkdir(m.path("dir"), 0o755))
	file := m.open("dir/mapped", os.O_RDWR|os.O_CREATE)
	synced, closed, reader := m.open("dir/mapped", os.O_RDWR), m.open("dir/mapped", os.O_WRONLY), m.open("dir/mapped", os.O_RDONLY)
	require.NoError(t, file.Truncate(size))
	memory := mapFile(t, file, size, unix.MAP_SHARED)
	copy(memory, sample.Random.Make(1, size))

	require.ErrorIs(t, unix.Msync(memory, unix.MS_SYNC), syscall.ENOSPC)
	require.NoError(t, unix.Munmap(memory))
	require.ErrorIs(t, synced.Sync(), syscall.ENOSPC)
	for _, writer := range []*os.File{file, closed} {
		require.ErrorIs(t, writer.Close(), syscall.ENOSPC)
	}
	require.NoError(t, reader.Close())
	_ = synced.Close() // its Sync has already reported the error, so Close need not

	logged, err := os.ReadFile(log)
	require.NoError(t, err)
	require.Equal(t, !allEncrypted, strings.Contains(string(logged), "dir/mapped"))
	result := m.run("unmount", m.point)
	require.Equal(t, 1, result.status)
	require.Contains(t, result.stderr, "dir/mapped")
	m.run("fsck", m.store).ok(t)
}

func TestCloseReportsMappedWritesAfterMunmap(t *testing.T) {
	const size = 24 << 20
	m := mounted(t, "max_size=16M")
	file := m.open("mapped", os.O_RDWR|os.O_CREATE)
	require.NoError(t, file.Truncate(size))
	memory := mapFile(t, file, size, unix.MAP_SHARED)
	copy(memory, sample.Random.Make(1, size))
	require.NoError(t, unix.Munmap(memory))
	require.ErrorIs(t, file.Close(), syscall.ENOSPC)
	// Once the incomplete file is gone, the unmount has nothing to report.
	require.NoError(t, os.Remove(m.path("mapped")))
}

// contentOf reads through the open file, so it sees the kernel's page cache if the file uses it.
func contentOf(t *testing.T, file *os.File) []byte {
	content, err := io.ReadAll(io.NewSectionReader(file, 0, 1<<40))
	require.NoError(t, err)
	return content
}

func TestRefusedWriteLeavesTheOldBytes(t *testing.T) {
	inEachIOMode(t, func(t *testing.T, m *mount) {
		old, refused := sample.Random.Make(1, 3<<20+100), sample.Random.Make(2, 2<<20)
		m.write("file", old)
		m.write("ballast", sample.Random.Make(3, 14<<20))
		m.options = append(m.options, "max_size=16M")
		m.remount()
		fill(t, func(n int) error { return writeDurably(m.path(fmt.Sprint(n)), refused[:blockSize]) })
		file := m.open("file", os.O_RDWR)

		// The first write goes to a page that is not cached, which the kernel keeps locked during the request.
		writes := [][2]int{{5000, 10}, {5000, 10}, {0, 4096}, {100, 300000}, {1 << 20, 2 << 20}, {len(old) - 50, 9000}, {len(old), 9000}}
		for _, write := range writes {
			_, err := file.WriteAt(refused[:write[1]], int64(write[0]))
			require.ErrorIs(t, err, syscall.ENOSPC)
			require.True(t, bytes.Equal(old, contentOf(t, file)), "after %v", write)
		}
		mapped := mapFile(t, file, len(old), unix.MAP_SHARED)
		require.True(t, bytes.Equal(old, mapped))
		_, err := file.WriteAt(refused[:10000], 7)
		require.ErrorIs(t, err, syscall.ENOSPC)
		require.True(t, bytes.Equal(old, mapped))
		require.NoError(t, errors.Join(unix.Munmap(mapped), file.Close()))
	})
}

func TestWriteThatFailsHalfwayKeepsJustWhatItReports(t *testing.T) {
	const size = 12 << 20
	fresh := sample.Random.Make(1, size)
	writers := map[string]func(m *mount, file *os.File) (int, error){
		"pwrite": func(_ *mount, file *os.File) (int, error) { return unix.Pwrite(int(file.Fd()), fresh[:size-7], 7) },
		// Offsets that differ within a block keep the copy from sharing blocks.
		"copy_file_range": func(m *mount, file *os.File) (int, error) {
			source := m.open("source", os.O_RDONLY)
			defer func() { _ = source.Close() }()
			return unix.CopyFileRange(int(source.Fd()), new(int64(0)), int(file.Fd()), new(int64(7)), size-7, 0)
		},
	}
	for name, write := range writers {
		for _, mode := range ioModes {
			t.Run(name+"/"+mode, func(t *testing.T) {
				m := mounted(t, mode, "max_size=24M")
				m.write("source", fresh)
				file := m.open("file", os.O_RDWR|os.O_CREATE)
				require.NoError(t, file.Truncate(size))
				want := contentOf(t, file)
				written, err := write(m, file)
				require.NoError(t, err)
				require.Less(t, written, size-7)
				copy(want[7:], fresh[:written])
				require.True(t, bytes.Equal(want, contentOf(t, file)))
				require.NoError(t, file.Close())
			})
		}
	}
}

func TestWriteThatMeetsDamageLeavesTheOldBytes(t *testing.T) {
	needFolder(t)
	m, old := mounted(t), sample.Random.Make(1, blockSize)
	require.NoError(t, writeDurably(m.path("file"), old))
	file := m.open("file", os.O_RDWR)
	require.Equal(t, old, contentOf(t, file))
	require.NoError(t, file.Close())
	m.unmount()
	segments, err := filepath.Glob(filepath.Join(m.store, "segments", "*"))
	require.NoError(t, err)
	for _, segment := range segments {
		require.NoError(t, os.Truncate(segment, 100))
	}
	m.mount()

	// The kernel need not read anything to write a whole page, but the volume must read the rest of the block.
	file = m.open("file", os.O_RDWR)
	_, err = file.WriteAt(make([]byte, 4096), 0)
	require.ErrorIs(t, err, syscall.EIO)
	_, err = file.ReadAt(make([]byte, 4096), 0)
	require.ErrorIs(t, err, syscall.EIO)
	require.NoError(t, errors.Join(file.Close(), os.Remove(m.path("file"))))
}

func TestZeroedRangeIsHeldIfThereIsRoom(t *testing.T) {
	m, data := mountedOnSmallDisk(t, "32m"), sample.Random.Make(1, 8<<20)
	file := m.open("file", os.O_WRONLY|os.O_CREATE)
	require.NoError(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_ZERO_RANGE, 1<<30, 1<<30))
	require.NoError(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_ZERO_RANGE, 0, int64(len(data))))
	fill(t, func(n int) error { return os.WriteFile(m.path(fmt.Sprint(n)), data[:256<<10], 0o644) })
	_, err := file.Write(data)
	require.NoError(t, errors.Join(err, file.Sync(), file.Close()))
}
