package volume

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/store/intentlog"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// writeAndSync is a step of a database.
func (w *workload) writeAndSync() {
	if !w.isCrowded() && !w.private().Features().Has(features.IntentLog) {
		w.durably(w.private().EnableFeatures(features.All()))
		return
	}
	if w.choose(false) == nil {
		w.create()
		return
	}
	w.onFile(func(p *plainFile, file *File) {
		at := []int{w.position(), len(p.data)}[w.pick(2)]
		w.writeAt(p, file, at, sample.Kinds[w.pick(len(sample.Kinds))].Make(uint64(w.pick(1000)), 1+w.pick(2*testBlock)))
		if w.pick(4) > 0 {
			w.durably(file.Sync())
		}
	})
}

func TestPowerCutLosesNothingInTheIntentLog(t *testing.T) {
	seeds, cutsEach := uint64(2), 1
	if thoroughTests {
		seeds, cutsEach = 30, 3
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			h := recordMostly(t, seed, 250, honest, (*workload).writeAndSync)
			flushes := 0
			for _, m := range h.moments {
				if strings.HasPrefix(m.op, "sync intents") {
					flushes++
				}
			}
			require.Greater(t, flushes, 10)
			require.NoError(t, h.firstFault(t, cutsEach))
		})
	}
}

func TestPowerCutFindsEachMissingFlushOfTheIntentLog(t *testing.T) {
	for _, missing := range []memdisk.Op{memdisk.Sync, memdisk.SyncNames} {
		lies := func(op memdisk.Op, kind blockstore.Kind) bool { return op == missing && kind == intentlog.Kind }
		require.Error(t, recordMostly(t, 0, 100, lies, (*workload).writeAndSync).firstFault(t, 1), missing)
	}
}

// database is a file that is synced after each write, on a volume whose intent log is open and empty.
type database struct {
	*rig
	file *File
	want []byte
}

func openDatabase(t *testing.T) *database { return databaseOn(openRig(t)) }

func databaseOn(r *rig) *database {
	t := r.t
	d := &database{rig: r, want: sample.Text.Make(1, 40*testBlock)}
	require.NoError(t, d.private().EnableFeatures(features.All()))
	d.put("db", d.want)
	attr, err := d.Lookup(Root, "db")
	require.NoError(t, err)
	d.file, err = d.OpenFile(attr.Ino)
	require.NoError(t, err)
	for n := 0; len(d.numbers(intentlog.Kind)) == 0; n++ {
		require.Less(t, n, 10, "no intent log was opened")
		d.change(n, 1)
	}
	return d
}

func (d *database) change(at, length int) {
	data := sample.Random.Make(uint64(at+len(d.want)), length)
	require.NoError(d.t, errors.Join(d.file.WriteAt(data, int64(at)), d.file.Sync()))
	d.want = append(d.want, make([]byte, max(at+length-len(d.want), 0))...)
	copy(d.want[at:], data)
}

func (d *database) reopen(readOnly bool) {
	d.kill()
	d.options.ReadOnly = readOnly
	d.open()
}

func (d *database) flipInLog(at int) { d.flip(intentlog.Kind, d.numbers(intentlog.Kind)[0], at) }

// operations lists what a function does to the disk.
func (r *rig) operations(do func()) (ops []string) {
	r.disk.Before(func(op memdisk.Op, name blockstore.Name, _ func() memdisk.Image) error {
		ops = append(ops, fmt.Sprint(op, " ", name.Kind))
		return nil
	})
	defer r.disk.Before(nil)
	do()
	return ops
}

func TestSmallSyncTakesOneFlush(t *testing.T) {
	d := openDatabase(t)
	oneFlush := []string{"write intents", "sync intents"}
	require.Equal(t, oneFlush, d.operations(func() { d.change(100, 4096) }))
	require.Equal(t, oneFlush, d.operations(func() { d.change(len(d.want), 4096) }))
	require.Empty(t, d.operations(func() { require.NoError(t, d.file.Sync()) }))

	// A program that opens the file for each line needs no commit either.
	for range 2 {
		require.Equal(t, oneFlush, d.operations(func() {
			require.NoError(t, d.withFile("db", func(f *File) error { return errors.Join(f.WriteAt(d.want[:10], 0), f.Sync()) }))
		}))
	}

	// Any other change is durable after the same fsync, and so needs a commit.
	require.NoError(t, d.SetXattr(Root, "user.a", []byte("b"), XattrOptions{}))
	require.Contains(t, d.operations(func() { d.change(0, 1) }), "sync journal")
	require.Equal(t, oneFlush, d.operations(func() { d.change(0, 2) }))
	require.Contains(t, d.operations(func() { d.change(0, 100<<10) }), "sync journal")

	d.file.Close()
	d.remount()
	require.Empty(t, d.numbers(intentlog.Kind))
	d.requireHas("db", d.want)
}

