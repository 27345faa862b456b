package gpu

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cuda/launch"
	"github.com/gpufs/gpufs/internal/testkit/peers"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// realBlocks returns pieces of the test's own executable, which holds machine code, tables and names.
func realBlocks(t testing.TB, count int) [][]byte {
	program, err := os.ReadFile("/proc/self/exe")
	require.NoError(t, err)
	var blocks [][]byte
	for i := range count {
		blocks = append(blocks, program[i*(len(program)/2/count):][:codec.MaxBlockSize])
	}
	return blocks
}

// variedInputs returns blocks of every short length, of lengths around the kernels' tile sizes, and of every kind of
// sample data.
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
	return append(inputs, corpusBlocks(t)...)
}

// corpusBlocks samples blocks from the files in GPUFS_CORPORA, which is a colon-separated list.
func corpusBlocks(t testing.TB) (blocks [][]byte) {
	for _, path := range filepath.SplitList(os.Getenv("GPUFS_CORPORA")) {
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		for at := 0; at < len(data); at += 16 * codec.MaxBlockSize {
			blocks = append(blocks, data[at:min(at+codec.MaxBlockSize, len(data))])
		}
	}
	return blocks
}

// requireOthersDecode checks that both the CPU engine and the reference library decode each block.
func requireOthersDecode(t *testing.T, blocks []codec.Block, c codec.Codec) {
	t.Helper()
	lib := reference(t, c)
	for i, b := range blocks {
		back := []codec.Block{storedBlock(b.Codec, b.Stored, b.Plain)}
		back[0].Filter = b.Filter
		require.Equal(t, back[0].StoredSum, b.StoredSum, "block %d", i)
		require.NoError(t, codec.CPU{}.Decompress(back))
		require.NoError(t, back[0].Err, "block %d of %d bytes", i, len(b.Plain))
		require.True(t, bytes.Equal(b.Plain, back[0].Plain), "block %d of %d bytes", i, len(b.Plain))
		if b.Codec != codec.None {
			require.Less(t, len(b.Stored), len(b.Plain))
			decoded := make([]byte, len(b.Plain))
			require.True(t, lib.Decompress(decoded, b.Stored), "%s refuses block %d", lib.Name, i)
			require.True(t, bytes.Equal(inPlanes(b.Plain, max(int(b.Filter), 1)), decoded), "block %d", i)
		}
	}
}

// inPlanes applies the filter as docs/format.md specifies it.
func inPlanes(plain []byte, planes int) (split []byte) {
	for plane := range planes {
		for at := plane; at < len(plain); at += planes {
			split = append(split, plain[at])
		}
	}
	return split
}

func compressAndCheck(t *testing.T, e *Engine, setting codec.Setting, inputs ...[]byte) (blocks []codec.Block, size int) {
	blocks = plainBlocks(inputs...)
	require.NoError(t, e.Compress(blocks, setting))
	requireOthersDecode(t, blocks, setting.Codec)
	for _, b := range blocks {
		size += len(b.Stored)
	}
	return blocks, size
}

func TestOthersDecodeWhatWeWrite(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine, setting codec.Setting) {
		inputs := variedInputs(t)
		for _, level := range levelsFor(t, codec.MaxLevel, codec.DefaultLevel) {
			setting.Level = level
			compressAndCheck(t, e, setting, inputs...)
		}
	})
}

// levelsFor returns every level on a GPU or with GPUFS_THOROUGH=1. Otherwise it returns onHost, because the host build
// is slow.
func levelsFor(t *testing.T, highest int, onHost ...int) (levels []int) {
	if !strings.Contains(t.Name(), "/gpu/") && os.Getenv("GPUFS_THOROUGH") != "1" {
		return onHost
	}
	for level := 1; level <= highest; level++ {
		levels = append(levels, level)
	}
	return levels
}

func TestRatioKeepsUpWithTheReferenceAndGrowsWithLevel(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine, setting codec.Setting) {
		inputs := append(realBlocks(t, 2), sample.Text.Make(1, 30000))
		sizes := map[int]int{}
		for setting.Level = codec.MinLevel; setting.Level <= codec.MaxLevel; setting.Level++ {
			_, sizes[setting.Level] = compressAndCheck(t, e, setting, inputs...)
		}
		require.IsDecreasing(t, []int{sizes[codec.MinLevel], sizes[codec.DefaultLevel], sizes[codec.MaxLevel]})

		theirLevels := map[codec.Codec]map[int]int{
			codec.LZ4:     {codec.DefaultLevel: 1, codec.MaxLevel: 4},
			codec.Zstd:    {codec.DefaultLevel: 3, codec.MaxLevel: 9},
			codec.Deflate: {codec.DefaultLevel: 1, codec.MaxLevel: 6},
		}
		for ours, level := range theirLevels[setting.Codec] {
			theirs := 0
			for _, plain := range inputs {
				theirs += len(reference(t, setting.Codec).Compress(make([]byte, peers.Bound(len(plain))), plain, level))
			}
			// The inputs change with each build, so the bound has some slack.
			require.LessOrEqual(t, sizes[ours], theirs+theirs/100, "level %d against their level %d", ours, level)
		}
	})
}

