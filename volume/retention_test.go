package volume

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
)

func scheduledRig(t *testing.T, change string) *rig {
	r := openRig(t)
	require.NoError(t, r.private().EnableFeatures(features.All()))
	require.NoError(t, r.private().ChangeSchedule(change))
	return r
}

func atHour(hour int) time.Time { return scheduleEpoch.Add(time.Duration(hour) * time.Hour) }

func autoName(hour int) string { return "auto-" + atHour(hour).Format("20060102T150405Z") }

// tick does what the daemon does now and then.
func (r *rig) tick(now time.Time) (outcome private.ScheduleOutcome) {
	if r.private().ScheduleIsDue(now) {
		mayTake := r.private().ScheduleMayTake(now)
		var err error
		outcome, err = r.private().RunSchedule(now)
		require.NoError(r.t, err)
		require.True(r.t, mayTake || outcome.Created == "", "the snapshot would lack mapped writes")
	}
	return outcome
}

// rewriteHourly replaces a file before each of the first hours, so that each snapshot alone holds the given bytes.
func (r *rig) rewriteHourly(hours, bytes int) {
	for hour := range hours {
		r.put("a", sample.Random.Make(uint64(hour), bytes))
		require.Equal(r.t, autoName(hour), r.tick(atHour(hour)).Created)
	}
}

func TestScheduleTakesASnapshotOnlyAfterAChange(t *testing.T) {
	r := scheduledRig(t, "hourly=100")
	text := sample.Text.Make(1, 4*testBlock)
	r.put("a", text)
	r.put("b", text)
	a, err := r.Lookup(Root, "a")
	require.NoError(t, err)
	hour := 0
	require.NotEmpty(t, r.tick(atHour(hour)).Created)

	for what, keepsFiles := range map[string]func() error{
		"nothing": func() error { return nil },
		"a read":  func() error { return r.files.RecordAccess(background, 2) },
		"a snapshot by hand": func() error {
			_, err := r.CreateSnapshot("mine")
			return err
		},
		"dedup": func() error {
			outcome, err := r.Dedup([]Ino{Root}, nil)
			require.Positive(t, outcome.Changed)
			return err
		},
		"a remount and recompress": func() error {
			r.options.Setting = codec.Default()
			r.remount()
			outcome, err := r.Recompress([]Ino{Root}, nil)
			require.Positive(t, outcome.Changed)
			return errors.Join(err, r.Compact())
		},
	} {
		require.NoError(t, keepsFiles(), what)
		hour++
		require.Empty(t, r.tick(atHour(hour)).Created, what)
	}
	for i, change := range []func() error{
		func() error { return r.write("a", 1, []byte("x")) },
		func() error { return r.withFile("a", func(f *File) error { return f.WriteBack([]byte("y"), 0) }) },
		func() error { return r.SetXattr(a.Ino, "user.k", []byte("v"), XattrOptions{}) },
		func() error { return r.Rename(Root, "b", Root, "c", RenameOptions{}) },
		func() error { return r.Remove(Root, "c", false) },
		func() error {
			_, err := r.Create(Root, "d", NewFile{Mode: syscall.S_IFDIR})
			return err
		},
		func() error {
			_, err := r.BeginRestore("mine")
			r.remount()
			return err
		},
	} {
		require.NoError(t, change(), i)
		require.Empty(t, r.tick(atHour(hour).Add(59*time.Minute)).Created, "a second snapshot in one hour")
		hour++
		require.Equal(t, autoName(hour), r.tick(atHour(hour)).Created, i)
	}
	r.requireClean()
}

func TestScheduleDeletesOnlyItsOwnSnapshots(t *testing.T) {
	r := scheduledRig(t, "hourly=3 daily=2")
	// The name does not make a snapshot the schedule's.
	_, err := r.CreateSnapshot(autoName(-1))
	require.NoError(t, err)
	r.rewriteHourly(30, testBlock)
	want := []string{autoName(-1), autoName(23), autoName(27), autoName(28), autoName(29)}
	require.Equal(t, want, r.private().SnapshotNames())

	r.remount()
	years := atHour(10 * 365 * 24)
	require.Empty(t, r.tick(years).Names, "time alone makes no snapshot expire")

	r.put("a", []byte("changed"))
	preview, err := r.private().PreviewSchedule("hourly=0", years)
	require.NoError(t, err)
	require.Equal(t, want, r.private().SnapshotNames())
	require.Equal(t, private.Deletion{Names: want[1:4], FreedBytes: 3 * testBlock}, preview.Deletion)
	require.NoError(t, r.private().ChangeSchedule("hourly=0"))
	require.Equal(t, preview, r.tick(years))

	require.NoError(t, r.private().ChangeSchedule("off"))
	r.put("a", []byte("again"))
	require.False(t, r.private().ScheduleIsDue(years.AddDate(1, 0, 0)))
	require.Len(t, r.private().SnapshotNames(), 3)
	r.requireClean()
}

