package volume

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// request is the context of one request. A change looks it up when it has done everything but publish its record.
type request struct {
	context.Context
	kept.Request
	beforeRecord func()
}

func newRequest(id uint64) *request {
	return &request{Context: background, Request: kept.Request{ID: id}}
}

func (r *request) Value(key any) any {
	if key != (kept.RequestKey{}) {
		return nil
	}
	if r.beforeRecord != nil {
		r.beforeRecord()
	}
	return &r.Request
}

func (r keptRig) applied(id uint64) bool {
	_, applied := r.memory.Applied(&kept.Request{ID: id})
	return applied
}

func TestRequestIsAppliedOnceWhereverTheDaemonDies(t *testing.T) {
	newBytes := sample.Random.Make(2, 2*testBlock)
	onFile := func(use func(*File) error) func(context.Context, keptRig) error {
		return func(ctx context.Context, r keptRig) error {
			return r.withFile("open", func(f *File) error { return use(f.WithContext(ctx)) })
		}
	}
	calls := map[string]func(context.Context, keptRig) error{
		"create": func(ctx context.Context, r keptRig) error {
			_, err := r.WithContext(ctx).Create(Root, "new", NewFile{Mode: syscall.S_IFDIR})
			return err
		},
		"link": func(ctx context.Context, r keptRig) error {
			_, err := r.WithContext(ctx).Link(Ino(r.inoOf("open")), Root, "new")
			return err
		},
		"remove": func(ctx context.Context, r keptRig) error { return r.WithContext(ctx).Remove(Root, "open", false) },
		"exchange": func(ctx context.Context, r keptRig) error {
			return r.WithContext(ctx).Rename(Root, "open", Root, "old", RenameOptions{Exchange: true})
		},
		"replace": func(ctx context.Context, r keptRig) error {
			return r.WithContext(ctx).Rename(Root, "old", Root, "open", RenameOptions{})
		},
		"xattr": func(ctx context.Context, r keptRig) error {
			return r.WithContext(ctx).SetXattr(Root, "user.a", []byte("b"), XattrOptions{MustBeNew: true})
		},
		"truncate": func(ctx context.Context, r keptRig) error {
			_, err := r.WithContext(ctx).SetAttr(Ino(r.inoOf("open")), AttrChange{Size: new(int64(50))})
			return err
		},
		"write in place":        onFile(func(f *File) error { return f.WriteAt(newBytes[:200], 20) }),
		"write over both edges": onFile(func(f *File) error { return f.WriteAt(newBytes, 20) }),
		"erase in place":        onFile(func(f *File) error { return f.Erase(10, 30, false) }),
		"allocate":              onFile(func(f *File) error { return f.Allocate(0, 9*testBlock, true) }),
	}
	for name, call := range calls {
		t.Run(name, func(t *testing.T) {
			r := openKeptRig(t)
			r.put("old", sample.Text.Make(1, 3*testBlock))
			// Closing a file submits its last block. The others stay open.
			for number := int64(3); number >= 0; number-- {
				require.NoError(t, r.write("open", number*testBlock, sample.Random.Make(uint64(number), 100)))
			}
			before, err := stateOf(r.Volume)
			require.NoError(t, err)

			const id = 42
			var unpublished remains
			req := newRequest(id)
			req.beforeRecord = func() { unpublished = r.remains() }
			require.NoError(t, call(req, r))
			after, err := stateOf(r.Volume)
			require.NoError(t, err)
			require.NotEqual(t, before, after)
			published := r.remains()
			require.NoError(t, r.Sync())
			committed := r.remains()

			r.become(unpublished)
			r.open()
			require.False(t, r.applied(id))
			r.requireState(before)
			for _, left := range []remains{published, committed} {
				r.become(left)
				r.open()
				r.crash()
				r.remount()
				r.requireState(after)
				again := kept.Request{ID: id}
				ino, applied := r.memory.Applied(&again)
				require.True(t, applied)
				require.NotZero(t, ino)
				again.Answered()
				require.False(t, r.applied(id))
			}
		})
	}
}

