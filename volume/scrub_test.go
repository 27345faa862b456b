package volume

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/heal"
	"github.com/gpufs/gpufs/internal/jobs/scrub"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// scrubInSteps takes a few blocks at a time, and calls between after each step.
func (r *rig) scrubInSteps(between func() error) (scrub.Report, error) {
	r.scrubber.BatchBytes, r.scrubber.ListedBlocks, r.scrubber.SaveInterval = 3*testBlock, 16, 0
	return r.private().Scrub(func(int64, int64) error { return between() })
}

func (r *rig) scrub() scrub.Report {
	report, err := r.scrubInSteps(func() error { return nil })
	require.NoError(r.t, err)
	return report
}

func (r *rig) everyBlock() (all []blocks.Ref) {
	require.NoError(r.t, r.txn.Index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		all = append(all, blocks.Ref{ID: id, Block: b})
		return nil
	}))
	return all
}

// putScattered writes files, and has the cleaner move some, so that the order of ids is not that of places.
func (r *rig) putScattered() {
	require.NoError(r.t, r.private().EnableFeatures(features.All()))
	for i := range 8 {
		r.put(fmt.Sprint("f", i), sample.Random.Make(uint64(i), 10*testBlock))
		require.NoError(r.t, r.Sync())
		if i%2 == 1 {
			r.remount()
		}
	}
	r.deleteFiles("f0", "f5")
	require.NoError(r.t, r.Compact())
	r.remount()
}

// requireScrubAgreesWithCheck compares the damage that the two find. Their words for its causes differ.
func (r *rig) requireScrubAgreesWithCheck() scrub.Report {
	var want, got []string
	for _, file := range r.check().Damaged {
		want = append(want, fmt.Sprint(file.Ino, file.Paths, file.Lost))
	}
	report := r.scrub()
	for _, file := range report.Files {
		got = append(got, fmt.Sprint(file.Ino, file.Paths, file.Lost))
	}
	require.Equal(r.t, want, got)
	require.EqualValues(r.t, len(want), report.DamagedFiles)
	return report
}

// watchedDisk tells a function of each read of a segment, which can make it fail.
type watchedDisk struct {
	*memdisk.Disk
	onRead *func(blockstore.Place, int) error
}

type watchedFile struct {
	blockstore.File
	segment uint64
	onRead  *func(blockstore.Place, int) error
}

func (d watchedDisk) Open(name blockstore.Name) (blockstore.File, error) {
	file, err := d.Disk.Open(name)
	if err != nil || name.Kind != blockstore.Segment {
		return file, err
	}
	return watchedFile{file, name.Number, d.onRead}, nil
}

// ReadUncached is how a scrub reads. Other reads go on working, as they do from a cache.
func (f watchedFile) ReadUncached(data []byte, offset int64) error {
	if err := (*f.onRead)(blockstore.Place{Segment: f.segment, Offset: offset}, len(data)); err != nil {
		return err
	}
	return f.ReadPieces([][]byte{data}, offset)
}

func openWatchedRig(t tester) (*rig, *func(blockstore.Place, int) error) {
	onRead := new(func(blockstore.Place, int) error { return nil })
	r := newRig(t, memdisk.New(64<<20))
	r.store.Disk = watchedDisk{r.disk, onRead}
	r.openForDeltas().putScattered()
	return r, onRead
}

func TestScrubReadsEachBlockOnceInDiskOrderAcrossInterruptions(t *testing.T) {
	errStop := errors.New("stop")
	for name, reopen := range map[string]func(*rig){
		"same process": func(*rig) {}, "remount": (*rig).remount, "crash": func(r *rig) { r.kill(); r.open() },
	} {
		t.Run(name, func(t *testing.T) {
			r, onRead := openWatchedRig(t)
			all := r.everyBlock()
			var reached blockstore.Place
			read := map[index.BlockID]int{}
			*onRead = func(at blockstore.Place, length int) error {
				require.True(t, at.Segment > reached.Segment || at.Segment == reached.Segment && at.Offset >= reached.Offset)
				reached = blockstore.Place{Segment: at.Segment, Offset: at.Offset + int64(length)}
				for _, b := range all {
					if b.Segment == at.Segment && at.Offset <= b.Offset && b.Offset < reached.Offset {
						read[b.ID]++
					}
				}
				return nil
			}
			for range 4 {
				steps := 0
				_, err := r.scrubInSteps(func() error {
					steps++
					if steps == 3 {
						return errStop
					}
					return nil
				})
				require.ErrorIs(t, err, errStop)
				reopen(r)
				require.EqualValues(t, len(read), r.private().ScrubStatus().Current.Blocks)
			}
			report := r.scrub()
			require.True(t, report.Resumed)
			require.EqualValues(t, len(all), report.Blocks)
			require.Equal(t, r.txn.State().StoredBytes, report.Bytes)
			for _, b := range all {
				require.Equal(t, 1, read[b.ID])
			}

			reopen(r)
			status := r.private().ScrubStatus()
			require.Nil(t, status.Current)
			require.Equal(t, report.Summary, *status.Last)
			r.requireClean()
		})
	}
}

