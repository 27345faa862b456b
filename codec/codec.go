// Package codec names the compression formats, and defines the batch Engine that applies them. It holds the
// CPU engine; package gpu holds the other. What one engine writes, the other reads.
package codec

import (
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
)

// MaxBlockSize is the most plain bytes in one block: a block and its match chains fill a GPU's shared memory.
const MaxBlockSize = 64 << 10

// Codec is a compression format. Stores hold these numbers.
type Codec uint8

// The codecs.
const (
	None    Codec = iota // the plain bytes
	LZ4                  // an LZ4 block, without a frame
	Zstd                 // a Zstandard frame (RFC 8878)
	Deflate              // a raw DEFLATE stream (RFC 1951)
)

var names = []string{None: "none", LZ4: "lz4", Zstd: "zstd", Deflate: "deflate"}

func (c Codec) String() string {
	if int(c) < len(names) {
		return names[c]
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

// Levels trade speed for ratio.
const (
	MinLevel     = 1
	DefaultLevel = 3
	MaxLevel     = 9
)

// Setting says how to compress.
type Setting struct {
	Codec Codec
	Level int
	// Filter lets Zstd and Deflate split arrays of numbers into byte planes, where that is smaller.
	Filter bool
}

// Default is the setting of a mount that is given none.
func Default() Setting { return Setting{Codec: Zstd, Level: DefaultLevel, Filter: true} }

// Check returns an error that names what is out of range.
func (s Setting) Check() error {
	if int(s.Codec) >= len(names) {
		return fmt.Errorf("unknown %v; use one of %s", s.Codec, strings.Join(names, ", "))
	}
	if s.Level < MinLevel || s.Level > MaxLevel {
		return fmt.Errorf("level %d is out of range; use %d to %d", s.Level, MinLevel, MaxLevel)
	}
	return nil
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum is the CRC-32C that blocks carry.
func Checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

// ErrDamaged is wrapped by the Err of a block whose stored bytes do not give its plain ones.
var ErrDamaged = errors.New("damaged block")

// The ways in which a block is damaged.
var (
	ErrStoredSum = fmt.Errorf("%w: its stored bytes fail their checksum", ErrDamaged)
	ErrStream    = fmt.Errorf("%w: it does not decode to its length", ErrDamaged)
	ErrPlainSum  = fmt.Errorf("%w: its plain bytes fail their checksum", ErrDamaged)
)
