package volume

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/heal"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
)

// healingPair returns an open volume that heals from a store which is still empty.
func healingPair(t *testing.T, enabled features.Set) (own, backup *rig) {
	own, backup = newRig(t, memdisk.New(256<<20)), newTarget(t, memdisk.New(256<<20))
	require.NoError(t, own.disk.WriteFeatures(blockstore.Features(enabled)))
	own.store.backup = backup.asBackup()
	own.open()
	return own, backup
}

// withAndWithoutWriters runs a test for each of the two proofs that a block is the same.
func withAndWithoutWriters(t *testing.T, test func(t *testing.T, own, backup *rig)) {
	for name, enabled := range map[string]features.Set{"writers": features.All(), "times": {}} {
		t.Run(name, func(t *testing.T) {
			own, backup := healingPair(t, enabled)
			test(t, own, backup)
		})
	}
}

func (r *rig) asBackup() *private.Backup {
	identify := func() ([16]byte, error) { return r.store.Superblock.ID, nil }
	return &private.Backup{Name: "the backup", Identify: identify, Open: func() (*store.Store, func() error, error) {
		described := Store{Disk: r.disk, Superblock: r.store.Superblock, keys: r.store.keys}
		return described.internal(), func() error { return nil }, nil
	}}
}

func (r *rig) copyTo(backup *rig) {
	require.NoError(r.t, r.Sync())
	backup.mustCopy(r, false)
}

func (r *rig) damageBlock(b blocks.Ref) {
	r.flip(blockstore.Segment, b.Segment, int(b.Offset)+int(b.StoredSize)/2)
}

// damageFile damages every block of a file, and empties the read cache.
func (r *rig) damageFile(name string) {
	for _, b := range r.refsOf(name) {
		r.damageBlock(b)
	}
	r.remount()
}

func (r *rig) healEverything() map[index.BlockID]error {
	var refs []blocks.Ref
	require.NoError(r.t, r.txn.Index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		refs = append(refs, blocks.Ref{ID: id, Block: b})
		return nil
	}))
	outcomes, err := r.healer.Heal(background, nil, refs)
	require.NoError(r.t, err)
	failures := map[index.BlockID]error{}
	for i, outcome := range outcomes {
		if outcome != nil {
			failures[refs[i].ID] = outcome
		}
	}
	return failures
}

func (r *rig) requireUnreadable(name, why string) {
	_, err := r.read(name, 0, 1<<20)
	require.ErrorIs(r.t, err, codec.ErrDamaged)
	require.ErrorContains(r.t, err, why)
}

// halfRandom returns bytes that compress, and that differ for each seed.
func halfRandom(seed uint64, size int) []byte {
	random, data := rand.New(rand.NewPCG(seed, 7)), make([]byte, size)
	for i := range data {
		if i%256 < 128 {
			data[i] = byte(random.Uint32())
		}
	}
	return data
}

// selfChecked returns a block that does not compress, and that ends in its own checksum. All such blocks have the same one.
func selfChecked(seed byte) []byte {
	data := make([]byte, testBlock-4)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return binary.LittleEndian.AppendUint32(data, codec.Checksum(data))
}

func TestAReadGetsDamagedBlocksFromTheBackup(t *testing.T) {
	withAndWithoutWriters(t, func(t *testing.T, own, backup *rig) {
		data := halfRandom(1, 5*testBlock+100)
		own.put("f", data)
		own.copyTo(backup)
		own.put("newer", halfRandom(2, testBlock))
		require.NoError(t, own.Sync())
		own.damageBlock(own.refsOf("newer")[0])
		own.damageFile("f")

		own.requireHas("f", data)
		own.requireUnreadable("newer", "the backup has no good copy")
		require.Len(t, own.check().Damaged, 2, "a check reports what the store has")
		stored := own.txn.State().StoredBytes
		own.healer.HealPending(background)
		require.Equal(t, heal.Status{From: "the backup", FetchedBlocks: 6, HealedBlocks: 6, HealedBytes: int64(len(data)), Failures: 1},
			own.private().Health().Healing)
		require.Equal(t, stored, own.txn.State().StoredBytes)

		own.store.backup = nil
		own.remount()
		own.requireHas("f", data)
		own.deleteFiles("newer")
		own.requireClean()
	})
}

func TestClosingStoresWhatReadsHaveFetched(t *testing.T) {
	own, backup := healingPair(t, features.All())
	data := halfRandom(1, 3*testBlock)
	own.put("f", data)
	own.copyTo(backup)
	own.damageFile("f")
	own.requireHas("f", data)
	own.remount()
	own.requireClean()
}

