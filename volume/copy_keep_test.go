package volume

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
)

// keptReport is all that a copy reports.
type keptReport struct {
	CopyReport
	private.CopyDetails
}

// copyWith copies a volume that is open and has been synced, or a store that is closed.
func (r *rig) copyWith(from *rig, config private.CopyConfig, verify bool) (report keptReport, err error) {
	run := func(source *Volume) {
		config.Details = &report.CopyDetails
		source.private().ConfigureCopy(config)
		r.store.Reserved, _ = r.disk.Reserve(0)
		report.CopyReport, err = CopyWith(source, r.store, r.options, CopyOptions{Verify: verify})
	}
	if from.Volume == nil {
		from.inspect(func() { run(from.Volume) })
		return report, err
	}
	require.NoError(r.t, from.Sync())
	source := readerOn(r.t, from)
	defer source.kill()
	run(source.Volume)
	return report, err
}

// backUp takes the number of copies to keep, or nothing.
func (r *rig) backUp(from *rig, keep ...int) keptReport {
	var config private.CopyConfig
	if len(keep) > 0 {
		config.Keep = &keep[0]
	}
	report, err := r.copyWith(from, config, false)
	require.NoError(r.t, err)
	return report
}

func anotherTarget(t tester, id byte) *rig {
	target := newTarget(t, memdisk.New(64<<20))
	target.store.Superblock.ID[2] = id
	return target
}

// trees describes each tree of a closed store by its snapshot's name, and checks the store. The live tree has the empty name.
func (r *rig) trees() map[string]string {
	trees := map[string]string{}
	r.inspect(func() {
		live, err := readTree(r.Volume, Root)
		require.NoError(r.t, err)
		trees[""] = live.String()
		all, err := readTree(r.Volume, SnapshotsDirectory)
		require.NoError(r.t, err)
		for name, tree := range all.children {
			trees[name] = tree.String()
		}
		require.Len(r.t, r.snapshotList(), len(all.children))
		r.requireClean()
	})
	return trees
}

func (w *workload) trees() map[string]string {
	trees := map[string]string{"": w.root.String()}
	for _, s := range w.kept {
		trees[s.name] = s.root.String()
	}
	return trees
}

// keeper is a target, and the model of the copies that it keeps.
type keeper struct {
	*rig
	keep   int
	copies []string // their trees, the oldest first
	live   string   // is empty until the target has files
}

// expect updates the model after a copy of the given trees, and returns the trees that the target must have.
func (k *keeper) expect(source map[string]string, keep *int, report keptReport) map[string]string {
	isFirst, added := k.keep == 0, len(report.Keeping.Added)
	if keep != nil {
		k.keep = *keep
	}
	// The model has no times, so the target may see a change where the model sees none, but never the reverse.
	if added == 2 {
		require.True(k.t, isFirst)
		k.copies = append(k.copies, k.live)
	} else if isFirst && k.keep > 1 && k.live != "" {
		require.Equal(k.t, k.live, source[""], "the files that the target had were not kept")
	}
	if added > 0 {
		k.copies = append(k.copies, source[""])
	}
	k.copies, k.live = k.copies[max(len(k.copies)-k.keep, 0):], ""
	if strings.Count(source[""], "\n") > 1 {
		k.live = source[""]
	}
	if k.keep > 0 {
		require.Equal(k.t, source[""], k.copies[len(k.copies)-1])
	}
	require.Len(k.t, report.Keeping.Copies, len(k.copies))
	want := maps.Clone(source)
	for i, name := range report.Keeping.Copies {
		require.NotContains(k.t, want, name)
		want[name] = k.copies[i]
	}
	return want
}

// copyAndCheck also checks that a dry run foretells the copy.
func (k *keeper) copyAndCheck(from *rig, source map[string]string, keep *int, verify bool) map[string]string {
	preview, err := k.copyWith(from, private.CopyConfig{Keep: keep, DryRun: true}, false)
	require.NoError(k.t, err)
	report, err := k.copyWith(from, private.CopyConfig{Keep: keep}, verify)
	require.NoError(k.t, err)
	require.Zero(k.t, report.LostKeptBlocks)
	summary := func(r keptReport) string {
		return fmt.Sprint(r.Blocks, r.StoredBytes, r.RemovedInodes, r.RemovedBytes, r.RemovedSnapshots, r.Keeping.Expired, len(r.Keeping.Added))
	}
	if report.Blocks == preview.Blocks {
		// Otherwise the copy has given up blocks that an unfinished one had staged.
		require.Equal(k.t, summary(preview), summary(report))
	}
	if len(report.Keeping.Added) == 2 && k.live == "" {
		// The target's tree was empty again, but had had files.
		k.live = k.trees()[report.Keeping.Added[0]]
	}
	want := k.expect(source, keep, report)
	require.Equal(k.t, want, k.trees())
	k.inspect(k.requireTrueDiffs)
	return want
}

