// Package zstdpart compresses the parts of a store's log. A plain log compresses a part as it frames it, and an encrypted
// log does so before it seals it.
package zstdpart

import (
	"sync"

	"github.com/klauspost/compress/zstd"
)

const (
	// MaxSize bounds a part before compression.
	MaxSize = 2 << 20
	// MinSize is the length below which a part is not compressed, since it takes only a disk sector or two anyway.
	MinSize = 4 << 10
)

var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		return must(zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
			zstd.WithEncoderConcurrency(2), zstd.WithWindowSize(1<<20)))
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		return must(zstd.NewReader(nil, zstd.WithDecoderMaxMemory(MaxSize), zstd.WithDecoderConcurrency(1)))
	})
)

// must is for constructors that fail only on wrong constant options.
func must[T *zstd.Encoder | *zstd.Decoder](coder T, err error) T {
	if err != nil {
		panic(err)
	}
	return coder
}

// Compress returns a Zstandard frame, or the part itself if that is short or does not shrink.
func Compress(part []byte) (body []byte, compressed bool) {
	if len(part) < MinSize {
		return part, false
	}
	if frame := encoder().EncodeAll(part, nil); len(frame) < len(part) {
		return frame, true
	}
	return part, false
}

// Decompress fails if the frame is malformed, or holds more than MaxSize bytes.
func Decompress(frame []byte) ([]byte, error) { return decoder().DecodeAll(frame, nil) }
