package txn

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzParseWriter(f *testing.F) {
	for _, seed := range []string{"", "ABCDEFGHIJKLMNOP 17", "ABCDEFGHIJKLMNOP -1", "short 1", " 1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		token, last := parseWriter(text)
		if token == "" {
			require.Zero(t, last)
			return
		}
		require.Len(t, token, writerTokenLength)
		tokenAgain, lastAgain := parseWriter(fmt.Sprintf("%s %d", token, last))
		require.Equal(t, token, tokenAgain)
		require.Equal(t, last, lastAgain)
	})
}
