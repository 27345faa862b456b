package volume

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/check"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

const (
	familyBlocks = 4
	// familyShift is how much earlier the same weights lie in each file of a family than in the one before.
	familyShift = 6
)

// family is a volume with three checkpoints: "old", "middle" and "new". They are written from the newest on, so bases have
// higher ids than their deltas.
type family struct {
	*rig
	data map[string][]byte
}

func newFamily(t tester) *family { return familyIn(openRig(t)) }

func familyIn(r *rig) *family {
	require.NoError(r.t, r.private().EnableFeatures(features.All()))
	f := &family{r, map[string][]byte{}}
	old := sample.BF16.Weights(1, familyBlocks*testBlock)
	middle := sample.BF16.Next(2, old, 0.01)[familyShift:]
	f.add("new", sample.BF16.Next(3, middle, 0.01)[familyShift:])
	f.add("middle", middle)
	f.add("old", old)
	return f
}

// link stores "middle" as deltas of "old", and "new" as deltas of "middle".
func (f *family) link() *family {
	require.Equal(f.t, familyBlocks, f.storeAgainst("middle", "old", familyShift))
	require.Equal(f.t, familyBlocks, f.storeAgainst("new", "middle", familyShift))
	return f
}

func (f *family) add(name string, data []byte) {
	f.put(name, data)
	f.data[name] = data
}

func (f *family) remove(name string) {
	require.NoError(f.t, errors.Join(f.Remove(Root, name, false), f.Settle()))
	delete(f.data, name)
}

func (f *family) ino(name string) Ino { return Ino(f.inoOf(name)) }

// damage flips a bit in a block's payload. A second call repairs it.
func (r *rig) damage(name string, number int) {
	b := r.refsOf(name)[number]
	r.flip(blockstore.Segment, b.Segment, int(b.Offset))
}

func damagedPaths(report Report) (paths []string) {
	paths = slices.Concat(report.IndexProblems, report.LogProblems)
	for _, file := range report.Damaged {
		paths = append(paths, file.Paths...)
	}
	return paths
}

func TestDamagedBaseNamesEveryFileThatItSpoils(t *testing.T) {
	f := newFamily(t).link()
	f.add("unrelated", sample.BF16.Weights(9, testBlock))
	base := f.refsOf("old")[2]
	f.remove("old")
	_, err := f.CreateSnapshot("s")
	require.NoError(t, err)
	f.remove("middle")
	// The read cache must not hide the damage.
	f.requireHas("new", f.data["new"])
	f.flip(blockstore.Segment, base.Segment, int(base.Offset))

	requireReport := func(report Report) {
		lost := map[string][]Range{}
		for _, file := range report.Damaged {
			lost[strings.Join(file.Paths, " ")] = file.Lost
			require.Contains(t, file.Cause, fmt.Sprintf("its base, block %d: block at byte %d of segment", base.ID, base.Offset))
		}
		require.Equal(t, map[string][]Range{
			"new": {{0, 3 * testBlock}}, ".snapshots/s/new": {{0, 3 * testBlock}}, ".snapshots/s/middle": {{testBlock, 2 * testBlock}},
		}, lost)
		require.Empty(t, report.IndexProblems)
	}
	requireReport(f.check())
	f.close()
	report, err := Inspect(f.store, f.options, nil)
	require.NoError(t, err)
	requireReport(report)

	// The rest can be read, no job trips over the damage, and deleting frees it all.
	f.open()
	require.NoError(t, f.resume())
	last, err := f.read("new", 3*testBlock, testBlock)
	require.NoError(t, err)
	require.Equal(t, f.data["new"][3*testBlock:], last)
	f.remove("new")
	f.remove("unrelated")
	_, err = f.DeleteSnapshot("s", nil)
	require.NoError(t, err)
	require.Zero(t, f.txn.State().StoredBytes)
}

