// Package residue finds pieces of old ciphertext in files, wherever they lie. A key can open nothing of which no piece remains.
package residue

import (
	"encoding/binary"
	"slices"
)

const (
	pieceSize = 24
	// minDistinct is how many different bytes a piece has at least. Nearly all ciphertext has as many, and headers and zeros do not.
	minDistinct = 20
)

// Pieces has samples of ciphertext, by their first eight bytes.
type Pieces map[uint64]piece

type piece struct {
	bytes  [pieceSize]byte
	origin string
}

// Add samples the parts of a file that look random.
func (p Pieces) Add(origin string, data []byte) {
	const stride = 2 * pieceSize
	for at := 0; at+pieceSize <= len(data); at += stride {
		sample := [pieceSize]byte(data[at:])
		sorted := sample
		slices.Sort(sorted[:])
		if len(slices.Compact(sorted[:])) >= minDistinct {
			p[binary.LittleEndian.Uint64(sample[:])] = piece{sample, origin}
		}
	}
}

// Find returns the origin of a piece that the data has, or an empty string.
func (p Pieces) Find(data []byte) string {
	for at := 0; at+pieceSize <= len(data); at++ {
		start := binary.LittleEndian.Uint64(data[at:])
		if start == 0 {
			continue
		}
		if found, ok := p[start]; ok && found.bytes == [pieceSize]byte(data[at:]) {
			return found.origin
		}
	}
	return ""
}