// requireTrueDiffs compares each snapshot with the next one, and the oldest with the live tree.
func (r *rig) requireTrueDiffs() {
	require.NoError(r.t, checkOldestDiff(r.Volume))
	all, err := readTree(r.Volume, SnapshotsDirectory)
	require.NoError(r.t, err)
	list := r.snapshotList()
	for i := 1; i < len(list); i++ {
		older, newer := list[i-1].Name, list[i].Name
		changes, err := changesOf(r.Volume, older, newer)
		require.NoError(r.t, err)
		require.NoError(r.t, checkChanges(all.children[older], all.children[newer], changes), "from %s to %s", older, newer)
	}
}

// A backup, and a backup of that, each keep a changing number of copies. The first is cut off, crowded out and mounted in between.
func TestKeptCopiesAgreeWithTheModel(t *testing.T) {
	eachSeed(t, 6, 400, func(t *testing.T, r *rand.Rand) {
		disks := []func(int64) *memdisk.Disk{memdisk.New, memdisk.NewWriteOnce}
		w := newWorkload(newRig(t, disks[r.IntN(2)](64<<20)), r.IntN)
		first, second := &keeper{rig: newTarget(t, disks[r.IntN(2)](128<<20))}, &keeper{rig: anotherTarget(t, 1)}
		w.open()
		newLimit := func(k *keeper) *int {
			if k.keep > 0 && r.IntN(5) > 0 {
				return nil
			}
			return new(r.IntN(5))
		}
		var want map[string]string
		for round := range 10 {
			w.run(r.IntN(40))
			for range r.IntN(3) {
				w.train()
			}
			if file, base := w.choose(false), w.choose(false); file != nil && w.hasDeltas() {
				require.NoError(t, w.Sync())
				w.replacePayloads(w.encodeFileAgainst(file.ino, base.ino, 0))
			}
			if r.IntN(3) == 0 {
				// The source then has a snapshot at the very commit that is copied.
				w.snapshot()
			}
			if round > 0 && r.IntN(2) == 0 {
				first.failToCopy(w, want, r)
			}
			want = first.copyAndCheck(w.rig, w.trees(), newLimit(first), r.IntN(4) == 0)
			again := first.backUp(w.rig)
			require.Empty(t, slices.Concat(again.Keeping.Added, again.Keeping.Expired))
			// The target drops the blocks that the source has yet to sweep.
			require.True(t, again.Blocks == 0 || w.txn.State().Sweeping)

			if r.IntN(3) == 0 {
				first.open()
				if len(first.copies) > 1 {
					_, err := first.DeleteSnapshot(again.Keeping.Copies[0], nil)
					require.NoError(t, err)
					delete(want, again.Keeping.Copies[0])
					first.copies = first.copies[1:]
				}
				// The next copy brings back those that the source still has.
				for _, s := range w.kept {
					if r.IntN(2) == 0 {
						_, err := first.DeleteSnapshot(s.name, nil)
						require.NoError(t, err)
						delete(want, s.name)
					}
				}
				require.NoError(t, errors.Join(first.resume(), first.Compact()))
				first.close()
			}
			if r.IntN(2) == 0 {
				second.copyAndCheck(first.rig, want, newLimit(second), false)
			}
		}

		// The backup takes over, and its kept copies become snapshots like any other.
		w.releaseAll()
		w.rig = first.rig
		first.open()
		all, err := readTree(first.Volume, SnapshotsDirectory)
		require.NoError(t, err)
		w.kept = nil
		for _, s := range first.snapshotList() {
			w.kept = append(w.kept, plainSnapshot{s.Name, all.children[s.Name].joinLinks(map[Ino]*plainFile{})})
		}
		w.run(100)
		w.requireSameTree()
		w.requireClean()
	})
}