func TestStoreWithoutTheFeatureGetsNoIntentLog(t *testing.T) {
	r := openRig(t)
	require.NoError(t, r.withFile("log", func(f *File) (err error) {
		for at := range int64(20) {
			err = errors.Join(err, f.WriteAt([]byte{1}, at), f.Sync())
		}
		return err
	}))
	require.Empty(t, r.numbers(intentlog.Kind))
}

func TestReadersAndWritersReplayTheSame(t *testing.T) {
	d := openDatabase(t)
	require.NoError(t, d.SetXattr(d.file.Attr().Ino, "user.gpufs.codec", []byte("deflate"), XattrOptions{}))
	_, err := d.CreateSnapshot("before")
	require.NoError(t, err)
	before := bytes.Clone(d.want)
	d.change(testBlock-10, 20)
	d.change(len(d.want)+5*testBlock, 7)
	require.NoError(t, errors.Join(d.file.WriteAt(d.want[:3000], 20*testBlock), d.file.Sync()))
	copy(d.want[20*testBlock:], d.want[:3000])
	written, commit := d.file.Attr(), d.txn.LastCommit()
	require.NoError(t, d.file.WriteAt([]byte("never synced"), 0))

	for _, readOnly := range []bool{true, false, false} {
		d.kill()
		ops := d.operations(func() { d.reopen(readOnly) })
		require.True(t, !readOnly || len(ops) == 0, "a reader did %v", ops)
		require.Equal(t, commit+1, d.txn.LastCommit())
		d.requireHas("db", d.want)
		d.requireClean()
		attr, err := d.Attr(written.Ino)
		require.NoError(t, err)
		require.True(t, written.Mtime.Equal(attr.Mtime) && written.Ctime.Equal(attr.Ctime))
		require.Contains(t, codecsOf(d.rig, "db"), codec.Deflate)
		old, err := readTree(d.Volume, inSnapshot(d.snapshotList()[0], written.Ino))
		require.NoError(t, err)
		require.True(t, bytes.Equal(before, old.data))
	}
	require.Empty(t, d.numbers(intentlog.Kind))
}

func TestCopyOfACrashedStoreHasItsIntentsAndCanBeUpdated(t *testing.T) {
	d, backup := openDatabase(t), newRig(t, memdisk.New(64<<20))
	backup.store.Superblock.ID = blockstore.ID{2}
	require.NoError(t, backup.disk.WriteFeatures(blockstore.Features(features.All())))
	backup.store.Superblock.Features = blockstore.Features(features.All())
	copyAndCompare := func() {
		d.reopen(true)
		_, err := Copy(d.Volume, backup.store, backup.options, noProgress)
		require.NoError(t, err)
		backup.options.ReadOnly = true
		backup.open()
		backup.requireHas("db", d.want)
		backup.requireClean()
		backup.kill()
	}
	d.change(5, 3*testBlock)
	copyAndCompare()
	d.reopen(false)
	d.put("later", d.want)
	copyAndCompare()
}

func TestTornIntentIsLeftOutAndDamagedOnesAreReported(t *testing.T) {
	const page = 4096
	for name, c := range map[string]struct {
		flip, survivors int
		isLoss          bool
	}{
		"the last body": {2*page + 60, 2, false}, "the last header": {2 * page, 2, false},
		"a body": {page + 60, 1, true}, "a header": {page + 3, 1, true}, "the first header": {0, 0, true},
	} {
		t.Run(name, func(t *testing.T) {
			d := openDatabase(t)
			states := [][]byte{bytes.Clone(d.want)}
			for n := range 3 {
				d.change(n*1000, 100)
				states = append(states, bytes.Clone(d.want))
			}
			d.kill()
			d.flipInLog(c.flip)

			report, err := Inspect(d.store, d.options, noProgress)
			require.NoError(t, err)
			require.Equal(t, c.isLoss, !report.Clean(), "%+v", report)
			repaired := d.repair()
			require.Equal(t, c.isLoss, len(repaired.Lost) > 0, "%+v", repaired)
			report, err = Inspect(d.store, d.options, noProgress)
			require.NoError(t, err)
			require.True(t, report.Clean(), "%+v", report)
			d.open()
			d.requireHas("db", states[c.survivors])
		})
	}
}

