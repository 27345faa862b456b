package index

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// In these tests one goroutine holds a view and makes the other calls. So a call that waits for the view hangs the test.

func commitRecords(x *Index, count uint64, value string) {
	commit, _ := x.Progress()
	b := x.NewBatch(commit+1, commit+1)
	for i := range count {
		b.set(tableXattrs.with(i), []byte(value))
	}
	x.Committed(b)
}

func TestAViewOutlivesTheFileThatItReads(t *testing.T) {
	forBothLayouts(t, testAViewOutlivesTheFileThatItReads)
}

func testAViewOutlivesTheFileThatItReads(t *testing.T, x *Index) {
	commitRecords(x, 1, "old")
	require.NoError(t, x.Flush(10))
	view, err := x.View()
	require.NoError(t, err)

	// This is a Compact that began just before the view.
	commitRecords(x, 1, "new")
	require.NoError(t, x.replaceFile())
	require.NoError(t, x.Flush(10))
	requireContents(t, map[key]string{tableXattrs.with(0): "new"}, x.Reader)
	requireContents(t, map[key]string{tableXattrs.with(0): "old"}, view.Reader)

	require.NoError(t, view.Close())
	_, err = view.file.db.Begin(false)
	require.ErrorContains(t, err, "not open")
	require.NoError(t, x.Close())
}

func TestTheMappingDoesNotGrowUnderAView(t *testing.T) {
	forBothLayouts(t, testTheMappingDoesNotGrowUnderAView)
}

func testTheMappingDoesNotGrowUnderAView(t *testing.T, empty *Index) {
	const mapped = 1 << 20
	require.NoError(t, empty.Close())
	file, err := openMapped(empty.place, false, mapped)
	require.NoError(t, err)
	file.db.NoSync = true
	require.NoError(t, file.layout.load())
	x := newIndex(empty.place, file, 0)
	view, err := x.View()
	require.NoError(t, err)

	value := strings.Repeat("x", 1<<10)
	commitRecords(x, 2*mapped>>10, value)
	require.ErrorIs(t, x.Flush(2), unix.ENOSPC)
	all, err := contents(x.Reader)
	require.NoError(t, err)
	require.Len(t, all, 2*mapped>>10)

	require.NoError(t, view.Close())
	require.NoError(t, x.Flush(1000))
	requireContents(t, all, x.Reader)
	require.NoError(t, x.Close())
}
