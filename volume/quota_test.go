package volume

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/vfs"
)

const (
	errCrossDevice = Errno(syscall.EXDEV)
	errOverQuota   = Errno(syscall.EDQUOT)
)

func openQuotaRig(t tester) *rig {
	r := newRig(t, memdisk.New(64<<20))
	r.options.quotaStep, r.options.reclaimStep = 2, 2
	r.open()
	require.NoError(t, r.private().EnableFeatures(features.All()))
	return r
}

func bytesLimit(bytes int64) quota.Amount { return quota.Amount{Bytes: bytes, Files: quota.NoLimit} }

// addTo creates a file, or with a negative size a directory.
func (r *rig) addTo(dir Ino, name string, size int) Ino {
	mode := uint32(syscall.S_IFREG)
	if size < 0 {
		mode = syscall.S_IFDIR
	}
	attr, err := r.Create(dir, name, NewFile{Mode: mode})
	require.NoError(r.t, err)
	defer r.Forget(attr.Ino, 1)
	if size > 0 {
		file, err := r.OpenFile(attr.Ino)
		require.NoError(r.t, err)
		defer file.Close()
		require.NoError(r.t, file.WriteAt(ones(size), 0))
	}
	return attr.Ino
}

func (r *rig) usageOf(dir Ino) quota.Amount {
	status, err := r.private().Quota(directoryQuota(dir))
	require.NoError(r.t, err)
	require.False(r.t, status.Counting)
	return status.Used
}

func TestConcurrentWritersFillAQuotaExactly(t *testing.T) {
	r := openQuotaRig(t)
	const blocks = 300
	team := r.addTo(Root, "team", -1)
	require.NoError(t, r.setQuota(directoryQuota(team), bytesLimit(blocks*testBlock)))
	var written atomic.Int64
	var all sync.WaitGroup
	for i := range 4 {
		member := r.addTo(team, fmt.Sprint(i), -1)
		file, err := r.OpenFile(r.addTo(member, "file", 0))
		require.NoError(t, err)
		require.NoError(t, r.setQuota(directoryQuota(member), bytesLimit(blocks*testBlock/2)))
		all.Go(func() {
			defer file.Close()
			for at := int64(0); ; at += testBlock {
				if err := file.WriteAt(ones(testBlock), at); err != nil {
					assert.Equal(t, errOverQuota, err)
					return
				}
				if written.Add(1)%16 == 0 {
					assert.NoError(t, r.Sync())
				}
			}
		})
	}
	all.Wait()
	require.EqualValues(t, blocks, written.Load())
	require.Equal(t, quota.Amount{Bytes: blocks * testBlock, Files: 8}, r.usageOf(team))
	r.requireClean()
}

// Programs that rename within a directory must not notice that it gains or loses a quota.
func TestLabellingBesideRenamesAndWrites(t *testing.T) {
	r := openQuotaRig(t)
	team := r.addTo(Root, "team", -1)
	const dirs, movers = 10, 3
	var places [dirs]Ino
	for i := range places {
		places[i] = r.addTo(team, fmt.Sprint(i), -1)
	}
	var stop atomic.Bool
	var all sync.WaitGroup
	for mover := range movers {
		name := fmt.Sprint("moved", mover)
		file, err := r.OpenFile(r.addTo(r.addTo(places[0], name, -1), "file", 10))
		require.NoError(t, err)
		all.Go(func() {
			defer file.Close()
			for i := 0; !stop.Load(); i += 3 {
				assert.NoError(t, r.Rename(places[i%dirs], name, places[(i+3)%dirs], name, RenameOptions{}))
				assert.NoError(t, file.WriteAt(ones(10), 0))
			}
		})
	}
	defer r.requireClean()
	defer all.Wait()
	defer stop.Store(true)
	for range 10 {
		require.NoError(t, r.setQuota(directoryQuota(team), bytesLimit(1<<20)))
		require.Equal(t, quota.Amount{Bytes: 10 * movers, Files: dirs + 2*movers}, r.usageOf(team))
		require.NoError(t, r.setQuota(directoryQuota(team), quota.Unlimited))
		require.Zero(t, r.usageOf(team))
	}
}

