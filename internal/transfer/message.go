package transfer

import (
	"encoding/binary"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/errno"
)

const (
	// Command is the number of the ioctl: _IOWR(0xB9, 0x47, 64 bytes).
	Command = 0xC040B947
	// Version is the only version of the protocol so far.
	Version = 1
	// MessageSize is the size of a request, and of its reply.
	MessageSize = 64
	// MaxBlocks is the most blocks that one request transfers.
	MaxBlocks = 8192

	// requestSize is how much of a message the client fills in.
	requestSize = 24
)

// Operation is what a request asks for.
type Operation uint32

// The operations.
const (
	Describe Operation = 1 + iota
	Read
	Write
)

// Message is a request, or its reply.
type Message struct {
	Operation Operation
	// Descriptor is the client's number for its memory.
	Descriptor int32
	Count      uint32
	First      uint64

	// Only a reply has the remaining fields.
	FileSize        int64
	BlockSize, Used uint32
	Setting         codec.Setting
}

// ParseRequest decodes and checks a request.
func ParseRequest(raw []byte) (Message, error) {
	if len(raw) != MessageSize {
		return Message{}, errno.Invalid
	}
	le := binary.LittleEndian
	if le.Uint32(raw) != Version {
		return Message{}, errno.UnknownProtocol
	}
	m := Message{
		Operation: Operation(le.Uint32(raw[4:])), Descriptor: int32(le.Uint32(raw[8:])),
		Count: le.Uint32(raw[12:]), First: le.Uint64(raw[16:]),
	}
	restIsZero := [MessageSize - requestSize]byte(raw[requestSize:]) == [MessageSize - requestSize]byte{}
	movesBlocks := (m.Operation == Read || m.Operation == Write) && m.Count >= 1 && m.Count <= MaxBlocks
	if !restIsZero || m.Operation != Describe && !movesBlocks {
		return Message{}, errno.Invalid
	}
	return m, nil
}

// Encode returns the message's bytes.
func (m Message) Encode() (raw [MessageSize]byte) {
	le := binary.LittleEndian
	le.PutUint32(raw[0:], Version)
	le.PutUint32(raw[4:], uint32(m.Operation))
	le.PutUint32(raw[8:], uint32(m.Descriptor))
	le.PutUint32(raw[12:], m.Count)
	le.PutUint64(raw[16:], m.First)
	le.PutUint64(raw[24:], uint64(m.FileSize))
	le.PutUint32(raw[32:], m.BlockSize)
	le.PutUint32(raw[36:], m.Used)
	raw[40], raw[41] = byte(m.Setting.Codec), byte(m.Setting.Level)
	if m.Setting.Filter {
		raw[42] = 1
	}
	return raw
}
