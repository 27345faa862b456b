package volume

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// newFolderRig is like a daemon's volume with the default memory, in a folder, and without compression.
func newFolderRig(b *testing.B) *rig {
	folder, err := blockstore.CreateFolder(b.TempDir(), codec.MaxBlockSize)
	require.NoError(b, err)
	memory, err := NewMemory(DefaultMemory)
	require.NoError(b, err)
	b.Cleanup(func() {
		require.NoError(b, folder.Close())
		memory.Free()
	})
	r := newRig(b, nil)
	r.store, r.options.Memory, r.options.Setting.Codec, r.options.manual = StoreIn(folder), memory, codec.None, false
	return r
}

func processTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkKeptMemory shows what the redo log adds to common changes.
func BenchmarkKeptMemory(b *testing.B) {
	data := sample.Random.Make(1, 1<<20)
	changes := map[string]func(v *Volume, f *File, i int64) error{
		"stream 1M":    func(_ *Volume, f *File, i int64) error { return f.WriteAt(data, i%1024<<20) },
		"append 100":   func(_ *Volume, f *File, i int64) error { return f.WriteAt(data[:100], i*100) },
		"overwrite 4K": func(_ *Volume, f *File, i int64) error { return f.WriteAt(data[:4096], i%512*8192) },
		"create": func(v *Volume, _ *File, i int64) error {
			_, err := v.Create(Root, fmt.Sprint("file", i), NewFile{Mode: syscall.S_IFREG})
			return err
		},
	}
	for name, change := range changes {
		for _, isKept := range []bool{false, true} {
			b.Run(fmt.Sprint(name, "/kept=", isKept), func(b *testing.B) {
				r, req := newFolderRig(b), newRequest(0)
				if isKept {
					keep(r)
				}
				var err error
				r.Volume, err = Open(r.store, r.options)
				require.NoError(b, err)
				require.NoError(b, r.withFile("file", func(f *File) (err error) {
					v, f, start := r.WithContext(req), f.WithContext(req), processTime(b)
					b.ReportAllocs()
					for i := int64(0); b.Loop() && err == nil; i++ {
						req.ID += 2
						err = change(v, f, i)
						req.Answered()
					}
					b.ReportMetric(float64(processTime(b)-start)/float64(b.N), "cpu-ns/op")
					return err
				}))
				r.close()
			})
		}
	}
}

// BenchmarkReplay opens a volume that has crashed with much that is uncommitted.
func BenchmarkReplay(b *testing.B) {
	data := sample.Random.Make(1, 1<<20)
	loads := map[string]struct {
		count  int64
		change func(r *rig, f *File, i int64) error
	}{
		"2 GiB":       {2048, func(_ *rig, f *File, i int64) error { return f.WriteAt(data, i<<20) }},
		"appends":     {400_000, func(_ *rig, f *File, i int64) error { return f.WriteAt(data[:100], i*100) }},
		"small files": {4000, func(r *rig, _ *File, i int64) error { return r.write(fmt.Sprint("file", i), 0, data[:60_000]) }},
	}
	for name, load := range loads {
		b.Run(name, func(b *testing.B) {
			r := keep(newFolderRig(b))
			r.options.manual = true
			open := func() {
				var err error
				r.Volume, err = Open(r.store, r.options)
				require.NoError(b, err)
			}
			open()
			require.NoError(b, r.withFile("file", func(f *File) (err error) {
				for i := int64(0); i < load.count && err == nil; i++ {
					err = load.change(r.rig, f, i)
				}
				return err
			}))
			for b.Loop() {
				b.StopTimer()
				require.NoError(b, r.closeLayers())
				b.StartTimer()
				open()
			}
			require.NoError(b, r.private().ReplayFailure())
			require.Zero(b, r.txn.CommitCount())
			b.ReportMetric(float64(r.txn.Redo.Current().Size()), "log-bytes")
		})
	}
}
