package redo

import (
	"encoding/binary"
	"errors"
	"math"
	"time"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
)

// Op is one operation of a record. Its kind's method of Record says which fields count.
type Op struct {
	Kind Kind
	// Ino is the file, or the directory of an entry.
	Ino                 index.Ino
	Inode               index.Inode
	Deleted, Reclaiming bool
	Entry               index.Entry
	// Name and Value are those of an extended attribute.
	Name  string
	Value []byte
	// Number is a block's number in its file, or the first of a hole. End is where that hole ends.
	Number, End int64
	BufferedBlock
	Block index.Block
	// ID is that of a shared block, or of a request.
	ID    uint64
	Claim int64
	// An Undo covers the bytes from From up to Length.
	Spare, From int

	raw []byte
}

// parser returns zeros after its first failure.
type parser struct {
	rest               []byte
	malformed          bool
	buffers, blockSize int
}

// parse passes on each operation. Numbers of buffers and offsets in them are within the given bounds. A Gap is an error.
func parse(records []byte, buffers, blockSize int, each func(*Op) error) error {
	p := parser{rest: records, buffers: buffers, blockSize: blockSize}
	var op Op
	for len(p.rest) > 0 {
		start := p.rest
		op = Op{Kind: Kind(start[0])}
		p.rest = start[1:]
		p.fields(&op)
		if p.malformed {
			return errDamaged
		}
		if op.Kind == Gap {
			return errors.New(op.Name)
		}
		op.raw = start[:len(start)-len(p.rest)]
		if err := each(&op); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) fields(op *Op) {
	switch op.Kind {
	case Inode:
		p.inode(op)
	case SetEntry, DeleteEntry:
		op.Ino, op.Entry = p.ino(), index.Entry{Ino: p.ino(), Type: p.uint32(), Offset: p.uint(), Name: p.text()}
	case SetXattr:
		op.Ino, op.Name, op.Value = p.ino(), p.text(), p.bytes()
	case DeleteXattr:
		op.Ino, op.Name = p.ino(), p.text()
	case Hole:
		op.Ino, op.Number, op.End = p.ino(), p.size(), p.size()
		p.require(op.Number < op.End)
	case Buffered:
		op.Ino, op.Number = p.ino(), p.size()
		op.BufferedBlock = BufferedBlock{Buffer: p.buffer(), Length: p.offset(), Sum: p.uint32(), HasSum: p.bool()}
		op.Setting = codec.Setting{Codec: codec.Codec(p.byte()), Level: int(p.byte()), Filter: p.bool(), Floats: p.bool()}
	case Stored:
		op.Ino, op.Number, op.Block = p.ino(), p.size(), p.block()
	case Shared:
		op.Ino, op.Number, op.ID = p.ino(), p.size(), p.uint()
	case WrittenBack:
		op.Buffer, op.Block = p.buffer(), p.block()
	case Pending:
		op.Ino = p.ino()
	case Claim:
		op.Claim = p.size()
	case Undo:
		op.Buffer, op.Spare, op.From, op.Length = p.buffer(), p.buffer(), p.offset(), p.offset()
		p.require(op.From <= op.Length)
	case Gap:
		op.Name = p.text()
	case Request:
		op.ID = p.uint()
	default:
		p.require(false)
	}
}

func (p *parser) require(ok bool) bool {
	if !ok {
		p.malformed, p.rest = true, nil
	}
	return !p.malformed
}

func (p *parser) upTo(limit uint64) uint64 {
	v, length := binary.Uvarint(p.rest)
	if !p.require(length > 0 && v <= limit) {
		return 0
	}
	p.rest = p.rest[length:]
	return v
}

func (p *parser) uint() uint64   { return p.upTo(math.MaxUint64) }
func (p *parser) uint32() uint32 { return uint32(p.upTo(math.MaxUint32)) }
func (p *parser) byte() byte     { return byte(p.upTo(math.MaxUint8)) }
func (p *parser) bool() bool     { return p.upTo(1) == 1 }
func (p *parser) size() int64    { return int64(p.upTo(math.MaxInt64)) }
func (p *parser) ino() index.Ino { return index.Ino(p.uint()) }
func (p *parser) buffer() int    { return int(p.upTo(uint64(p.buffers - 1))) }
func (p *parser) offset() int    { return int(p.upTo(uint64(p.blockSize))) }
func (p *parser) text() string   { return string(p.bytes()) }

func (p *parser) inode(op *Op) {
	var f fixedInode
	copy(f.bytes(), p.take(uint64(len(f.bytes()))))
	p.require(f.size >= 0 && f.xattrListBytes >= 0)
	op.Ino, op.Deleted, op.Reclaiming = f.ino, p.bool(), p.bool()
	op.Inode = index.Inode{
		Mode: f.mode, Links: f.links, UID: f.uid, GID: f.gid, Device: f.device, Size: f.size, XattrListBytes: f.xattrListBytes,
		Parent: f.parent, LastOffset: f.lastOffset, Flags: f.flags, Target: p.text(),
		ParentOffset: f.parentOffset, Quota: f.quota,
	}
	for i, t := range timesOf(&op.Inode) {
		*t = time.Unix(f.seconds[i], int64(f.nanoseconds[i]))
	}
}

func (p *parser) bytes() []byte { return p.take(p.uint()) }

func (p *parser) take(length uint64) []byte {
	if !p.require(length <= uint64(len(p.rest))) {
		return nil
	}
	taken := p.rest[:length:length]
	p.rest = p.rest[length:]
	return taken
}

func (p *parser) block() index.Block {
	if !p.bool() {
		return index.Block{}
	}
	return index.Block{
		References: 1, Segment: p.uint(), Offset: p.size(), StoredSize: uint32(p.offset()), PlainSize: uint32(p.offset()),
		StoredSum: p.uint32(), PlainSum: p.uint32(), Codec: codec.Codec(p.byte()), Filter: codec.Filter(p.byte()),
		Recipe: index.Recipe(p.byte()), Bases: index.Bases(p.text()), Seal: p.seal(),
	}
}

func (p *parser) seal() (s index.Seal) {
	s.Generation = p.uint32()
	if s.Generation != 0 {
		copy(s.Salt[:], p.take(uint64(len(s.Salt))))
	}
	return s
}
