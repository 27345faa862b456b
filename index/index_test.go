package index

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

var testID = [16]byte{1}

func emptyIndex(t testing.TB) *Index { return emptyIndexWith(t, nil) }

func emptyIndexWith(t testing.TB, keys Keys) *Index {
	x, err := File{filepath.Join(t.TempDir(), "index.db"), testID, keys}.Build(0, func(func([]byte) error) error { return nil })
	require.NoError(t, err)
	x.file.db.NoSync = true
	return x
}

// forBothLayouts runs a test on a plain file and on a sealed one.
func forBothLayouts(t *testing.T, test func(t *testing.T, empty *Index)) {
	t.Run("plain", func(t *testing.T) { test(t, emptyIndex(t)) })
	t.Run("sealed", func(t *testing.T) { test(t, emptyIndexWith(t, newTestKeys())) })
}

func contents(r Reader) (map[key]string, error) {
	found := map[key]string{}
	return found, r.scan(firstKey, lastKey, func(c change) error {
		found[c.key] = string(c.value)
		return nil
	})
}

func requireContents(t *testing.T, want map[key]string, r Reader) {
	got, err := contents(r)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestOverlayAndFileAgreeWithAMap(t *testing.T) {
	forBothLayouts(t, testOverlayAndFileAgreeWithAMap)
}

func testOverlayAndFileAgreeWithAMap(t *testing.T, x *Index) {
	model, r := map[key]string{}, rand.New(rand.NewPCG(1, 1))
	anyKey := func() key { return tableInodes.with(r.Uint64N(1500)) }
	for commit := uint64(1); commit <= 120; commit++ {
		b, deleting := x.NewBatch(commit, commit), r.IntN(3) == 0
		for range r.IntN(1200) {
			k := anyKey()
			if deleting || r.IntN(10) == 0 {
				b.set(k, nil)
				delete(model, k)
			} else {
				model[k] = fmt.Sprint(r.Uint64())
				b.set(k, []byte(model[k]))
			}
		}
		// A flush comes between a change and its commit as often as after it.
		if r.IntN(2) == 0 {
			require.NoError(t, x.Flush(1+r.IntN(500)))
		}
		x.Committed(b)
		requireContents(t, model, x.Reader)
		for range 50 {
			k := anyKey()
			value, err := x.get(k)
			require.NoError(t, err)
			require.Equal(t, model[k], string(value))
		}
	}
	require.NoError(t, x.Flush(100))
	require.Zero(t, x.overlay.Len())
	require.NoError(t, x.Compact())
	require.NoError(t, x.Close())

	x, err := x.place.Open(true)
	require.NoError(t, err)
	requireContents(t, model, x.Reader)
	commit, _ := x.Progress()
	require.EqualValues(t, 120, commit)
	require.NoError(t, x.Close())

	_, err = File{x.place.Path, [16]byte{2}, x.place.Keys}.Open(true)
	require.ErrorContains(t, err, "another store")
}

// Every byte of the file is damaged in turn. Each lookup must then be right, or fail.
func TestDamageIsNeverAWrongAnswer(t *testing.T) {
	forBothLayouts(t, testDamageIsNeverAWrongAnswer)
}

func testDamageIsNeverAWrongAnswer(t *testing.T, x *Index) {
	model := map[key]string{}
	b := x.NewBatch(1, 1)
	for i := range uint64(150) {
		k := tableMaps.with(2 * i)
		model[k] = fmt.Sprintf("%040d", i)
		b.set(k, []byte(model[k]))
	}
	x.Committed(b)
	require.NoError(t, x.Flush(1000))
	require.NoError(t, x.Compact())
	_, used := x.Usage()
	require.NoError(t, x.Close())
	file, err := os.OpenFile(x.place.Path, os.O_RDWR, 0)
	require.NoError(t, err)
	sound := make([]byte, used)
	_, err = file.ReadAt(sound, 0)
	require.NoError(t, err)

	noticed := 0
	for at, was := range sound {
		// Every byte of the page headers is tried, since bbolt trusts them. The other bytes are sampled.
		if at%os.Getpagesize() > 80 && (was == 0 || at%23 != 0) {
			continue
		}
		for _, damaged := range []byte{was - 1, was ^ 0x80} {
			_, err := file.WriteAt([]byte{damaged}, int64(at))
			require.NoError(t, err)
			noticed += failures(t, x.place, model)
		}
		_, err := file.WriteAt([]byte{was}, int64(at))
		require.NoError(t, err)
	}
	require.NoError(t, file.Close())
	require.Greater(t, noticed, 500)
}

// failures returns 1 if reading the index fails in any way.
func failures(t *testing.T, place File, model map[key]string) int {
	x, err := place.Open(true)
	if err != nil {
		return 1
	}
	defer func() { require.NoError(t, x.Close()) }()
	if commit, _ := x.Progress(); commit == 0 {
		// bbolt went back to its older meta page, and the index says so.
		return 1
	}
	failed := 0
	for _, k := range slices.Sorted(maps.Keys(model)) {
		if value, err := x.get(k); err != nil {
			failed = 1
		} else if string(value) != model[k] {
			t.Fatalf("%q reads as %q", k, value)
		}
	}
	if all, err := contents(x.Reader); err != nil {
		failed = 1
	} else {
		require.Equal(t, model, all)
	}
	return failed
}

func TestKeysSortAsTheirNumbers(t *testing.T) {
	var keys []key
	for _, number := range []uint64{0, 1, 255, 256, 65535, 65536, 1 << 40, maxNumber} {
		keys = append(keys, tableInodes.with(number))
		back, ok := keys[len(keys)-1][1:].number()
		require.True(t, ok)
		require.Equal(t, number, back)
	}
	require.True(t, slices.IsSorted(keys))
}

func TestABatchThatRevisitsMoreBlockPagesThanAreCachedStaysBounded(t *testing.T) {
	const pages, rounds = maxCachedPages + 1, 10
	b := InMemory().NewBatch(1, 1)
	table := b.BlockTable()
	for round := range uint32(rounds) {
		for page := range BlockID(pages) {
			require.NoError(t, table.Set(page*blockPageSize+1, Block{PlainSize: 1 + round, StoredSize: 1, References: 1}))
		}
		require.LessOrEqual(t, len(b.changes), 3*pages)
	}
	table.Save()
	replayed := InMemory()
	require.NoError(t, replayed.Replay(1, b.Parts()...))
	for page := range BlockID(pages) {
		block, err := replayed.BlockTable().Get(page*blockPageSize + 1)
		require.NoError(t, err)
		require.EqualValues(t, rounds, block.PlainSize)
	}
}

func TestABatchKeepsOneVersionOfAPageThatIsRewrittenAgainAndAgain(t *testing.T) {
	b := InMemory().NewBatch(1, 1)
	var page, got MapPage
	for slot := range page {
		page[slot] = BlockID(slot + 1)
		b.SetMapPage(1, 0, &page)
	}
	require.Len(t, b.changes, 1)
	replayed := InMemory()
	require.NoError(t, replayed.Replay(1, b.Parts()...))
	require.NoError(t, replayed.MapPage(1, 0, &got))
	require.Equal(t, page, got)
}