func TestScrubNamesWhatACheckNames(t *testing.T) {
	eachSeed(t, 6, 200, func(t *testing.T, random *rand.Rand) {
		disk := memdisk.New(64 << 20)
		if random.IntN(2) == 0 {
			disk = asEncrypted(t, disk)
		}
		r := newRig(t, disk).openForDeltas()
		r.putScattered()
		r.putChain(12, 1000)
		_, err := r.CreateSnapshot("s")
		require.NoError(t, err)
		r.deleteFiles("a", "f2")
		r.remount()
		require.Zero(t, r.requireScrubAgreesWithCheck().DamagedBlocks)

		all := r.everyBlock()
		for _, i := range random.Perm(len(all))[:6] {
			r.flip(blockstore.Segment, all[i].Segment, int(all[i].Offset)+random.IntN(int(all[i].StoredSize)))
		}
		name := blockstore.Name{Kind: blockstore.Segment, Number: all[random.IntN(len(all))].Segment}
		r.close()
		if random.IntN(2) == 0 {
			require.NoError(t, r.disk.Remove(name))
		} else {
			r.disk.Edit(name, func(data []byte) []byte { return data[:len(data)/2] })
		}
		r.open()
		report := r.requireScrubAgreesWithCheck()
		require.GreaterOrEqual(t, report.DamagedBlocks, int64(6))
		require.Zero(t, report.HealedBlocks)
		require.NotEmpty(t, report.NotHealed)
	})
}

func TestScrubRemembersDamageFromBeforeARestartUnlessItWasDeleted(t *testing.T) {
	r := openRigForDeltas(t)
	r.putScattered()
	for _, name := range []string{"f2", "f3"} {
		b := r.refsOf(name)[0]
		r.flip(blockstore.Segment, b.Segment, int(b.Offset))
	}
	_, err := r.scrubInSteps(func() error {
		if r.private().ScrubStatus().Current.DamagedBlocks == 2 {
			return errKilled
		}
		return nil
	})
	require.ErrorIs(t, err, errKilled)
	r.remount()
	r.deleteFiles("f2")
	report := r.scrub()
	require.True(t, report.Resumed)
	require.EqualValues(t, 1, report.DamagedBlocks)
	require.Equal(t, []string{"f3"}, report.FirstFiles)
}

func TestScrubFindsNoDamageWhileBlocksMoveAndDie(t *testing.T) {
	for _, follows := range []bool{false, true} {
		writer := newObjectRig(t, memdisk.NewWriteOnce(64<<20))
		writer.open()
		writer.putScattered()
		scrubbed := writer
		if follows {
			scrubbed = readerOn(t, writer)
		}
		doomed := []string{"f7", "f4", "f2"}
		report, err := scrubbed.scrubInSteps(func() error {
			if len(doomed) == 0 {
				return nil
			}
			writer.deleteFiles(doomed[0])
			doomed = doomed[1:]
			return writer.Compact()
		})
		require.NoError(t, err)
		require.Empty(t, doomed)
		require.Zero(t, report.DamagedBlocks+report.HealedBlocks)
		require.Positive(t, report.Blocks)
	}
}

