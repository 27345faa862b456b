package redo

import (
	"encoding/binary"
	"time"
	"unsafe"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
)

// Kind is the type of one operation in a record. Each has a method of Record, which documents it.
type Kind byte

// The kinds of operations.
const (
	Inode Kind = iota + 1
	SetEntry
	DeleteEntry
	SetXattr
	DeleteXattr
	Hole
	Buffered
	Stored
	Shared
	WrittenBack
	Pending
	Claim
	Undo
	Gap
	// Request says that the record completes the request with this ID.
	Request
)

// Record gathers the operations of one change. The methods of a nil *Record do nothing.
type Record struct {
	bytes  []byte
	hasGap bool
}

// IsEmpty reports whether the record has no operation.
func (r *Record) IsEmpty() bool { return r == nil || len(r.bytes) == 0 }

// Reset empties the record, and keeps its memory.
func (r *Record) Reset() { r.bytes, r.hasGap = r.bytes[:0], false }

func (r *Record) begin(kind Kind) *Record {
	r.bytes = append(r.bytes, byte(kind))
	return r
}

func (r *Record) uint(values ...uint64) *Record {
	bytes := r.bytes
	for _, v := range values {
		bytes = binary.AppendUvarint(bytes, v)
	}
	r.bytes = bytes
	return r
}

func (r *Record) text(v string) *Record {
	r.uint(uint64(len(v)))
	r.bytes = append(r.bytes, v...)
	return r
}

func bit(v bool) uint64 {
	if v {
		return 1
	}
	return 0
}

// Inode sets all of an inode's attributes but DataBytes and StoredBytes, which only a commit changes. It creates the inode if needed.
func (r *Record) Inode(ino index.Ino, n *index.Inode, deleted, reclaiming bool) {
	if r == nil {
		return
	}
	fixed := fixedInode{
		ino: ino, parent: n.Parent, quota: n.Quota, size: n.Size, xattrListBytes: n.XattrListBytes, lastOffset: n.LastOffset,
		mode: n.Mode, links: n.Links, uid: n.UID, gid: n.GID, device: n.Device, flags: n.Flags, parentOffset: n.ParentOffset,
	}
	for i, t := range timesOf(n) {
		fixed.seconds[i], fixed.nanoseconds[i] = t.Unix(), uint32(t.Nanosecond())
	}
	r.begin(Inode)
	r.bytes = append(r.bytes, fixed.bytes()...)
	r.uint(bit(deleted), bit(reclaiming)).text(n.Target)
}

// fixedInode is copied into a record as it lies in memory. Nearly every change has an inode, and encoding each field would double
// the cost of a record.
type fixedInode struct {
	ino, parent, quota            index.Ino
	size, xattrListBytes          int64
	lastOffset, parentOffset      uint64
	seconds                       [4]int64
	nanoseconds                   [4]uint32
	mode, links, uid, gid, device uint32
	flags                         index.InodeFlags
}

func (f *fixedInode) bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(f)), unsafe.Sizeof(*f))
}

func timesOf(n *index.Inode) [4]*time.Time {
	return [4]*time.Time{&n.Atime, &n.Mtime, &n.Ctime, &n.Birth}
}

// SetEntry adds or replaces a directory entry.
func (r *Record) SetEntry(dir index.Ino, entry index.Entry) { r.entry(SetEntry, dir, entry) }

// DeleteEntry removes a directory entry.
func (r *Record) DeleteEntry(dir index.Ino, entry index.Entry) { r.entry(DeleteEntry, dir, entry) }

func (r *Record) entry(kind Kind, dir index.Ino, entry index.Entry) {
	if r != nil {
		r.begin(kind).uint(uint64(dir), uint64(entry.Ino), uint64(entry.Type), entry.Offset).text(entry.Name)
	}
}

// SetXattr adds or replaces an extended attribute.
func (r *Record) SetXattr(ino index.Ino, name string, value []byte) {
	if r != nil {
		r.begin(SetXattr).uint(uint64(ino)).text(name).uint(uint64(len(value)))
		r.bytes = append(r.bytes, value...)
	}
}

// DeleteXattr removes an extended attribute.
func (r *Record) DeleteXattr(ino index.Ino, name string) {
	if r != nil {
		r.begin(DeleteXattr).uint(uint64(ino)).text(name)
	}
}

// Hole turns a file's blocks from first up to but not including end into a hole.
func (r *Record) Hole(ino index.Ino, first, end int64) {
	if r != nil {
		r.begin(Hole).uint(uint64(ino), uint64(first), uint64(end))
	}
}

// BufferedBlock describes a block whose bytes are in a write buffer.
type BufferedBlock struct {
	Buffer, Length int
	Setting        codec.Setting
	// Sum is the checksum of the bytes, if HasSum is set. The buffer then never changes.
	Sum    uint32
	HasSum bool
}

// Buffered sets a file's block to the start of a write buffer.
func (r *Record) Buffered(ino index.Ino, number int64, b BufferedBlock) {
	if r != nil {
		r.begin(Buffered).uint(uint64(ino), uint64(number), uint64(b.Buffer), uint64(b.Length), uint64(b.Sum), bit(b.HasSum),
			uint64(b.Setting.Codec), uint64(b.Setting.Level), bit(b.Setting.Filter), bit(b.Setting.Floats))
	}
}

// Stored sets a file's block to a payload that no commit names yet, or with an empty record to zeros.
func (r *Record) Stored(ino index.Ino, number int64, b *index.Block) {
	if r != nil {
		r.begin(Stored).uint(uint64(ino), uint64(number)).block(b)
	}
}

// Shared sets a file's block to one that is committed.
func (r *Record) Shared(ino index.Ino, number int64, id index.BlockID) {
	if r != nil {
		r.begin(Shared).uint(uint64(ino), uint64(number), uint64(id))
	}
}

// WrittenBack says that the block which was last put in a write buffer now has a payload, or needs none, and has left the buffer.
func (r *Record) WrittenBack(buffer int, b *index.Block) {
	if r != nil {
		r.begin(WrittenBack).uint(uint64(buffer)).block(b)
	}
}

func (r *Record) block(b *index.Block) {
	r.uint(b.References)
	if b.References > 0 {
		r.uint(b.Segment, uint64(b.Offset), uint64(b.StoredSize), uint64(b.PlainSize), uint64(b.StoredSum), uint64(b.PlainSum),
			uint64(b.Codec), uint64(b.Filter), uint64(b.Recipe)).text(string(b.Bases)).uint(uint64(b.Seal.Generation))
		if b.Seal.Generation != 0 {
			r.bytes = append(r.bytes, b.Seal.Salt[:]...)
		}
	}
}

// Pending gives a file or a tree to delta=auto and dedup=auto.
func (r *Record) Pending(ino index.Ino) {
	if r != nil {
		r.begin(Pending).uint(uint64(ino))
	}
}

// Claim is the disk space that the change has claimed for its records.
func (r *Record) Claim(bytes int64) {
	if r != nil {
		r.begin(Claim).uint(uint64(bytes))
	}
}

// Undo is published before a change overwrites a range of a write buffer. A spare buffer has the old bytes, at the same offsets.
// Recovery puts them back, unless a later Buffered names that buffer.
func (r *Record) Undo(buffer, spare, from, to int) {
	if r != nil {
		r.begin(Undo).uint(uint64(buffer), uint64(spare), uint64(from), uint64(to))
	}
}

// Gap says that a change is missing from the log, and why. The epoch can then be committed, but not replayed.
func (r *Record) Gap(reason string) {
	if r != nil {
		r.begin(Gap).text(reason)
		r.hasGap = true
	}
}
