package accounts

import (
	"math"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestNamesAndIDsWithAndWithoutGetent(t *testing.T) {
	check := func() {
		for _, d := range []Database{Users, Groups} {
			for text, want := range map[string]uint32{"root": 0, "0": 0, "4000000000": 4e9} {
				id, err := d.ID(t.Context(), text)
				require.NoError(t, err)
				require.Equal(t, want, id)
			}
			for _, text := range []string{"no-such-name", "", "-1", "--help", "4294967295", "root:root"} {
				_, err := d.ID(t.Context(), text)
				require.ErrorContains(t, err, strconv.Quote(text))
			}
			require.Equal(t, map[uint32]string{0: "root"}, d.Names(t.Context(), []uint32{4e9, 0}))
			require.Empty(t, d.Names(t.Context(), nil))
		}
	}
	check()
	t.Setenv("PATH", t.TempDir())
	check()
}

func FuzzEntries(f *testing.F) {
	f.Add("root:x:0:0:root:/root:/bin/bash\nteam:x:100:\n")
	f.Fuzz(func(t *testing.T, text string) {
		for _, found := range parseEntries(text) {
			require.Contains(t, text, found.name+":")
			require.Less(t, found.id, uint32(math.MaxUint32))
		}
	})
}
