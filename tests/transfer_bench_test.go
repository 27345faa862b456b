package tests

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/sys/parallel"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// BenchmarkTransfer reports the GB/s of stored bytes in direct transfers, beside those of pwrite and pread on the filesystem
// below, where each thread has a file of its own. Writes include fsync, and reads from the disk start with a cold cache.
func BenchmarkTransfer(b *testing.B) {
	needFolder(b)
	for _, medium := range []string{"tmpfs", "disk"} {
		for _, threads := range []int{1, min(max(runtime.NumCPU(), 8), 16)} {
			b.Run(fmt.Sprintf("%s/threads=%d", medium, threads), func(b *testing.B) {
				dir := tempDir(b)
				if medium == "tmpfs" {
					dir = smallDisk(b, "16G")
				}
				benchmarkTransfer(b, dir, threads)
			})
		}
	}
}

func benchmarkTransfer(b *testing.B, dir string, threads int) {
	const requestBytes, count = 32 << 20, 32 << 20 / blockSize
	requests := rounds(64, 256)
	m := unmounted(b)
	m.store = filepath.Join(dir, "store")
	m.start()
	data := sample.BFloat16.Make(1, requestBytes)
	var file *os.File
	clients := make([]*transferClient, threads)
	for i := range clients {
		clients[i] = newTransferClient(b, m.open("describe", os.O_RDONLY|os.O_CREATE), requestBytes)
	}
	clients[0].pack(data, codec.Default())
	stored := int(clients[0].table[count-1].At + clients[0].table[count-1].StoredLength - payloadStart)
	for _, c := range clients[1:] {
		copy(c.memory, clients[0].memory)
	}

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
	nothing := func(int) error { return nil }
	for b.Loop() {
		file = m.open("file", os.O_RDWR|os.O_CREATE|os.O_TRUNC)
		require.NoError(b, file.Truncate(int64(requests)*requestBytes))
		measure("write", func(thread, number int) error {
			return clients[thread].on(file).send(writeOperation, number*count, count)
		}, func(int) error { return file.Sync() })
		dropCachesOf(b, filepath.Join(m.store, "segments"))
		measure("read", func(thread, number int) error {
			return clients[thread].on(file).send(readOperation, number*count, count)
		}, nothing)
		require.NoError(b, errors.Join(file.Close(), os.Remove(file.Name())))

		bare, bareDir := make([]*os.File, threads), filepath.Join(dir, "bare")
		require.NoError(b, os.Mkdir(bareDir, 0o755))
		for i := range bare {
			var err error
			bare[i], err = os.Create(filepath.Join(bareDir, fmt.Sprint(i)))
			require.NoError(b, err)
		}
		measure("pwrite", func(thread, number int) error {
			return errorOf(bare[thread].WriteAt(clients[thread].memory[payloadStart:][:stored], int64(number/threads*stored)))
		}, func(thread int) error { return bare[thread].Sync() })
		dropCachesOf(b, bareDir)
		measure("pread", func(thread, number int) error {
			return errorOf(bare[thread].ReadAt(clients[thread].memory[payloadStart:][:stored], int64(number/threads*stored)))
		}, func(thread int) error { return bare[thread].Close() })
		require.NoError(b, os.RemoveAll(bareDir))
	}
	for name, duration := range took {
		b.ReportMetric(float64(b.N*requests*stored)/float64(duration), name+"-GB/s")
	}
}

func dropCachesOf(b *testing.B, dir string) {
	entries, err := os.ReadDir(dir)
	require.NoError(b, err)
	for _, entry := range entries {
		// The cleaner may remove a file meanwhile.
		if file, err := os.Open(filepath.Join(dir, entry.Name())); err == nil {
			require.NoError(b, errors.Join(unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close()))
		}
	}
}
