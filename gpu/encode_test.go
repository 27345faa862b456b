package gpu

import (
	"bytes"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cuda"
	"github.com/gpufs/gpufs/internal/peers"
	"github.com/gpufs/gpufs/internal/sample"
)

// realBlocks are pieces of the test's own executable: machine code, tables and names.
func realBlocks(t testing.TB, count int) [][]byte {
	program, err := os.ReadFile("/proc/self/exe")
	require.NoError(t, err)
	var blocks [][]byte
	for i := range count {
		blocks = append(blocks, program[i*(len(program)/2/count):][:codec.MaxBlockSize])
	}
	return blocks
}

// variedInputs has every short length, lengths around the kernels' tiles, and full blocks of every kind.
func variedInputs(t testing.TB) [][]byte {
	inputs := realBlocks(t, 6)
	kind := func(i int) sample.Kind { return sample.Kinds[i%len(sample.Kinds)] }
	for size := range 301 {
		inputs = append(inputs, kind(size).Make(1, size))
	}
	for i, size := range []int{511, 513, 2047, 2048, 2049, 4095, 4096, 4097, 16383, 16385, 40000, 65519, 65531, 65535} {
		inputs = append(inputs, kind(i).Make(2, size), sample.Text.Make(2, size))
	}
	for size := 10; size < 40; size++ {
		inputs = append(inputs, make([]byte, size))
	}
	for _, k := range sample.Kinds {
		inputs = append(inputs, k.Make(3, codec.MaxBlockSize))
	}
	return inputs
}

func requireOthersDecode(t *testing.T, blocks []codec.Block) {
	t.Helper()
	for i, b := range blocks {
		back := []codec.Block{storedBlock(b.Codec, b.Stored, b.Plain)}
		require.Equal(t, back[0].StoredSum, b.StoredSum, "block %d", i)
		require.NoError(t, codec.CPU{}.Decompress(back))
		require.NoError(t, back[0].Err, "block %d of %d bytes", i, len(b.Plain))
		if b.Codec == codec.LZ4 {
			clear(back[0].Plain)
			require.Less(t, len(b.Stored), len(b.Plain))
			require.True(t, liblz4(t).Decompress(back[0].Plain, b.Stored), "liblz4 refuses block %d", i)
		}
		require.True(t, bytes.Equal(b.Plain, back[0].Plain), "block %d of %d bytes", i, len(b.Plain))
	}
}

func storedSize(blocks []codec.Block) (size int) {
	for _, b := range blocks {
		size += len(b.Stored)
	}
	return size
}

func TestLibLZ4DecodesWhatWeWrite(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine) {
		blocks := plainBlocks(variedInputs(t)...)
		require.NoError(t, e.Compress(blocks, lz4))
		requireOthersDecode(t, blocks)
	})
}

func TestRatioBeatsLibLZ4AndGrowsWithLevel(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine) {
		inputs := append(realBlocks(t, 3), sample.Text.Make(1, codec.MaxBlockSize))
		sizes := map[int]int{}
		for _, level := range []int{codec.MinLevel, codec.DefaultLevel, 5, codec.MaxLevel} {
			blocks := plainBlocks(inputs...)
			require.NoError(t, e.Compress(blocks, codec.Setting{Codec: codec.LZ4, Level: level}))
			requireOthersDecode(t, blocks)
			sizes[level] = storedSize(blocks)
		}
		reference := 0
		for _, plain := range inputs {
			reference += len(liblz4(t).Compress(make([]byte, peers.LZ4Bound(len(plain))), plain, 0))
		}
		require.LessOrEqual(t, sizes[codec.DefaultLevel], reference)
		require.IsDecreasing(t, []int{sizes[codec.MinLevel], sizes[codec.DefaultLevel], sizes[5], sizes[codec.MaxLevel]})
	})
}

func TestLongMatchesStayWhole(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine) {
		blocks := plainBlocks(bytes.Repeat([]byte("a"), codec.MaxBlockSize), bytes.Repeat([]byte("abcdefg"), 9000))
		require.NoError(t, e.Compress(blocks, lz4))
		for _, b := range blocks {
			require.Less(t, len(b.Stored), 280)
		}
	})
}

// This one reaches every path of every kernel with few blocks, for compute-sanitizer's racecheck, which is slow.
func TestShortTour(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine) {
		inputs := append(realBlocks(t, 1), nil, sample.Text.Make(1, 33))
		for _, kind := range sample.Kinds {
			inputs = append(inputs, kind.Make(1, 5000))
		}
		require.NoError(t, roundTrip(e, inputs...))
	})
}

func TestRandomBlocksAreKeptPlain(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine) {
		blocks := plainBlocks(sample.Random.Make(1, codec.MaxBlockSize), sample.Text.Make(1, 9000), sample.Random.Make(1, 33))
		require.NoError(t, e.Compress(blocks, lz4))
		require.Equal(t, []codec.Codec{codec.None, codec.LZ4, codec.None},
			[]codec.Codec{blocks[0].Codec, blocks[1].Codec, blocks[2].Codec})
		requireOthersDecode(t, blocks)
	})
}

