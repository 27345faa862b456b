package main

import (
	"strings"
	"syscall"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/volume"
)

func TestSizesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]int{"1G": 1 << 30, "1g": 1 << 30, "1GiB": 1 << 30, "64MB": 64 << 20, "1.5G": 3 << 29, "33554432": 32 << 20} {
		options, err := parseOptions([]string{"memory=" + text})
		require.NoError(t, err, text)
		require.Equal(t, want, options.memory, text)
	}
	for _, text := range []string{"", "G", "-1G", "1e9", "1GG", "1X", "nan", "1K", "99999999999T"} {
		_, err := parseOptions([]string{"memory=" + text})
		require.ErrorAs(t, err, new(usageError), text)
	}
}

func TestLaterOptionsWin(t *testing.T) {
	options, err := parseOptions([]string{"ro,nosuid,codec=NONE,", "_netdev,x-systemd.automount,rw,level=3"})
	require.NoError(t, err)
	require.EqualValues(t, syscall.MS_NOSUID, options.flags)
	require.Equal(t, codec.Setting{Codec: codec.None, Level: 3, Filter: true}, options.setting)
}

func TestNamesCannotSteerATerminal(t *testing.T) {
	require.Equal(t, `é "a" \n\x1b[2J\xff\u202e`, printable("é \"a\" \n\x1b[2J\xff\u202e"))
}

func FuzzOptions(f *testing.F) {
	f.Add("engine=cpu,block_size=8K,memory=1.5GiB,level=9,ro")
	f.Fuzz(func(t *testing.T, list string) {
		options, err := parseOptions([]string{list})
		if err != nil {
			line := printable(err.Error())
			require.True(t, utf8.ValidString(line) && !strings.Contains(line, "\n"))
			return
		}
		require.NoError(t, options.setting.Check())
		require.GreaterOrEqual(t, options.memory, volume.MinMemory)
	})
}
