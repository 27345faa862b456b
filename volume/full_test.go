package volume

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// crowd starts a neighbour that takes all free space for good, and keeps the index file from growing.
func (r *rig) crowd() {
	r.store.indexRoom = new(index.Room(func() (int64, bool) { return 0, true }))
	r.txn.Index.LimitGrowth(*r.store.indexRoom)
	r.disk.SetNeighbour(true)
}

func TestAcceptedWritesFitThoughANeighbourTakesAllThatIsFreed(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, 4<<20)
	require.NoError(t, r.write("file", 0, data))
	r.crowd()
	for size := len(data); ; size += testBlock {
		if err := r.write("file", int64(size), data[:testBlock]); err != nil {
			require.Equal(t, errNoSpace, err)
			break
		}
		data = append(data, data[:testBlock]...)
	}
	require.NoError(t, r.Sync())
	r.remount()
	r.requireHas("file", data)
}

// The journal of these deletions is several times as large as the reserve.
func TestDeletingNeverRunsOutOfRoom(t *testing.T) {
	for _, snapshot := range []bool{false, true} {
		t.Run(fmt.Sprint("snapshot ", snapshot), func(t *testing.T) {
			const files = 3000
			r := openRig(t)
			name := func(n int) string { return fmt.Sprintf("%x", sample.Random.Make(uint64(n), 120)) }
			for n := range files {
				require.NoError(t, r.write(name(n), 0, []byte(name(n))))
			}
			if snapshot {
				_, err := r.CreateSnapshot("all")
				require.NoError(t, err)
			}
			require.NoError(t, r.Settle())
			r.crowd()
			for n := range files {
				require.NoError(t, errors.Join(r.Remove(Root, name(n*7%files), false), r.Sync()), "file %d", n)
				if n%300 == 0 {
					r.remount()
				}
			}
			if snapshot {
				_, err := r.DeleteSnapshot("all", nil)
				require.NoError(t, err)
			}
			r.remount()
			r.requireClean()
			require.EqualValues(t, 1, r.txn.State().Inodes)
		})
	}
}

func TestTruncatingGoesOnBesideANeighbour(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, 400*testBlock)
	r.put("file", data)
	require.NoError(t, r.Settle())
	r.crowd()
	attr, err := r.Lookup(Root, "file")
	require.NoError(t, err)
	for size := len(data) - 1; size > len(data)-1500; size-- {
		_, err := r.SetAttr(attr.Ino, AttrChange{Size: new(int64(size))})
		require.NoError(t, errors.Join(err, r.Sync()), "at %d", size)
	}
	r.requireHas("file", data[:len(data)-1499])
}

func TestAllocatedRangeCanBeWrittenOnAFullDisk(t *testing.T) {
	const size = 2 << 20
	r, data := openRig(t), sample.Random.Make(1, size)
	for _, name := range []string{"a", "b"} {
		require.NoError(t, r.withFile(name, func(f *File) error { return f.Allocate(0, size, name == "a") }))
	}
	require.NoError(t, r.Settle())
	r.crowd()
	require.Equal(t, errNoSpace, r.write("a", size, data))
	for at := 0; at < size; at += 1000 {
		for _, name := range []string{"a", "b"} {
			require.NoError(t, r.write(name, int64(at), data[at:min(at+1000, size)]), "%s at %d", name, at)
		}
		if at%3000 == 0 {
			require.NoError(t, r.Sync())
		}
	}
	require.Zero(t, r.files.AllocatedBytes())
	r.remount()
	r.requireHas("a", data)
	r.requireHas("b", data)
}

func TestAllocationEndsWithItsFileAndRefusesOnlyWhatCannotFit(t *testing.T) {
	r := openRig(t)
	free := func() int64 {
		require.NoError(t, r.Settle())
		usage, err := r.Usage()
		require.NoError(t, err)
		return usage.FreeBytes
	}
	allocate := func(name string, size int64) error {
		return r.withFile(name, func(f *File) error { return f.Allocate(0, size, true) })
	}
	before := free()
	require.NoError(t, errors.Join(allocate("a", 40<<20), allocate("a", 40<<20)))
	require.Less(t, free(), before-40<<20)
	// The room is there, though the first file holds it.
	require.NoError(t, allocate("b", 40<<20))
	require.Equal(t, errNoSpace, allocate("c", 70<<20))
	require.Equal(t, errNoSpace, allocate("c", MaxFileSize))
	require.NoError(t, r.Remove(Root, "a", false))
	require.InDelta(t, before, free(), 64<<10)
}