func TestWeDecodeWhatOthersWrite(t *testing.T) {
	onEachDevice(t, func(t *testing.T, opener cuda.Opener) {
		var blocks []codec.Block
		var want [][]byte
		for _, plain := range variedInputs(t) {
			for _, level := range []int{0, 12} {
				stream := liblz4(t).Compress(make([]byte, peers.LZ4Bound(len(plain))), plain, level)
				blocks = append(blocks, storedBlock(codec.LZ4, stream, plain))
			}
			ours := plainBlocks(plain)
			require.NoError(t, codec.CPU{}.Compress(ours, lz4))
			blocks = append(blocks, storedBlock(ours[0].Codec, ours[0].Stored, plain))
			want = append(want, plain, plain, plain)
		}
		require.NoError(t, start(t, opener, Options{}).Decompress(blocks))
		for i, b := range blocks {
			require.NoError(t, b.Err, "block %d of %d bytes", i, len(b.Plain))
			require.True(t, bytes.Equal(want[i], b.Plain), "block %d of %d bytes", i, len(b.Plain))
		}
	})
}

// requireSameVerdicts checks that the GPU accepts just the streams that the CPU does, with the same bytes.
// The checksums are made to fit, so that only the decoders can refuse.
func requireSameVerdicts(t *testing.T, e *Engine, streams [][]byte, size int) {
	t.Helper()
	var blocks []codec.Block
	var valid []bool
	for _, stream := range streams {
		plain, ok := decodeLZ4Simply(stream, size)
		blocks, valid = append(blocks, storedBlock(codec.LZ4, stream, plain)), append(valid, ok)
	}
	require.NoError(t, e.Decompress(blocks))
	for i, b := range blocks {
		if valid[i] {
			require.NoError(t, b.Err, "stream %d", i)
		} else {
			require.ErrorContains(t, b.Err, "does not decode", "stream %d", i)
		}
	}
}

// decodeLZ4Simply follows the format to the letter, but for the rules that keep matches from the end, which
// bind only encoders. liblz4 is no judge here: it accepts an offset of zero.
func decodeLZ4Simply(stream []byte, size int) (plain []byte, ok bool) {
	in := bytes.NewReader(stream)
	next := func() int {
		b, err := in.ReadByte()
		ok = ok && err == nil
		return int(b)
	}
	extend := func(length int) int {
		for more := length == 15; more; {
			b := next()
			length, more = length+b, b == 255
		}
		return length
	}
	for ok = true; ok && len(plain) <= size; {
		token := next()
		for range extend(token >> 4) {
			plain = append(plain, byte(next()))
		}
		if in.Len() == 0 {
			break
		}
		offset := next() | next()<<8
		length := extend(token&15) + 4
		for ok = ok && offset > 0 && offset <= len(plain); ok && length > 0; length-- {
			plain = append(plain, plain[len(plain)-offset])
		}
	}
	if !ok || len(plain) != size {
		return make([]byte, size), false
	}
	return plain, true
}

func TestDamagedStreamsFailAlone(t *testing.T) {
	onEachDevice(t, func(t *testing.T, opener cuda.Opener) {
		e, r := start(t, opener, Options{}), rand.New(rand.NewPCG(1, 1))
		for i, kind := range sample.Kinds {
			size := []int{300, 5000, codec.MaxBlockSize}[i%3]
			good := liblz4(t).Compress(make([]byte, peers.LZ4Bound(size)), kind.Make(4, size), 0)
			streams := [][]byte{good, nil, good[:len(good)-1], append(slices.Clone(good), 0), sample.Random.Make(5, size)}
			for range 20 {
				bad := slices.Clone(good)
				bad[r.IntN(len(bad))] = []byte{0, 0xFF, 0x0F, 0xF0, byte(r.Uint32())}[r.IntN(5)]
				streams = append(streams, bad, good[:r.IntN(len(good))])
			}
			requireSameVerdicts(t, e, append(streams, good), size)
		}
		requireSameVerdicts(t, e, [][]byte{
			bytes.Repeat([]byte{0xFF}, longestStream),
			make([]byte, longestStream),
			append([]byte{0x10, 'a', 1, 0}, bytes.Repeat([]byte{0x0F, 1, 0, 255, 255, 0}, 20000)...),
			// The most sequences that a block can have, each depending on the one before.
			slices.Concat([]byte{0x40, 1, 2, 3, 4, 3, 0}, bytes.Repeat([]byte{0, 3, 0}, codec.MaxBlockSize/4-2), []byte{0}),
		}, codec.MaxBlockSize)
	})
}

func FuzzLZ4Decoder(f *testing.F) {
	e := start(f, hostDevice(f), Options{})
	for _, kind := range sample.Kinds {
		f.Add(liblz4(f).Compress(make([]byte, peers.LZ4Bound(700)), kind.Make(1, 700), 0), uint16(699))
	}
	f.Fuzz(func(t *testing.T, stream []byte, last uint16) {
		requireSameVerdicts(t, e, [][]byte{stream[:min(len(stream), longestStream)]}, int(last)+1)
	})
}

func FuzzLZ4Encoder(f *testing.F) {
	e := start(f, hostDevice(f), Options{})
	for _, kind := range sample.Kinds {
		f.Add(kind.Make(1, 700), uint8(1))
	}
	f.Fuzz(func(t *testing.T, plain []byte, level uint8) {
		blocks := plainBlocks(plain[:min(len(plain), codec.MaxBlockSize)])
		require.NoError(t, e.Compress(blocks, codec.Setting{Codec: codec.LZ4, Level: 1 + int(level)%codec.MaxLevel}))
		requireOthersDecode(t, blocks)
	})
}
