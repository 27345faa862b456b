package index

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
)

// ErrDamaged marks an index, or a record of it, that fails its checks.
var ErrDamaged = errors.New("the index is damaged")

// A key is a table's letter, then numbers, and perhaps a name.
type key string

const (
	tableBlocks    key = "b"
	tableStaged    key = "c"
	tableListing   key = "d"
	tableHistory   key = "h"
	tableInodes    key = "i"
	tableMaps      key = "m"
	tableNames     key = "n"
	tableOrphans   key = "o"
	tableSnapshots key = "p"
	tableSegments  key = "s"
	tableTotals    key = "t"
	tableXattrs    key = "x"
)

// with appends a number as its length and then its bytes, high ones first, which keeps keys in numeric order.
func (k key) with(number uint64) key {
	var raw [9]byte
	binary.BigEndian.PutUint64(raw[1:], number)
	size := (bits.Len64(number) + 7) / 8
	raw[8-size] = byte(size)
	return k + key(raw[8-size:])
}

// number reads back what with appended.
func (k key) number() (number uint64, ok bool) {
	for i := 1; i < len(k); i++ {
		number = number<<8 | uint64(k[i])
	}
	return number, key("").with(number) == k
}

// anyNumber is the end of a range that has none.
const anyNumber = 1<<64 - 1

// end is the first key after all that start with k.
func (k key) end() key {
	for k[len(k)-1] == 0xFF {
		k = k[:len(k)-1]
	}
	return k[:len(k)-1] + key([]byte{k[len(k)-1] + 1})
}

// writer builds a value.
type writer []byte

// newValue starts with the record's birth, which is zero outside the tree of files.
func newValue(birth uint64) writer { return make(writer, 0, 64).uint(birth) }

func (w writer) uint(v uint64) writer { return binary.AppendUvarint(w, v) }
func (w writer) int(v int64) writer   { return binary.AppendVarint(w, v) }
func (w writer) flag(v bool) writer {
	if v {
		return w.uint(1)
	}
	return w.uint(0)
}
func (w writer) size(v int64) writer  { return w.uint(uint64(v)) }
func (w writer) sum(v uint32) writer  { return binary.LittleEndian.AppendUint32(w, v) }
func (w writer) text(v string) writer { return append(w.uint(uint64(len(v))), v...) }

// reader takes a value apart. After its first failure it returns zeros, so a record is checked once, by done.
type reader struct {
	rest []byte
	bad  bool
}

func readValue(value []byte) *reader {
	r := &reader{rest: value}
	r.uint()
	return r
}

func (r *reader) require(ok bool) {
	if !ok {
		r.bad, r.rest = true, nil
	}
}

func (r *reader) more() bool { return len(r.rest) > 0 }

func (r *reader) uint() uint64 {
	v, n := binary.Uvarint(r.rest)
	if r.require(n > 0); r.bad {
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

func (r *reader) upTo(most uint64) uint64 {
	v := r.uint()
	if r.require(v <= most); r.bad {
		return 0
	}
	return v
}

func (r *reader) int() int64 {
	v := r.uint()
	return int64(v>>1) ^ -int64(v&1)
}

func (r *reader) flag() bool     { return r.upTo(1) == 1 }
func (r *reader) size() int64    { return int64(r.upTo(1<<63 - 1)) }
func (r *reader) uint32() uint32 { return uint32(r.upTo(1<<32 - 1)) }

func (r *reader) take(size uint64) []byte {
	if r.require(size <= uint64(len(r.rest))); r.bad {
		return nil
	}
	taken := r.rest[:size:size]
	r.rest = r.rest[size:]
	return taken
}

func (r *reader) sum() uint32 {
	if raw := r.take(4); raw != nil {
		return binary.LittleEndian.Uint32(raw)
	}
	return 0
}

func (r *reader) text() string { return string(r.take(r.uint())) }

func (r *reader) done(k key) error {
	if r.bad || r.more() {
		return fmt.Errorf("%w: record %q is malformed", ErrDamaged, k)
	}
	return nil
}

// sharedPrefix is how many leading bytes two keys have in common.
func sharedPrefix(a, b key) int {
	n := 0
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}

// near writes a key as its difference from another.
func (w writer) near(k, other key) writer {
	shared := sharedPrefix(k, other)
	return w.uint(uint64(shared)).text(string(k[shared:]))
}

func (r *reader) near(other key) key {
	return other[:r.upTo(uint64(len(other)))] + key(r.text())
}