func TestScrubStoresABlockAgainThatOnlyACacheStillHas(t *testing.T) {
	r, onRead := openWatchedRig(t)
	bad := r.refsOf("f3")[4]
	*onRead = func(at blockstore.Place, length int) error {
		if at.Segment == bad.Segment && at.Offset <= bad.Offset && bad.Offset < at.Offset+int64(length) {
			return syscall.EIO
		}
		return nil
	}
	frozen := true
	r.private().StartScrubs(0, func() bool { return frozen })
	commit := r.txn.LastCommit()
	report := r.scrub()
	require.Equal(t, []string{"f3"}, report.FirstFiles)
	require.Contains(t, report.NotHealed, "read-only")
	require.Equal(t, commit, r.txn.LastCommit())

	frozen = false
	report = r.scrub()
	require.Zero(t, report.DamagedBlocks)
	require.EqualValues(t, 1, report.HealedBlocks)
	require.NotEqual(t, bad.Segment, r.refsOf("f3")[4].Segment)
	r.remount()
	r.requireHas("f3", sample.Random.Make(3, 10*testBlock))
	r.requireClean()
}

func TestScrubHealsWhatTheBackupHasAndNamesTheRest(t *testing.T) {
	own, backup := healingPair(t, features.All())
	own.putScattered()
	files := own.putChain(12, 1000)
	own.deleteFiles("a")
	own.copyTo(backup)
	own.put("new", sample.Random.Make(99, 2*testBlock))
	own.remount()
	all := own.everyBlock()
	for _, b := range all {
		own.damageBlock(b)
	}
	report := own.scrub()
	require.Equal(t, []string{"new"}, report.FirstFiles)
	require.EqualValues(t, 2, report.DamagedBlocks)
	require.Contains(t, report.NotHealed, heal.ErrNotInBackup.Error())
	require.GreaterOrEqual(t, report.HealedBlocks, int64(60))

	own.deleteFiles("new")
	own.store.backup = nil
	own.remount()
	own.requireHas("c", files["c"])
	own.requireClean()
}

func TestScrubTakesNoOtherFailureForDamage(t *testing.T) {
	r, onRead := openWatchedRig(t)
	// The second batch fails as a whole, and its first block once more alone.
	failures, lasting := []error{nil, syscall.EIO, syscall.EIO, nil, nil, nil}, error(syscall.EMFILE)
	*onRead = func(blockstore.Place, int) error {
		if len(failures) == 0 {
			return lasting
		}
		err := failures[0]
		failures = failures[1:]
		return err
	}
	_, err := r.scrubInSteps(func() error { return nil })
	require.ErrorIs(t, err, syscall.EMFILE)
	require.ErrorIs(t, r.private().ScrubStatus().Problem, syscall.EMFILE)
	lasting = nil
	report := r.scrub()
	require.EqualValues(t, len(r.everyBlock()), report.Blocks)
	require.Zero(t, report.DamagedBlocks+report.HealedBlocks)
	require.NoError(t, r.private().ScrubStatus().Problem)
}

func TestCommandTakesOverTheScrubInTheBackground(t *testing.T) {
	r, onRead := openWatchedRig(t)
	r.scrubber.BatchBytes = testBlock
	started := make(chan struct{})
	reads := 0
	*onRead = func(blockstore.Place, int) error {
		reads++
		if reads == 5 {
			close(started)
			for r.scheduler.Running()["scrub"] < 2 {
				time.Sleep(time.Millisecond)
			}
		}
		return nil
	}
	r.private().StartScrubs(time.Hour, nil)
	<-started
	report, err := r.private().Scrub(nil)
	require.NoError(t, err)
	require.EqualValues(t, len(r.everyBlock()), report.Blocks)
	require.Equal(t, report.Summary, *r.private().ScrubStatus().Last)
}

func TestScrubbedCopyCanStillBeUpdated(t *testing.T) {
	source, target := openRigForDeltas(t), newTarget(t, memdisk.New(64<<20))
	require.NoError(t, source.private().EnableFeatures(features.All()))
	for round := range 2 {
		source.put(fmt.Sprint("f", round), sample.Random.Make(1, 5*testBlock))
		source.scrub()
		_, err := target.copyFrom(source, false)
		require.NoError(t, err)
		target.open()
		require.Equal(t, round == 0, target.private().ScrubStatus().Last == nil)
		require.EqualValues(t, len(source.everyBlock()), target.scrub().Blocks)
		target.close()
	}
}
