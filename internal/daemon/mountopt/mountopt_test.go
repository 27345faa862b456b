package mountopt

import (
	"strings"
	"syscall"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
	"github.com/gpufs/gpufs/volume"
)

func TestSizesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]int{"1G": 1 << 30, "1g": 1 << 30, "1GiB": 1 << 30, "1 Gi": 1 << 30, "64MB": 64 << 20, "1.5G": 3 << 29, "33554432": 32 << 20} {
		options, err := Parse([]string{"memory=" + text})
		require.NoError(t, err, text)
		require.Equal(t, want, options.Memory, text)
	}
	for _, text := range []string{"", "G", "-1G", "1e9", "1GG", "99999999ib", "1X", "nan", "1K", "99999999999T"} {
		_, err := Parse([]string{"memory=" + text})
		require.True(t, usage.IsError(err), text)
	}
}

func TestLaterOptionsWin(t *testing.T) {
	options, err := Parse([]string{"ro,nosuid,codec=NONE,", "_netdev,x-systemd.automount,rw,level=3"})
	require.NoError(t, err)
	require.EqualValues(t, syscall.MS_NOSUID, options.Flags)
	require.Equal(t, codec.Setting{Codec: codec.None, Level: 3, Filter: true}, options.Setting)
}

func TestOptionsAsPeopleTypeThem(t *testing.T) {
	for typed, plain := range map[string]string{
		"CODEC = Zstd:6": "level=6", "compress=zstd:1": "level=1", "compress-force=zstd:15": "level=9", "compress=zstd:-3": "level=1",
		"codec=lz4,compress": "", "compress=zlib:0": "codec=deflate", "compress=lzo": "codec=lz4", "compress=no": "codec=none",
		"Max-Size=1.5T, RO": "max_size=1536G,ro", "metrics=9747": "metrics=127.0.0.1:9747", "metrics=:80": "metrics=127.0.0.1:80",
		"metrics=[::]:1,metrics=off": "", "atime,relatime,strictatime": "atime=off", "ATIME=Yes,noatime": "atime=on",
		"create=false": "create=no", "allow_other,self-service": "allow_other,self_service=on", "self_service,self_service=no": "",
	} {
		got, err := Parse([]string{typed})
		require.NoError(t, err, typed)
		want, err := Parse([]string{plain})
		require.NoError(t, err)
		require.Equal(t, want, got, typed)
	}
	for typo, advice := range map[string]string{
		"egnine=cpu": "mean engine=?", "or": "mean ro?", "allowother": "mean allow_other?", "io=driect": "mean direct?",
		"filter=non": "mean none?", "noatmie": "mean noatime?", "codec=zstd:x": "not a number", "compress=zstd:16": "1 to 9",
		"codec=zstd:": "mean zstd?", "ro=0": "mean ro?", "metrics=65536": "use a port", "banana": "lists the options",
		"self_service=": "self_service=", "selfservice": "mean self_service=?",
	} {
		_, err := Parse([]string{typo})
		require.ErrorContains(t, err, advice, typo)
	}
}

func FuzzOptions(f *testing.F) {
	f.Add("engine=cpu,block_size=8K,memory=1.5GiB,level=9,ro,compress=zstd:3,metrics=[::1]:9")
	f.Fuzz(func(t *testing.T, list string) {
		options, err := Parse([]string{list})
		if err != nil {
			line := human.Escape(err.Error())
			require.True(t, utf8.ValidString(line) && !strings.Contains(line, "\n"))
			return
		}
		require.NoError(t, options.Setting.Check())
		require.GreaterOrEqual(t, options.Memory, volume.MinMemory)
	})
}
