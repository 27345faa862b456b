package gpu

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/klauspost/compress/flate"
	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cuda"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

const endOfBlock, firstLength, literalSymbols, distanceSymbols = 256, 257, 286, 30

// huffmanCode holds the length and the word of each symbol's code.
type huffmanCode struct{ lengths, words []int }

func canonicalCode(lengths []int) huffmanCode {
	code, next := huffmanCode{lengths, make([]int, len(lengths))}, 0
	for length := 1; length <= 15; length++ {
		next *= 2
		for symbol := range lengths {
			if lengths[symbol] == length {
				code.words[symbol] = next
				next++
			}
		}
	}
	return code
}

// sparseCode returns the code in which only the given symbols have a length.
func sparseCode(symbols int, lengths map[int]int) huffmanCode {
	all := make([]int, symbols)
	for symbol, length := range lengths {
		all[symbol] = length
	}
	return canonicalCode(all)
}

// randomCode returns a complete code for all symbols. The higher the skew, from 0 to 1, the more of its words are long.
func randomCode(r *rand.Rand, symbols int, skew float64) huffmanCode {
	lengths := []int{1, 1}
	for len(lengths) < symbols {
		i := r.IntN(len(lengths))
		if r.Float64() < skew {
			i = len(lengths) - 1
		}
		if lengths[i] < 15 {
			lengths[i]++
			lengths = append(lengths, lengths[i])
		}
	}
	r.Shuffle(symbols, func(i, j int) { lengths[i], lengths[j] = lengths[j], lengths[i] })
	return canonicalCode(lengths)
}

// deflateWriter writes streams that no encoder would, valid or not.
type deflateWriter struct {
	stream              []byte
	bits                int
	size                int // the number of bytes that the stream decodes to
	literals, distances huffmanCode
}

func (w *deflateWriter) put(value, count int) {
	for i := range count {
		if w.bits%8 == 0 {
			w.stream = append(w.stream, 0)
		}
		w.stream[w.bits/8] |= byte(value >> i & 1 << (w.bits % 8))
		w.bits++
	}
}

func (w *deflateWriter) symbol(code huffmanCode, symbol int) {
	for i := code.lengths[symbol] - 1; i >= 0; i-- {
		w.put(code.words[symbol]>>i, 1)
	}
}

func (w *deflateWriter) stored(size int) {
	w.put(0, 3)
	w.put(0, -w.bits&7)
	w.put(size|^size<<16, 32)
	for i := range size {
		w.put(i, 8)
	}
	w.size += size
}

func (w *deflateWriter) startFixed() {
	w.put(1<<1, 3)
	w.literals = canonicalCode(slices.Concat(slices.Repeat([]int{8}, 144), slices.Repeat([]int{9}, 112),
		slices.Repeat([]int{7}, 24), slices.Repeat([]int{8}, 8)))
	w.distances = canonicalCode(slices.Repeat([]int{5}, 32))
}

// startHeader writes a dynamic block up to its code lengths, and returns the code in which those must follow.
func (w *deflateWriter) startHeader(literals, distances int) huffmanCode {
	code := canonicalCode(slices.Concat(slices.Repeat([]int{4}, 13), slices.Repeat([]int{5}, 6)))
	w.put(2<<1|(literals-firstLength)<<3|(distances-1)<<8|15<<13, 17)
	for _, symbol := range []int{16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15} {
		w.put(code.lengths[symbol], 3)
	}
	return code
}

func (w *deflateWriter) startDynamic(literals, distances huffmanCode) {
	code := w.startHeader(len(literals.lengths), len(distances.lengths))
	for _, length := range slices.Concat(literals.lengths, distances.lengths) {
		w.symbol(code, length)
	}
	w.literals, w.distances = literals, distances
}

func (w *deflateWriter) literal(symbol int) {
	w.symbol(w.literals, symbol)
	w.size++
}

// ranged writes a length or a distance, less its minimum, as a symbol and extra bits.
func (w *deflateWriter) ranged(code huffmanCode, firstSymbol, precision, value int) {
	extra := 0
	for value>>extra >= 2<<precision {
		extra++
	}
	w.symbol(code, firstSymbol+extra<<precision+value>>extra)
	w.put(value, extra)
}

func (w *deflateWriter) match(length, distance int) {
	if length == 258 {
		w.symbol(w.literals, literalSymbols-1)
	} else {
		w.ranged(w.literals, firstLength, 2, length-3)
	}
	w.ranged(w.distances, 0, 1, distance-1)
	w.size += length
}

func (w *deflateWriter) endBlock() { w.symbol(w.literals, endOfBlock) }

// finish adds an empty last block.
func (w *deflateWriter) finish() { w.put(1|1<<1, 10) }

// randomTokens writes tokens until the stream decodes to size bytes. Of every 16, about `matches` are matches.
func (w *deflateWriter) randomTokens(r *rand.Rand, size, matches int) {
	for w.size < size {
		length := 3 + r.IntN(1<<r.IntN(9))
		if w.size > 0 && w.size+length <= size && r.IntN(16) < matches {
			w.match(length, 1+r.IntN(min(w.size, 1<<r.IntN(16))))
		} else {
			w.literal(r.IntN(endOfBlock))
		}
	}
}