func TestFullDiskMountsWithoutItsIndex(t *testing.T) {
	r, data := newRig(t, memdisk.New(64<<20)), sample.Text.Make(1, 9000)
	dir := t.TempDir()
	if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"); err != nil {
		t.Skip("this needs root")
	}
	t.Cleanup(func() { require.NoError(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	r.store.IndexPath = dir + "/index.db"
	r.open()
	r.put("kept", data)
	r.put("deleted", data)
	r.close()
	require.NoError(t, os.Remove(r.store.IndexPath))
	require.ErrorIs(t, os.WriteFile(dir+"/hog", make([]byte, 2<<20), 0o600), syscall.ENOSPC)

	r.open()
	require.NoError(t, errors.Join(r.Remove(Root, "deleted", false), r.Settle(), r.checkpoint()))
	require.NoFileExists(t, r.store.IndexPath)
	require.NoError(t, errors.Join(os.Remove(dir+"/hog"), r.Settle()))
	r.remount()
	require.True(t, r.txn.Recovery.UsedIndexFile)
	r.requireHas("kept", data)
	r.requireClean()
}

// The model's files are too small to use the reserve up. Here cleaning, accepted writes and held ranges compete for it.
func TestLargeWritesAndCleaningShareTheReserve(t *testing.T) {
	const block = 64 << 10
	eachSeed(t, 3, 300, func(t *testing.T, random *rand.Rand) {
		r, pool := newRig(t, memdisk.New(128<<20)), sample.Random.Make(1, 4<<20)
		r.store.Superblock.BlockSize = block
		if random.IntN(2) == 0 {
			require.NoError(t, r.store.Limit(24<<20, func() int64 { return 0 }))
		}
		r.open()
		files, crowded := map[string][]byte{}, false
		for range 400 {
			name := fmt.Sprint(random.IntN(100))
			_, exists := files[name]
			switch choice := random.IntN(40); {
			case choice < 28 && !exists:
				data := pool[random.IntN(block):][:1+random.IntN([]int{2 * block, 1 << 20}[random.IntN(2)])]
				if err := r.write(name, 0, data); !errors.Is(err, errNoSpace) {
					require.NoError(t, err)
					files[name] = data
				}
			case choice < 28:
				require.NoError(t, r.Remove(Root, name, false))
				delete(files, name)
			case choice < 34:
				if err := r.maintain([]txn.Effort{txn.Routine, txn.DiskFull}[random.IntN(2)]); !blockstore.IsFull(err) {
					require.NoError(t, err)
				}
			case choice < 36:
				require.NoError(t, r.Settle())
			case choice < 39:
				crowded = !crowded
				r.disk.SetNeighbour(crowded)
			default:
				r.remount()
			}
		}
		r.remount()
		for name, data := range files {
			r.requireHas(name, data)
		}
		r.requireClean()
	})
}

func TestRecoveryOnAFullDiskKeepsTheReserve(t *testing.T) {
	r := openRig(t)
	for n := range 4000 {
		require.NoError(t, r.write(fmt.Sprintf("%x", sample.Random.Make(uint64(n), 120)), 0, nil))
	}
	require.NoError(t, r.Compact())
	r.close()
	// The mount must write a checkpoint before it knows how large the reserve is to be.
	r.removeNewest(blockstore.Journal)
	r.disk.SetNeighbour(true)
	r.open()
	r.requireClean()
}

func TestJournalInASpareFileIsCountedOnceUnderACap(t *testing.T) {
	r := newRig(t, memdisk.New(64<<20))
	require.NoError(t, r.store.Limit(16<<20, func() int64 { return 0 }))
	r.open()
	free := func() int64 {
		require.NoError(t, r.Compact())
		_, free, err := r.store.Disk.Space()
		require.NoError(t, err)
		return free
	}
	before := free()
	r.disk.SetNeighbour(true)
	for range 2000 {
		require.NoError(t, r.commit(nil))
	}
	r.disk.SetNeighbour(false)
	require.InDelta(t, before, free(), 32<<10)
}

func TestAllocatingInABucketHoldsNothing(t *testing.T) {
	r := newObjectRig(t, memdisk.NewWriteOnce(1<<50))
	r.open()
	require.NoError(t, r.withFile("file", func(f *File) error { return f.Allocate(0, 100<<40, true) }))
	require.Zero(t, r.files.AllocatedBytes())
}

func TestCleanerThatIsRefusedRoomLeavesItToAcceptedWrites(t *testing.T) {
	const block = 64 << 10
	for _, size := range []int{1 << 20, 2 << 20, 3 << 20} {
		r, data := newRig(t, memdisk.New(256<<20)), sample.Random.Make(1, size)
		memory, err := NewMemory(128 << 20)
		require.NoError(t, err)
		r.store.Superblock.BlockSize, r.options.Memory = block, memory
		r.open()
		for n := range 128 {
			require.NoError(t, r.write(fmt.Sprint(n), 0, data[n:][:block]))
		}
		require.NoError(t, r.Sync())
		// Each segment is then just over half dead.
		for n := range 128 {
			if n%32 >= 15 {
				require.NoError(t, r.Remove(Root, fmt.Sprint(n), false))
			}
		}
		require.NoError(t, errors.Join(r.Settle(), r.write("new", 0, data)))
		r.crowd()
		_ = r.maintain(txn.Routine) // it runs out of room
		r.remount()
		r.requireHas("new", data)
		r.close()
		memory.Free()
	}
}

func TestRenamingOverAFileWorksOnAFullDisk(t *testing.T) {
	r := openRig(t)
	r.put("old", []byte("old"))
	r.put("new", []byte("new"))
	require.NoError(t, r.Settle())
	r.crowd()
	require.Equal(t, errNoSpace, r.Rename(Root, "new", Root, "free", RenameOptions{}))
	require.NoError(t, r.Rename(Root, "new", Root, "old", RenameOptions{}))
	r.remount()
	r.requireHas("old", []byte("new"))
}

func TestEachLossIsReportedOnceToEachOpen(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, 1<<20)
	require.NoError(t, r.withFile("file", func(f *File) error {
		for range 2 {
			_, err := r.SetAttr(f.Attr().Ino, AttrChange{Size: new(int64(len(data)))})
			require.NoError(t, errors.Join(err, r.Settle()))
			r.disk.SetNeighbour(true)
			require.Equal(t, errNoSpace, f.WriteBack(data, 0))
			require.Equal(t, errNoSpace, f.Flush())
			require.NoError(t, f.Sync())
			require.ErrorContains(t, r.Loss(), `mapping of "file" are lost`)
			_, err = r.SetAttr(f.Attr().Ino, AttrChange{Size: new(int64(0))})
			require.NoError(t, errors.Join(err, r.Loss()))
			r.disk.SetNeighbour(false)
		}
		return nil
	}))
}

// With a snapshot, deleted attributes move to the history table, so they count towards an early commit.
func TestDeletedAttributesWeighOnTheirCommit(t *testing.T) {
	const attributes = 20
	r, value := openRig(t), make([]byte, vfs.MaxXattrBytes)
	for i := range attributes {
		require.NoError(t, r.SetXattr(Root, fmt.Sprint("user.", i), value, XattrOptions{}))
	}
	r.mustSnapshot("s")
	before := r.Activity().Commits
	for i := range attributes {
		require.NoError(t, r.RemoveXattr(Root, fmt.Sprint("user.", i)))
	}
	require.Greater(t, r.Activity().Commits, before)
}

// A database writes its preallocated log like this, and leaves several dead blocks for each live one.
func TestAllocatedRangeTakesSmallSyncedWritesToItsEnd(t *testing.T) {
	const size, page = 4 << 20, 4 << 10
	eachSeed(t, 4, 60, func(t *testing.T, random *rand.Rand) {
		r, data := newRig(t, memdisk.New(int64(24+random.IntN(300))<<20)), sample.Random.Make(1, size)
		r.store.Superblock.BlockSize = 64 << 10
		r.open()
		r.put("other", data[:400000])
		order, syncEvery := random.Perm(size/page), 1+random.IntN(2)*3
		if random.IntN(2) == 0 {
			slices.Sort(order)
		}
		require.NoError(t, r.withFile("file", func(f *File) error {
			require.NoError(t, errors.Join(f.Allocate(0, size, true), r.Settle()))
			r.crowd()
			for i, n := range order {
				require.NoError(t, f.WriteAt(data[n*page:][:page], int64(n*page)), "write %d", i)
				if i%syncEvery == 0 {
					require.NoError(t, f.Sync())
				}
			}
			return nil
		}))
		r.remount()
		r.requireHas("file", data)
		attr, err := r.Lookup(Root, "other")
		require.NoError(t, err)
		_, err = r.SetAttr(attr.Ino, AttrChange{Size: new(int64(300000))})
		require.NoError(t, err)
	})
}

func TestRefusedChangesHoldNoSpace(t *testing.T) {
	r := openRig(t)
	r.put("file", nil)
	require.NoError(t, r.Settle())
	for i := range 50_000 {
		_, err := r.Create(Root, "file", NewFile{Mode: syscall.S_IFREG})
		require.Equal(t, errExists, err, "call %d", i)
	}
}

func TestALimitOfZeroLeavesNoRoomUntilItIsLifted(t *testing.T) {
	r := newRig(t, memdisk.New(64<<20))
	r.open()
	require.NoError(t, r.store.Limit(0, func() int64 { return 0 }))
	r.remount()
	data := sample.Random.Make(1, 8<<20)
	require.ErrorIs(t, r.write("file", 0, data), errNoSpace)
	require.NoError(t, r.private().SetLimit(math.MaxInt64))
	require.NoError(t, r.write("file", 0, data))
}