func TestCheckFindsWrongLinksBetweenDeltasAndBases(t *testing.T) {
	withRange := func(b *index.Block, change func(*index.BaseRange)) {
		ranges := b.Bases.Ranges()
		change(&ranges[0])
		b.Bases = index.BasesOf(ranges)
	}
	for _, c := range []struct {
		name, file, problem string
		spoil               func(f *family, b *blocks.Ref)
	}{
		{"too few dependants", "old", "dependants of block", func(_ *family, b *blocks.Ref) { b.Dependants-- }},
		{"dependants of no base", "new", "bases below", func(_ *family, b *blocks.Ref) { b.Dependants++ }},
		{"too few references", "old", "references to block", func(_ *family, b *blocks.Ref) { b.References-- }},
		{"a base as deep as its delta", "middle", "has depth 2", func(_ *family, b *blocks.Ref) { b.Depth++ }},
		{"a missing base", "middle", "which is missing", func(_ *family, b *blocks.Ref) {
			withRange(&b.Block, func(r *index.BaseRange) { r.Block = 5000 })
		}},
		{"a range past the end", "middle", "needs", func(_ *family, b *blocks.Ref) {
			withRange(&b.Block, func(r *index.BaseRange) { r.Offset += testBlock })
		}},
		{"its own base", "middle", "has depth 1", func(_ *family, b *blocks.Ref) {
			withRange(&b.Block, func(r *index.BaseRange) { r.Block = b.ID })
		}},
		{"a cycle", "middle", "has depth 2", func(f *family, b *blocks.Ref) {
			withRange(&b.Block, func(r *index.BaseRange) { r.Block = f.refsOf("new")[1].ID })
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			f := newFamily(t).link()
			_, err := f.CreateSnapshot("s")
			require.NoError(t, err)
			b := f.refsOf(c.file)[1]
			c.spoil(f, &b)
			f.spoilIndex(func(_ *index.Batch, table *index.BlockTable) { require.NoError(t, table.Set(b.ID, b.Block)) })
			require.Contains(t, strings.Join(f.check().IndexProblems, "\n"), c.problem)

			// Whatever else follows these links must come to an end, and never give wrong bytes.
			_, _, err = f.private().Bases(private.Ino(f.ino("new")), 0, 100)
			require.NoError(t, err)
			if data, err := f.read("new", 0, len(f.data["new"])); err == nil {
				require.Equal(t, f.data["new"], data)
			}
		})
	}
	t.Run("the table of links", func(t *testing.T) {
		for _, link := range []index.Link{{}, {Bases: 3, Deltas: 4}} {
			for _, count := range []uint64{0, 1} {
				f := newFamily(t).link()
				f.spoilIndex(func(batch *index.Batch, _ *index.BlockTable) { batch.SetLinkCount(link, count) })
				require.Equal(t, count == 0 && link != index.Link{}, len(f.check().IndexProblems) == 0)
			}
		}
	})
}

func TestSizesOfSnapshotsFollowDeltasToTheirBases(t *testing.T) {
	f := newFamily(t).link()
	size := map[string]int64{}
	for name := range f.data {
		attr, err := f.Attr(f.ino(name))
		require.NoError(t, err)
		size[name] = attr.StoredBytes
	}
	require.Less(t, 2*size["new"], size["old"])
	requireSizes := func(onlyInSnapshot, stranded int64) {
		t.Helper()
		for _, idsPerPass := range []index.BlockID{1, 5, 100} {
			c, err := check.MeasureContents(background, f.txn, idsPerPass)
			require.NoError(t, err)
			require.Equal(t, [3]int64{onlyInSnapshot, stranded, size["middle"] + size["new"]}, [3]int64{c.SnapshotBytes, c.StrandedBytes, c.DeltaBytes})
		}
		listed, err := f.Snapshots()
		require.NoError(t, err)
		require.Equal(t, onlyInSnapshot, listed[0].OwnBytes)
	}
	f.remove("middle")
	_, err := f.CreateSnapshot("s")
	require.NoError(t, err)
	f.remove("old")
	requireSizes(0, size["middle"])
	f.remove("new")
	requireSizes(size["old"]+size["middle"]+size["new"], size["middle"])
}