func TestLowSpaceDropsNoMoreSnapshotsThanHelp(t *testing.T) {
	const size = 1 << 20
	r := scheduledRig(t, "hourly=100")
	r.put("a", sample.Random.Make(100, size))
	_, err := r.CreateSnapshot("mine")
	require.NoError(t, err)
	r.rewriteHourly(6, size)
	r.put("a", sample.Random.Make(101, size))
	require.NoError(t, r.Compact())
	free := func() int64 {
		usage, err := r.Usage()
		require.NoError(t, err)
		return usage.FreeBytes
	}
	runWith := func(minFree int64) []string {
		require.NoError(t, r.private().ChangeSchedule(fmt.Sprint("min_free=", minFree)))
		return r.tick(atHour(5)).Names
	}

	require.Empty(t, runWith(free()-size))
	require.Empty(t, runWith(1<<40), "the snapshots hold next to nothing of that")
	require.False(t, r.private().ScheduleIsDue(atHour(5).Add(time.Second)), "a search that cannot help is not repeated at once")
	require.ErrorContains(t, r.private().Schedule().Problem, "min_free asks for 1.0 TiB")

	minFree := free() + size*3/2
	require.Equal(t, []string{autoName(0), autoName(1)}, runWith(minFree))
	require.GreaterOrEqual(t, free(), minFree)
	require.False(t, r.private().ScheduleIsDue(atHour(5).Add(2*time.Minute)))

	// A writer takes the space between two hours.
	r.put("b", sample.Random.Make(102, 10*size))
	require.False(t, r.private().ScheduleMayTake(atHour(5).Add(3*time.Minute)), "a run for low space leaves the kernel's cache alone")
	require.Len(t, r.tick(atHour(5).Add(3*time.Minute)).Names, 3)
	require.Equal(t, []string{"mine", autoName(5)}, r.private().SnapshotNames())
	r.requireClean()
}

func TestAnUnmetMinFreeIsAProblemUntilSpaceIsFreed(t *testing.T) {
	const size = 1 << 20
	r := scheduledRig(t, "hourly=2")
	r.tick(atHour(0))
	r.put("large", sample.Random.Make(1, 4*size))
	require.NoError(t, r.Compact())
	usage, err := r.Usage()
	require.NoError(t, err)
	require.NoError(t, r.private().ChangeSchedule(fmt.Sprint("min_free=", usage.FreeBytes+2*size)))
	r.tick(atHour(0).Add(time.Second))
	require.ErrorContains(t, r.private().Schedule().Problem, "lower min_free")

	require.NoError(t, r.Remove(Root, "large", false))
	require.NoError(t, r.Compact())
	r.tick(atHour(0).Add(2 * time.Second))
	require.NoError(t, r.private().Schedule().Problem)
	require.False(t, r.private().ScheduleIsDue(atHour(0).Add(3*time.Second)))
}

func TestScheduleReportsAFullDiskAndGoesOn(t *testing.T) {
	r := scheduledRig(t, "hourly=2")
	r.rewriteHourly(2, testBlock)
	r.disk.SetNeighbour(true)
	for i := 0; r.write(fmt.Sprint("filler", i), 0, nil) == nil; i++ {
		require.Less(t, i, 100_000)
	}
	require.NoError(t, r.Remove(Root, "a", false))
	_, err := r.private().RunSchedule(atHour(2))
	require.ErrorIs(t, err, errNoSpace)
	require.ErrorContains(t, r.private().Schedule().Problem, "full")
	require.Len(t, r.private().SnapshotNames(), 2, "no snapshot expires for one that was not taken")
	require.False(t, r.private().ScheduleIsDue(atHour(2).Add(time.Second)))

	require.NoError(t, r.private().ChangeSchedule("hourly=1"), "a full disk must not keep a user from keeping less")
	outcome, _ := r.private().RunSchedule(atHour(2))
	require.Equal(t, []string{autoName(0)}, outcome.Names)

	r.disk.SetNeighbour(false)
	require.NotEmpty(t, r.tick(atHour(2).Add(time.Minute)).Created)
	require.NoError(t, r.private().Schedule().Problem)
}