// randomStream returns a valid stream of random blocks of all types, each of up to maxBlock bytes.
func randomStream(r *rand.Rand, size, maxBlock int) []byte {
	var w deflateWriter
	for w.size < size {
		length := min(r.IntN(maxBlock), size-w.size)
		switch r.IntN(5) {
		case 0:
			w.stored(length)
			continue
		case 1, 2:
			w.startFixed()
		default:
			w.startDynamic(randomCode(r, literalSymbols, r.Float64()), randomCode(r, distanceSymbols, r.Float64()))
		}
		w.randomTokens(r, w.size+length, r.IntN(17))
		w.endBlock()
	}
	w.finish()
	return w.stream
}

// requireInflatesLikeZlib requires the GPU to accept the same streams as zlib, with the same bytes. It returns the
// number of valid streams.
func requireInflatesLikeZlib(t *testing.T, e *Engine, size int, streams ...[]byte) (valid int) {
	t.Helper()
	got, err := e.Decode(codec.Deflate, streams, slices.Repeat([]int{size}, len(streams)))
	if err != nil {
		require.ErrorIs(t, err, codec.ErrStream)
	}
	zlib, want := reference(t, codec.Deflate), make([]byte, size)
	for i, stream := range streams {
		require.LessOrEqual(t, len(stream), maxStreamBytes, "the CPU would decode stream %d", i)
		if zlib.Decompress(want, stream) {
			require.True(t, got[i] != nil && bytes.Equal(want, got[i]), "stream %d is valid", i)
			valid++
		} else {
			require.True(t, got[i] == nil, "stream %d is not valid", i)
		}
	}
	return valid
}

func onEachInflater(t *testing.T, test func(*testing.T, *Engine)) {
	onEachDevice(t, func(t *testing.T, opener cuda.Opener) { test(t, start(t, opener, Options{})) })
}

func TestDeflateOfEachStrategy(t *testing.T) {
	onEachInflater(t, func(t *testing.T, e *Engine) {
		var streams [][]byte
		for _, kind := range sample.Kinds {
			for _, level := range []int{flate.HuffmanOnly, flate.NoCompression, flate.BestSpeed} {
				var stream bytes.Buffer
				writer, err := flate.NewWriter(&stream, level)
				require.NoError(t, err)
				_, err = writer.Write(kind.Make(1, codec.MaxBlockSize))
				require.NoError(t, errors.Join(err, writer.Close()))
				streams = append(streams, stream.Bytes())
			}
		}
		require.Equal(t, len(streams), requireInflatesLikeZlib(t, e, codec.MaxBlockSize, streams...))
	})
}

func TestDeflateWithRandomCodesAndBlocks(t *testing.T) {
	onEachInflater(t, func(t *testing.T, e *Engine) {
		r := rand.New(rand.NewPCG(1, 1))
		for _, c := range []struct{ size, maxBlock int }{{40, 4}, {3000, 500}, {codec.MaxBlockSize, 9000}, {codec.MaxBlockSize, 60000}} {
			var good, damaged [][]byte
			for range 8 {
				stream := randomStream(r, c.size, c.maxBlock)
				good = append(good, stream)
				for _, within := range []int{20, 200, len(stream)} {
					flipped := slices.Clone(stream)
					flipped[r.IntN(min(within, len(stream)))] ^= 1 << r.IntN(8)
					damaged = append(damaged, flipped)
				}
				damaged = append(damaged, stream[:r.IntN(len(stream))])
			}
			require.Equal(t, len(good), requireInflatesLikeZlib(t, e, c.size, good...))
			require.Less(t, requireInflatesLikeZlib(t, e, c.size, damaged...), len(damaged))
			require.Zero(t, requireInflatesLikeZlib(t, e, c.size-1, good[0]))
		}
	})
}

