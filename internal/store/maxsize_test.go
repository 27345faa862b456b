package store

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzMaxSize(f *testing.F) {
	for _, seed := range []string{"none\n", "16777216\n", "167772160", "0\n", "-16777216\n", "+16777216\n", "5\n", "", "99999999999999999999\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		bytes, err := parseMaxSize(content)
		if err != nil {
			require.NotContains(t, []string{"none\n", "16777216\n"}, content)
			return
		}
		require.Equal(t, content, formatMaxSize(bytes))
		require.True(t, bytes == 0 || bytes >= MinMaxSize)
	})
}