// joinLinks makes all names of a file lead to one object, which readTree does not.
func (p *plainFile) joinLinks(seen map[Ino]*plainFile) *plainFile {
	if seen[p.ino] == nil {
		seen[p.ino] = p
		for name, child := range p.children {
			p.children[name] = child.joinLinks(seen)
		}
	}
	return seen[p.ino]
}

// failToCopy stops a copy at a random point, or lets it run out of room. It returns the trees that the target has then.
func (k *keeper) failToCopy(w *workload, before map[string]string, r *rand.Rand) {
	left, crowded := r.IntN(8), r.IntN(3) == 0 && !k.disk.WriteOnce()
	k.disk.Before(func(memdisk.Op, blockstore.Name, func() memdisk.Image) error {
		left--
		return refusal(left < 0 && !crowded, errKilled)
	})
	k.disk.SetNeighbour(crowded)
	report, err := k.copyWith(w.rig, private.CopyConfig{}, false)
	require.True(k.t, err == nil || errors.Is(err, errKilled) || crowded && strings.Contains(err.Error(), "disk is full"), "%v", err)
	k.disk.Before(nil)
	k.disk.SetNeighbour(false)
	got := k.trees()
	if err == nil || !maps.Equal(got, before) {
		require.Equal(k.t, k.expect(w.trees(), nil, report), got)
	}
}

// A power cut at any moment leaves all the old copies or all the new ones, and the next run does not push out one more.
func TestPowerCutDuringACopyThatKeepsOthers(t *testing.T) {
	eachSeed(t, 2, 100, func(t *testing.T, r *rand.Rand) {
		w, target := newWorkload(openRig(t), r.IntN), newTarget(t, memdisk.New(64<<20))
		var nights []string
		for night := range 3 {
			w.run(50)
			w.train()
			w.createIn(w.root, fmt.Sprint("night", night), &plainFile{mode: 0o100640})
			require.NoError(t, w.Sync())
			nights = append(nights, w.root.String())
			if night < 2 {
				target.backUp(w.rig, 2)
			}
		}
		copiesOf := func(r *rig) (copies []string) {
			trees := r.trees()
			r.inspect(func() {
				for _, s := range r.snapshotList() {
					if s.Kind == index.KeptCopy {
						copies = append(copies, trees[s.Name])
					}
				}
			})
			require.Equal(t, copies[len(copies)-1], trees[""])
			return copies
		}
		before := copiesOf(target)

		var mu sync.Mutex
		var moments []moment
		target.disk.Before(func(op memdisk.Op, name blockstore.Name, image func() memdisk.Image) error {
			mu.Lock()
			defer mu.Unlock()
			content, _ := os.ReadFile(target.store.IndexPath)
			moments = append(moments, moment{op: fmt.Sprint(op, " ", name), image: image(), indexFiles: [2][]byte{content}})
			return nil
		})
		target.backUp(w.rig)
		target.disk.Before(nil)
		want := copiesOf(target)
		require.Equal(t, nights[2], want[len(want)-1])

		after := newTarget(t, nil)
		for _, m := range moments {
			after.disk = m.image.AfterPowerCut(r)
			after.store.Disk = after.disk
			require.NoError(t, os.WriteFile(after.store.IndexPath, m.indexFiles[0], 0o600))
			require.Contains(t, [][]string{before, want}, copiesOf(after), "before %s", m.op)
			after.backUp(w.rig)
			require.Equal(t, want, copiesOf(after), "before %s", m.op)
		}
	})
}

// requireKept reads a file of a snapshot in a closed store.
func (r *rig) requireKept(snapshot, name string, want []byte) {
	r.options.Snapshot = snapshot
	r.inspect(func() { r.requireHas(name, want) })
	r.options.Snapshot = ""
}