func TestPruneKeepsWhatEitherRuleKeeps(t *testing.T) {
	r := scheduledRig(t, "hourly=100")
	r.rewriteHourly(5, testBlock)
	prune := func(rule private.PruneRule) []string {
		planned, err := r.private().PruneSnapshots(rule, true, nil)
		require.NoError(t, err)
		done, err := r.private().PruneSnapshots(rule, false, nil)
		require.NoError(t, err)
		require.Equal(t, planned, done)
		return done.Names
	}
	require.Empty(t, prune(private.PruneRule{KeepLast: 9}))
	require.Equal(t, []string{autoName(0)}, prune(private.PruneRule{KeepLast: 1, Before: atHour(1)}))
	require.Equal(t, []string{autoName(1)}, prune(private.PruneRule{KeepLast: 3, Before: atHour(9)}))
	for _, name := range []string{"one", "two"} {
		_, err := r.CreateSnapshot(name)
		require.NoError(t, err)
	}
	_, err := r.private().PruneSnapshots(private.PruneRule{}, false, nil)
	require.ErrorContains(t, err, "(2 manual, 3 scheduled); add --kind")
	require.Equal(t, []string{autoName(2)}, prune(private.PruneRule{KeepLast: 2, Kind: "scheduled"}))
	require.Equal(t, []string{"one"}, prune(private.PruneRule{KeepLast: 1, Kind: "manual"}))
	require.Equal(t, []string{autoName(3), autoName(4)}, prune(private.PruneRule{KeepLast: 1, Kind: "all"}))
	r.requireClean()
}

// A power cut may come at any point of a change of the schedule and of its run. The next run then finishes the work.
func TestPowerCutLeavesTheScheduleAbleToFinish(t *testing.T) {
	r := scheduledRig(t, "hourly=4")
	r.rewriteHourly(4, 40*testBlock)
	last := sample.Random.Make(9, testBlock)
	r.put("b", last)
	var images []memdisk.Image
	r.disk.Before(func(_ memdisk.Op, _ blockstore.Name, image func() memdisk.Image) error {
		images = append(images, image())
		return nil
	})
	require.NoError(t, r.private().ChangeSchedule("hourly=2"))
	acknowledged := len(images)
	require.Len(t, r.tick(atHour(4)).Names, 3)
	r.close()

	after, random, seen := newRig(t, nil), rand.New(rand.NewPCG(1, 2)), map[int]bool{}
	for i, image := range images {
		after.disk = image.AfterPowerCut(random)
		after.store.Disk = after.disk
		require.NoError(t, os.RemoveAll(after.store.IndexPath))
		after.open()
		hourly := after.private().Schedule().Schedule.Hourly
		require.True(t, hourly == 2 || hourly == 4 && i < acknowledged, "hourly=%d at operation %d", hourly, i)
		seen[len(after.snapshotList())] = true

		after.tick(atHour(4))
		require.Equal(t, []string{autoName(1), autoName(2), autoName(3), autoName(4)}[4-hourly:], after.private().SnapshotNames())
		tree, err := readTree(after.Volume, inSnapshot(after.snapshotList().Named(autoName(4)), Root))
		require.NoError(t, err)
		require.Equal(t, last, tree.children["b"].data)
		after.txn.Recovery.IndexProblem = nil
		after.requireClean()
		after.kill()
	}
	require.Equal(t, map[int]bool{4: true, 5: true, 2: true}, seen)
}

func TestCheckFindsSettingsInAStoreWithoutTheFeature(t *testing.T) {
	r := openRig(t)
	r.spoilIndex(func(b *index.Batch, _ *index.BlockTable) { b.SetSetting(index.CopiedSetting("schedule"), "daily=1") })
	require.Contains(t, fmt.Sprint(r.check().IndexProblems), "lacks the feature retention")
}

func TestAScheduleThatCannotBeReadDeletesNothingAndCanBeEnded(t *testing.T) {
	r := scheduledRig(t, "hourly=2")
	r.rewriteHourly(2, testBlock)
	require.NoError(t, r.commit(func(e *txn.Edit) error {
		e.SetSetting(index.CopiedSetting("schedule"), "hourly=1 nonsense")
		return nil
	}))
	require.ErrorContains(t, r.private().Schedule().Problem, "nonsense")
	require.False(t, r.private().ScheduleIsDue(atHour(9)))
	require.ErrorContains(t, r.private().ChangeSchedule("daily=1"), "off")
	require.NoError(t, r.private().ChangeSchedule("off"))
	require.NoError(t, r.private().Schedule().Problem)
	require.Len(t, r.private().SnapshotNames(), 2)
}