func TestAReadOnlyVolumeGetsTheRightBytesAndStoresNothing(t *testing.T) {
	own, backup := healingPair(t, features.All())
	data := halfRandom(1, 3*testBlock)
	own.put("f", data)
	own.copyTo(backup)
	own.options.ReadOnly = true
	own.damageFile("f")
	own.requireHas("f", data)
	own.requireHas("f", data)
	require.EqualValues(t, 3, own.healer.Status().FetchedBlocks)
	failures := own.healEverything()
	require.Len(t, failures, 3)
	require.ErrorIs(t, failures[1], heal.ErrReadOnly)
	require.Len(t, own.check().Damaged, 1)
}

func TestAReadOnAMountThatWasMadeReadOnlyStoresNothing(t *testing.T) {
	own, backup := healingPair(t, features.All())
	data := halfRandom(1, 3*testBlock)
	own.put("f", data)
	own.copyTo(backup)
	own.damageFile("f")
	isFrozen := true
	own.private().StartScrubs(0, func() bool { return isFrozen })
	own.requireHas("f", data)
	own.healer.HealPending(background)
	require.Zero(t, own.healer.Status().HealedBlocks)
	isFrozen = false
	require.Empty(t, own.healEverything())
}

func TestAPartialWriteAndItsReplayUseTheBackup(t *testing.T) {
	own, backup := healingPair(t, features.All())
	data := halfRandom(1, 2*testBlock)
	own.put("f", data)
	own.copyTo(backup)
	own.damageFile("f")
	for i := range 8 {
		require.NoError(t, own.withFile("f", func(f *File) error {
			data[10+i] = 'x'
			return errors.Join(f.WriteAt([]byte("x"), int64(10+i)), f.Sync())
		}))
	}
	require.True(t, own.txn.UsesIntentLog())
	own.requireHas("f", data)

	// The last write is only in the intent log, and the block that it changes is damaged.
	require.NoError(t, own.withFile("f", func(f *File) error {
		data[testBlock+1] = 'y'
		return errors.Join(f.WriteAt([]byte("y"), testBlock+1), f.Sync())
	}))
	own.kill()
	own.open()
	require.NotZero(t, own.healer.Status().FetchedBlocks)
	own.requireHas("f", data)
	own.requireClean()
}

func TestAFileThatHasChangedSinceTheBackupIsHealed(t *testing.T) {
	own, backup := healingPair(t, features.All())
	data := halfRandom(1, 4*testBlock)
	own.put("f", data[:3*testBlock])
	own.copyTo(backup)
	for range 3 {
		own.remount()
		require.NoError(t, own.write("f", 3*testBlock, data[3*testBlock:]))
	}
	require.NoError(t, own.Sync())
	own.damageBlock(own.refsOf("f")[2])
	own.remount()
	own.requireHas("f", data)
}

func TestASnapshotProvesItsBlocksWithoutRecordsOfWriters(t *testing.T) {
	own, backup := healingPair(t, features.Set{})
	own.put("f", halfRandom(1, 2*testBlock))
	_, err := own.CreateSnapshot("s")
	require.NoError(t, err)
	own.copyTo(backup)
	lost := own.refsOf("f")[0]
	own.deleteFiles("f")
	own.damageBlock(lost)
	require.Empty(t, own.healEverything())
	own.requireClean()
}

// The two stores do the same steps after they have parted, so their ids, commits, sizes and checksums all agree.
func TestAReusedIDWithTheSameChecksumIsRefused(t *testing.T) {
	withAndWithoutWriters(t, func(t *testing.T, own, backup *rig) {
		own.put("shared", selfChecked(1))
		own.put("db", selfChecked(2))
		require.NoError(t, own.Sync())
		twin := newRig(t, own.disk.Image().AfterKill())
		twin.open()
		for seed, r := range []*rig{own, twin} {
			require.NoError(t, r.write("db", 0, selfChecked(byte(10+seed))))
			r.put("new", selfChecked(byte(20+seed)))
			require.NoError(t, r.Sync())
		}
		twin.copyTo(backup)
		for _, name := range []string{"db", "new"} {
			a, b := own.refsOf(name)[0], twin.refsOf(name)[0]
			require.True(t, a.ID == b.ID && txn.SamePayload(a.Block, b.Block))
			own.damageFile(name)
			own.requireUnreadable(name, "nothing proves")
		}
		own.damageFile("shared")
		require.Len(t, own.healEverything(), 2)
		own.requireHas("shared", selfChecked(1))
	})
}

