package index

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"sort"
)

const (
	// targetNodeSize lets four sealed nodes fit into one of bbolt's pages of 4 KiB. With larger ones, bbolt would need runs of
	// adjacent free pages, which a file that cannot grow may not have.
	targetNodeSize = 950
	// maxNodeSize is for a leaf with one record of the largest size.
	maxNodeSize = maxValueSize + 2*maxKeySize
	// maxTreeHeight is far beyond any real tree, and bounds the recursion.
	maxTreeHeight = 64
)

// nodeRef names one version of a node.
type nodeRef struct {
	number uint64
	tag    nodeTag
}

func (r nodeRef) encode() encoder {
	return append(make(encoder, 0, 4+tagSize).uint(r.number), r.tag[:]...)
}

func (d *decoder) nodeRef() (r nodeRef) {
	r.number = d.uint()
	copy(r.tag[:], d.take(tagSize))
	return r
}

// childOf decodes the value of a branch's entry, which decodeNode has checked.
func childOf(value []byte) nodeRef { return (&decoder{rest: value}).nodeRef() }

// nodeKind tells leaves from branches. Each kind has its own numbers and its own range of bbolt keys. So the few branches share
// few pages, which makes rewriting them cheap.
type nodeKind int

const (
	leaf nodeKind = iota
	branch
	nodeKinds
)

// kindAt returns the kind of the nodes at a level of the tree, counted from the leaves.
func kindAt(level int) nodeKind { return min(nodeKind(level), branch) }

func (k nodeKind) boltKey(number uint64) []byte {
	return []byte([nodeKinds]key{leaf: "l", branch: "b"}[k].with(number))
}

// treeRoot is the record that the tree hangs from.
type treeRoot struct {
	top nodeRef
	// height is the level of the top node, and so zero if that is a leaf.
	height int
	// unused has the lowest number of each kind that no node has had.
	unused [nodeKinds]uint64
}

func (r treeRoot) encode() []byte {
	return r.top.encode().uint(uint64(r.height)).uint(r.unused[leaf]).uint(r.unused[branch])
}

func decodeTreeRoot(plain []byte) (treeRoot, error) {
	d := decoder{rest: plain}
	r := treeRoot{top: d.nodeRef(), height: int(d.upTo(maxTreeHeight)), unused: [nodeKinds]uint64{d.uint(), d.uint()}}
	if d.malformed || d.more() {
		return treeRoot{}, fmt.Errorf("%w: its root is malformed", ErrDamaged)
	}
	return r, nil
}

// node is a decrypted node, and never changes. It has at least one entry, and its entries are sorted by key. Those of a leaf are
// records. Each entry of a branch has the first key of a child, and that child's nodeRef as its value.
type node struct {
	ref     nodeRef
	plain   []byte
	entries []entrySpan
}

// entrySpan says where an entry lies in its node.
type entrySpan struct{ keyStart, keyEnd, valueStart, valueEnd uint32 }

// entrySize returns how many bytes a node needs for an entry.
func entrySize(c change) int {
	lengthSize := func(length int) int { return (bits.Len(uint(length|1)) + 6) / 7 }
	return lengthSize(len(c.key)) + len(c.key) + lengthSize(len(c.value)) + len(c.value)
}

// encodeNode returns a node without its ref. size is the sum of the entries' sizes.
func encodeNode(entries []change, size int) *node {
	plain := make(encoder, 0, binary.MaxVarintLen16+size).uint(uint64(len(entries)))
	spans := make([]entrySpan, len(entries))
	for i, c := range entries {
		plain = plain.text(string(c.key))
		spans[i].keyStart, spans[i].keyEnd = uint32(len(plain)-len(c.key)), uint32(len(plain))
		plain = append(plain.uint(uint64(len(c.value))), c.value...)
		spans[i].valueStart, spans[i].valueEnd = uint32(len(plain)-len(c.value)), uint32(len(plain))
	}
	return &node{plain: plain, entries: spans}
}

func decodeNode(kind nodeKind, ref nodeRef, plain []byte) (*node, error) {
	d := decoder{rest: plain}
	n := &node{ref: ref, plain: plain, entries: make([]entrySpan, d.upTo(uint64(len(plain))/4))}
	var previous []byte
	for i := 0; i < len(n.entries) && !d.malformed; i++ {
		k := d.take(d.upTo(maxKeySize))
		keyEnd := len(plain) - len(d.rest)
		value := d.take(d.uint())
		valueEnd := len(plain) - len(d.rest)
		n.entries[i] = entrySpan{uint32(keyEnd - len(k)), uint32(keyEnd), uint32(valueEnd - len(value)), uint32(valueEnd)}
		d.require(string(k) > string(previous) && len(value) > 0 && (kind == leaf || isNodeRef(value)))
		previous = k
	}
	if d.malformed || d.more() || len(n.entries) == 0 {
		return nil, fmt.Errorf("%w: node %x is malformed", ErrDamaged, kind.boltKey(ref.number))
	}
	return n, nil
}

func isNodeRef(value []byte) bool {
	d := decoder{rest: value}
	d.nodeRef()
	return !d.malformed && !d.more()
}

func (n *node) key(i int) []byte { return n.plain[n.entries[i].keyStart:n.entries[i].keyEnd] }

func (n *node) value(i int) []byte {
	span := n.entries[i]
	return n.plain[span.valueStart:span.valueEnd:span.valueEnd]
}

// seek returns the first entry whose key is not below k, or the number of entries.
func (n *node) seek(k key) int {
	return sort.Search(len(n.entries), func(i int) bool { return string(n.key(i)) >= string(k) })
}

// childFor returns the entry of a branch whose child would have k.
func (n *node) childFor(k key) int {
	return sort.Search(len(n.entries)-1, func(i int) bool { return string(n.key(i+1)) > string(k) })
}

// all returns the entries. Their keys share one copy of the node.
func (n *node) all() []change {
	keys, all := key(n.plain), make([]change, len(n.entries))
	for i, span := range n.entries {
		all[i] = change{keys[span.keyStart:span.keyEnd], n.value(i)}
	}
	return all
}