func TestOnlyAChangeOfFilesPushesOutAKeptCopy(t *testing.T) {
	source, target, data := newFamily(t), newTarget(t, memdisk.New(64<<20)), sample.Text.Make(1, 3*testBlock)
	source.add("text", data)
	source.add("twin", data)
	require.NoError(t, source.SetXattr(Root, policy.XattrPrefix+"codec", []byte("zstd"), XattrOptions{}))
	require.NoError(t, source.SetXattr(Root, policy.XattrPrefix+"dedup", []byte("auto"), XattrOptions{}))
	good := target.backUp(source.rig, 2).Keeping.Copies
	source.remove("text")
	source.put("triplet", data)
	kept := target.backUp(source.rig).Keeping.Copies
	require.Equal(t, good[0], kept[0])

	for name, noChange := range map[string]func() error{
		"nothing":    func() error { return nil },
		"a remount":  func() error { source.remount(); return nil },
		"a read":     func() error { return source.RecordAccess(source.ino("twin")) },
		"deltas":     func() error { source.link(); return nil },
		"compaction": func() error { return source.Compact() },
		"a record":   func() error { return source.private().RecordBackup(time.Now()) },
		"a snapshot": func() error { _, err := source.CreateSnapshot("s"); return err },
		"dedup":      func() error { _, err := source.Dedup([]Ino{Root}, nil); return err },
		"recompress": func() error { _, err := source.Recompress([]Ino{Root}, nil); return err },
	} {
		require.NoError(t, errors.Join(noChange(), source.resume()))
		require.Equal(t, kept, target.backUp(source.rig).Keeping.Copies, name)
	}
	target.requireKept(good[0], "text", data)

	source.put("twin", []byte("x"))
	require.Equal(t, good, target.backUp(source.rig).Keeping.Expired)
	report := target.backUp(source.rig, 0)
	require.Len(t, report.Keeping.Expired, 2)
	require.Equal(t, source.txn.State().StoredBytes, report.Usage.StoredBytes)
	require.Empty(t, target.backUp(source.rig).Keeping.Copies)
}

func TestKeptDeltaSurvivesItsBaseBecomingADelta(t *testing.T) {
	for _, damaged := range []bool{false, true} {
		source, target := newFamily(t), newTarget(t, memdisk.New(64<<20))
		want := source.data["new"]
		require.Equal(t, familyBlocks, source.storeAgainst("new", "middle", familyShift))
		kept := target.backUp(source.rig, 2).Keeping.Copies[0]
		if damaged {
			target.inspect(func() { target.damage("new", 0) })
		}
		source.remove("new")
		require.Equal(t, familyBlocks, source.storeAgainst("middle", "old", familyShift))
		report, err := target.copyWith(source.rig, private.CopyConfig{}, true)
		require.NoError(t, err)
		if damaged {
			require.EqualValues(t, 1, report.LostKeptBlocks)
			target.inspect(func() { require.Equal(t, []string{".snapshots/" + kept + "/new"}, damagedPaths(target.check())) })
			continue
		}
		target.requireKept(kept, "new", want)
		target.requireWhole(source.data)
	}
}

func TestCopyReportsAKeptCopyThatHasLostASegment(t *testing.T) {
	source, target := newFamily(t), newTarget(t, memdisk.New(64<<20))
	target.backUp(source.rig, 2)
	source.remove("old")
	require.Zero(t, target.backUp(source.rig).LostKeptBlocks)
	for _, number := range target.numbers(blockstore.Segment) {
		require.NoError(t, target.disk.Remove(blockstore.Name{Kind: blockstore.Segment, Number: number}))
	}
	report := target.backUp(source.rig)
	require.Equal(t, [2]int64{familyBlocks, 2 * familyBlocks}, [2]int64{report.LostKeptBlocks, report.MendedBlocks})
	source.remove("new")
	require.Zero(t, target.backUp(source.rig).LostKeptBlocks)
	target.requireWhole(source.data)
}

// The source loses a commit that the target has, and uses the same generations for changes that no check can tell from a descendant's.
func TestKeptCopiesAreRightAfterTheSourceHasGoneBack(t *testing.T) {
	source, target := openRig(t), newTarget(t, memdisk.New(64<<20))
	source.put("file", []byte("data"))
	source.remount()
	set := func(name string) { require.NoError(t, source.SetXattr(Root, name, []byte("1"), XattrOptions{})) }
	for range 5 {
		require.NoError(t, source.commit(nil))
	}
	set("user.lost")
	kept := target.backUp(source, 3).Keeping.Copies[0]
	want := target.trees()[kept]

	source.kill()
	source.removeNewest(blockstore.Journal)
	source.open()
	set("user.other")
	for i := range 12 {
		_, err := source.CreateSnapshot(fmt.Sprint("s", i))
		require.NoError(t, err)
	}
	_, err := source.CreateSnapshot(kept)
	require.NoError(t, err)
	copies := target.backUp(source).Keeping.Copies
	trees := target.trees()
	require.Equal(t, want, trees[copies[0]])
	require.NotEqual(t, want, trees[""])
	for _, name := range []string{"s0", "s11", kept, copies[1]} {
		require.Equal(t, trees[""], trees[name])
	}
}

