package volume

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"path"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
)

// diffRig has operations on paths, each of which must succeed.
type diffRig struct{ *rig }

func openDiffRig(t tester, enabled features.Set) diffRig {
	r := openRig(t)
	require.NoError(t, r.private().EnableFeatures(enabled))
	return diffRig{r}
}

// withAndWithoutLists runs a test on a new store, and on one from before the change lists.
func withAndWithoutLists(t *testing.T, test func(*testing.T, diffRig)) {
	for name, enabled := range map[string]features.Set{"new": features.All(), "old": {}} {
		t.Run(name, func(t *testing.T) { test(t, openDiffRig(t, enabled)) })
	}
}

func (r diffRig) ino(at string) Ino {
	if at == "." {
		return Root
	}
	attr, err := r.Lookup(r.ino(path.Dir(at)), path.Base(at))
	require.NoError(r.t, err, at)
	r.Forget(attr.Ino, 1)
	return attr.Ino
}

// make creates files, and directories for the paths that end in a slash.
func (r diffRig) make(paths ...string) {
	for _, at := range paths {
		at, isDirectory := strings.CutSuffix(at, "/")
		mode := map[bool]uint32{false: syscall.S_IFREG | 0o644, true: syscall.S_IFDIR | 0o755}[isDirectory]
		attr, err := r.Create(r.ino(path.Dir(at)), path.Base(at), NewFile{Mode: mode})
		require.NoError(r.t, err)
		r.Forget(attr.Ino, 1)
	}
}

func (r diffRig) remove(paths ...string) {
	for _, at := range paths {
		at, isDirectory := strings.CutSuffix(at, "/")
		require.NoError(r.t, r.Remove(r.ino(path.Dir(at)), path.Base(at), isDirectory))
	}
}

func (r diffRig) move(from, to string) {
	require.NoError(r.t, r.Rename(r.ino(path.Dir(from)), path.Base(from), r.ino(path.Dir(to)), path.Base(to), RenameOptions{}))
}

func (r diffRig) link(from, to string) {
	attr, err := r.Link(r.ino(from), r.ino(path.Dir(to)), path.Base(to))
	require.NoError(r.t, err)
	r.Forget(attr.Ino, 1)
}

func (r diffRig) edit(at string, offset int64, data []byte) {
	file, err := r.OpenFile(r.ino(at))
	require.NoError(r.t, err)
	defer file.Close()
	require.NoError(r.t, file.WriteAt(data, offset))
}

func (r diffRig) set(at string, change AttrChange) {
	_, err := r.SetAttr(r.ino(at), change)
	require.NoError(r.t, err)
}

func (r diffRig) snap(name string) {
	_, err := r.CreateSnapshot(name)
	require.NoError(r.t, err)
}

func (r diffRig) requireDiff(older, newer string, want ...string) {
	changes, err := changesOf(r.Volume, older, newer)
	require.NoError(r.t, err)
	var got []string
	for _, c := range changes {
		got = append(got, strings.Join(strings.Fields(fmt.Sprint(c.Action, " ", c.From, " ", c.Path, " ", strings.Join(c.What.Names(), ","))), " "))
	}
	require.Equal(r.t, want, got)
}

func TestDiffFollowsRenamedAndRemovedDirectories(t *testing.T) {
	withAndWithoutLists(t, func(_ *testing.T, r diffRig) {
		r.make("d/", "d/e/", "d/e/edited", "d/e/gone", "d/e/same", "d/saved", "old/", "old/f/", "old/f/lost", "old/f/rescued", "back", "over", "under")
		r.snap("a")
		r.move("d", "moved")
		r.edit("moved/e/edited", 0, []byte("x"))
		r.make("moved/temporary", "new/", "new/file", "brief")
		r.move("moved/temporary", "moved/saved")
		r.move("old/f/rescued", "new/rescued")
		r.edit("new/rescued", 0, []byte("x"))
		r.remove("moved/e/gone", "old/f/lost", "old/f/", "old/", "brief")
		r.move("back", "away")
		r.move("away", "back")
		r.move("over", "under")
		want := []string{
			"renamed d moved", "changed moved/e/edited contents", "removed d/e/gone", "changed moved/saved replaced",
			"added new", "added new/file", "renamed old/f/rescued new/rescued contents",
			"removed old", "removed old/f", "removed old/f/lost", "removed under", "renamed over under",
		}
		r.requireDiff("a", "", want...)
		r.snap("b")
		r.remove("new/file")
		r.move("moved", "again")
		r.requireDiff("b", "b")
		r.requireDiff("a", "b", want...)
	})
}