// If the copy went ahead, the backup would have the store's records of writers, and other bytes under their ids.
func TestACopyRefusesABackupWhoseWriterTheSourceLacks(t *testing.T) {
	own, backup := healingPair(t, features.All())
	own.put("db", selfChecked(1))
	require.NoError(t, own.Sync())
	twin := newRig(t, own.disk.Image().AfterKill())
	twin.open()
	require.NoError(t, own.write("db", 0, selfChecked(2)))
	own.copyTo(backup)
	require.NoError(t, twin.write("db", 0, selfChecked(3)))
	for range 5 {
		require.NoError(t, twin.commit(nil))
	}
	_, err := backup.copyFrom(twin, false)
	require.ErrorContains(t, err, "it has changes that the source has lost")
}

func TestACopyAdoptsNoBlockThatAnotherHistoryHasStaged(t *testing.T) {
	own, backup := healingPair(t, features.All())
	own.put("shared", selfChecked(1))
	own.copyTo(backup)
	twin := newRig(t, own.disk.Image().AfterKill())
	twin.open()
	twin.put("db", selfChecked(2))
	require.NoError(t, twin.Sync())
	interrupt := func(source *rig) {
		_, err := Copy(readerOn(t, source).Volume, backup.store, backup.options, func(int64, int64) error { return errKilled })
		require.ErrorIs(t, err, errKilled)
	}
	interrupt(twin)
	own.put("db", selfChecked(3))
	own.copyTo(backup)
	own.damageFile("db")
	own.requireHas("db", selfChecked(3))

	// The blocks of the same history are kept, also after the source has had another writer.
	own.put("more", selfChecked(4))
	require.NoError(t, own.Sync())
	interrupt(own)
	own.remount()
	own.put("last", selfChecked(5))
	require.NoError(t, own.Sync())
	require.EqualValues(t, 1, backup.mustCopy(own, false).Blocks)
}

// The new store has other blocks in a segment of the same name.
func TestABackupThatIsMadeAnewIsNotReadByItsOldRecords(t *testing.T) {
	own, backup := healingPair(t, features.All())
	own.put("a", selfChecked(1))
	own.put("b", selfChecked(2))
	own.copyTo(backup)
	own.damageFile("a")
	own.damageFile("b")
	own.requireHas("b", selfChecked(2))
	segment := blockstore.Name{Kind: blockstore.Segment, Number: backup.numbers(blockstore.Segment)[0]}
	backup.disk.Edit(segment, func(data []byte) []byte {
		copy(data, selfChecked(3))
		return data
	})
	stranger := anotherTarget(t, 9)
	stranger.open()
	stranger.close()
	backup.disk, backup.store = stranger.disk, stranger.store
	own.requireUnreadable("a", "it was not healed")
}

func TestAnUnrelatedOrDamagedBackupHealsNothing(t *testing.T) {
	own, backup := healingPair(t, features.All())
	stranger := anotherTarget(t, 9)
	stranger.open()
	stranger.put("f", selfChecked(1))
	stranger.close()
	own.put("f", selfChecked(2))
	own.copyTo(backup)
	own.store.backup = stranger.asBackup()
	own.damageFile("f")
	own.requireUnreadable("f", "no copy of this store")
	require.ErrorIs(t, own.healer.Status().Problem, heal.ErrUnavailable)

	backup.flip(blockstore.Segment, backup.numbers(blockstore.Segment)[0], 5)
	own.store.backup = backup.asBackup()
	own.remount()
	own.requireUnreadable("f", "no good copy")
	require.NoError(t, own.healer.Status().Problem)
}

func TestABackupThatIsUpdatedOrComesBackIsLookedAtAgain(t *testing.T) {
	own, backup := healingPair(t, features.All())
	var away atomic.Bool
	open := own.store.backup.Open
	own.store.backup.Open = func() (*store.Store, func() error, error) {
		if away.Load() {
			return nil, nil, syscall.ENOSPC
		}
		return open()
	}
	readable := func(name string) func() bool {
		return func() bool {
			_, err := own.read(name, 0, testBlock)
			return err == nil
		}
	}
	own.put("a", halfRandom(1, testBlock))
	own.copyTo(backup)
	own.damageFile("a")
	away.Store(true)
	_, err := own.read("a", 0, testBlock)
	require.ErrorIs(t, err, codec.ErrDamaged)
	require.NotErrorIs(t, err, syscall.ENOSPC)
	away.Store(false)
	require.Eventually(t, readable("a"), 2*time.Minute, time.Millisecond)

	own.healer.HealPending(background)
	own.put("b", halfRandom(2, testBlock))
	own.copyTo(backup)
	own.damageBlock(own.refsOf("b")[0])
	require.Eventually(t, readable("b"), 2*time.Minute, time.Millisecond)
	own.requireHas("b", halfRandom(2, testBlock))
}

