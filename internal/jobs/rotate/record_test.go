package rotate

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestARecordSurvivesItsText(t *testing.T) {
	r := record{generation: 3, segment: 1 << 60, commit: 17, bytes: 5, ended: 1_800_000_000}
	require.Equal(t, r, parseRecord(r.String()))
}

// A record that was misread could make a rotation skip segments.
func FuzzParseRecord(f *testing.F) {
	for _, text := range []string{"", "2 9 4 100 0", "2 9 4 100", "2 9 4 100 0 7", "2 -9 4 100 0", "2 9 4 -1 0", "4294967298 9 4 100 0", "2 0x9 4 1 0"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if r := parseRecord(text); r != (record{}) {
			require.Equal(t, text, r.String())
			require.True(t, r.bytes >= 0 && r.ended >= 0)
		}
	})
}
