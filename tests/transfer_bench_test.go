package tests

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/sys/hostmem"
	"github.com/gpufs/gpufs/internal/sys/parallel"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// BenchmarkTransfer reports the GB/s of stored bytes in direct transfers, beside those of pwrite and pread on the filesystem
// below. There each thread has a file of its own, and on the disk it uses direct I/O from huge pages, which is the fastest way.
// Writes include fsync. Reads follow a new mount, and on the disk they start with a cold cache.
func BenchmarkTransfer(b *testing.B) {
	needFolder(b)
	for _, medium := range []string{"tmpfs", "disk"} {
		for _, threads := range []int{1, min(max(runtime.NumCPU(), 8), 16)} {
			b.Run(fmt.Sprintf("%s/threads=%d", medium, threads), func(b *testing.B) {
				if medium == "tmpfs" {
					benchmarkTransfer(b, smallDisk(b, "16G"), threads, 0)
				} else {
					benchmarkTransfer(b, tempDir(b), threads, unix.O_DIRECT)
				}
			})
		}
	}
}

func benchmarkTransfer(b *testing.B, dir string, threads, bareFlags int) {
	const requestBytes, count = 32 << 20, 32 << 20 / blockSize
	requests := rounds(64, 256)
	m := unmounted(b)
	m.store = filepath.Join(dir, "store")
	m.start()
	file := m.open("describe", os.O_RDONLY|os.O_CREATE)
	clients := make([]*transferClient, threads)
	for i := range clients {
		clients[i] = newTransferClient(b, file, requestBytes)
	}
	require.NoError(b, file.Close())
	clients[0].pack(sample.BFloat16.Make(1, requestBytes), codec.Default())
	last := clients[0].table[count-1]
	stored := int(last.At+last.StoredLength-payloadStart) &^ (os.Getpagesize() - 1)
	request := slices.Clone(clients[0].memory)
	bareBuffers, err := hostmem.Map(threads * requestBytes)
	require.NoError(b, err)
	defer hostmem.Unmap(bareBuffers)

	took := map[string]time.Duration{}
	measure := func(name string, request func(thread, number int) error, finish func(thread int) error) {
		took[name] += timed(func() {
			require.NoError(b, parallel.Wait(threads, threads, func(thread int) (err error) {
				for number := thread; number < requests && err == nil; number += threads {
					err = request(thread, number)
				}
				return errors.Join(err, finish(thread))
			}))
		})
	}
	for b.Loop() {
		for i, c := range clients {
			copy(c.memory, request)
			copy(bareBuffers[i*requestBytes:], request[payloadStart:])
		}
		file = m.open("file", os.O_RDWR|os.O_CREATE)
		require.NoError(b, file.Truncate(int64(requests)*requestBytes))
		measure("write", func(thread, number int) error {
			return clients[thread].on(file).send(writeOperation, number*count, count)
		}, func(int) error { return file.Sync() })
		require.NoError(b, file.Close())

		m.unmount()
		dropCachesOf(b, m.store)
		m.mount()
		file = m.open("file", os.O_RDONLY)
		measure("read", func(thread, number int) error {
			return clients[thread].on(file).send(readOperation, number*count, count)
		}, func(int) error { return nil })
		require.NoError(b, file.Close())
		m.unmount()
		require.NoError(b, os.RemoveAll(m.store))
		unix.Sync()

		bare, bareDir := make([]*os.File, threads), filepath.Join(dir, "bare")
		require.NoError(b, os.Mkdir(bareDir, 0o755))
		for i := range bare {
			bare[i], err = os.OpenFile(filepath.Join(bareDir, fmt.Sprint(i)), os.O_RDWR|os.O_CREATE|bareFlags, 0o644)
			require.NoError(b, err)
		}
		measure("pwrite", func(thread, number int) error {
			return errorOf(bare[thread].WriteAt(bareBuffers[thread*requestBytes:][:stored], int64(number/threads*stored)))
		}, func(thread int) error { return bare[thread].Sync() })
		measure("pread", func(thread, number int) error {
			return errorOf(bare[thread].ReadAt(bareBuffers[thread*requestBytes:][:stored], int64(number/threads*stored)))
		}, func(thread int) error { return bare[thread].Close() })
		require.NoError(b, os.RemoveAll(bareDir))
		unix.Sync()
		m.mount()
	}
	for name, duration := range took {
		b.ReportMetric(float64(b.N*requests*stored)/float64(duration), name+"-GB/s")
	}
}

// dropCachesOf removes the files below a folder from the page cache.
func dropCachesOf(b *testing.B, dir string) {
	require.NoError(b, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		return errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close())
	}))
}
