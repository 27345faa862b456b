package backup

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/index"
)

func FuzzRetention(f *testing.F) {
	f.Add("30", "1800000000000000000 -5", "00ff")
	f.Add("", "", "")
	f.Add("-1", "7 7", "x")
	f.Fuzz(func(t *testing.T, keep, kept, source string) {
		r, err := parseRetention(map[index.Setting]string{keepSetting: keep, keptSetting: kept, sourceSetting: source})
		if err != nil {
			require.ErrorIs(t, err, index.ErrDamaged)
			return
		}
		require.Equal(t, keep == "", r.keep == keepUnset)
		again, err := parseRetention(r.texts())
		require.NoError(t, err)
		require.Equal(t, r, again)
		require.Empty(t, again.changesSince(r))
	})
}
