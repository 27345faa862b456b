package index

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
)

// A key is a table's letter, then numbers, and perhaps a name.
type key string

const (
	tableBlocks    key = "b"
	tableStaged    key = "c"
	tableListing   key = "d"
	tableLinks     key = "e"
	tableReviews   key = "g"
	tableHistory   key = "h"
	tableInodes    key = "i"
	tableChanges   key = "j"
	tableMaps      key = "m"
	tableNames     key = "n"
	tableOrphans   key = "o"
	tableSnapshots key = "p"
	tableSegments  key = "s"
	tableTotals    key = "t"
	tableXattrs    key = "x"
)

// versionedTables hold the file tree, of which snapshots keep old versions. Each of their keys starts with an inode number.
var versionedTables = [...]key{tableListing, tableInodes, tableMaps, tableNames, tableOrphans, tableXattrs}

const (
	// firstKey is not above any record's key, and lastKey is above them all.
	firstKey key = "\x00"
	lastKey  key = "\xff"

	// maxNumber ends a range of numbers that has no upper bound.
	maxNumber = 1<<64 - 1
)

// table returns the key's first letter.
func (k key) table() key { return k[:1] }

func (k key) isVersioned() bool { return slices.Contains(versionedTables[:], k.table()) }

// with appends a number as its length and then its bytes, high ones first, which keeps keys in numeric order.
func (k key) with(number uint64) key {
	var raw [9]byte
	binary.BigEndian.PutUint64(raw[1:], number)
	size := (bits.Len64(number) + 7) / 8
	raw[8-size] = byte(size)
	return k + key(raw[8-size:])
}

// number decodes a piece of a key that is exactly one number, as with appends it.
func (k key) number() (number uint64, ok bool) {
	for i := 1; i < len(k); i++ {
		number = number<<8 | uint64(k[i])
	}
	return number, key("").with(number) == k
}

// cutNumber decodes the number that starts a piece of a key, and returns the rest.
func (k key) cutNumber() (number uint64, rest key, ok bool) {
	if len(k) == 0 || int(k[0]) >= len(k) {
		return 0, "", false
	}
	number, ok = k[:1+int(k[0])].number()
	return number, k[1+int(k[0]):], ok
}

// splitInode returns the inode number that follows the letter of a versioned table, and the rest of the key.
func (k key) splitInode() (ino Ino, rest key, err error) {
	number, rest, ok := k[1:].cutNumber()
	if !ok || rest != "" && (k.table() == tableInodes || k.table() == tableOrphans) {
		return 0, "", malformedKey(k)
	}
	return Ino(number), rest, nil
}

// next returns the first key after k.
func (k key) next() key { return k + "\x00" }

// end returns the first key after all the keys that start with k.
func (k key) end() key {
	for k[len(k)-1] == 0xFF {
		k = k[:len(k)-1]
	}
	return k[:len(k)-1] + key([]byte{k[len(k)-1] + 1})
}

func malformedKey(k key) error { return fmt.Errorf("%w: key %q is malformed", ErrDamaged, k) }
