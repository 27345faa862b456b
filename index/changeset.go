package index

import (
	"encoding/binary"

	"github.com/google/btree"
)

// changeSet is a sorted set of changes, with at most one for each key.
type changeSet = btree.BTreeG[sortedChange]

// sortedChange is a change with a copy of its key. Most of the time of a search goes to cache misses, so the first bytes of the
// key are also held in place, and decide most comparisons.
type sortedChange struct {
	head   uint64
	key    key
	change *change // nil if this is only a key to search for
}

func newChangeSet() *changeSet {
	return btree.NewG(16, func(a, b sortedChange) bool { return a.head < b.head || a.head == b.head && a.key < b.key })
}

func searchKey(k key) sortedChange {
	var head [8]byte
	copy(head[:], k)
	return sortedChange{head: binary.BigEndian.Uint64(head[:]), key: k}
}

func sorted(c *change) sortedChange {
	s := searchKey(c.key)
	s.change = c
	return s
}
