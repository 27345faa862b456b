package index

import "github.com/gpufs/gpufs/internal/crypt"

// Seal names the key under which a payload is encrypted. It is zero in a store without encryption.
//
// Each write to a segment has a key of its own, so a record accepts only the very bytes that were written for it. Segment
// numbers and offsets could not do that, because they are used again after a crash.
type Seal struct {
	// Generation is the number of the master key, from 1.
	Generation uint32
	Salt       [16]byte
}

// Extent returns how many bytes the payload takes in its segment. An encrypted payload is followed by its tag.
func (b Block) Extent() int64 {
	if b.Seal.Generation == 0 {
		return int64(b.StoredSize)
	}
	return int64(b.StoredSize) + crypt.TagSize
}

// PlacedAt returns the record with the place and the seal of another copy of its payload.
func (b Block) PlacedAt(other Block) Block {
	b.Segment, b.Offset, b.Seal = other.Segment, other.Offset, other.Seal
	return b
}

func (e encoder) seal(s Seal) encoder { return append(e.uint(uint64(s.Generation)), s.Salt[:]...) }

func (d *decoder) seal() (s Seal) {
	s.Generation = d.uint32()
	copy(s.Salt[:], d.take(uint64(len(s.Salt))))
	d.require(s.Generation > 0)
	return s
}