func TestPreallocatedSpaceCountsAndCanBeWritten(t *testing.T) {
	r := openQuotaRig(t)
	const limit = 20 * testBlock
	require.NoError(t, r.setQuota(directoryQuota(Root), bytesLimit(limit)))
	require.NoError(t, r.withFile("file", func(f *File) error {
		require.Equal(t, errOverQuota, f.Allocate(0, limit+1, true))
		require.Equal(t, errOverQuota, f.Allocate(0, MaxFileSize, false))
		require.Zero(t, f.Attr().Size)
		require.NoError(t, f.Allocate(0, limit, true))
		require.NoError(t, f.Allocate(0, limit, true))
		require.EqualValues(t, limit, r.usageOf(Root).Bytes)
		require.Equal(t, errOverQuota, r.write("other", 0, ones(1)))
		require.Equal(t, errOverQuota, f.WriteAt(ones(2), limit-1))
		for at := int64(0); at < limit; at += 1024 {
			require.NoError(t, f.WriteAt(ones(1024), at))
		}
		require.EqualValues(t, limit, r.usageOf(Root).Bytes)

		require.NoError(t, f.Erase(0, limit, false))
		return f.Allocate(0, limit/2, false)
	}))
	require.NoError(t, r.Remove(Root, "file", false))
	require.NoError(t, r.Settle())
	require.Equal(t, quota.Amount{Files: 1}, r.usageOf(Root))
	r.requireClean()
}

func TestZerosAreNotCounted(t *testing.T) {
	r := openQuotaRig(t)
	require.NoError(t, r.setQuota(directoryQuota(Root), bytesLimit(4*testBlock)))
	require.NoError(t, r.write("file", 0, make([]byte, 100*testBlock)))
	for at := int64(0); at < 3*testBlock; at += 1024 {
		require.NoError(t, r.write("pieces", at, make([]byte, 1024)))
	}
	require.NoError(t, r.write("tail", 0, make([]byte, 10)))
	require.NoError(t, r.Sync())
	require.Equal(t, quota.Amount{Files: 3}, r.usageOf(Root))
	r.requireClean()
}

func TestRoomOfADeletedFileCanBeUsedAtOnce(t *testing.T) {
	r := openQuotaRig(t)
	const size = 20 * testBlock
	require.NoError(t, r.setQuota(directoryQuota(Root), bytesLimit(size)))
	r.put("large", ones(size))
	require.NoError(t, r.Remove(Root, "large", false))
	require.EqualValues(t, size, r.usageOf(Root).Bytes, "the file is large enough to be freed in the background")
	r.put("next", ones(size))
	r.requireClean()
}

func TestFilesWithSeveralNamesOrNoneKeepTheCountsRight(t *testing.T) {
	r := openQuotaRig(t)
	team := r.addTo(Root, "team", -1)
	linked := r.addTo(Root, "outside", 100)
	_, err := r.Link(linked, team, "inside")
	require.NoError(t, err)
	unnamed, err := r.CreateUnnamed(team, NewFile{Mode: syscall.S_IFREG})
	require.NoError(t, err)
	require.NoError(t, r.setQuota(directoryQuota(team), bytesLimit(1000)))
	require.NoError(t, r.setQuota(directoryQuota(Root), bytesLimit(1000)))
	require.Equal(t, quota.Amount{Bytes: 100, Files: 1}, r.usageOf(team))

	_, err = r.Link(unnamed.Ino, Root, "named")
	require.Equal(t, errCrossDevice, err)
	_, err = r.Link(unnamed.Ino, team, "named")
	require.NoError(t, err)
	require.Equal(t, quota.Amount{Bytes: 100, Files: 2}, r.usageOf(team))

	// The walk no longer finds the linked file.
	require.NoError(t, r.Remove(team, "inside", false))
	require.NoError(t, r.setQuota(directoryQuota(team), quota.Unlimited))
	require.Zero(t, r.usageOf(team))
	require.Equal(t, quota.Amount{Bytes: 100, Files: 3}, r.usageOf(Root))
	r.requireClean()
}