func TestDiffListsEveryNameOfAChangedFile(t *testing.T) {
	withAndWithoutLists(t, func(_ *testing.T, r diffRig) {
		r.make("d/", "e/", "e/f/", "gone/", "d/many", "d/once", "d/quiet")
		r.link("d/many", "e/f/1")
		r.link("d/many", "d/2")
		r.link("d/once", "gone/newest")
		r.remove("gone/newest", "gone/")
		r.snap("a")
		r.edit("d/many", 0, []byte("x"))
		r.edit("d/once", 0, []byte("x"))
		r.link("d/quiet", "e/link")
		r.requireDiff("a", "", "changed d/2 contents", "changed d/many contents", "changed d/once contents", "changed e/f/1 contents", "added e/link")
	})
}

func TestDiffSeesWhatProgramsCanSee(t *testing.T) {
	withAndWithoutLists(t, func(t *testing.T, r diffRig) {
		const farAway = 3 * index.MapPageSize * testBlock
		text, then := sample.Text.Make(1, 3*testBlock), time.Unix(1e9, 0)
		r.make("copy", "hole", "original", "owned", "rewritten", "sly", "touched", "touched dir/")
		for _, name := range []string{"copy", "original", "rewritten", "sly"} {
			r.edit(name, 0, text)
		}
		r.edit("hole", farAway, text)
		setTimes := func() {
			for _, name := range []string{"hole", "rewritten", "sly"} {
				r.set(name, AttrChange{Mtime: &then})
			}
		}
		setTimes()
		require.NoError(t, r.SetXattr(Root, policy.XattrPrefix+"codec", []byte(codec.Zstd.String()), XattrOptions{}))
		r.snap("a")

		shared, err := r.Dedup([]Ino{Root}, nil)
		require.NoError(t, err)
		recompressed, err := r.Recompress([]Ino{Root}, nil)
		require.NoError(t, err)
		require.Positive(t, min(shared.Changed, recompressed.Changed))
		require.NoError(t, r.SetXattr(r.ino("copy"), policy.XattrPrefix+"dedup", []byte("auto"), XattrOptions{}))
		require.NoError(t, r.RemoveXattr(r.ino("copy"), policy.XattrPrefix+"dedup"))
		r.edit("rewritten", 0, text)
		r.set("touched dir", AttrChange{Mtime: &then})
		r.set("original", AttrChange{Atime: &then})
		setTimes()
		r.requireDiff("a", "")

		r.edit("sly", testBlock, bytes.ToUpper(text[:testBlock]))
		r.edit("hole", 0, []byte("x"))
		setTimes()
		r.set("touched", AttrChange{Mtime: &then})
		r.set("owned", AttrChange{GID: new(uint32(7))})
		r.set(".", AttrChange{Mode: new(uint32(syscall.S_IFDIR | 0o700))})
		r.requireDiff("a", "", "changed . mode", "changed hole contents", "changed owned owner", "changed sly contents", "changed touched time")
	})
}

func TestDiffSeesAChangeThatKeepsTheChecksum(t *testing.T) {
	endingInItsChecksum := func(seed uint64) []byte {
		record := sample.Text.Make(seed, testBlock-4)
		return binary.LittleEndian.AppendUint32(record, codec.Checksum(record))
	}
	old, current, then := endingInItsChecksum(1), endingInItsChecksum(2), time.Unix(1e9, 0)
	require.Equal(t, codec.Checksum(old), codec.Checksum(current))

	r := openDiffRig(t, features.All())
	r.put("image", bytes.Repeat(old, 20))
	r.set("image", AttrChange{Mtime: &then})
	r.snap("a")
	r.edit("image", 0, append(bytes.Repeat(old, 19), current...))
	r.set("image", AttrChange{Mtime: &then})
	r.requireDiff("a", "", "changed image contents")
}