func TestCopyAndRefusedRequestGetNoReceipt(t *testing.T) {
	r := openKeptRig(t)
	r.put("source", sample.Text.Make(1, 3*testBlock))
	require.NoError(t, r.withFile("source", func(source *File) error {
		return r.withFile("copy", func(f *File) error {
			_, err := f.WithContext(newRequest(2)).CopyFrom(source, 1, 0, 3*testBlock)
			return err
		})
	}))
	require.Equal(t, errNoAttribute, r.WithContext(newRequest(4)).RemoveXattr(Ino(r.inoOf("copy")), "user.missing"))
	r.crash()
	require.False(t, r.applied(2))
	require.False(t, r.applied(4))
}

// withUncommittedData leaves a committed file, and another whose blocks are in segments, in buffers that are submitted, and in one that is open.
func withUncommittedData(t *testing.T) (r keptRig, committed, uncommitted []byte) {
	r = openKeptRig(t)
	committed, uncommitted = sample.Text.Make(1, testBlock), sample.Random.Make(2, 6<<20+2*testBlock+100)
	r.put("committed", committed)
	require.NoError(t, r.write("uncommitted", 0, uncommitted[:6<<20]))
	r.files.Close() // waits for the batches
	require.NoError(t, r.write("uncommitted", 6<<20, uncommitted[6<<20:]))
	require.Greater(t, len(r.numbers(blockstore.Segment)), 2)
	return r, committed, uncommitted
}

func TestReplayAdoptsPayloadsAndWritesNothing(t *testing.T) {
	r, _, data := withUncommittedData(t)
	for range 3 {
		segments := r.numbers(blockstore.Segment)
		r.become(r.remains())
		r.open()
		r.files.Close()
		require.Subset(t, r.numbers(blockstore.Segment), segments)
		require.Zero(t, r.txn.CommitCount())
		require.NoError(t, r.cleaner.RemoveEmptySegments(background))
		r.requireHas("uncommitted", data)
	}
	require.NoError(t, r.Sync())
	r.cutPower(rand.New(rand.NewPCG(1, 1)))
	r.requireHas("uncommitted", data)
	r.requireClean()
}

func TestFailedReplayIsLoudAndLeavesTheLastCommit(t *testing.T) {
	openWithoutMemory := func(r keptRig, use func(other *rig)) {
		other := newRig(r.t, r.disk)
		other.store = r.store
		other.open()
		use(other)
		other.kill()
	}
	faults := map[string]func(keptRig){
		"log of those changes is damaged": func(r keptRig) {
			left := r.remains()
			for _, part := range left.memory[kept.Redo] {
				part[len(bytes.TrimRight(part, "\x00"))-1]++
			}
			r.become(left)
		},
		"damaged in memory": func(r keptRig) { require.NoError(r.t, r.memory.Clear(kept.Buffers, 0)) },
		"missing or cut short": func(r keptRig) {
			require.NoError(r.t, r.disk.Remove(blockstore.Name{Kind: blockstore.Segment, Number: 2}))
		},
		"cannot be read from its segment": func(r keptRig) { r.flip(blockstore.Segment, 2, -1) },
		"changed from elsewhere": func(r keptRig) {
			openWithoutMemory(r, func(other *rig) { other.put("other", []byte("x")) })
		},
		"opened again with ro": func(r keptRig) { r.options.ReadOnly = true },
		"another value of memory=": func(r keptRig) {
			larger, err := NewMemory(2 * MinMemory)
			require.NoError(r.t, err)
			require.NoError(r.t, larger.private().Keep(r.memory))
			r.options.Memory = larger
			r.t.Cleanup(func() {
				r.kill()
				larger.Free()
			})
		},
	}
	for reason, fault := range faults {
		t.Run(reason, func(t *testing.T) {
			r, committed, _ := withUncommittedData(t)
			lost, err := r.WithContext(newRequest(2)).Create(Root, "lost", NewFile{Mode: syscall.S_IFREG})
			require.NoError(t, err)
			r.become(r.remains())
			fault(r)
			r.open()
			for range 2 {
				require.ErrorContains(t, r.private().ReplayFailure(), reason)
				require.Equal(t, r.private().ReplayFailure(), r.Sync())
				require.Equal(t, errReadOnly, r.write("committed", 0, []byte("x")))
				r.requireHas("committed", committed)
				_, err := r.Lookup(Root, "uncommitted")
				require.Equal(t, errNoEntry, err)
				require.False(t, r.applied(2))
				r.crash()
			}

			r.options.ReadOnly = false
			r.remount()
			require.NoError(t, r.private().ReplayFailure())
			r.put("next", committed)
			require.Greater(t, Ino(r.inoOf("next")), lost.Ino)
			r.requireClean()
		})
	}
}