func TestMountSetsACutIntentLogAside(t *testing.T) {
	d := openDatabase(t)
	d.change(0, 100)
	first := bytes.Clone(d.want)
	d.change(200, 100)
	d.kill()
	name := blockstore.Name{Kind: intentlog.Kind, Number: d.numbers(intentlog.Kind)[0]}
	d.disk.Edit(name, func(data []byte) []byte { return data[:4096] })
	d.open()
	d.requireHas("db", first)
	require.Contains(t, d.disk.WereSetAside(), name)
	require.Contains(t, fmt.Sprint(d.check().SetAside), "last writes that were synced are missing")
}

func TestIntentOnAnUnreadableBlockIsNeverSkipped(t *testing.T) {
	for _, comesBack := range []bool{true, false} {
		d := openDatabase(t)
		d.change(10*testBlock+5, 10)
		d.change(11*testBlock+5, 10)
		d.change(11*testBlock, testBlock)
		d.kill()
		segment := blockstore.Name{Kind: blockstore.Segment, Number: d.numbers(blockstore.Segment)[0]}
		var intact []byte
		d.disk.Edit(segment, func(data []byte) []byte {
			intact = data
			return make([]byte, len(data))
		})
		require.ErrorContains(t, d.tryOpen(), "fsck --repair")
		requireOnlyTheFirstIsLost := func() {
			_, err := d.read("db", 10*testBlock+5, 10)
			require.ErrorIs(t, err, codec.ErrDamaged)
			got, err := d.read("db", 11*testBlock, testBlock)
			require.NoError(t, err)
			require.Equal(t, d.want[11*testBlock:12*testBlock], got)
		}
		d.reopen(true)
		requireOnlyTheFirstIsLost()
		d.kill()

		if !comesBack {
			require.NotEmpty(t, d.repair().Lost)
		}
		d.disk.Edit(segment, func([]byte) []byte { return intact })
		d.reopen(false)
		if comesBack {
			d.requireHas("db", d.want)
		} else {
			requireOnlyTheFirstIsLost()
			require.Equal(t, []Range{{10 * testBlock, testBlock}}, d.check().Damaged[0].Lost)
		}
	}
}

func (d *database) repair() Repaired {
	report, err := Inspect(d.store, d.options, noProgress)
	require.NoError(d.t, err)
	repaired, err := Repair(d.store, d.options, report, d.disk.SetAside)
	require.NoError(d.t, err)
	return repaired
}

func TestIntentLogShowsThatTheJournalHasLostItsEnd(t *testing.T) {
	for _, repairs := range []bool{true, false} {
		d := openDatabase(t)
		d.change(0, 10)
		// Closing the log would write a new witness, which a killed daemon does not.
		d.disk.Before(func(_ memdisk.Op, name blockstore.Name, _ func() memdisk.Image) error {
			return refusal(name.Kind == "witness", memdisk.ErrLie)
		})
		d.kill()
		d.disk.Before(nil)
		require.NoError(t, os.Remove(d.store.IndexPath))
		journal := blockstore.Name{Kind: blockstore.Journal, Number: d.numbers(blockstore.Journal)[0]}
		d.disk.Edit(journal, func(data []byte) []byte { return data[:len(data)-10] })
		if repairs {
			require.NotEmpty(t, d.repair().Lost)
		}
		d.open()
		require.Contains(t, d.disk.WereSetAside(), blockstore.Name{Kind: blockstore.Segment, Number: 1})
		require.Empty(t, d.numbers(intentlog.Kind))
		d.requireClean()
	}
}

func TestDamagedIndexIsRebuiltForTheIntents(t *testing.T) {
	d := openDatabase(t)
	d.change(0, 10)
	require.NoError(t, d.txn.FlushIndex(background))
	ino := d.file.Attr().Ino
	d.kill()
	raw, err := os.ReadFile(d.store.IndexPath)
	require.NoError(t, err)
	key := []byte{'m', 1, byte(ino), 0}
	require.True(t, bytes.Contains(raw, key))
	require.NoError(t, os.WriteFile(d.store.IndexPath, bytes.ReplaceAll(raw, key, []byte{'m', 1, byte(ino), 1}), 0o600))
	for _, readOnly := range []bool{true, false} {
		d.reopen(readOnly)
		require.Error(t, d.txn.Recovery.IndexProblem)
		d.requireHas("db", d.want)
	}
	require.Empty(t, d.disk.WereSetAside())
}