func TestDiffIgnoresQuotas(t *testing.T) {
	r := openDiffRig(t, features.All())
	r.make("d/", "d/e/", "d/e/file")
	r.snap("a")
	before := r.txn.LastCommit()
	err := r.private().SetQuota(quota.Key{Kind: quota.Directory, ID: uint64(r.ino("d"))}, quota.Change{Files: new(int64(10))})
	require.NoError(t, err)
	require.Greater(t, r.txn.LastCommit(), before)
	r.requireDiff("a", "")
}

func TestDiffFindsTheNamesThatARestoreBringsBack(t *testing.T) {
	withAndWithoutLists(t, func(t *testing.T, r diffRig) {
		r.make("d/", "d/first", "d/second", "d/third")
		r.snap("a")
		r.remove("d/first", "d/third")
		r.make("d/later")
		r.snap("b")
		_, err := r.BeginRestore("a")
		require.NoError(t, err)
		_, err = changesOf(r.Volume, "b", "")
		require.ErrorContains(t, err, "a restore is unfinished")
		r.remount()
		// This gets the offset that d/later had.
		r.make("d/newest")
		r.requireDiff("a", "", "added d/newest")
		r.requireDiff("b", "", "added d/first", "removed d/later", "added d/newest", "added d/third")
	})
}

func TestDiffIsOfOneMomentAndHoldsUpNothing(t *testing.T) {
	r := openDiffRig(t, features.All())
	r.make("d/", "d/1", "d/2")
	r.snap("a")
	r.remove("d/1", "d/2", "d/")
	r.make("e/", "e/1")
	var paths []string
	require.NoError(t, r.private().DiffSnapshots("a", "", func(c private.Change) error {
		if len(paths) == 0 {
			_, err := r.DeleteSnapshot("a", nil)
			require.NoError(t, err)
			r.remove("e/1")
			require.NoError(t, r.Compact())
		}
		paths = append(paths, c.Path)
		return nil
	}))
	require.Equal(t, []string{"d", "d/1", "d/2", "e", "e/1"}, paths)

	r.snap("a")
	r.make("1", "2")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	require.NoError(t, r.Sync())
	require.ErrorIs(t, r.snapshots.Diff(ctx, "a", "", func(private.Change) error {
		require.NoError(t, ctx.Err())
		cancel()
		return nil
	}), context.Canceled)
}

func TestSnapshotsFreeTogetherWhatNoneHoldsAlone(t *testing.T) {
	withAndWithoutLists(t, func(t *testing.T, r diffRig) {
		const size = 8 * testBlock
		r.put("in a, b and c", sample.Random.Make(1, size))
		r.put("in a and b", sample.Random.Make(2, size))
		r.snap("a")
		r.snap("b")
		r.remove("in a and b")
		r.snap("c")
		r.remove("in a, b and c")
		for names, want := range map[string]int64{"a": 0, "b": 0, "a c": 0, "b a b": size, "c a b": 2 * size} {
			freed, err := r.private().FreedByDeleting(strings.Fields(names))
			require.NoError(t, err)
			require.Equal(t, want, freed, names)
		}
		_, err := r.private().DeleteSnapshots([]string{"a", "typo"}, nil)
		require.ErrorContains(t, err, `no snapshot "typo"`)
		require.Len(t, r.snapshotList(), 3)

		// Whoever has chosen a snapshot must not delete another that has got its name since.
		chosen := r.snapshotList()[:1]
		freed, err := r.private().DeleteSnapshots([]string{"b", "a"}, nil)
		require.NoError(t, err)
		require.EqualValues(t, size, freed)
		r.snap("a")
		freed, err = r.snapshots.DeleteSet(background, chosen, nil)
		require.NoError(t, err)
		require.Zero(t, freed)
		require.Len(t, r.snapshotList(), 2)
		r.requireClean()
	})
}

// Each power cut is followed by a check, which compares the change lists with the history, and by a diff.
func TestPowerCutWhileChangeListsAreFilled(t *testing.T) {
	// In some workloads, another step enables the feature before there is a history.
	for seed := uint64(0); seed < 100; seed++ {
		if h, steps := recordFilling(t, seed); steps > 2 {
			require.NoError(t, h.firstFault(t, 1))
			return
		}
	}
	t.Fatal("no workload has had a gap in its change lists")
}