func TestABlockIDThatIsReusedWithTheSameChecksumChangesNoKeptCopy(t *testing.T) {
	// Data that ends in its own CRC always has the same checksum.
	record := func(letter string) []byte {
		data := []byte(strings.Repeat(letter, testBlock-4))
		return binary.LittleEndian.AppendUint32(data, codec.Checksum(data))
	}
	require.Equal(t, codec.Checksum(record("b")), codec.Checksum(record("c")))
	source, target := openRig(t), newTarget(t, memdisk.New(64<<20))
	source.put("file", record("a"))
	source.remount()
	for range 5 {
		require.NoError(t, source.commit(nil))
	}
	source.put("file", record("b"))
	kept := target.backUp(source, 3).Keeping.Copies[0]

	source.kill()
	source.removeNewest(blockstore.Journal)
	source.open()
	source.put("file", record("c"))
	for range 20 {
		require.NoError(t, source.commit(nil))
	}
	_, err := target.copyWith(source, private.CopyConfig{}, false)
	target.requireKept(kept, "file", record("b"))
	require.ErrorIs(t, err, ErrNotItsCopy)
}

func TestMovedBackupKeepsItsCopies(t *testing.T) {
	source, old, moved := newFamily(t), anotherTarget(t, 1), anotherTarget(t, 2)
	want := source.data["old"]
	old.backUp(source.rig, 5)
	source.remove("old")
	copies := old.backUp(source.rig).Keeping.Copies
	require.Equal(t, copies, moved.backUp(old).Keeping.AddedSnapshots)
	for range 20 {
		require.NoError(t, source.commit(nil))
	}

	_, err := moved.copyWith(source.rig, private.CopyConfig{}, false)
	require.ErrorContains(t, err, "add --keep N")
	require.Equal(t, copies, moved.backUp(source.rig, 5).Keeping.Copies)
	moved.requireKept(copies[0], "old", want)
}

func TestARunWithoutALimitErasesNoCopiesOfAMovedBackup(t *testing.T) {
	for _, limit := range []int{0, 1} {
		source, old, moved := newFamily(t), anotherTarget(t, 1), anotherTarget(t, 2)
		want := source.data["old"]
		good := old.backUp(source.rig, 5).Keeping.Copies[0]
		source.remove("old")
		old.backUp(source.rig)
		moved.backUp(old, limit)
		for range 20 {
			require.NoError(t, source.commit(nil))
		}

		_, err := moved.copyWith(source.rig, private.CopyConfig{}, false)
		require.ErrorContains(t, err, "add --keep N")
		require.Contains(t, moved.backUp(source.rig, 5).Keeping.Copies, good)
		moved.requireKept(good, "old", want)
	}
}

func TestBackupsGoOnFromARestoredStore(t *testing.T) {
	source, backup, restored := newFamily(t), anotherTarget(t, 1), anotherTarget(t, 2)
	want := source.data["old"]
	backup.backUp(source.rig, 3)
	source.remove("old")
	copies := backup.backUp(source.rig).Keeping.Copies
	restored.backUp(backup)
	restored.open()
	_, err := restored.BeginRestore(copies[0])
	require.NoError(t, err)
	_, err = backup.copyWith(restored, private.CopyConfig{}, false)
	require.ErrorContains(t, err, "restore of a snapshot is unfinished")
	restored.remount()
	restored.requireHas("old", want)
	require.Equal(t, copies, backup.backUp(restored).Keeping.Copies[:2])

	for _, name := range copies {
		_, err := restored.DeleteSnapshot(name, nil)
		require.NoError(t, err)
	}
	require.Equal(t, copies, backup.backUp(restored).Keeping.Copies[:2])
	require.Len(t, backup.trees(), 5)
	backup.requireKept(copies[0], "old", want)
}

