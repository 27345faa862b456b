package blockstore

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"

	"github.com/gpufs/gpufs/codec"
)

// FormatVersion is the newest store format that this code reads, and the one that it writes.
const FormatVersion = 1

// MinBlockSize is the smallest block size; codec.MaxBlockSize is the largest.
const MinBlockSize = 4 << 10

// ID tells one store from another.
type ID [16]byte

// Superblock is what never changes about a store.
type Superblock struct {
	ID        ID
	BlockSize int
}

// CheckBlockSize returns an error that says which sizes there are.
func CheckBlockSize(size int) error {
	if size < MinBlockSize || size > codec.MaxBlockSize || bits.OnesCount(uint(size)) != 1 {
		return fmt.Errorf("a block size of %d bytes is not possible; use 4K, 8K, 16K, 32K or 64K", size)
	}
	return nil
}

// NewSuperblock describes a store that does not exist yet.
func NewSuperblock(blockSize int) (Superblock, error) {
	s := Superblock{BlockSize: blockSize}
	_, _ = rand.Read(s.ID[:]) // documented never to fail
	return s, CheckBlockSize(blockSize)
}

// superblockCopy keeps its layout in every format version, so that old code can name a newer one.
type superblockCopy struct {
	Magic     [8]byte
	Version   uint32
	BlockSize uint32
	Features  uint64 // a reader must know every bit that is set; none is defined
	ID        ID
}

var superblockMagic = [8]byte{'g', 'p', 'u', 'f', 's', 0, '\r', '\n'}

// Each copy has a disk sector to itself, and ends in its checksum.
const superblockCopySize = 4096

func (c superblockCopy) encode() []byte {
	raw := make([]byte, superblockCopySize-4)
	_, _ = binary.Encode(raw, binary.LittleEndian, c) // it fits
	return slices.Repeat(binary.LittleEndian.AppendUint32(raw, codec.Checksum(raw)), 2)
}

// Encode returns both copies.
func (s Superblock) Encode() []byte {
	return superblockCopy{Magic: superblockMagic, Version: FormatVersion, BlockSize: uint32(s.BlockSize), ID: s.ID}.encode()
}

// DecodeSuperblock also reports whether both copies are sound.
func DecodeSuperblock(file []byte) (s Superblock, whole bool, err error) {
	s, err = decodeSuperblock(file)
	return s, bytes.Equal(file, s.Encode()), err
}

func decodeSuperblock(file []byte) (Superblock, error) {
	for raw := range slices.Chunk(file, superblockCopySize) {
		var c superblockCopy
		body := raw[:max(len(raw)-4, 0)]
		if _, err := binary.Decode(body, binary.LittleEndian, &c); err != nil || c.Magic != superblockMagic ||
			codec.Checksum(body) != binary.LittleEndian.Uint32(raw[len(body):]) {
			continue
		}
		switch {
		case c.Version > FormatVersion:
			return Superblock{}, fmt.Errorf("it has format version %d, and this gpufs reads up to %d; install a newer gpufs",
				c.Version, FormatVersion)
		case c.Features != 0:
			return Superblock{}, fmt.Errorf("it uses features (%#x) that this gpufs lacks; install a newer gpufs", c.Features)
		}
		return Superblock{ID: c.ID, BlockSize: int(c.BlockSize)}, CheckBlockSize(int(c.BlockSize))
	}
	return Superblock{}, fmt.Errorf("its superblock is %w, or is not one of gpufs; restore that file from a backup", ErrDamaged)
}
