package index

import (
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/features"
)

var (
	futureIncompatible   = features.Of(features.Feature{Bit: 40, Class: features.Incompatible, Name: "holograms"})
	futureReadCompatible = features.Of(features.Feature{Bit: 41, Class: features.ReadCompatible, Name: "colours"})
)

// unknownRecords returns records that a newer gpufs might write, each under the words that must name it.
func unknownRecords() map[string]change {
	sample := map[key]*change{}
	for _, c := range sampleBatch().latest() {
		sample[c.key] = c
	}
	withTag := func(k key, tag uint64) change {
		return change{k, encoder(slices.Clone(sample[k].value)).tagged(tag, encoder("new"))}
	}
	inode := tableInodes.with(1)
	return map[string]change{
		`table "z"`:                       {"z1", newValue(0)},
		`table "A"`:                       {"A1", newValue(0)},
		`table "r"`:                       {historyKey("r1", 2), newValue(1)},
		`the record "tx"`:                 {"tx", newValue(0)},
		"the field with tag 22 in":        withTag(inode, 22),
		"the field with tag 23 in":        withTag(tableInodes.with(2), 23),
		"the field with tag 4 in":         withTag(nameKey(1, "name"), 4),
		"the field with tag 5 in":         withTag(tableListing.with(1).with(3), 5),
		"the field with tag 6 in":         withTag(tableOrphans.with(1), 6),
		"the field with tag 7 in":         withTag(tableSnapshots.with(1), 7),
		"the field with tag 8 in":         withTag(tableSegments.with(1), 8),
		"the field with tag 9 in":         withTag(tableTotals, 9),
		"the field with tag 10 in":        withTag(tableBlocks.with(0), 10),
		"the field with tag 11 in":        {historyKey(inode, 2), withTag(inode, 11).value},
		"the inode flags 0x40 in record":  {inode, (&Inode{Flags: Immutable | 0x40}).encode(1)},
		"the block flags 0x100 in record": {tableBlocks.with(0), newValue(0).uint(1).uint(0x101)},
		"codec 9 with filter 0":           {tableBlocks.with(0), (&blockPage{{Codec: 9, PlainSize: 1, StoredSize: 1, References: 1}}).encode()},
	}
}

// newerIndex returns an index that a newer gpufs has written, and its records as a commit or a checkpoint.
func newerIndex(t *testing.T, set features.Set, changes ...change) (*Index, [][]byte) {
	x := emptyIndex(t)
	b := x.NewBatch(1, 1)
	for _, c := range sampleBatch().changes {
		b.set(c.key, c.value)
	}
	for _, c := range changes {
		b.set(c.key, c.value)
	}
	b.SetFeatures(Features(features.All().Union(set)))
	x.Committed(b)
	require.NoError(t, x.Flush(100))
	t.Cleanup(func() { require.NoError(t, x.Close()) })

	// One part for each record, so that the list of features comes in a later part than most of what it explains.
	var parts [][]byte
	for _, c := range b.latest() {
		var part partEncoder
		part.add(*c)
		parts = append(parts, part.take())
	}
	return x, parts
}

func checkpointOf(parts [][]byte) func(func([]byte) error) error {
	return func(each func([]byte) error) error {
		for _, part := range parts {
			if err := each(part); err != nil {
				return err
			}
		}
		return nil
	}
}

// waysIn passes records to every call that takes them from a log, and returns the errors.
func waysIn(t *testing.T, parts [][]byte) map[string]error {
	replayed, path := InMemory(), filepath.Join(t.TempDir(), "index.db")
	errs := map[string]error{
		"Replay":         replayed.Replay(1, parts...),
		"LoadCheckpoint": InMemory().LoadCheckpoint(1, checkpointOf(parts)),
	}
	if errs["Replay"] != nil {
		requireContents(t, map[key]string{}, replayed.Reader)
	}
	_, errs["LeapTo"] = InMemory().LeapTo(checkpointOf(parts))
	built, err := Build(path, testID, 1, checkpointOf(parts))
	if err == nil {
		require.NoError(t, built.Close())
	} else {
		require.NoFileExists(t, path)
	}
	errs["Build"] = err
	return errs
}

func matchTreeOf(source *Index) error {
	target := InMemory()
	b := target.NewBatch(1, 1)
	b.SetFeatures(Features(features.All()))
	target.Committed(b)
	return target.NewBatch(2, 2).MatchTree(source.Reader)
}

func requireUnknown(t *testing.T, err error, words, call string) {
	t.Helper()
	require.ErrorIs(t, err, features.ErrUnknown, call)
	require.NotErrorIs(t, err, ErrDamaged, call)
	require.ErrorContains(t, err, words, call)
}

func noProgress() error { return nil }