func TestQuotaOfADeletedDirectoryLastsAsLongAsASnapshotHasIt(t *testing.T) {
	r := openQuotaRig(t)
	inSnapshot := r.addTo(Root, "old", -1)
	_, err := r.CreateSnapshot("s")
	require.NoError(t, err)
	notInSnapshot := r.addTo(Root, "new", -1)
	for name, dir := range map[string]Ino{"old": inSnapshot, "new": notInSnapshot} {
		require.NoError(t, r.setQuota(directoryQuota(dir), bytesLimit(5)))
		require.NoError(t, r.Remove(Root, name, true))
		require.NotContains(t, r.quotasByKey(), directoryQuota(dir))
	}
	require.NoError(t, r.Sync())
	require.NoError(t, r.setQuota(quota.Key{Kind: quota.User, ID: 7}, bytesLimit(5)))
	for dir, want := range map[Ino]quota.Amount{inSnapshot: bytesLimit(5), notInSnapshot: quota.Unlimited} {
		stored, err := r.txn.Index.QuotaLimit(index.QuotaKey{Kind: uint8(quota.Directory), ID: uint64(dir)})
		require.NoError(t, err)
		require.Equal(t, want, quota.Amount(stored))
	}
}

// Changes to inodes on both sides of the count's position must each be counted once.
func TestCountingAnOldStoreBesideChangesAndPowerCuts(t *testing.T) {
	r, random := keep(newRig(t, memdisk.New(64<<20))), rand.New(rand.NewPCG(1, 2))
	r.options.quotaStep = 2
	r.open()
	const files = 20
	for i := range files {
		r.put(fmt.Sprint(i), ones(100))
	}
	require.NoError(t, r.txn.EnableFeatures(background, features.All()))
	total, steps := int64(100*files), 0
	for ; r.files.HasQuotaWork(); steps++ {
		for _, status := range r.quotasByKey() {
			require.True(t, status.Counting)
		}
		require.NoError(t, r.withFile(fmt.Sprint(random.IntN(files)), func(f *File) error { return f.WriteAt(ones(7), f.Attr().Size) }))
		total += 7
		if err := r.files.CountInodes(impatientContext{background, new(1)}); !errors.Is(err, context.Canceled) {
			require.NoError(t, err)
		}
		if steps%4 == 2 {
			r.cutPower(random)
			r.txn.Recovery.IndexProblem = nil
		}
		r.requireClean()
	}
	require.Greater(t, steps, files/2)
	var sum quota.Amount
	for key, status := range r.quotasByKey() {
		if key.Kind == quota.User {
			sum = sum.Plus(status.Used)
		}
	}
	require.Equal(t, quota.Amount{Bytes: total, Files: files + 1}, sum)
}

func TestLabellingIsFinishedInTheBackground(t *testing.T) {
	r := openQuotaRig(t)
	team := r.addTo(Root, "team", -1)
	r.addTo(team, "file", 10)
	require.Error(t, r.files.SetQuota(impatientContext{background, new(0)}, directoryQuota(team), quota.Change{Files: new(int64(1))}))
	require.True(t, r.quotasByKey()[directoryQuota(team)].Counting)
	r.kill()
	r.options.manual = false
	r.open()
	require.Eventually(t, func() bool { return !r.files.HasQuotaWork() }, time.Minute, time.Millisecond)
	require.Equal(t, quota.Amount{Bytes: 10, Files: 1}, r.usageOf(team))
}

