package volume

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func newTarget(t tester, disk *memdisk.Disk) *rig {
	target := newRig(t, disk)
	target.store.Superblock.ID[1]++
	// The model enables features in the source.
	target.store.Superblock.Features = blockstore.Features(features.All())
	if disk != nil {
		require.NoError(t, disk.WriteFeatures(blockstore.Features(features.All())))
	}
	return target
}

// copyFrom copies a volume that is open and has been synced.
func (r *rig) copyFrom(writer *rig, verify bool) (CopyReport, error) {
	source := readerOn(r.t, writer)
	defer source.kill()
	r.store.Reserved, _ = r.disk.Reserve(0)
	return CopyWith(source.Volume, r.store, r.options, CopyOptions{Verify: verify})
}

// inspect lends the store, read-only.
func (r *rig) inspect(use func()) {
	r.options.ReadOnly = true
	r.open()
	use()
	r.kill()
	r.options.ReadOnly = false
}

func (r *rig) stateNow() (state string) {
	r.inspect(func() {
		var err error
		state, err = stateOf(r.Volume)
		require.NoError(r.t, err)
	})
	return state
}

// spoil damages a closed store in one way, and reports whether only reading its blocks can tell.
func (r *rig) spoil(random *rand.Rand) (hidden bool) {
	var blocks []index.Block
	r.inspect(func() {
		require.NoError(r.t, r.txn.Index.Blocks(0, index.LastPossibleBlock, func(_ index.BlockID, b index.Block) error {
			blocks = append(blocks, b)
			return nil
		}))
	})
	if len(blocks) == 0 {
		return false
	}
	b := blocks[random.IntN(len(blocks))]
	segment := blockstore.Name{Kind: blockstore.Segment, Number: b.Segment}
	switch random.IntN(5) {
	case 0:
		r.flip(segment.Kind, segment.Number, int(b.Offset))
		return true
	case 1:
		require.NoError(r.t, r.disk.Remove(segment))
	case 2:
		r.disk.Edit(segment, func(data []byte) []byte { return data[:b.Offset] })
	case 3:
		require.NoError(r.t, os.Truncate(r.store.IndexPath, 0))
	default:
		journals := r.numbers(blockstore.Journal)
		r.flip(blockstore.Journal, journals[len(journals)-1], 8)
	}
	return false
}

// The target is cut off, crowded out or damaged around each copy. A copy that fails must leave it as the copy before did,
// and one that succeeds must leave it whole.
func TestCopiesAgreeWithTheModel(t *testing.T) {
	eachSeed(t, 8, 300, func(t *testing.T, r *rand.Rand) {
		disks := []func(int64) *memdisk.Disk{memdisk.New, memdisk.NewWriteOnce}
		w, target := newWorkload(newRig(t, disks[r.IntN(2)](64<<20)), r.IntN), newTarget(t, disks[r.IntN(2)](64<<20))
		for _, side := range []*rig{w.rig, target} {
			if r.IntN(2) == 0 {
				side.withOwnKeys()
			}
		}
		w.open()
		copied := w.state()
		for round := range 8 {
			w.run(r.IntN(60))
			require.NoError(t, w.Sync())
			left, crowded := r.IntN(12), round > 0 && r.IntN(3) == 0 && !target.disk.WriteOnce()
			target.disk.Before(func(memdisk.Op, blockstore.Name, func() memdisk.Image) error {
				left--
				return refusal(left < 0 && !crowded, errKilled)
			})
			target.disk.SetNeighbour(crowded)
			_, err := target.copyFrom(w.rig, false)
			require.True(t, err == nil || errors.Is(err, errKilled) || crowded && strings.Contains(err.Error(), "disk is full"), "%v", err)
			target.disk.Before(nil)
			target.disk.SetNeighbour(false)
			state := target.stateNow()
			require.True(t, state == w.state() || err != nil && state == copied, state)

			_, err = target.copyFrom(w.rig, false)
			require.NoError(t, err)
			if r.IntN(2) == 0 {
				_, err = target.copyFrom(w.rig, target.spoil(r))
				require.NoError(t, err)
			}
			copied = w.state()
			require.Equal(t, copied, target.stateNow())
			target.inspect(target.requireClean)
		}

		// The copy takes over from the original.
		w.releaseAll()
		w.rig = target
		target.open()
		w.run(150)
		w.requireSameTree()
		w.requireClean()
	})
}

// A power cut at any moment of a copy leaves the target as it was or as the source is, and the next copy finishes the job.
func TestPowerCutDuringACopy(t *testing.T) {
	eachSeed(t, 3, 100, func(t *testing.T, r *rand.Rand) {
		w, target := newWorkload(newRig(t, memdisk.New(64<<20)), r.IntN), newTarget(t, memdisk.New(64<<20))
		w.open()
		w.run(120)
		require.NoError(t, w.Sync())
		_, err := target.copyFrom(w.rig, false)
		require.NoError(t, err)
		allowed := []string{w.state()}
		w.run(80)
		require.NoError(t, w.Sync())
		allowed = append(allowed, w.state())

		var mu sync.Mutex
		var moments []moment
		// With a neighbour that comes after the first write, the copy goes into the reserve's own files.
		if r.IntN(3) > 0 {
			target.disk.After(func(blockstore.Name) { target.disk.SetNeighbour(true) })
		}
		target.disk.Before(func(op memdisk.Op, name blockstore.Name, image func() memdisk.Image) error {
			mu.Lock()
			defer mu.Unlock()
			content, _ := os.ReadFile(target.store.IndexPath)
			moments = append(moments, moment{op: fmt.Sprint(op, " ", name), image: image(), indexFiles: [2][]byte{content}})
			return nil
		})
		if _, err := target.copyFrom(w.rig, false); err != nil {
			require.ErrorContains(t, err, "disk is full")
		}

		after := newTarget(t, nil)
		for _, m := range moments {
			after.disk = m.image.AfterPowerCut(r)
			after.store.Disk = after.disk
			require.NoError(t, os.WriteFile(after.store.IndexPath, m.indexFiles[0], 0o600))
			require.Contains(t, allowed, after.stateNow(), "before %s", m.op)
			_, err := after.copyFrom(w.rig, true)
			require.NoError(t, err, "before %s", m.op)
			require.Equal(t, allowed[1], after.stateNow())
			after.inspect(after.requireClean)
		}
	})
}

