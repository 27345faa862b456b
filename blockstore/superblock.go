package blockstore

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/features"
)

// FormatVersion is the newest store format that this code reads, and the one that it writes.
const FormatVersion = features.FormatVersion

// MinBlockSize is the smallest block size; codec.MaxBlockSize is the largest.
const MinBlockSize = 4 << 10

// ID tells one store from another.
type ID [16]byte

// Superblock is what a program must know about a store before it reads anything else.
type Superblock struct {
	// ID and BlockSize never change.
	ID        ID
	BlockSize int
	// Features are the format features that the store may use. The set only grows.
	Features Features
}

// Features is a set of format features. It is opaque outside gpufs, which converts it to a features.Set.
type Features features.Set

// SuperblockWriter is a Disk that can replace its store's superblock, as enabling a feature requires.
type SuperblockWriter interface {
	// WriteFeatures rewrites the superblock with these features. It is durable on return. After an error or a crash, the
	// store has either the old superblock or the new one.
	WriteFeatures(Features) error
}

// CheckBlockSize returns an error that lists the possible sizes, unless the size is one of them.
func CheckBlockSize(size int) error {
	if size < MinBlockSize || size > codec.MaxBlockSize || bits.OnesCount(uint(size)) != 1 {
		return fmt.Errorf("a block size of %d bytes is not possible; use 4K, 8K, 16K, 32K or 64K", size)
	}
	return nil
}

// NewSuperblock returns the superblock of a new store, with a random id and all the features of this binary.
func NewSuperblock(blockSize int) (Superblock, error) {
	s := Superblock{BlockSize: blockSize, Features: Features(features.All())}
	_, _ = rand.Read(s.ID[:]) // documented never to fail
	return s, CheckBlockSize(blockSize)
}

// superblockHeader starts each copy of the superblock. Its layout is the same in every format version, so that old code
// can name a newer version. The list of features follows it.
type superblockHeader struct {
	Magic     [8]byte
	Version   uint32
	BlockSize uint32
	// FeatureBits repeats the bits of the list. The first release knows no list, and refuses a store with any bit set.
	FeatureBits uint64
	ID          ID
}

var superblockMagic = [8]byte{'g', 'p', 'u', 'f', 's', 0, '\r', '\n'}

// The file holds two copies. Each has a disk sector to itself, and ends in its checksum.
const superblockCopySize = 4096

func (h superblockHeader) encode(list features.Set) []byte {
	raw := make([]byte, superblockCopySize-4)
	size, _ := binary.Encode(raw, binary.LittleEndian, h) // it fits
	copy(raw[size:], list.Encode())
	return slices.Repeat(binary.LittleEndian.AppendUint32(raw, codec.Checksum(raw)), 2)
}

// Encode returns both copies of the superblock.
func (s Superblock) Encode() []byte {
	set := features.Set(s.Features)
	header := superblockHeader{
		Magic: superblockMagic, Version: FormatVersion, BlockSize: uint32(s.BlockSize), FeatureBits: set.Bits(), ID: s.ID,
	}
	return header.encode(set)
}

// DecodeSuperblock returns the first sound copy, and reports whether both copies are sound. It refuses a store that this
// binary cannot read. A caller that will write to the store must also check that it knows all the features.
func DecodeSuperblock(file []byte) (s Superblock, whole bool, err error) {
	s, err = decodeSuperblock(file)
	return s, bytes.Equal(file, s.Encode()), err
}

func decodeSuperblock(file []byte) (Superblock, error) {
	for raw := range slices.Chunk(file, superblockCopySize) {
		var header superblockHeader
		body := raw[:max(len(raw)-4, 0)]
		size, err := binary.Decode(body, binary.LittleEndian, &header)
		if err != nil || header.Magic != superblockMagic || codec.Checksum(body) != binary.LittleEndian.Uint32(raw[len(body):]) {
			continue
		}
		if err := features.CheckVersion(header.Version); err != nil {
			return Superblock{}, err
		}
		listed, _, err := features.Decode(body[size:])
		if err != nil {
			continue
		}
		set := listed.WithBits(header.FeatureBits)
		if err := set.CheckReadable(); err != nil {
			return Superblock{}, err
		}
		s := Superblock{ID: header.ID, BlockSize: int(header.BlockSize), Features: Features(set)}
		return s, CheckBlockSize(s.BlockSize)
	}
	return Superblock{}, fmt.Errorf("its superblock is %w, or is not a gpufs superblock; restore that file from a backup", ErrDamaged)
}