func TestALabellingDoesNotChangeABackup(t *testing.T) {
	r, target := openQuotaRig(t), newTarget(t, memdisk.New(64<<20))
	team := r.addTo(Root, "team", -1)
	r.addTo(team, "file", 10)
	require.Error(t, r.files.SetQuota(impatientContext{background, new(0)}, directoryQuota(team), quota.Change{Files: new(int64(1))}))
	for range 2 {
		_, err := target.copyFrom(r, false)
		require.NoError(t, err)
		target.open()
		require.NoError(t, target.resume())
		target.close()
	}
	target.open()
	target.put("own", ones(1))
	require.NoError(t, target.resume())
	require.Equal(t, quota.Amount{Bytes: 10, Files: 1}, target.usageOf(team))
}

func TestLimitsCanBeSetOnAFullDisk(t *testing.T) {
	r := openQuotaRig(t)
	team := r.addTo(Root, "team", -1)
	r.addTo(team, "file", 10)
	require.NoError(t, r.Settle())
	r.disk.SetNeighbour(true)
	var err error
	for i := 0; err == nil; i++ {
		_, err = r.Create(Root, fmt.Sprint(i), NewFile{Mode: syscall.S_IFREG})
	}
	require.Equal(t, errNoSpace, err)
	require.NoError(t, r.setQuota(quota.Key{Kind: quota.User, ID: 7}, bytesLimit(5)))
	if err := r.setQuota(directoryQuota(team), bytesLimit(5)); err != nil {
		require.ErrorIs(t, err, errNoSpace)
		require.ErrorContains(t, err, "the quota is changed")
	}
	r.disk.SetNeighbour(false)
	require.NoError(t, r.resume())
	require.Equal(t, quota.Amount{Bytes: 10, Files: 1}, r.usageOf(team))
	r.requireClean()
}

func TestFollowersAndCopiesHaveTheQuotas(t *testing.T) {
	writer := newObjectRig(t, memdisk.NewWriteOnce(64<<20))
	writer.open()
	team := writer.addTo(Root, "team", -1)
	member := writer.addTo(team, "member", -1)
	writer.addTo(member, "file", 10)
	require.NoError(t, writer.Sync())

	// A target that has the feature counts the files of a source that lacks it.
	target := newTarget(t, memdisk.New(64<<20))
	_, err := target.copyFrom(writer, false)
	require.NoError(t, err)
	target.open()
	require.NoError(t, target.resume())
	require.False(t, target.quotasByKey()[quota.Key{Kind: quota.User}].Counting)
	require.EqualValues(t, 10, target.quotasByKey()[quota.Key{Kind: quota.User}].Used.Bytes)
	target.requireClean()
	target.close()

	follower := readerOn(t, writer)
	require.NoError(t, writer.private().EnableFeatures(features.All()))
	for _, dir := range []Ino{member, team} {
		require.NoError(t, writer.setQuota(directoryQuota(dir), bytesLimit(100)))
		_, err = follower.follower.CatchUp(background)
		require.NoError(t, err)
		require.Equal(t, writer.quotasByKey(), follower.quotasByKey())
	}
	over, err := follower.private().QuotasOver(vfs.Ino(member))
	require.NoError(t, err)
	require.Equal(t, []quota.Status{writer.quotasByKey()[directoryQuota(member)], writer.quotasByKey()[directoryQuota(team)]}, over)
	require.ErrorContains(t, follower.setQuota(directoryQuota(team), quota.Unlimited), "read-only")

	_, err = target.copyFrom(writer, false)
	require.NoError(t, err)
	target.inspect(func() {
		require.Equal(t, writer.quotasByKey(), target.quotasByKey())
		target.requireClean()
	})
}

func TestDirectoryPaths(t *testing.T) {
	r := openQuotaRig(t)
	a := r.addTo(Root, "a", -1)
	b, c, gone := r.addTo(a, "b", -1), r.addTo(a, "c", -1), r.addTo(a, "gone", -1)
	require.NoError(t, r.Remove(a, "gone", true))
	paths, err := r.private().DirectoryPaths([]vfs.Ino{vfs.Root, vfs.Ino(b), vfs.Ino(c), vfs.Ino(gone)})
	require.NoError(t, err)
	require.Equal(t, map[vfs.Ino]string{vfs.Root: ".", vfs.Ino(b): "a/b", vfs.Ino(c): "a/c"}, paths)
}