// hangingDisk opens no segment until resume is closed.
type hangingDisk struct {
	blockstore.Disk
	hanging, resume chan struct{}
}

func (d hangingDisk) Open(name blockstore.Name) (blockstore.File, error) {
	if name.Kind == blockstore.Segment {
		select {
		case d.hanging <- struct{}{}:
		default:
		}
		<-d.resume
	}
	return d.Disk.Open(name)
}

func TestABackupThatHangsStallsOnlyItsReader(t *testing.T) {
	own, backup := healingPair(t, features.All())
	own.put("bad", halfRandom(1, testBlock))
	own.put("good", halfRandom(2, testBlock))
	own.copyTo(backup)
	hanging, resume := make(chan struct{}, 1), make(chan struct{})
	defer close(resume)
	open := own.store.backup.Open
	own.store.backup.Open = func() (*store.Store, func() error, error) {
		opened, closeStore, err := open()
		opened.Disk = hangingDisk{opened.Disk, hanging, resume}
		return opened, closeStore, err
	}
	own.damageFile("bad")
	ctx, cancel := context.WithCancel(background)
	result := make(chan error)
	go func() {
		result <- own.withFile("bad", func(f *File) error {
			_, err := f.WithContext(ctx).ReadAt(make([]byte, 10), 0)
			return err
		})
	}()
	<-hanging
	own.requireHas("good", halfRandom(2, testBlock))
	own.deleteFiles("good")
	require.NoError(t, own.Sync())
	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
	own.close()
}

// A copy can rename a dead segment's file and fill it with other blocks, while a view of the backup has it open.
func TestARecycledSegmentOfTheBackupIsNotBelieved(t *testing.T) {
	own, backup := healingPair(t, features.All())
	own.put("a", selfChecked(1))
	own.put("b", selfChecked(2))
	own.copyTo(backup)
	own.damageFile("a")
	own.damageFile("b")
	own.requireHas("b", selfChecked(2))
	segment := blockstore.Name{Kind: blockstore.Segment, Number: backup.numbers(blockstore.Segment)[0]}
	backup.disk.Edit(segment, func(data []byte) []byte {
		copy(data, selfChecked(3))
		return data
	})
	require.NoError(t, backup.disk.Rename(segment, blockstore.Name{Kind: blockstore.Segment, Number: 999}))
	own.requireUnreadable("a", "no good copy")
}

func TestDeltasAndTheirBasesAreHealed(t *testing.T) {
	setUp := func(t *testing.T) (own, backup *rig, base, next []byte) {
		own, backup = newRig(t, memdisk.New(256<<20)), newTarget(t, memdisk.New(256<<20))
		own.store.backup = backup.asBackup()
		own.openForDeltas()
		base = sample.BF16.Weights(1, 4*testBlock)
		next = sample.BF16.Next(2, base, 0.01)
		own.put("base", base)
		return own, backup, base, next
	}
	makeDeltas := func(own *rig) {
		require.NoError(t, own.Sync())
		require.Equal(t, 4, own.storeAgainst("next", "base", 0))
	}
	finish := func(own *rig, next []byte, depths ...int) {
		own.requireHas("next", next)
		own.healer.HealPending(background)
		require.Equal(t, depths, own.depthsOf("next"))
		require.NoError(t, own.resume())
		own.requireExactStoredSize("next")
		own.requireExactLinks()
		own.store.backup = nil
		own.remount()
		own.requireHas("next", next)
	}

	t.Run("the same deltas", func(t *testing.T) {
		own, backup, _, next := setUp(t)
		own.put("next", next)
		makeDeltas(own)
		own.copyTo(backup)
		own.damageFile("base")
		own.damageBlock(own.refsOf("next")[1])
		finish(own, next, 1)
		own.requireClean()
	})
	t.Run("a delta that is newer than the backup", func(t *testing.T) {
		own, backup, _, next := setUp(t)
		own.copyTo(backup)
		own.put("next", next)
		makeDeltas(own)
		own.damageFile("base")
		finish(own, next, 1)
		own.requireClean()
	})
	t.Run("a block that has become a delta since", func(t *testing.T) {
		own, backup, _, next := setUp(t)
		own.put("next", next)
		own.copyTo(backup)
		makeDeltas(own)
		own.damageBlock(own.refsOf("next")[1])
		own.remount()
		finish(own, next, 0, 1)
		own.requireClean()
	})
	t.Run("a base that the backup lacks", func(t *testing.T) {
		own, backup, base, next := setUp(t)
		own.deleteFiles("base")
		own.put("next", next)
		own.copyTo(backup)
		own.put("base", base)
		makeDeltas(own)
		own.damageFile("base")
		finish(own, next, 0)
		require.Equal(t, []string{"base"}, own.check().Damaged[0].Paths)
	})
}