func TestBasesOfAFileAreListedInParts(t *testing.T) {
	f := newFamily(t).link()
	want, got := map[uint64]bool{}, map[uint64]bool{}
	for _, name := range []string{"old", "middle"} {
		for _, b := range f.refsOf(name) {
			want[uint64(b.ID)] = name == "middle"
		}
	}
	f.remove("middle")
	parts := 0
	for from := int64(0); from > 0 || parts == 0; parts++ {
		bases, next, err := f.private().Bases(private.Ino(f.ino("new")), from, 1)
		require.NoError(t, err)
		for _, b := range bases {
			got[b.ID] = b.Stranded
		}
		from = next
	}
	require.Equal(t, want, got)
	require.Equal(t, familyBlocks, parts)
}

func TestFollowerReadsDeltasWhoseBasesTheWriterHasFreed(t *testing.T) {
	writer := newObjectRig(t, memdisk.NewWriteOnce(64<<20))
	writer.open()
	// This one starts before the store has the features.
	early := readerOn(t, writer)
	f := familyIn(writer).link()
	_, err := early.follower.CatchUp(background)
	require.NoError(t, err)
	late := readerOn(t, writer)
	f.remove("old")
	f.remove("middle")
	require.NoError(t, f.Compact())
	require.Zero(t, f.census().deltas)
	// Neither has caught up, so each finds the segments of a delta or of its bases gone.
	early.requireHas("new", f.data["new"])
	late.requireHas("new", f.data["new"])
}

func TestFollowerReadsOnInADeletedFileOfDeltas(t *testing.T) {
	writer := newObjectRig(t, memdisk.NewWriteOnce(64<<20))
	writer.open()
	f := familyIn(writer).link()
	reader, want := readerOn(t, writer), f.data["new"]
	require.NoError(t, reader.withFile("new", func(file *File) error {
		for _, name := range []string{"new", "middle", "old"} {
			f.remove(name)
			_, err := reader.follower.CatchUp(background)
			require.NoError(t, err)
		}
		require.Zero(t, reader.txn.State().StoredBytes)
		got := make([]byte, len(want))
		_, err := file.ReadAt(got, 0)
		require.NoError(t, err)
		require.Equal(t, want, got)
		return nil
	}))
}

// The writer keeps giving one file new bases, and freeing the old ones with their segments.
func TestCheckOfAVolumeInUseFollowsChangingBases(t *testing.T) {
	f := newFamily(t).link()
	old, middle := f.data["old"], f.data["middle"]
	var done atomic.Bool
	result := make(chan error, 1)
	go func() {
		var err error
		for err == nil && !done.Load() {
			var report Report
			report, err = f.Check(nil)
			err = errors.Join(err, refusal(!report.Clean(), fmt.Errorf("%+v", report)))
		}
		result <- err
	}()
	defer func() {
		done.Store(true)
		require.NoError(t, <-result)
	}()
	for round := range 20 {
		f.remove("old")
		f.remove("middle")
		if round%2 == 0 {
			require.NoError(t, f.Compact())
		}
		f.add("old", old)
		f.add("middle", middle)
		require.NoError(t, f.link().Compact())
	}
}

// The records that a follower keeps for a deleted file go out of date if a snapshot keeps the blocks.
func TestFollowerReadsADeletedFileWhoseBasesHaveMoved(t *testing.T) {
	writer := newObjectRig(t, memdisk.NewWriteOnce(64<<20))
	writer.open()
	f := familyIn(writer).link()
	_, err := f.CreateSnapshot("s")
	require.NoError(t, err)
	reader, want := readerOn(t, writer), f.data["new"]
	require.NoError(t, reader.withFile("new", func(file *File) error {
		f.remove("new")
		_, err := reader.follower.CatchUp(background)
		require.NoError(t, err)
		before := f.refsOf("old")[0].Segment
		require.NoError(t, f.Compact())
		require.NotEqual(t, before, f.refsOf("old")[0].Segment)

		got := make([]byte, len(want))
		_, err = file.ReadAt(got, 0)
		require.NoError(t, err)
		require.Equal(t, want, got)
		return nil
	}))
}
