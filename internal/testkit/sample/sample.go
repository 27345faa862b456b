// Package sample generates test data of the kinds that compressors treat differently. The data depends only on the
// kind, the seed and the size. The package has no locks and no mutable state.
package sample

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
)

// Kind is a family of data.
type Kind struct {
	Name string
	fill func(r source, data []byte)
}

// Make returns size bytes. The same seed gives the same bytes.
func (k Kind) Make(seed uint64, size int) []byte {
	data := make([]byte, size)
	pcg := rand.NewPCG(seed, uint64(size))
	k.fill(source{rand.New(pcg), pcg}, data)
	return data
}

// source is one stream of random numbers. Drawing from pcg directly is faster, because it avoids a call through an interface.
type source struct {
	*rand.Rand
	pcg *rand.PCG
}

// The kinds that tests ask for by name.
var (
	Text     = Kind{"text", text}
	BFloat16 = Kind{"bf16", floats(2)}
	Float32  = Kind{"fp32", floats(4)}
	Random   = Kind{"random", alphabet(256)}
)

// Kinds lists every kind.
var Kinds = []Kind{
	Text, Random,
	{"zeros", func(source, []byte) {}},
	{"two letters", alphabet(2)},
	{"sixteen letters", alphabet(16)},
	{"skewed letters", skewed},
	{"runs", runs},
	{"short period", period},
	{"records", records},
	{"copies", copies},
	{"random, then a copy", lateCopy},
	BFloat16, Float32,
}

// alphabet needs a power of two.
func alphabet(letters uint64) func(source, []byte) {
	return func(r source, data []byte) {
		for i := range data {
			data[i] = ^byte(r.pcg.Uint64() & (letters - 1))
		}
	}
}

// floats generates normally distributed floats of width bytes, like a model's weights, at a random alignment.
func floats(width int) func(source, []byte) {
	return func(r source, data []byte) {
		for data = data[min(r.IntN(width), len(data)):]; len(data) > 0; {
			number := binary.LittleEndian.AppendUint32(nil, math.Float32bits(float32(r.NormFloat64()*0.02)))
			data = data[copy(data, number[4-width:]):]
		}
	}
}

func skewed(r source, data []byte) {
	for i := range data {
		data[i] = byte(r.ExpFloat64() * 2)
	}
}

func text(r source, data []byte) {
	words := make([][]byte, 300)
	for i := range words {
		for range 2 + r.IntN(9) {
			words[i] = append(words[i], 'a'+byte(r.IntN(26)))
		}
		words[i] = append(words[i], " ,\n"[r.IntN(3)])
	}
	for len(data) > 0 {
		data = data[copy(data, words[r.IntN(1+r.IntN(len(words)))]):]
	}
}

// anyLength returns a random length of up to 2^bits. Each order of magnitude is about equally likely.
func anyLength(r source, bits int) int { return 1 + r.IntN(1<<r.IntN(bits+1)) }

func runs(r source, data []byte) {
	for at := 0; at < len(data); {
		letter := byte(r.Uint32())
		for end := min(len(data), at+anyLength(r, 11)); at < end; at++ {
			data[at] = letter
		}
	}
}

func period(r source, data []byte) {
	length := min(len(data), 1+anyLength(r, 7))
	Random.fill(r, data[:length])
	for at := length; at < len(data); at++ {
		data[at] = data[at-length]
	}
}

func records(r source, data []byte) {
	var record [24]byte
	Random.fill(r, record[:])
	for count := uint32(0); len(data) > 0; count++ {
		binary.LittleEndian.PutUint32(record[:], count*8)
		record[13] = byte(r.IntN(4))
		data = data[copy(data, record[:]):]
	}
}

func copies(r source, data []byte) {
	for at := 0; at < len(data); {
		fresh := min(len(data), at+anyLength(r, 9))
		Random.fill(r, data[at:fresh])
		offset, end := min(fresh, anyLength(r, 16)), min(len(data), fresh+anyLength(r, 10))
		for at = fresh; at < end; at++ {
			data[at] = data[at-offset]
		}
	}
}

func lateCopy(r source, data []byte) {
	Random.fill(r, data)
	copy(data[len(data)-min(len(data)/2, 400):], data)
}
