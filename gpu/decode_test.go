package gpu

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cuda"
	"github.com/gpufs/gpufs/internal/cuda/launch"
	"github.com/gpufs/gpufs/internal/testkit/peers"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func onEachDecoder(t *testing.T, test func(*testing.T, *Engine, codec.Codec)) {
	onEachDevice(t, func(t *testing.T, opener cuda.Opener) {
		withEachCodec(t, func(t *testing.T, setting codec.Setting) {
			t.Parallel()
			test(t, start(t, opener, Options{}), setting.Codec)
		})
	})
}

func referenceStream(t testing.TB, c codec.Codec, plain []byte, level int) []byte {
	return reference(t, c).Compress(make([]byte, peers.Bound(len(plain))), plain, level)
}

func requireDecodes(t *testing.T, e *Engine, blocks []codec.Block, want [][]byte) {
	t.Helper()
	require.NoError(t, e.Decompress(blocks))
	for i, b := range blocks {
		require.NoError(t, b.Err, "block %d of %d bytes", i, len(b.Plain))
		require.True(t, bytes.Equal(want[i], b.Plain), "block %d of %d bytes", i, len(b.Plain))
	}
}

func TestWeDecodeWhatOthersWrite(t *testing.T) {
	onEachDecoder(t, func(t *testing.T, e *Engine, c codec.Codec) {
		inputs, lib := variedInputs(t), reference(t, c)
		for _, level := range levelsFor(t, lib.MaxLevel, 1, lib.MaxLevel) {
			blocks := make([]codec.Block, len(inputs))
			var compressing sync.WaitGroup
			for i, plain := range inputs {
				compressing.Go(func() {
					blocks[i] = storedBlock(c, lib.Compress(make([]byte, peers.Bound(len(plain))), plain, level), plain)
				})
				if i%32 == 0 {
					compressing.Wait()
				}
			}
			compressing.Wait()
			requireDecodes(t, e, blocks, inputs)
		}
		for _, level := range levelsFor(t, codec.MaxLevel, codec.DefaultLevel) {
			blocks := plainBlocks(inputs...)
			require.NoError(t, codec.CPU{}.Compress(blocks, codec.Setting{Codec: c, Level: level, Filter: true}))
			for i := range blocks {
				blocks[i].Plain = make([]byte, len(inputs[i]))
			}
			requireDecodes(t, e, blocks, inputs)
		}
	})
}

// A sequence with many literals, a long match and a far offset has more extra bits than the decoder's quick path reads at once.
func TestZstdSequencesWithManyExtraBits(t *testing.T) {
	onEachDevice(t, func(t *testing.T, opener cuda.Opener) {
		random := rand.NewChaCha8([32]byte{})
		var blocks []codec.Block
		var want [][]byte
		for shortMatches := range 6 {
			plain := make([]byte, codec.MaxBlockSize)
			_, _ = random.Read(plain)
			for at := 36000; at < len(plain)-2000; at += 1800 {
				copy(plain[at:at+600], plain[at-33000-at%97:])
				for i := range shortMatches {
					copy(plain[at+600+20*i:][:12], plain[at-1000*i-500:])
				}
			}
			blocks, want = append(blocks, storedBlock(codec.Zstd, referenceStream(t, codec.Zstd, plain, 19), plain)), append(want, plain)
		}
		requireDecodes(t, start(t, opener, Options{}), blocks, want)
	})
}

// multiBlockStream returns a stream of many blocks, which reuse earlier blocks' tables and match their bytes. As a
// Zstandard frame, it has a window size and a checksum, and no content size.
func multiBlockStream(t testing.TB, c codec.Codec, plain []byte, piece int) []byte {
	var stream bytes.Buffer
	var writer interface {
		io.WriteCloser
		Flush() error
	}
	var err error
	if c == codec.Zstd {
		writer, err = zstd.NewWriter(&stream, zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedBetterCompression))
	} else {
		writer, err = flate.NewWriter(&stream, 9)
	}
	require.NoError(t, err)
	for part := range slices.Chunk(plain, piece) {
		_, err := writer.Write(part)
		require.NoError(t, errors.Join(err, writer.Flush()))
	}
	require.NoError(t, writer.Close())
	return stream.Bytes()
}

func TestStreamsOfManyBlocksAndMixedCodecs(t *testing.T) {
	onEachDevice(t, func(t *testing.T, opener cuda.Opener) {
		var blocks []codec.Block
		var want [][]byte
		for i, kind := range sample.Kinds {
			plain, piece := slices.Concat(kind.Make(1, 20000), realBlocks(t, 1)[0][:9000]), []int{150, 1500, 9000}[i%3]
			blocks = append(blocks, storedBlock(codec.Zstd, multiBlockStream(t, codec.Zstd, plain, piece), plain),
				storedBlock(codec.Deflate, multiBlockStream(t, codec.Deflate, plain, piece), plain),
				storedBlock(codec.LZ4, referenceStream(t, codec.LZ4, plain, 1), plain), storedBlock(codec.None, plain, plain))
			want = append(want, plain, plain, plain, plain)
		}
		requireDecodes(t, start(t, opener, Options{}), blocks, want)
	})
}

