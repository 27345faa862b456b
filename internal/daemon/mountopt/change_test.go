package mountopt

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCompactKeepsWhatStillMatters(t *testing.T) {
	for given, want := range map[string]string{
		"memory=32M,io=direct,memory=256M,io=auto": "memory=256M,io=auto",
		"codec=zstd:6,codec=deflate,codec=lz4":     "codec=zstd:6,codec=lz4",
		"ro,rw,ro,rw":                              "ro,rw",
		"future=1,codec=lz4,future=2":              "codec=lz4,future=2",
	} {
		require.Equal(t, want, strings.Join(Compact([]string{given}), ","))
	}
}

func TestNewCodecDropsTheLevelOfTheOldOne(t *testing.T) {
	require.Equal(t, []string{"io=direct", "codec=lz4"}, Amend([]string{"codec=zstd:6,io=direct"}, []string{"codec=lz4"}))
	require.Equal(t, []string{"codec=zstd:6", "io=direct"}, Amend([]string{"codec=zstd:6"}, []string{"io=direct"}))
}