// recordFilling enables the change lists in the middle of a workload, and returns how many small steps it took to fill them.
func recordFilling(t *testing.T, seed uint64) (h *history, fills int) {
	step := 0
	h = recordMostly(t, seed, 60, honest, func(w *workload) {
		step++
		w.snapshots.MaxStepWeight = 2
		hasGap, err := w.txn.Index.ChangeListsHaveGap()
		require.NoError(t, err)
		switch {
		case step == 24:
			w.durably(w.txn.EnableFeatures(background, features.Of(features.ChangeLists)))
		case step == 36:
			require.NoError(t, w.resume())
		case hasGap && step%2 == 0:
			// Other commits add and drop records on both sides of the gap.
			fills++
			w.durably(w.commit(func(e *txn.Edit) error { return e.FillChangeLists(1) }))
		case step%5 == 0:
			w.snapshot()
		default:
			[]func(){w.create, w.write, w.attributes}[step%3]()
		}
		w.requireRightDiffs()
	})
	return h, fills
}

func TestEnablingChangeListsListsTheOldHistory(t *testing.T) {
	r := diffRig{rigWithSnapshots(t, 3, 20)}
	r.snapshots.MaxStepWeight = 4
	before := r.txn.LastCommit()
	require.NoError(t, r.private().EnableFeatures(features.Of(features.ChangeLists)))
	require.Greater(t, r.txn.LastCommit(), before+3, "the work is done in steps")
	hasGap, err := r.txn.Index.ChangeListsHaveGap()
	require.NoError(t, err)
	require.False(t, hasGap)
	r.requireClean()
	r.requireDiff("3", "4", "changed busy contents,xattrs")
}

// rigWithChurn has a directory of so many files. A tenth of them change before each snapshot, but for two quiet snapshots in
// the middle.
func rigWithChurn(t tester, files, snapshots int) diffRig {
	r := openDiffRig(t, features.All())
	for n := range files {
		r.make(fmt.Sprint(n))
	}
	r.make("last")
	for n := range snapshots {
		if n == snapshots/2 {
			r.snap("before")
			r.edit("last", 0, []byte("x"))
			r.snap("quiet")
			r.edit("last", 1, []byte("y"))
			r.move("0", "renamed")
			r.make("added")
			r.snap("after")
		}
		for k := 1; k < files; k += 10 {
			r.edit(fmt.Sprint(k), 0, fmt.Append(nil, n))
		}
		r.snap(fmt.Sprint(n))
	}
	require.NoError(t, r.Compact())
	return r
}

func TestSnapshotCommandsCostOnlyTheirOwnWork(t *testing.T) {
	costs := map[string][]uint64{}
	for _, size := range []struct{ files, snapshots int }{{200, 10}, {5000, 10}, {200, 250}} {
		r := rigWithChurn(t, size.files, size.snapshots)
		measure := func(name string, work func()) { costs[name] = append(costs[name], allocationsOf(work)) }
		measure("comparing", func() { r.requireDiff("before", "after", "added added", "changed last contents", "renamed 0 renamed") })
		measure("deleting", func() {
			freed, err := r.private().DeleteSnapshots([]string{"quiet"}, nil)
			require.NoError(t, err)
			require.EqualValues(t, 1, freed)
		})
		measure("committing", func() { r.put("last", []byte("z")) })
		measure("creating", func() { r.snap("new") })
	}
	for work, cost := range costs {
		if max(cost[1], cost[2]) >= 2*cost[0] {
			t.Errorf("%s takes %d allocations in a small volume, %d with many files, and %d with many snapshots", work, cost[0], cost[1], cost[2])
		}
	}
}

// BenchmarkDiff compares two neighbours among many snapshots of a large directory.
func BenchmarkDiff(b *testing.B) {
	for _, size := range []struct{ files, snapshots int }{{1000, 10}, {100_000, 10}, {1000, 1000}} {
		r := rigWithChurn(b, size.files, size.snapshots)
		b.Run(fmt.Sprintf("%d files, %d snapshots", size.files, size.snapshots), func(b *testing.B) {
			for b.Loop() {
				r.requireDiff("before", "after", "added added", "changed last contents", "renamed 0 renamed")
			}
		})
	}
}