func TestUnknownRecordsAreNamedAndNotTakenForDamage(t *testing.T) {
	for words, record := range unknownRecords() {
		t.Run(words, func(t *testing.T) {
			x, parts := newerIndex(t, features.Set{}, record)
			errs := waysIn(t, parts)
			errs["Export"], errs["Compact"] = x.Export(func([]byte) error { return nil }), x.Compact()
			errs["CheckFormat"] = x.CheckFormat(noProgress)
			isTable := checkTable(record.key) != nil
			// The copy decodes blocks, segments and totals itself, and MatchTree leaves them out.
			if isTable || !slices.Contains([]key{tableBlocks, tableSegments, tableTotals}, record.key.table()) {
				errs["MatchTree"] = matchTreeOf(x)
			}
			if isTable {
				require.NoError(t, x.Close())
				_, errs["Open"] = Open(x.place.Path, testID, false)
			}
			for call, err := range errs {
				requireUnknown(t, err, words, call)
			}
		})
	}
}

func TestAnIncompatibleFeatureIsNamedBeforeItsRecords(t *testing.T) {
	x, parts := newerIndex(t, futureIncompatible, unknownRecords()[`table "A"`])
	errs := waysIn(t, parts)
	_, errs["TouchedBy"] = TouchedBy(parts)
	errs["CheckFormat"], errs["MatchTree"] = x.CheckFormat(noProgress), matchTreeOf(x)
	require.NoError(t, x.Close())
	_, errs["Open"] = Open(x.place.Path, testID, true)
	for call, err := range errs {
		requireUnknown(t, err, "the feature holograms", call)
	}
}

// readAll makes each kind of read that decodes a record which can have optional fields.
func readAll(r Reader) []error {
	_, _, inodeErr := r.Inode(1)
	_, _, lookupErr := r.Lookup(1, "name")
	_, snapshotsErr := r.Snapshots()
	_, segmentsErr := r.Segments()
	_, totalsErr := r.Totals()
	return []error{
		inodeErr, lookupErr, snapshotsErr, segmentsErr, totalsErr,
		r.Inodes(func(Ino, Inode) error { return nil }),
		r.Entries(1, 0, func(Entry) error { return nil }),
		r.Orphans(func(Ino) error { return nil }),
		r.Blocks(0, LastPossibleBlock, func(BlockID, Block) error { return nil }),
	}
}

func TestUnknownFieldsAreSkippedOnlyForAReadCompatibleFeature(t *testing.T) {
	records := unknownRecords()
	maps.DeleteFunc(records, func(words string, c change) bool {
		return words == "the inode flags 0x40 in record" || c.key.table() == tableBlocks && words != "the field with tag 10 in"
	})
	unknown := slices.Collect(maps.Values(records))
	unexplained, _ := newerIndex(t, features.Set{}, unknown...)
	for _, err := range readAll(unexplained.Reader) {
		requireUnknown(t, err, "the field with tag", "a read")
	}

	x, parts := newerIndex(t, futureReadCompatible, unknown...)
	for call, err := range waysIn(t, parts) {
		require.NoError(t, err, call)
	}
	touched, err := TouchedBy(parts)
	require.NoError(t, err)
	require.EqualValues(t, 11, touched.Totals.CopyOf)
	for _, err := range readAll(x.Reader) {
		require.NoError(t, err)
	}
	inode, found, err := x.At(1, nil).Inode(2)
	require.NoError(t, err)
	require.True(t, found)
	require.Equal(t, Immutable, inode.Flags)
	requireUnknown(t, x.CheckFormat(noProgress), "the feature colours", "CheckFormat")
	requireUnknown(t, matchTreeOf(x), "the feature colours", "MatchTree")

	// A follower's private index must keep the unknown bytes for a newer binary.
	before, err := contents(x.Reader)
	require.NoError(t, err)
	require.NoError(t, x.Compact())
	require.NoError(t, x.Close())
	reopened, err := Open(x.place.Path, testID, true)
	require.NoError(t, err)
	requireContents(t, before, reopened.Reader)
	require.NoError(t, reopened.Close())
}

func TestMalformedOptionalFieldsAreDamage(t *testing.T) {
	plain := func() encoder { return (&Inode{}).encode(1) }
	for name, value := range map[string]encoder{
		"cut short":    plain().uint(2).uint(5),
		"tag zero":     plain().tagged(0, nil),
		"out of order": plain().tagged(3, nil).tagged(2, nil),
		"long flags":   plain().tagged(tagInodeFlags, encoder{0x10, 0}),
	} {
		_, err := decodeInode(change{"i", value})
		require.ErrorIs(t, err, ErrDamaged, name)
	}
}

func TestMatchTreeNeedsTheFeaturesOfItsSource(t *testing.T) {
	source, _ := newerIndex(t, features.Set{})
	require.NoError(t, matchTreeOf(source))
	require.ErrorContains(t, InMemory().NewBatch(1, 1).MatchTree(source.Reader), "gpufs features --enable file-flags")
}