// A phrase of common words repeats, and only its end is rare. The nearest candidates for its start are all short.
func TestAMatchIsFoundFromItsRarestWord(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine, setting codec.Setting) {
		const phrases, commonBytes = 40, 12
		var first, decoys []byte
		for i := range phrases {
			phrase := sample.Random.Make(uint64(i), 2*commonBytes)
			first = append(first, phrase...)
			for range 4 {
				for at := range commonBytes {
					decoys = append(append(decoys, phrase[at:at+4]...), ^phrase[at+4])
				}
			}
		}
		once := slices.Concat(first, decoys)
		twice := slices.Clone(once)
		for i := phrases - 1; i >= 0; i-- {
			twice = append(twice, first[2*commonBytes*i:][:2*commonBytes]...)
		}
		blocks, _ := compressAndCheck(t, e, setting, once, twice)
		require.Less(t, len(blocks[1].Stored)-len(blocks[0].Stored), 5*phrases, "each phrase should cost one match")
	})
}

func TestLongMatchesStayWhole(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine, setting codec.Setting) {
		blocks, _ := compressAndCheck(t, e, setting, bytes.Repeat([]byte("a"), codec.MaxBlockSize), bytes.Repeat([]byte("abcdefg"), 9000))
		for _, b := range blocks {
			require.Less(t, len(b.Stored), map[codec.Codec]int{codec.LZ4: 280, codec.Zstd: 40, codec.Deflate: 130}[setting.Codec])
		}
	})
}

// DEFLATE must split these matches so that no piece is shorter than three bytes.
func TestMatchesJustOverTheMaxLength(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine, setting codec.Setting) {
		var inputs [][]byte
		for _, length := range []int{257, 258, 259, 260, 261, 516, 517, 518, 519} {
			half := sample.Random.Make(1, length)
			inputs = append(inputs, slices.Concat(half, half, []byte("and an end")))
		}
		blocks, _ := compressAndCheck(t, e, setting, inputs...)
		require.Equal(t, setting.Codec, blocks[0].Codec)
	})
}

func TestCodecAndFilterAreChosenPerBlock(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine, setting codec.Setting) {
		const size = codec.MaxBlockSize
		inputs := [][]byte{
			sample.Random.Make(1, size), sample.Text.Make(1, 9000), sample.Random.Make(1, 33),
			sample.BFloat16.Make(1, size), sample.BFloat16.Make(2, size-1), sample.Float32.Make(1, size-2),
		}
		blocks, _ := compressAndCheck(t, e, setting, inputs...)
		require.Equal(t, []codec.Codec{codec.None, setting.Codec, codec.None}, []codec.Codec{blocks[0].Codec, blocks[1].Codec, blocks[2].Codec})
		if setting.Codec == codec.LZ4 {
			return
		}
		for i, want := range []codec.Filter{1: codec.NoFilter, 3: codec.TwoPlanes, codec.TwoPlanes, codec.FourPlanes} {
			require.Equal(t, want, blocks[i].Filter, "block %d", i)
		}
		require.Less(t, len(blocks[3].Stored), size*100/145)

		setting.Filter = false
		blocks, _ = compressAndCheck(t, e, setting, inputs[3])
		require.Equal(t, codec.NoFilter, blocks[0].Filter)
	})
}

func TestEncodeWritesStandardStreams(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine, setting codec.Setting) {
		inputs, sizes := [][]byte{sample.Text.Make(1, 3000)}, []int{3000}
		for _, size := range []int{0, 14, 15, 270, codec.MaxBlockSize} {
			inputs, sizes = append(inputs, sample.Random.Make(1, size)), append(sizes, size)
		}
		streams, err := e.Encode(setting.Codec, setting.Level, inputs)
		require.NoError(t, err)
		for i, stream := range streams {
			decoded := make([]byte, sizes[i])
			require.True(t, reference(t, setting.Codec).Decompress(decoded, stream), "stream %d", i)
			require.Equal(t, inputs[i], decoded)
		}

		streams[0] = streams[0][:100]
		outputs, err := e.Decode(setting.Codec, streams, sizes)
		require.ErrorIs(t, err, codec.ErrDamaged)
		require.ErrorContains(t, err, "block 0")
		require.Equal(t, append([][]byte{nil}, inputs[1:]...), outputs)
	})
}

// This test reaches every path of every kernel with few blocks. It is meant for compute-sanitizer's racecheck, which is
// slow.
func TestShortTour(t *testing.T) {
	onEachEncoder(t, func(t *testing.T, e *Engine, setting codec.Setting) {
		inputs := [][]byte{realBlocks(t, 1)[0][:40000], nil, sample.Text.Make(1, 99)}
		for _, kind := range sample.Kinds {
			inputs = append(inputs, kind.Make(1, 9000))
		}
		require.NoError(t, roundTripWith(e, setting, inputs...))
	})
}

func FuzzEncoders(f *testing.F) {
	e := start(f, hostDevice(f), Options{})
	for i, kind := range sample.Kinds {
		f.Add(kind.Make(1, 1100), uint8(i))
	}
	f.Fuzz(func(t *testing.T, plain []byte, choice uint8) {
		setting := codec.Setting{Codec: launch.Codecs[choice%3], Level: 1 + int(choice/3)%codec.MaxLevel, Filter: true}
		compressAndCheck(t, e, setting, plain[:min(len(plain), codec.MaxBlockSize)])
	})
}
