// Package codec names the compression formats, and defines Engine, the interface that compresses and decompresses
// batches of blocks. It also holds the CPU engine. Package gpu holds the GPU engine.
//
// A block has two forms. Its plain bytes are the uncompressed data, and its stored bytes are the payload that a store
// keeps. Each form has a checksum.
//
// Invariants:
//   - Every engine decodes what any other engine wrote.
//   - A payload that an engine writes is never longer than its plain bytes.
//   - The numbers of the codecs and filters are part of the on-disk format, and never change.
//
// The package has no locks. Its only shared state is pools of encoders and buffers.
package codec

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpufs/gpufs/internal/sys/crc"
)

// MaxBlockSize is the maximum number of plain bytes in a block. At this size, a block and its hash chains just fit in a
// GPU's shared memory.
const MaxBlockSize = 64 << 10

// Codec is a compression format. Its values are written to stores, so they must not change.
type Codec uint8

// The codecs.
const (
	None    Codec = iota // the plain bytes
	LZ4                  // an LZ4 block, without a frame
	Zstd                 // a Zstandard frame (RFC 8878)
	Deflate              // a raw DEFLATE stream (RFC 1951)

	// No setting names the next two. An engine chooses them, block by block, if Setting.Floats allows it.

	Float // an array of floating-point numbers; see docs/format.md
	Delta // such an array, as differences from Block.Base
)

// names has the codecs that a setting can name.
var names = []string{None: "none", LZ4: "lz4", Zstd: "zstd", Deflate: "deflate"}

func (c Codec) String() string {
	switch {
	case int(c) < len(names):
		return names[c]
	case c == Float:
		return "float"
	case c == Delta:
		return "delta"
	}
	return fmt.Sprintf("codec %d", c)
}

// Parse returns the codec with that name, in any letter case.
func Parse(name string) (Codec, error) {
	i := slices.Index(names, strings.ToLower(name))
	if i < 0 {
		return None, fmt.Errorf("unknown codec %q; use one of %s", name, strings.Join(names, ", "))
	}
	return Codec(i), nil
}

// The range of compression levels. A higher level is slower and compresses better.
const (
	MinLevel     = 1
	DefaultLevel = 3
	MaxLevel     = 9
)

// Setting says how to compress.
type Setting struct {
	Codec Codec
	Level int
	// Filter lets Zstd and Deflate split arrays of numbers into byte planes, if that gives a smaller payload.
	Filter bool
	// Floats lets the engine use Float in place of Codec, and Delta for a block that has a Base, where that gives a smaller
	// payload. It has no effect with the codec None.
	Floats bool
}

// Default returns the setting that a mount uses when its options name none.
func Default() Setting { return Setting{Codec: Zstd, Level: DefaultLevel, Filter: true} }

// Check returns an error if the codec is unknown or the level is out of range.
func (s Setting) Check() error {
	if int(s.Codec) >= len(names) {
		return fmt.Errorf("unknown %v; use one of %s", s.Codec, strings.Join(names, ", "))
	}
	if s.Level < MinLevel || s.Level > MaxLevel {
		return fmt.Errorf("level %d is out of range; use %d to %d", s.Level, MinLevel, MaxLevel)
	}
	return nil
}

// Checksum returns the CRC-32C of data. Both of a block's checksums are of this kind.
func Checksum(data []byte) uint32 { return crc.Sum(data) }

// ErrDamaged means that a block's payload does not decode to the data that was written. Block.Err wraps it.
var ErrDamaged = errors.New("damaged block")

// These errors say which check a damaged block failed. Each wraps ErrDamaged.
var (
	ErrStoredSum = fmt.Errorf("%w: its stored bytes fail their checksum", ErrDamaged)
	ErrStream    = fmt.Errorf("%w: it does not decode to its length", ErrDamaged)
	ErrPlainSum  = fmt.Errorf("%w: its plain bytes fail their checksum", ErrDamaged)
)
