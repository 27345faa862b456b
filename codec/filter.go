package codec

import (
	"encoding/binary"
	"math"
	"sync"
)

// Filter is a rearrangement of a block's bytes before they are compressed. Stores hold these numbers.
//
// With n planes, the bytes at positions 0, n, 2n and so on come first, then those at 1, n+1, and so on. In an array
// of numbers each plane has statistics of its own: a float's exponents are few, and its low bits random.
type Filter uint8

// The filters.
const (
	NoFilter   Filter = 0
	TwoPlanes  Filter = 2
	FourPlanes Filter = 4
)

// Known reports whether this is one of the filters.
func (f Filter) Known() bool { return f == NoFilter || f == TwoPlanes || f == FourPlanes }

func (f Filter) planes(all []byte) [][]byte {
	planes, count, size := make([][]byte, f), int(f), len(all)
	for i := range planes {
		length := (size + count - 1 - i) / count
		planes[i], all = all[:length], all[length:]
	}
	return planes
}

// split returns the planes, which lie one after another in room.
func (f Filter) split(room, plain []byte) [][]byte {
	planes := f.planes(room[:len(plain)])
	done := 0
	if f == TwoPlanes {
		// The commonest case takes a word at a time.
		for ; 2*done+8 <= len(plain); done += 4 {
			word := binary.LittleEndian.Uint64(plain[2*done:])
			binary.LittleEndian.PutUint32(planes[0][done:], evenBytes(word))
			binary.LittleEndian.PutUint32(planes[1][done:], evenBytes(word>>8))
		}
	}
	for first, plane := range planes {
		for i := done; i < len(plane); i++ {
			plane[i] = plain[first+i*int(f)]
		}
	}
	return planes
}

func (f Filter) join(plain, split []byte) {
	planes, done := f.planes(split), 0
	if f == TwoPlanes {
		for ; 2*done+8 <= len(plain); done += 4 {
			low, high := binary.LittleEndian.Uint32(planes[0][done:]), binary.LittleEndian.Uint32(planes[1][done:])
			binary.LittleEndian.PutUint64(plain[2*done:], spread(low)|spread(high)<<8)
		}
	}
	for first, plane := range planes {
		for i := done; i < len(plane); i++ {
			plain[first+i*int(f)] = plane[i]
		}
	}
}

func evenBytes(word uint64) uint32 {
	word &= 0x00FF00FF00FF00FF
	word = (word | word>>8) & 0x0000FFFF0000FFFF
	return uint32(word | word>>16)
}

// spread is the inverse of evenBytes.
func spread(bytes uint32) uint64 {
	word := (uint64(bytes) | uint64(bytes)<<16) & 0x0000FFFF0000FFFF
	return (word | word<<8) & 0x00FF00FF00FF00FF
}

// A sample is so many runs of bytes, and perhaps one more.
const run, runs = 128, 32

var logarithms = sync.OnceValue(func() []float64 {
	logs := make([]float64, run*(runs+1)+1)
	for n := range logs {
		logs[n] = math.Log2(float64(n))
	}
	return logs
})

// survey looks at a sample of a block. If a Huffman code for each plane is clearly better than one for all, it
// returns the filter and about how many bytes that would take.
func survey(plain []byte) (Filter, int) {
	const shortest, tableBytes, clearly = 1024, 64, 1.03
	if len(plain) < shortest {
		return NoFilter, 0
	}
	var counts [4][256]int
	sampled := 0
	for at := 0; at+run <= len(plain); at += max(len(plain)/runs&^3, run) {
		for i, b := range plain[at:][:run] {
			counts[i%4][b]++
		}
		sampled += run
	}
	logs := logarithms()
	bitsPerByte := func(planes int) (bits float64) {
		for plane := range planes {
			for b := range 256 {
				count := 0
				for place := plane; place < 4; place += planes {
					count += counts[place][b]
				}
				// A code spends a bit at least on each byte, unless all are the same.
				if count > 0 && count < sampled/planes {
					bits += float64(count) * max(logs[sampled/planes]-logs[count], 1)
				}
			}
		}
		return bits / float64(sampled)
	}
	filter, best := TwoPlanes, bitsPerByte(2)
	if four := bitsPerByte(4); four*clearly < best {
		filter, best = FourPlanes, four
	}
	if best*clearly >= bitsPerByte(1) {
		return NoFilter, 0
	}
	return filter, int(best*float64(len(plain))/8) + int(filter)*tableBytes
}
