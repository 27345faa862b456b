package codec

import (
	"bytes"
	"errors"
	"io"
	"sync"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/gpufs/gpufs/internal/sys/libzstd"
)

// format is the CPU implementation of one codec.
type format struct {
	// encode writes the parts to dst as one stream, in which each part has its own entropy codes. It returns the
	// stream's size, or zero if the stream does not fit in dst.
	encode func(dst []byte, level int, parts ...[]byte) int
	// decode decodes into plain. It reports whether the stream is valid and has exactly that length.
	decode func(plain, stream []byte) bool
}

var formats = [...]format{
	None:    {decode: func(plain, stream []byte) bool { return copy(plain, stream) == max(len(plain), len(stream)) }},
	LZ4:     {encodeLZ4, decodeLZ4},
	Zstd:    {encodeZstd, decodeZstd},
	Deflate: {encodeDeflate, decodeDeflate},
}

// encodeLZ4 encodes only the first part. LZ4 has no entropy codes, so its blocks are never split into planes.
func encodeLZ4(dst []byte, level int, parts ...[]byte) int {
	var size int
	var err error
	if level <= DefaultLevel {
		size, err = lz4.CompressBlock(parts[0], dst, nil)
	} else {
		size, err = lz4.CompressBlockHC(parts[0], dst, 1<<(level-DefaultLevel), nil, nil)
	}
	if err != nil {
		return 0
	}
	return size
}

func decodeLZ4(plain, stream []byte) bool {
	size, err := lz4.UncompressBlock(stream, plain)
	return err == nil && size == len(plain)
}

// boundedWriter writes into a fixed buffer, and fails when the buffer is full.
type boundedWriter struct {
	dst  []byte
	size int
}

func (w *boundedWriter) Write(data []byte) (int, error) {
	if len(data) > len(w.dst)-w.size {
		return 0, io.ErrShortBuffer
	}
	w.size += copy(w.dst[w.size:], data)
	return len(data), nil
}

// streamEncoder is what the Zstandard and DEFLATE encoders have in common.
type streamEncoder interface {
	io.WriteCloser
	Flush() error
	Reset(io.Writer)
}

// encoders holds a pool of idle encoders for each level.
type encoders [MaxLevel + 1]sync.Pool

// encode implements format.encode with a pooled encoder. It panics if create fails, which can only happen if the
// constant options in this file are invalid.
func (e *encoders) encode(dst []byte, level int, parts [][]byte, create func() (streamEncoder, error)) int {
	encoder, idle := e[level].Get().(streamEncoder)
	if !idle {
		var err error
		if encoder, err = create(); err != nil {
			panic(err)
		}
	}
	defer e[level].Put(encoder)
	out := &boundedWriter{dst: dst}
	encoder.Reset(out)
	for i, part := range parts {
		end := encoder.Flush
		if i == len(parts)-1 {
			end = encoder.Close
		}
		if _, err := encoder.Write(part); err != nil || end() != nil {
			return 0
		}
	}
	return out.size
}

var (
	zstdEncoders, deflateEncoders encoders
	zstdDecoders, deflateDecoders sync.Pool
)

// systemZstd returns the system's libzstd, or nil if there is none, in which case the Go library is used. Tests replace
// it.
var systemZstd = libzstd.Load

func encodeZstd(dst []byte, level int, parts ...[]byte) int {
	if library := systemZstd(); library != nil && len(parts) == 1 {
		return library.Compress(dst, parts[0], level)
	}
	speed := zstd.EncoderLevelFromZstd(level)
	if level == MaxLevel {
		speed = zstd.SpeedBestCompression
	}
	return zstdEncoders.encode(dst, level, parts, func() (streamEncoder, error) {
		// With a window of exactly one block, the encoder would flush a full block before it knew that the input had
		// ended, and would then have to add an empty last block.
		return zstd.NewWriter(nil, zstd.WithEncoderLevel(speed), zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(false),
			zstd.WithWindowSize(2*MaxBlockSize), zstd.WithAllLitEntropyCompression(true))
	})
}

func decodeZstd(plain, stream []byte) bool {
	if library := systemZstd(); library != nil {
		return library.Decompress(plain, stream)
	}
	return decodeZstdInGo(plain, stream)
}

func decodeZstdInGo(plain, stream []byte) bool {
	decoder, idle := zstdDecoders.Get().(*zstd.Decoder)
	if !idle {
		var err error
		if decoder, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecodeAllCapLimit(true)); err != nil {
			panic(err)
		}
	}
	defer zstdDecoders.Put(decoder)
	// The library takes its fast path only if the output buffer has some spare capacity.
	work, _ := zstdBuffers.Get().(*[MaxBlockSize + 64]byte)
	defer zstdBuffers.Put(work)
	decoded, err := decoder.DecodeAll(stream, work[:0])
	return err == nil && len(stream) > 0 && copy(plain, decoded) == max(len(plain), len(decoded))
}

var zstdBuffers = sync.Pool{New: func() any { return new([MaxBlockSize + 64]byte) }}

func encodeDeflate(dst []byte, level int, parts ...[]byte) int {
	// This table maps our default level, 3, to the library's default level, 6.
	effort := [...]int{1: 1, 4, 6, 7, 7, 8, 8, 9, 9}[level]
	return deflateEncoders.encode(dst, level, parts, func() (streamEncoder, error) { return flate.NewWriter(nil, effort) })
}

type deflateDecoder interface {
	io.Reader
	flate.Resetter
}

func decodeDeflate(plain, stream []byte) bool {
	in := bytes.NewReader(stream)
	decoder, idle := deflateDecoders.Get().(deflateDecoder)
	if !idle {
		decoder, _ = flate.NewReader(in).(deflateDecoder) // documented to be one
	}
	defer deflateDecoders.Put(decoder)
	if decoder.Reset(in, nil) != nil {
		return false
	}
	_, err := io.ReadFull(decoder, plain)
	extra, end := decoder.Read(make([]byte, 1))
	return err == nil && extra == 0 && errors.Is(end, io.EOF) && in.Len() == 0
}
