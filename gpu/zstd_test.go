package gpu

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cuda"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// zstdField is one symbol of a sequence's field, which stands for a base plus some extra bits.
type zstdField struct{ symbol, base, extraBits int }

// zstdBlock is a compressed block with raw literals, whose three tables each have a single symbol. Its bit stream
// therefore holds only extra bits.
type zstdBlock struct {
	literals, offset, match zstdField
	sequences               int
	repeatsTables           bool
	spareBits               int // the bit stream is this much too long, or too short if it is negative
}

// zstdFrame returns a frame of `history` raw bytes and then the blocks, and the size that it decodes to.
func zstdFrame(r *rand.Rand, history int, blocks ...zstdBlock) (frame []byte, size int) {
	frame = []byte{0x28, 0xB5, 0x2F, 0xFD, 0xA0, 0, 0, 0, 0}
	add := func(kind int, content []byte) {
		header := len(content)<<3 | kind
		frame = append(append(frame, byte(header), byte(header>>8), byte(header>>16)), content...)
	}
	const raw, last, compressed = 0, 1, 4
	add(raw, sample.Random.Make(1, history))
	size = history
	for _, b := range blocks {
		// DEFLATE packs bits in the same order.
		var bits deflateWriter
		bits.put(0, max(b.spareBits, 0))
		literals, missing := 0, max(-b.spareBits, 0)
		value := func(field zstdField) int {
			extra, dropped := r.IntN(min(1<<field.extraBits, 200)), min(missing, field.extraBits)
			bits.put(extra>>dropped, field.extraBits-dropped)
			missing -= dropped
			return field.base + extra
		}
		for range b.sequences {
			literals += value(b.literals)
			size += value(b.match)
			value(b.offset)
		}
		bits.put(1, 1)
		size += literals

		content := append([]byte{byte(literals<<4 | 0xC), byte(literals >> 4), byte(literals >> 12)}, sample.Random.Make(2, literals)...)
		content = append(content, byte(128+b.sequences>>8), byte(b.sequences))
		if b.repeatsTables {
			content = append(content, 0xFC)
		} else {
			content = append(content, 0x54, byte(b.literals.symbol), byte(b.offset.symbol), byte(b.match.symbol))
		}
		add(compressed, append(content, bits.stream...))
	}
	add(raw|last, nil)
	binary.LittleEndian.PutUint32(frame[5:], uint32(size))
	return frame, size
}

func TestZstdEdgeCases(t *testing.T) {
	offset := func(bits int) zstdField { return zstdField{bits, 1 << bits, bits} }
	none, one, shortest := zstdField{}, zstdField{1, 1, 0}, zstdField{0, 3, 0}
	usual := func(sequences int) zstdBlock {
		return zstdBlock{literals: one, offset: offset(7), match: shortest, sequences: sequences}
	}
	repeated, tooLong, tooShort, overrun := usual(5), usual(1030), usual(1030), usual(3000)
	repeated.repeatsTables, tooLong.spareBits, tooShort.spareBits, overrun.spareBits = true, 1, -1, -20000

	cases := []struct {
		name    string
		valid   bool
		history int
		blocks  []zstdBlock
	}{
		{"the most sequences, without any bits", true, 8, []zstdBlock{{literals: none, offset: offset(0), match: shortest, sequences: 21842}}},
		{"rounds that are just full", true, 300, []zstdBlock{usual(1023), usual(1024), usual(1025), usual(2048), usual(1)}},
		{"a stream of several windows", true, 300, []zstdBlock{usual(16000)}},
		{"only wide sequences", true, 17000, []zstdBlock{{literals: zstdField{28, 512, 9}, offset: offset(14), match: zstdField{45, 515, 9}, sequences: 30}}},
		{"repeated tables", true, 300, []zstdBlock{usual(9), repeated, repeated}},
		{"recent offsets across rounds and blocks", true, 300, []zstdBlock{usual(3), {literals: one, offset: offset(1), match: shortest, sequences: 2500}}},

		{"a repeat of no tables", false, 300, []zstdBlock{repeated}},
		{"a bit too many", false, 300, []zstdBlock{tooLong}},
		{"a bit too few", false, 300, []zstdBlock{tooShort}},
		{"a stream that ends in the first round", false, 300, []zstdBlock{overrun}},
		{"a stream that runs past the frame's start", false, 8, []zstdBlock{{literals: none, offset: offset(31), match: shortest, sequences: 2000, spareBits: -60000}}},
		{"an offset before the start", false, 100, []zstdBlock{usual(2000)}},
		{"the largest offset", false, 300, []zstdBlock{{literals: one, offset: offset(31), match: shortest, sequences: 2000}}},
	}
	onEachDevice(t, func(t *testing.T, opener cuda.Opener) {
		e, r := start(t, opener, Options{}), rand.New(rand.NewPCG(1, 1))
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				frame, size := zstdFrame(r, c.history, c.blocks...)
				got, err := e.Decode(codec.Zstd, [][]byte{frame}, []int{size})
				if !c.valid {
					require.ErrorIs(t, err, codec.ErrStream)
					return
				}
				require.NoError(t, err)
				want := make([]byte, size)
				require.True(t, reference(t, codec.Zstd).Decompress(want, frame))
				require.True(t, slices.Equal(want, got[0]))
			})
		}
	})
}