func TestDeflateEdgeCases(t *testing.T) {
	noDistances, oneDistance := sparseCode(1, nil), sparseCode(1, map[int]int{0: 1})
	oneLiteral := sparseCode(firstLength, map[int]int{0: 1, endOfBlock: 1})
	shortMatches := sparseCode(firstLength+1, map[int]int{0: 2, endOfBlock: 2, firstLength: 1})
	block := func(literals, distances huffmanCode, body func(*deflateWriter)) func(*deflateWriter) {
		return func(w *deflateWriter) {
			w.startDynamic(literals, distances)
			body(w)
			w.endBlock()
		}
	}
	fixed := func(body func(*deflateWriter)) func(*deflateWriter) {
		return func(w *deflateWriter) {
			w.startFixed()
			body(w)
			w.endBlock()
		}
	}
	// header writes code lengths as pairs of a symbol and its extra bits, and then a 1, which may end the block.
	header := func(pairs ...int) func(*deflateWriter) {
		return func(w *deflateWriter) {
			code := w.startHeader(firstLength, 4)
			for pair := range slices.Chunk(pairs, 2) {
				w.symbol(code, pair[0])
				w.put(pair[1], map[int]int{16: 2, 17: 3, 18: 7}[pair[0]])
			}
			w.put(1, 1)
		}
	}
	empty := func(*deflateWriter) {}
	repeat := func(symbol, count int) func(*deflateWriter) {
		return func(w *deflateWriter) {
			for range count {
				w.literal(symbol)
			}
		}
	}
	r := rand.New(rand.NewPCG(2, 2))
	deep := map[int]int{endOfBlock: 15}
	for symbol := range 15 {
		deep[symbol] = symbol + 1
	}

	cases := []struct {
		name  string
		valid bool
		write func(*deflateWriter)
	}{
		{"one bit for each byte", true, block(oneLiteral, noDistances, repeat(0, codec.MaxBlockSize))},
		{"fifteen bits for each byte", true, block(sparseCode(firstLength, deep), noDistances, repeat(14, codec.MaxBlockSize))},
		{"the most matches", true, block(shortMatches, oneDistance, func(w *deflateWriter) {
			for w.literal(0); w.size < codec.MaxBlockSize; {
				w.match(3, 1)
			}
		})},
		// The word of literal 0 is 000, so a walk from a wrong bit of its run stays wrong.
		{"a code that never falls into step", true, block(
			sparseCode(firstLength, map[int]int{0: 3, 1: 3, 2: 3, 3: 3, 4: 3, 5: 3, 6: 3, 7: 4, endOfBlock: 4}), noDistances,
			func(w *deflateWriter) {
				for range 4 {
					repeat(0, codec.MaxBlockSize/4-1)(w)
					w.literal(7)
				}
			})},
		{"a long block after a short one", true, func(w *deflateWriter) {
			fixed(repeat(1, 1))(w)
			fixed(func(w *deflateWriter) { w.randomTokens(r, codec.MaxBlockSize, 1) })(w)
		}},
		{"the longest distance", true, func(w *deflateWriter) {
			w.stored(32768)
			fixed(func(w *deflateWriter) { w.match(258, 32768) })(w)
		}},
		{"only an end of block", true, block(sparseCode(firstLength, map[int]int{endOfBlock: 1}), noDistances, empty)},
		{"a run across both alphabets", true, header(1, 0, 18, 127, 18, 106, 1, 0, 17, 1)},
		{"a repeated zero", true, header(1, 0, 18, 127, 18, 106, 1, 0, 0, 0, 16, 0)},

		{"a run past the last length", false, header(1, 0, 18, 127, 18, 106, 1, 0, 17, 2)},
		{"a repeat past the last length", false, header(1, 0, 18, 127, 18, 106, 1, 0, 0, 0, 16, 3)},
		{"a repeat of nothing", false, header(16, 0, 1, 0, 18, 127, 18, 103, 1, 0, 17, 1)},
		{"too many literal symbols", false, block(randomCode(r, literalSymbols+1, 0), noDistances, empty)},
		{"too many distance symbols", false, block(oneLiteral, randomCode(r, distanceSymbols+1, 0), empty)},
		{"an incomplete code", false, block(sparseCode(firstLength, map[int]int{0: 1, endOfBlock: 2}), noDistances, empty)},
		{"a lone word of two bits", false, block(oneLiteral, sparseCode(1, map[int]int{0: 2}), empty)},
		{"an oversubscribed code", false, block(oneLiteral, canonicalCode([]int{1, 1, 1}), empty)},
		{"no end of block", false, block(sparseCode(firstLength, map[int]int{0: 1, 1: 1}), noDistances, repeat(0, 9))},
		{"a match without distances", false, block(shortMatches, noDistances, func(w *deflateWriter) {
			w.literal(0)
			w.match(3, 1)
		})},
		{"a reserved length", false, fixed(repeat(literalSymbols, 1))},
		{"a reserved distance", false, fixed(func(w *deflateWriter) {
			repeat(0, 40000)(w)
			w.match(3, 32769)
		})},
		{"a distance before the start", false, fixed(func(w *deflateWriter) {
			repeat(0, 9000)(w)
			w.match(3, 9001)
		})},
		{"far more output than the block holds", false, fixed(func(w *deflateWriter) {
			w.literal(0)
			for range 2000 {
				w.match(258, 1)
			}
			w.size = codec.MaxBlockSize
		})},
		{"a stored size that differs from its complement", false, func(w *deflateWriter) {
			w.stored(5)
			w.stream[3] ^= 1
		}},
		{"bytes after the last block", false, func(w *deflateWriter) {
			w.stored(5)
			w.finish()
		}},
		{"a reserved block type", false, func(w *deflateWriter) { w.put(3<<1, 3) }},
	}
	onEachInflater(t, func(t *testing.T, e *Engine) {
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				var w deflateWriter
				c.write(&w)
				if w.size == 0 {
					w.stored(1)
				}
				w.finish()
				require.Equal(t, c.valid, requireInflatesLikeZlib(t, e, w.size, w.stream) == 1)
			})
		}
	})
}