func TestMemoryOfAnotherStoreIsRefused(t *testing.T) {
	r, _, _ := withUncommittedData(t)
	left := r.remains()
	left.disk, left.indexFile = memdisk.New(64<<20).Image(), nil
	r.become(left)
	r.store.Superblock.ID[0]++
	r.open()
	require.ErrorContains(t, r.private().ReplayFailure(), "another store")
}

// The daemon dies just before its commit enters the journal, and another writer then takes that commit's number.
func TestAnotherWritersCommitIsNotTakenForOurs(t *testing.T) {
	for _, fences := range []bool{false, true} {
		r := keep(newObjectRig(t, memdisk.NewWriteOnce(64<<20)))
		r.open()
		require.NoError(t, r.write("file", 0, []byte("x")))
		all := r.remainsDuring(func() bool { return true }, func() { require.NoError(t, r.Sync()) })
		r.become(all[slices.IndexFunc(all, func(left remains) bool { return left.before == "write journal" })])

		other := newObjectRig(t, r.disk)
		other.store.TookOver = fences
		other.open()
		if !fences {
			other.put("other", []byte("y"))
		}
		other.kill()
		r.open()
		require.ErrorContains(t, r.private().ReplayFailure(), "changed from elsewhere")
	}
}

func TestFailedVolumeIsNotReplayed(t *testing.T) {
	r, _, _ := withUncommittedData(t)
	r.disk.Before(func(memdisk.Op, blockstore.Name, func() memdisk.Image) error { return syscall.EIO })
	require.ErrorIs(t, r.Sync(), syscall.EIO)
	r.crash()
	require.ErrorContains(t, r.private().ReplayFailure(), syscall.EIO.Error())
}

func TestNoChangedByteOfTheLogGoesUnnoticed(t *testing.T) {
	r := openKeptRig(t)
	r.put("a", []byte("committed"))
	require.NoError(t, r.write("b", 10, []byte("not committed")))
	want, err := stateOf(r.Volume)
	require.NoError(t, err)
	left, refused := r.remains(), 0
	for _, part := range left.memory[kept.Redo] {
		for at := range len(bytes.TrimRight(part, "\x00")) {
			if part[at] == 0 && at > 128 || !thoroughTests && at%3 > 0 {
				continue
			}
			part[at] ^= 1
			r.become(left)
			part[at] ^= 1
			r.open()
			if r.private().ReplayFailure() != nil {
				refused++
				continue
			}
			r.requireState(want)
		}
	}
	require.Greater(t, refused, 50)
}

func TestReplayRebuildsADamagedIndex(t *testing.T) {
	r := openKeptRig(t)
	for i := range 2000 {
		require.NoError(t, r.write(fmt.Sprint("file", i), 0, nil))
	}
	_, err := r.Create(Root, "link", NewFile{Mode: syscall.S_IFLNK, Target: "a target to find"})
	require.NoError(t, err)
	for i := range 2000 {
		require.NoError(t, r.write(fmt.Sprint("later", i), 0, nil))
	}
	require.NoError(t, r.Settle())
	require.NoError(t, r.Rename(Root, "link", Root, "moved", RenameOptions{}))
	r.become(r.remains())
	content, err := os.ReadFile(r.store.IndexPath)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(r.store.IndexPath, bytes.ReplaceAll(content, []byte("a target"), []byte("A target")), 0o600))
	r.open()
	require.NoError(t, r.private().ReplayFailure())
	require.Error(t, r.txn.Recovery.IndexProblem)
	r.inoOf("moved")
}

func TestReplayedFilesArePendingAndOrphansAreFreed(t *testing.T) {
	r := openKeptRig(t)
	require.NoError(t, r.SetXattr(Root, "user.gpufs.dedup", []byte("auto"), XattrOptions{}))
	require.NoError(t, r.write("file", 0, []byte("x")))
	var left remains
	require.NoError(t, r.withFile("orphan", func(f *File) error {
		require.NoError(t, f.WriteAt([]byte("x"), 0))
		require.NoError(t, r.Remove(Root, "orphan", false))
		left = r.remains()
		return nil
	}))
	r.become(left)
	r.open()
	r.remount()
	require.True(t, r.files.Pending().Has(r.inoOf("file")))
	require.EqualValues(t, 2, r.txn.State().Inodes)
}

