package codec

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/peers"
	"github.com/gpufs/gpufs/internal/sample"
)

func compressed(t *testing.T, setting Setting, inputs ...[]byte) []Block {
	var blocks []Block
	for _, plain := range inputs {
		blocks = append(blocks, Block{Plain: plain, PlainSum: Checksum(plain)})
	}
	require.NoError(t, CPU{}.Compress(blocks, setting))
	for i := range blocks {
		blocks[i].Plain = make([]byte, len(inputs[i]))
	}
	return blocks
}

func TestRoundTripAndLibLZ4Agrees(t *testing.T) {
	reference, err := peers.LoadLibLZ4()
	require.NoError(t, err)
	var inputs [][]byte
	for _, kind := range sample.Kinds {
		for size := range 301 {
			inputs = append(inputs, kind.Make(1, size))
		}
		inputs = append(inputs, kind.Make(1, MaxBlockSize))
	}
	for _, setting := range []Setting{{None, DefaultLevel}, {LZ4, DefaultLevel}, {LZ4, MaxLevel}} {
		blocks := compressed(t, setting, inputs...)
		require.NoError(t, CPU{}.Decompress(blocks))
		for i, b := range blocks {
			require.NoError(t, b.Err)
			require.True(t, bytes.Equal(inputs[i], b.Plain), "%v, block %d", setting, i)
			require.LessOrEqual(t, len(b.Stored), len(b.Plain))
			if b.Codec == LZ4 {
				clear(b.Plain)
				require.True(t, reference.Decompress(b.Plain, b.Stored), "%v, block %d", setting, i)
				require.Equal(t, inputs[i], b.Plain)
			}
		}
	}
}

func TestOnlyWhatShrinksIsCompressed(t *testing.T) {
	blocks := compressed(t, Setting{LZ4, DefaultLevel}, sample.Random.Make(1, 5000), sample.Text.Make(1, 5000))
	require.Equal(t, None, blocks[0].Codec)
	require.Equal(t, LZ4, blocks[1].Codec)
}

func TestDamageIsReportedForItsBlockAlone(t *testing.T) {
	good := compressed(t, Setting{LZ4, DefaultLevel}, sample.Text.Make(1, 5000))[0]
	for name, spoil := range map[string]func(*Block){
		"stored byte":    func(b *Block) { b.Stored[9]++ },
		"plain checksum": func(b *Block) { b.PlainSum++ },
		"plain length":   func(b *Block) { b.Plain = b.Plain[1:] },
		"unknown codec":  func(b *Block) { b.Codec = 200 },
		"wrong codec":    func(b *Block) { b.Codec = None },
	} {
		bad := good
		bad.Stored, bad.Plain = slices.Clone(good.Stored), slices.Clone(good.Plain)
		spoil(&bad)
		blocks := []Block{bad, good}
		require.NoError(t, CPU{}.Decompress(blocks))
		require.ErrorIs(t, blocks[0].Err, ErrDamaged, name)
		require.NoError(t, blocks[1].Err, name)
	}
}

func TestNamesAndBounds(t *testing.T) {
	c, err := Parse("LZ4")
	require.NoError(t, err)
	require.Equal(t, LZ4, c)
	_, err = Parse("lzma")
	require.ErrorContains(t, err, `unknown codec "lzma"; use one of`)
	require.ErrorContains(t, Setting{LZ4, 0}.Check(), "level 0")
	require.ErrorContains(t, CPU{}.Decompress([]Block{{Plain: make([]byte, MaxBlockSize+1)}}), "65537 bytes")
}
