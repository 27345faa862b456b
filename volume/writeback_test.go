package volume

import (
	"math/rand/v2"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// batchCounter counts what it compresses. It can pass for a GPU.
type batchCounter struct {
	codec.CPU
	isGPU           bool
	batches, blocks atomic.Int64
}

func (e *batchCounter) LacksGPU() bool { return !e.isGPU }

func (e *batchCounter) Compress(blocks []codec.Block, setting codec.Setting) error {
	e.batches.Add(1)
	e.blocks.Add(int64(len(blocks)))
	return e.CPU.Compress(blocks, setting)
}

const (
	mappedPage = 4 << 10
	// roomyBudget gives batches of 16 MiB.
	roomyBudget = 512 << 20
)

// openWritebackRig returns a volume with blocks of 64 KiB.
func openWritebackRig(t *testing.T, disk *memdisk.Disk, budget int, engine codec.Engine) *rig {
	memory, err := NewMemory(budget)
	require.NoError(t, err)
	t.Cleanup(memory.Free)
	r := newRig(t, disk)
	r.store.Superblock.BlockSize, r.options.Memory, r.options.Engine = codec.MaxBlockSize, memory, engine
	r.open()
	return r
}

// writeBackPages passes some pages of data to an existing file, as the kernel does for a mapping.
func (r *rig) writeBackPages(name string, data []byte, pages []int) {
	require.NoError(r.t, r.withFile(name, func(f *File) error {
		for _, page := range pages {
			require.NoError(r.t, f.WriteBack(data[page*mappedPage:][:mappedPage], int64(page*mappedPage)))
		}
		return nil
	}))
}

func TestPagesInAnyOrderAreCompressedOnce(t *testing.T) {
	const size = 12 << 20
	for name, old := range map[string][]byte{"sparse": make([]byte, size), "existing": sample.Text.Make(1, size)} {
		t.Run(name, func(t *testing.T) {
			engine, data := &batchCounter{}, sample.Text.Make(2, size)
			r := openWritebackRig(t, memdisk.New(1<<30), roomyBudget, engine)
			r.put("file", old)
			engine.blocks.Store(0)

			r.writeBackPages("file", data, rand.New(rand.NewPCG(1, 1)).Perm(size/mappedPage))
			// Complete blocks need no commit to be stored.
			require.Eventually(t, func() bool { return r.Activity().BufferedBytes < size/2 }, time.Minute, time.Millisecond)
			require.NoError(t, r.Sync())
			require.EqualValues(t, size/codec.MaxBlockSize, engine.blocks.Load())
			r.remount()
			r.requireHas("file", data)
		})
	}
}

func TestWriterThatSkipsPagesNeedsNoCommitForBuffers(t *testing.T) {
	const size = MinMemory
	r, data := openWritebackRig(t, memdisk.New(1<<30), MinMemory, codec.CPU{}), make([]byte, size)
	r.put("file", data)
	var lastPages []int
	for end := codec.MaxBlockSize; end <= size; end += codec.MaxBlockSize {
		copy(data[end-mappedPage:], sample.Text.Make(uint64(end), mappedPage))
		lastPages = append(lastPages, end/mappedPage-1)
	}
	commits := r.Activity().Commits
	r.writeBackPages("file", data, lastPages)
	require.Equal(t, commits, r.Activity().Commits)
	r.remount()
	r.requireHas("file", data)
}

func TestGPUAndBucketGetWholeBatches(t *testing.T) {
	for name, isGPU := range map[string]bool{"GPU": true, "bucket": false} {
		t.Run(name, func(t *testing.T) {
			engine, disk := &batchCounter{isGPU: isGPU}, memdisk.NewWriteOnce(1<<30)
			if isGPU {
				disk = memdisk.New(1 << 30)
			}
			r := openWritebackRig(t, disk, roomyBudget, engine)
			r.put("file", sample.Text.Make(1, 12<<20))
			require.EqualValues(t, 1, engine.batches.Load())
		})
	}
}

func TestBucketUploadsLargeBatchesInHalvesWithoutWaitingForMore(t *testing.T) {
	const batch = roomyBudget / 32
	disk, data := memdisk.NewWriteOnce(1<<30), sample.Random.Make(1, batch)
	r := openWritebackRig(t, disk, roomyBudget, &batchCounter{isGPU: true})
	require.NoError(t, r.write("file", 0, data))
	require.Eventually(t, func() bool { return r.Activity().BufferedBytes == 0 }, time.Minute, time.Millisecond)
	segments, err := disk.List(blockstore.Segment, 0)
	require.NoError(t, err)
	require.Len(t, segments, 2)
	r.remount()
	r.requireHas("file", data)
}

// flushAhead writes a file, and returns once the first flush of a segment has got the given result. It makes no commit.
func flushAhead(t *testing.T, result error) (r *rig, data []byte) {
	r, data = openWritebackRig(t, memdisk.New(1<<30), roomyBudget, codec.CPU{}), sample.Random.Make(1, 9<<20)
	var flushed atomic.Bool
	r.disk.Before(func(op memdisk.Op, name blockstore.Name, _ func() memdisk.Image) error {
		if op == memdisk.Sync && name.Kind == blockstore.Segment && !flushed.Swap(true) {
			return result
		}
		return nil
	})
	commits := r.Activity().Commits
	require.NoError(t, r.write("file", 0, data))
	require.Eventually(t, flushed.Load, time.Minute, time.Millisecond)
	require.Equal(t, commits, r.Activity().Commits)
	return r, data
}

func TestCommitAfterAFlushAheadSurvivesAPowerCut(t *testing.T) {
	r, data := flushAhead(t, nil)
	require.NoError(t, r.Sync())
	// The next operation sees the disk as the commit has left it.
	var image memdisk.Image
	r.disk.Before(func(_ memdisk.Op, _ blockstore.Name, current func() memdisk.Image) error {
		image = current()
		return memdisk.ErrLie
	})
	require.NoError(t, r.disk.SyncNames(blockstore.Segment))
	r.disk.Before(nil)
	for seed := range uint64(3) {
		after := openWritebackRig(t, image.AfterPowerCut(rand.New(rand.NewPCG(seed, 1))), MinMemory, codec.CPU{})
		after.requireHas("file", data)
		after.requireClean()
	}
}

func TestFailedFlushAheadFailsTheCommit(t *testing.T) {
	r, _ := flushAhead(t, syscall.EIO)
	require.ErrorIs(t, r.Sync(), syscall.EIO)
}