func TestCopyKeepsAGoodBlockThatTheSourceHasLost(t *testing.T) {
	source, target, data := openRig(t), newTarget(t, memdisk.New(64<<20)), sample.Text.Make(1, 3*testBlock)
	source.put("file", data)
	_, err := target.copyFrom(source, false)
	require.NoError(t, err)
	require.NoError(t, source.SetXattr(Root, policy.XattrPrefix+"codec", []byte("zstd"), XattrOptions{}))
	_, err = source.Recompress([]Ino{Root}, nil)
	require.NoError(t, errors.Join(err, source.Compact()))
	damaged := slices.Max(source.numbers(blockstore.Segment))
	source.flip(blockstore.Segment, damaged, 9)

	for range 2 {
		report, err := target.copyFrom(source, false)
		require.NoError(t, err)
		require.Equal(t, [2]int64{1, 1}, [2]int64{report.DamagedBlocks, report.KeptBlocks})
		// A writable mount of the copy is no change of its own.
		target.open()
		target.requireHas("file", data)
		require.NoError(t, target.resume())
		target.requireClean()
		target.close()
	}
	source.flip(blockstore.Segment, damaged, 9)
	report, err := target.copyFrom(source, true)
	require.NoError(t, err)
	require.Equal(t, [3]int64{1, 0, 3}, [3]int64{report.Blocks, report.DamagedBlocks, report.VerifiedBlocks})
	target.inspect(target.requireClean)
}

// failingOpens is a disk whose segments cannot be opened.
type failingOpens struct {
	blockstore.Disk
	err error
}

func (d failingOpens) Open(name blockstore.Name) (blockstore.File, error) {
	if name.Kind == blockstore.Segment {
		return nil, d.err
	}
	return d.Disk.Open(name)
}

func TestCopyTakesOnlyProvenDamageForDamage(t *testing.T) {
	writer, target := openRig(t), newTarget(t, memdisk.New(64<<20))
	writer.put("file", sample.Text.Make(1, testBlock))
	source := newObjectRig(t, writer.disk)
	source.store.Disk, source.options.ReadOnly = failingOpens{writer.disk, syscall.EMFILE}, true
	source.open()
	_, err := Copy(source.Volume, target.store, target.options, nil)
	require.ErrorIs(t, err, syscall.EMFILE)
}

// The heap is measured while the last commit is flushed, which is when all of its records would be in memory.
func TestCopyHoldsABoundedNumberOfRecords(t *testing.T) {
	source, target := newRig(t, memdisk.New(256<<20)), newTarget(t, memdisk.New(256<<20))
	source.open()
	const attributes, size = 1200, 60 << 10
	for i := range attributes {
		require.NoError(t, source.SetXattr(Root, fmt.Sprint("user.", i), bytes.Repeat([]byte{1}, size), XattrOptions{}))
	}
	require.NoError(t, source.Settle())
	source.close()
	source.options.ReadOnly = true
	source.open()

	before, peak := liveHeap(), int64(0)
	target.disk.Before(func(op memdisk.Op, name blockstore.Name, _ func() memdisk.Image) error {
		if op == memdisk.Sync && name.Kind == blockstore.Journal {
			peak = max(peak, liveHeap()-before)
		}
		return nil
	})
	_, err := Copy(source.Volume, target.store, target.options, nil)
	require.NoError(t, err)
	require.Less(t, peak, int64(attributes*size/3))
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestCopyRefusesASourceThatHasGoneBackAndOn(t *testing.T) {
	for name, change := range map[string]func(r *rig, content string){
		"a new file":  func(r *rig, content string) { require.NoError(t, r.write(content, 0, nil)) },
		"a new block": func(r *rig, content string) { r.put("file", []byte(content)) },
	} {
		t.Run(name, func(t *testing.T) {
			source, target := openRig(t), newTarget(t, memdisk.New(64<<20))
			source.put("file", []byte("first"))
			source.remount()
			change(source, "precious")
			require.NoError(t, source.Sync())
			_, err := target.copyFrom(source, false)
			require.NoError(t, err)
			want := target.stateNow()

			source.kill()
			source.removeNewest(blockstore.Journal)
			source.open()
			for range 20 {
				require.NoError(t, source.commit(nil))
			}
			for range 2 {
				_, err = target.copyFrom(source, false)
				require.ErrorIs(t, err, ErrNotItsCopy)
				change(source, "different")
				require.NoError(t, source.Sync())
			}
			require.Equal(t, want, target.stateNow())
		})
	}
}

func TestCopyVerifiesATargetOnAFullDisk(t *testing.T) {
	source, target := openRig(t), newTarget(t, memdisk.New(64<<20))
	source.put("file", sample.Random.Make(1, 3*testBlock))
	_, err := target.copyFrom(source, false)
	require.NoError(t, err)
	target.disk.SetNeighbour(true)
	report, err := target.copyFrom(source, true)
	require.NoError(t, err)
	require.EqualValues(t, 3, report.VerifiedBlocks)
}