func TestWrongQuotasAreRefused(t *testing.T) {
	r := openQuotaRig(t)
	require.Equal(t, errNotDirectory, r.setQuota(directoryQuota(r.addTo(Root, "file", 0)), bytesLimit(1)))
	require.Equal(t, errStale, r.setQuota(directoryQuota(999), bytesLimit(1)))
	require.ErrorContains(t, r.setQuota(directoryQuota(SnapshotsDirectory), bytesLimit(1)), ".snapshots")
	require.Equal(t, errInvalid, r.setQuota(directoryQuota(Root), bytesLimit(-1)))
	require.Equal(t, errInvalid, r.setQuota(quota.Key{Kind: quota.User, ID: 1 << 32}, bytesLimit(1)))
}

func TestCheckFindsWrongUsageAndLabels(t *testing.T) {
	r := openQuotaRig(t)
	team := r.addTo(Root, "team", -1)
	require.NoError(t, r.setQuota(directoryQuota(team), bytesLimit(100)))
	inner := r.addTo(team, "inner", -1)
	r.requireClean()
	r.spoilIndex(func(b *index.Batch, _ *index.BlockTable) {
		inode, _, err := r.txn.Index.Inode(index.Ino(inner))
		require.NoError(t, err)
		inode.Quota = 0
		b.SetInode(index.Ino(inner), &inode)
		b.SetQuotaUsage(index.QuotaKey{ID: 7}, index.QuotaAmount{Bytes: 5, Files: 1})
	})
	require.ElementsMatch(t, []string{
		"usage of user 7: recorded as 5 bytes in 1 files, counted as 0 in 0",
		fmt.Sprintf("usage of the directory with inode %d: recorded as 0 bytes in 1 files, counted as 0 in 0", team),
		fmt.Sprintf("quota of directory %d: recorded as 0, counted as %d", inner, team),
	}, r.check().IndexProblems)
}

// BenchmarkQuotas shows what it costs to create files under limits, and to manage many quotas.
func BenchmarkQuotas(b *testing.B) {
	open := func(b *testing.B, quotas int) (r *rig, last Ino) {
		r, last = newRig(b, memdisk.New(4<<30)), Root
		r.options.manual = false
		require.NoError(b, r.disk.WriteFeatures(blockstore.Features(features.All())))
		r.open()
		for i := range quotas {
			last = r.addTo(Root, fmt.Sprint(i), -1)
			require.NoError(b, r.setQuota(directoryQuota(last), bytesLimit(1<<40)))
		}
		b.ReportAllocs()
		return r, last
	}
	for _, quotas := range []int{0, 1, 10_000} {
		b.Run(fmt.Sprint("create/quotas=", quotas), func(b *testing.B) {
			r, dir := open(b, quotas)
			for i := 0; b.Loop(); i++ {
				r.addTo(dir, fmt.Sprint("file", i), 0)
			}
		})
		b.Run(fmt.Sprint("set/quotas=", quotas), func(b *testing.B) {
			r, _ := open(b, quotas)
			for i := 0; b.Loop(); i++ {
				require.NoError(b, r.setQuota(directoryQuota(r.addTo(Root, fmt.Sprint("new", i), -1)), bytesLimit(1)))
			}
		})
		b.Run(fmt.Sprint("mount/quotas=", quotas), func(b *testing.B) {
			r, _ := open(b, quotas)
			for b.Loop() {
				r.remount()
			}
		})
	}
	b.Run("label 100,000 files", func(b *testing.B) {
		r, _ := open(b, 0)
		for i := range 100_000 {
			r.addTo(Root, fmt.Sprint(i), 0)
		}
		for i := 0; b.Loop(); i++ {
			require.NoError(b, r.setQuota(directoryQuota(Root), []quota.Amount{bytesLimit(1), quota.Unlimited}[i%2]))
		}
	})
}