// requireAgreesWithReferences decodes arbitrary bytes. If both reference decoders accept a stream, the GPU must return
// the same bytes, and if both reject it, the GPU must reject it. The references disagree on some edge cases of the
// formats, and there either answer passes.
func requireAgreesWithReferences(t *testing.T, e *Engine, c codec.Codec, size int, streams ...[]byte) {
	t.Helper()
	got, err := e.Decode(c, streams, slices.Repeat([]int{size}, len(streams)))
	if err != nil {
		require.ErrorIs(t, err, codec.ErrStream)
	}
	for i, stream := range streams {
		want, other := make([]byte, size), []codec.Block{storedBlock(c, stream, make([]byte, size))}
		require.NoError(t, codec.CPU{}.Decompress(other))
		valid, alsoValid := reference(t, c).Decompress(want, stream), !errors.Is(other[0].Err, codec.ErrStream)
		if c == codec.LZ4 {
			want, valid = decodeLZ4Simply(stream, size)
			alsoValid = valid
		}
		switch {
		case valid && alsoValid && (c != codec.Zstd || isOneFrame(stream)):
			require.True(t, got[i] != nil && bytes.Equal(want, got[i]), "stream %d is valid: %x", i, stream[:min(len(stream), 300)])
		case !valid && !alsoValid && (c != codec.Zstd || !hasUncheckedFields(stream)):
			require.Nil(t, got[i], "stream %d is not valid: %x", i, stream[:min(len(stream), 300)])
		}
	}
}

func isOneFrame(stream []byte) bool {
	return bytes.LastIndex(stream, []byte{0x28, 0xB5, 0x2F, 0xFD}) == 0 && !bytes.Contains(stream, []byte{0x2A, 0x4D, 0x18})
}

// hasUncheckedFields reports whether a frame has a checksum or a window size, neither of which the kernel needs.
func hasUncheckedFields(stream []byte) bool { return len(stream) > 4 && stream[4]&0x24 != 0x20 }

// decodeLZ4Simply follows the LZ4 block format exactly, except for the rules that keep matches away from the end, which
// apply only to encoders. liblz4 cannot serve as the reference, because it accepts an offset of zero.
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

func TestDamagedStreamsDoNotAffectOthers(t *testing.T) {
	onEachDecoder(t, func(t *testing.T, e *Engine, c codec.Codec) {
		r := rand.New(rand.NewPCG(1, 1))
		for i, kind := range sample.Kinds {
			size := []int{300, 5000, codec.MaxBlockSize}[i%3]
			good := referenceStream(t, c, kind.Make(4, size), 3)
			streams := [][]byte{good, nil, good[:len(good)-1], append(slices.Clone(good), 0), sample.Random.Make(5, size)}
			for range 20 {
				bad := slices.Clone(good)
				// Tables come first, and have the most ways to be wrong.
				bad[r.IntN(min(len(bad), []int{100, size}[r.IntN(2)]))] = []byte{0, 0xFF, 0x0F, 0xF0, byte(r.Uint32())}[r.IntN(5)]
				streams = append(streams, bad, good[:r.IntN(len(good))])
			}
			requireAgreesWithReferences(t, e, c, size, append(streams, good)...)
		}
		requireAgreesWithReferences(t, e, c, codec.MaxBlockSize,
			bytes.Repeat([]byte{0xFF}, maxStreamBytes),
			make([]byte, maxStreamBytes),
			append([]byte{0x10, 'a', 1, 0}, bytes.Repeat([]byte{0x0F, 1, 0, 255, 255, 0}, 20000)...),
			// This stream has the maximum number of LZ4 sequences, and each depends on the one before.
			slices.Concat([]byte{0x40, 1, 2, 3, 4, 3, 0}, bytes.Repeat([]byte{0, 3, 0}, codec.MaxBlockSize/4-2), []byte{0}))
	})
}

func FuzzDecoders(f *testing.F) {
	e := start(f, hostDevice(f), Options{})
	for i, c := range launch.Codecs {
		for _, kind := range sample.Kinds {
			f.Add(referenceStream(f, c, kind.Make(1, 1100), 3), uint8(i), uint16(1099))
			if c != codec.LZ4 {
				f.Add(multiBlockStream(f, c, kind.Make(1, 1100), 400), uint8(i), uint16(1099))
			}
		}
	}
	f.Fuzz(func(t *testing.T, stream []byte, choice uint8, last uint16) {
		requireAgreesWithReferences(t, e, launch.Codecs[choice%3], int(last)+1, stream[:min(len(stream), maxStreamBytes)])
	})
}