func TestAKeptCopyHealsWhatARestoreBroughtBack(t *testing.T) {
	own, backup := healingPair(t, features.All())
	data := halfRandom(1, 2*testBlock)
	own.put("f", data)
	require.NoError(t, own.Sync())
	older := newRig(t, own.disk.Image().AfterKill())
	backup.backUp(own, 5)
	own.deleteFiles("f")
	require.NoError(t, own.Sync())
	backup.backUp(own)

	older.store.backup = backup.asBackup()
	older.open()
	older.damageFile("f")
	older.requireHas("f", data)
}

func TestTheCleanerAndOneReadOfALostSegmentStartTheHealing(t *testing.T) {
	own, backup := healingPair(t, features.All())
	own.put("dead", halfRandom(1, 40*testBlock))
	own.put("a", halfRandom(2, testBlock))
	own.put("b", halfRandom(3, 3*testBlock))
	own.copyTo(backup)
	own.deleteFiles("dead")
	own.damageFile("a")
	require.ErrorContains(t, own.Compact(), "cannot be cleaned")
	own.healer.HealPending(background)
	require.NoError(t, own.Compact())
	own.requireClean()

	for _, number := range own.numbers(blockstore.Segment) {
		require.NoError(t, own.disk.Remove(blockstore.Name{Kind: blockstore.Segment, Number: number}))
	}
	lost := own.refsOf("b")[0].Segment
	own.remount()
	_, err := own.read("b", 0, 1)
	require.NoError(t, err)
	own.healer.HealPending(background)
	require.False(t, slices.ContainsFunc(own.refsOf("b"), func(b blocks.Ref) bool { return b.Segment == lost }))
}

func TestAFullStoreStillGivesTheRightBytes(t *testing.T) {
	own, backup := newTarget(t, memdisk.New(8<<20)), anotherTarget(t, 1)
	own.store.backup = backup.asBackup()
	own.open()
	data := halfRandom(1, 100*testBlock)
	own.put("f", data)
	own.copyTo(backup)
	own.damageFile("f")
	for i := 0; own.write("filler", int64(i)*testBlock, selfChecked(byte(i))) == nil; {
		i++
	}
	own.requireHas("f", data)
	for _, failure := range own.healEverything() {
		require.ErrorIs(t, failure, heal.ErrReadOnly)
	}
	require.NoError(t, own.Failure())
	own.deleteFiles("filler")
	require.Empty(t, own.healEverything())
	own.requireClean()
}

func TestAThousandFlipsAndTwentyLostSegments(t *testing.T) {
	own, backup := healingPair(t, features.All())
	files := map[string][]byte{}
	add := func(prefix string, count int) {
		for i := range count {
			name := fmt.Sprint(prefix, i)
			files[name] = halfRandom(uint64(len(files)), 15*testBlock+i)
			own.put(name, files[name])
			if i%2 == 1 {
				// A new writer starts a new segment.
				own.remount()
			}
		}
	}
	add("old", 80)
	own.copyTo(backup)
	add("new", 10)

	random, segments := rand.New(rand.NewPCG(20, 1000)), own.numbers(blockstore.Segment)
	sizes := own.txn.Blocks.SegmentSizes()
	own.close()
	require.Greater(t, len(segments), 40)
	for range 1000 {
		number := segments[random.IntN(len(segments))]
		own.flip(blockstore.Segment, number, random.IntN(int(sizes[number])))
	}
	for _, i := range random.Perm(len(segments))[:20] {
		require.NoError(t, own.disk.Remove(blockstore.Name{Kind: blockstore.Segment, Number: segments[i]}))
	}
	own.open()
	for _, failure := range own.healEverything() {
		require.ErrorIs(t, failure, heal.ErrNotInBackup)
	}

	own.store.backup = nil
	own.remount()
	report, named := own.check(), map[string]bool{}
	require.Empty(t, slices.Concat(report.IndexProblems, report.LogProblems))
	for _, file := range report.Damaged {
		require.Contains(t, file.Paths[0], "new")
		named[file.Paths[0]] = true
	}
	require.NotEmpty(t, named)
	for name, data := range files {
		if !named[name] {
			own.requireHas(name, data)
		}
	}
}
