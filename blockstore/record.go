package blockstore

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/sys/zstdpart"
)

// MaxPart bounds the payload of a record. A commit or a checkpoint has as many parts as it needs.
const MaxPart = zstdpart.MaxSize

const (
	recordMagic      = "gpfr"
	recordHeaderSize = 32

	flagLast       = 1
	flagCompressed = 2
	knownFlags     = flagLast | flagCompressed
)

// record is one part of a commit or of a checkpoint.
type record struct {
	commit  uint64
	part    uint32
	last    bool
	payload []byte
}

type recordHeader struct {
	Magic      [4]byte
	Length     uint32
	Commit     uint64
	Part       uint32
	Flags      uint32
	PayloadSum uint32
}

// headerSum covers the store's id, so that a record of another store, or one inside a file name, is never taken
// for a record of this log.
func headerSum(id ID, header []byte) uint32 {
	return codec.Checksum(slices.Concat(id[:], header[:recordHeaderSize-4]))
}

func (r record) encode(id ID) []byte {
	header := recordHeader{Magic: [4]byte([]byte(recordMagic)), Commit: r.commit, Part: r.part}
	if r.last {
		header.Flags |= flagLast
	}
	payload, compressed := zstdpart.Compress(r.payload)
	if compressed {
		header.Flags |= flagCompressed
	}
	header.Length, header.PayloadSum = uint32(len(payload)), codec.Checksum(payload)
	raw, _ := binary.Append(make([]byte, 0, recordHeaderSize+len(payload)), binary.LittleEndian, header) // fixed size
	return append(binary.LittleEndian.AppendUint32(raw, headerSum(id, raw)), payload...)
}

func decodeHeader(id ID, raw []byte) (header recordHeader, ok bool) {
	if len(raw) < recordHeaderSize || headerSum(id, raw) != binary.LittleEndian.Uint32(raw[recordHeaderSize-4:]) {
		return header, false
	}
	_, err := binary.Decode(raw, binary.LittleEndian, &header)
	return header, err == nil && header.Length <= MaxPart
}

// recordReader reads a file's records in order.
type recordReader struct {
	id     ID
	name   Name
	file   io.ReaderAt
	offset int64
}

// next returns the record, which must be the one asked for. If it is missing or invalid, the error is ErrDamaged.
func (r *recordReader) next(commit uint64, part uint32) (record, error) {
	damaged := func(cause error) (record, error) {
		if cause != nil && !errors.Is(cause, io.EOF) {
			return record{}, cause
		}
		return record{}, fmt.Errorf("%v is %w at byte %d", r.name, ErrDamaged, r.offset)
	}
	raw := make([]byte, recordHeaderSize)
	_, err := r.file.ReadAt(raw, r.offset)
	header, ok := decodeHeader(r.id, raw)
	if err != nil || !ok || header.Commit != commit || header.Part != part {
		return damaged(err)
	}
	payload := make([]byte, header.Length)
	if n, err := r.file.ReadAt(payload, r.offset+recordHeaderSize); n < len(payload) {
		return damaged(err)
	}
	if codec.Checksum(payload) != header.PayloadSum {
		return damaged(nil)
	}
	if unknown := header.Flags &^ knownFlags; unknown != 0 {
		return record{}, features.Unknown(fmt.Sprintf("the log flags %#x in %v", unknown, r.name))
	}
	if header.Flags&flagCompressed != 0 {
		if payload, err = zstdpart.Decompress(payload); err != nil {
			return damaged(nil)
		}
	}
	r.offset += recordHeaderSize + int64(header.Length)
	return record{commit: commit, part: part, last: header.Flags&flagLast != 0, payload: payload}, nil
}

// parts calls each with the payloads of one commit or checkpoint.
func (r *recordReader) parts(commit uint64, each func(payload []byte) error) error {
	for part := uint32(0); ; part++ {
		next, err := r.next(commit, part)
		if err == nil {
			err = each(next.payload)
		}
		if err != nil || next.last {
			return err
		}
	}
}

// newestCommitAhead returns the highest commit number in any valid header from here to the end of the file.
func (r *recordReader) newestCommitAhead() (newest uint64, err error) {
	window := make([]byte, 64<<10)
	for offset := r.offset; err == nil; offset += int64(len(window) - recordHeaderSize) {
		var n int
		n, err = r.file.ReadAt(window, offset)
		for rest := window[:n]; ; rest = rest[1:] {
			at := bytes.Index(rest, []byte(recordMagic))
			if at < 0 {
				break
			}
			rest = rest[at:]
			if header, ok := decodeHeader(r.id, rest); ok {
				newest = max(newest, header.Commit)
			}
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return newest, err
}