func TestLogIsBoundedAndReused(t *testing.T) {
	r := openKeptRig(t)
	require.NoError(t, r.withFile("file", func(f *File) error {
		for i := range 250_000 {
			require.NoError(t, f.WriteAt([]byte{byte(i)}, 0))
		}
		return nil
	}))
	require.Greater(t, r.txn.CommitCount(), int64(3))
	var stat syscall.Stat_t
	require.NoError(t, syscall.Fstat(int(r.memory.File(kept.Redo).Fd()), &stat))
	require.Less(t, stat.Blocks*512, int64(21<<20))
	r.crash()
	r.requireHas("file", []byte{(250_000 - 1) % 256})
}

// Writeback has used a part of the reserve when the daemon dies, and another program takes all space that becomes free.
func TestReplayedChangesFitOnAFullDisk(t *testing.T) {
	r, successor := openKeptRig(t), keep(newRig(t, memdisk.New(0)))
	data := sample.Random.Make(1, 3<<20)
	require.NoError(t, r.write("file", 0, data))
	r.txn.Claims.FitReserve()
	r.disk.SetNeighbour(true)
	for _, left := range r.remainsDuring(func() bool { return true }, func() { require.NoError(t, r.Sync()) }) {
		for range 3 {
			successor.become(left)
			again := successor.remainsDuring(func() bool { return true }, func() {
				successor.open()
				require.NoError(t, successor.Sync(), left.before)
			})
			successor.requireHas("file", data)
			require.NoError(t, successor.Remove(Root, "file", false))
			require.NoError(t, successor.Sync())
			left = again[len(again)/2]
		}
	}
}

// A job or a command can still have a file in hand when it is deleted, and change it in the next epoch.
func TestChangeToAFileThatTheLastCommitDeletedIsReplayed(t *testing.T) {
	r := openKeptRig(t)
	r.put("deleted", []byte("x"))
	ino := Ino(r.inoOf("deleted"))
	require.NoError(t, r.Remove(Root, "deleted", false))
	r.disk.Before(func(op memdisk.Op, name blockstore.Name, _ func() memdisk.Image) error {
		if name.Kind != blockstore.Journal || op != memdisk.Write {
			return nil
		}
		_, err := r.SetAttr(ino, AttrChange{Mode: new(uint32(0o600))})
		return err
	})
	require.NoError(t, r.Sync())
	r.disk.Before(nil)
	require.False(t, r.txn.IsIdle())
	require.NoError(t, r.write("later", 0, []byte("y")))
	r.crash()
	require.NoError(t, r.private().ReplayFailure())
	r.requireHas("later", []byte("y"))
	r.requireClean()
}

func TestSegmentsOfAFailedReplayAreNotTakenForLostCommits(t *testing.T) {
	r := keep(newObjectRig(t, memdisk.NewWriteOnce(64<<20)))
	r.open()
	require.NoError(t, r.write("file", 0, sample.Random.Make(1, 12<<20+100)))
	r.files.Close()
	require.NotEmpty(t, r.numbers(blockstore.Segment))
	r.txn.Redo.Spoil(syscall.EIO)
	r.store.TookOver = true
	r.crash()
	require.Error(t, r.private().ReplayFailure())
	r.store.TookOver = false
	r.remount()
	require.Empty(t, r.txn.Recovery.SetAside)
	r.requireClean()
}

// The open files of a mount learn of a loss only when a daemon adopts the mount, which can fail.
func TestALossIsKeptUntilTheMountIsAdopted(t *testing.T) {
	r, _, _ := withUncommittedData(t)
	kernelHas := func(uint64) bool { return true }
	r.private().Mount().Begin(kernelHas)
	r.txn.Redo.Spoil(syscall.EIO)
	r.crash()
	r.remount()
	require.Error(t, r.private().ReplayFailure())
	r.private().Mount().Begin(kernelHas)
	r.remount()
	require.NoError(t, r.private().ReplayFailure())
}