func TestSyncByAReaderCommits(t *testing.T) {
	d := openDatabase(t)
	d.change(len(d.want), 10)
	require.Contains(t, d.operations(func() { require.NoError(t, d.withFile("db", (*File).Sync)) }), "sync journal")
}

func TestReplayedFileIsPending(t *testing.T) {
	d := openDatabase(t)
	d.setSwitch(Root, "dedup", "auto")
	d.file.Close()
	d.runAuto()
	require.NoError(t, d.commit(nil))
	var err error
	d.file, err = d.OpenFile(d.inoAt("db"))
	require.NoError(t, err)
	d.change(0, 10)
	d.reopen(false)
	require.EqualValues(t, 1, d.Activity().PendingFiles)
}

func TestReplayKeepsTheCleanersRoomOnAFullDisk(t *testing.T) {
	d := openDatabase(t)
	d.put("large", sample.Random.Make(1, 4<<20))
	d.txn.Claims.FitReserve()
	d.change(0, 10)
	d.disk.SetNeighbour(true)
	d.store.Reserved = d.txn.Claims.ReserveFileSize()
	d.reopen(false)
	// A spare file that has become a segment still has its unwritten room.
	written, fullSegment := d.txn.Blocks.SegmentUsage()
	room := -written
	for _, kind := range []blockstore.Kind{"spare-segments", blockstore.Segment} {
		sizes, err := d.disk.List(kind, 0)
		require.NoError(t, err)
		for _, size := range sizes {
			room += size
		}
	}
	require.Greater(t, room, fullSegment+256<<10)
}

func TestFailingIntentLogCostsOnlySpeed(t *testing.T) {
	for _, failing := range []memdisk.Op{memdisk.Write, memdisk.Sync} {
		d := openDatabase(t)
		d.change(0, 100)
		d.disk.Before(func(op memdisk.Op, name blockstore.Name, _ func() memdisk.Image) error {
			return refusal(op == failing && name.Kind == intentlog.Kind, syscall.EIO)
		})
		for n := range 10 {
			d.change(n*500, 100)
		}
		require.Empty(t, d.numbers(intentlog.Kind))
		d.reopen(false)
		d.requireHas("db", d.want)
	}
}

// Each attempt uses up room for the blocks, and then fails before its commit.
func TestIntentsAreRecoveredOnAFullDiskAfterSeveralCrashes(t *testing.T) {
	d := openDatabase(t)
	for n := range 25 {
		require.NoError(t, d.file.WriteAt(sample.Random.Make(uint64(n), 3*testBlock), int64(len(d.want))))
		d.want = append(d.want, sample.Random.Make(uint64(n), 3*testBlock)...)
		require.NoError(t, d.file.Sync())
	}
	d.disk.SetNeighbour(true)
	d.disk.Before(func(op memdisk.Op, name blockstore.Name, _ func() memdisk.Image) error {
		return refusal(op == memdisk.Sync && name.Kind == blockstore.Segment, syscall.EIO)
	})
	require.Error(t, d.Sync())
	d.store.Reserved = d.txn.Claims.ReserveFileSize()
	d.kill()
	for range 40 {
		require.ErrorIs(t, d.tryOpen(), syscall.EIO)
	}
	d.disk.Before(nil)
	d.open()
	d.requireHas("db", d.want)
	d.requireClean()
}

func TestIntentLogGivesItsSpaceToFiles(t *testing.T) {
	d := openDatabase(t)
	d.change(0, 10)
	d.disk.SetNeighbour(true)
	var err error
	for at := int64(0); err == nil; at += testBlock {
		err = d.write("filler", at, sample.Random.Make(uint64(at), testBlock))
	}
	require.Equal(t, errNoSpace, err)
	require.Empty(t, d.numbers(intentlog.Kind))
	d.reopen(false)
	d.requireHas("db", d.want)
}

func TestConcurrentSyncsAreAllDurable(t *testing.T) {
	const writers, each, length = 8, 150, 100
	d := openDatabase(t)
	start := len(d.want)
	d.want = append(d.want, sample.Random.Make(1, writers*each*length)...)
	errs := make([]error, writers)
	var running sync.WaitGroup
	for w := range writers {
		running.Go(func() {
			for n := range each {
				at := start + (n*writers+w)*length
				errs[w] = errors.Join(errs[w], d.file.WriteAt(d.want[at:at+length], int64(at)), d.file.Sync())
			}
		})
	}
	running.Wait()
	require.NoError(t, errors.Join(errs...))
	d.reopen(false)
	d.requireHas("db", d.want)
}
