package kept

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestAReopenedTableHasTheSameRecords(t *testing.T) {
	// Few of these fit in a chunk.
	type record [1000]uint64
	rapid.Check(t, func(t *rapid.T) {
		m, err := New()
		require.NoError(t, err)
		defer func() { require.NoError(t, m.Close()) }()
		want, last := map[uint64]bool{}, uint64(0)
		for range 4 {
			table, err := OpenTable[record](m, Handles, 1)
			require.NoError(t, err)
			got := map[uint64]bool{}
			for s := range table.All() {
				got[s.Record[len(s.Record)-1]] = true
			}
			require.Equal(t, want, got)
			for s := range table.All() {
				if rapid.Bool().Draw(t, "remove") {
					delete(want, s.Record[len(s.Record)-1])
					table.Remove(s)
				}
			}
			for range rapid.IntRange(0, 20).Draw(t, "added") {
				last++
				want[last] = true
				table.Add(record{len(record{}) - 1: last})
			}
		}
	})
}

func TestATableOfAnotherLayoutIsRefused(t *testing.T) {
	m, err := New()
	require.NoError(t, err)
	defer func() { require.NoError(t, m.Close()) }()
	_, err = OpenTable[uint64](m, Handles, 1)
	require.NoError(t, err)
	_, err = OpenTable[uint64](m, Handles, 2)
	require.ErrorContains(t, err, "has version 1")
	_, err = OpenTable[[2]uint64](m, Handles, 1)
	require.Error(t, err)
}