func TestKeepingCopiesNeedsAFeatureOnlyInTheTarget(t *testing.T) {
	source, target := openRig(t), newRig(t, memdisk.New(64<<20))
	target.store.Superblock.ID[1]++
	source.put("file", []byte("first"))
	target.backUp(source)
	source.put("file", []byte("other"))
	_, err := target.copyWith(source, private.CopyConfig{Keep: new(2)}, false)
	require.ErrorIs(t, err, private.ErrNeedsRetention)

	target.open()
	require.NoError(t, target.private().EnableFeatures(features.Of(features.Retention)))
	target.close()
	target.store.Superblock.Features = blockstore.Features(target.disk.Features())
	copies := target.backUp(source, 2).Keeping.Copies
	target.requireKept(copies[0], "file", []byte("first"))
	target.requireKept(copies[1], "file", []byte("other"))
}

func TestTimeOfTheLastBackupIsStoredAndNotCopied(t *testing.T) {
	source, target, began := openRig(t), newTarget(t, memdisk.New(64<<20)), time.Unix(1_800_000_000, 0)
	for _, canStore := range []bool{false, true} {
		require.Zero(t, source.private().Health().LastBackup)
		if canStore {
			require.NoError(t, source.private().EnableFeatures(features.All()))
			source.disk.SetNeighbour(true)
		}
		require.NoError(t, source.private().RecordBackup(began))
		require.Equal(t, began, source.private().Health().LastBackup)
		source.remount()
	}
	require.Equal(t, began, source.private().Health().LastBackup)
	target.backUp(source)
	target.inspect(func() { require.Zero(t, target.private().Health().LastBackup) })
}

func TestQuotasAreRightInABackupAndAfterRestoringAKeptCopy(t *testing.T) {
	source, target := openRig(t), newTarget(t, memdisk.New(64<<20))
	require.NoError(t, source.private().EnableFeatures(features.All()))
	for _, name := range []string{"stays", "goes"} {
		dir, err := source.Create(Root, name, NewFile{Mode: syscall.S_IFDIR | 0o755})
		require.NoError(t, err)
		source.Forget(dir.Ino, 1)
		source.put("file", sample.Text.Make(1, 2*testBlock))
		require.NoError(t, source.Rename(Root, "file", dir.Ino, "file", RenameOptions{}))
		require.NoError(t, source.private().SetQuota(quota.Key{Kind: quota.Directory, ID: uint64(dir.Ino)}, quota.Change{Files: new(int64(5))}))
	}
	quotasOf := func(r *rig) []quota.Status {
		all, err := r.private().ListQuotas()
		require.NoError(t, err)
		return all
	}
	full, stays, goes := quotasOf(source), Ino(source.inoOf("stays")), Ino(source.inoOf("goes"))
	kept := target.backUp(source, 2).Keeping.Copies[0]
	require.NoError(t, errors.Join(source.Remove(stays, "file", false), source.Remove(goes, "file", false), source.Remove(Root, "goes", true)))
	require.NoError(t, errors.Join(source.Settle(), source.resume()))
	// Any change of limits makes the source drop the deleted directory's quota, whose labels the kept copy still has.
	someone := quota.Key{Kind: quota.User, ID: 7}
	require.NoError(t, errors.Join(source.Sync(), source.setQuota(someone, bytesLimit(1)), source.setQuota(someone, quota.Unlimited)))
	target.backUp(source)

	target.open()
	require.Equal(t, quotasOf(source), quotasOf(target))
	target.requireClean()
	_, err := target.BeginRestore(kept)
	require.NoError(t, err)
	target.remount()
	require.NoError(t, target.resume())
	target.requireClean()
	// The limits are those that the source had last, so the directory that it had deleted has none.
	require.Zero(t, target.usageOf(goes))
	isOfDeleted := func(s quota.Status) bool { return s.Kind == quota.Directory && s.ID == uint64(goes) }
	require.Equal(t, slices.DeleteFunc(full, isOfDeleted), slices.DeleteFunc(quotasOf(target), isOfDeleted))
}

func TestAMalformedListOfKeptCopiesErasesNothing(t *testing.T) {
	source, target := newFamily(t), newTarget(t, memdisk.New(64<<20))
	target.backUp(source.rig, 2)
	target.open()
	require.NoError(t, target.commit(func(e *txn.Edit) error {
		e.SetSetting(index.LocalSetting("kept-copies"), "yesterday")
		return nil
	}))
	require.Contains(t, strings.Join(target.check().IndexProblems, ""), "yesterday")
	target.close()
	_, err := target.copyWith(source.rig, private.CopyConfig{}, false)
	require.ErrorContains(t, err, "cannot tell which copies")
	target.inspect(func() { require.Len(t, target.snapshotList(), 1) })
}
