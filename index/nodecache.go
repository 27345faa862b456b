package index

import "sync/atomic"

const (
	// The caches have this many nodes of each kind. Most nodes take about 1.5 KiB, so a large file's cache takes about 12 MiB.
	sharedCacheNodes = 4096
	viewCacheNodes   = 256
	// maxCachedNodeSize admits an ordinary page of blocks, and leaves out large extended attributes.
	maxCachedNodeSize = 4 << 10
)

// nodeCache keeps decrypted nodes, each in the place that its number gives. It needs no lock. A node is found by its tag, so it
// is never stale, and the nodes of a transaction that failed do no harm.
type nodeCache [nodeKinds][]atomic.Pointer[node]

// newNodeCache takes a power of two.
func newNodeCache(nodes int) *nodeCache {
	return &nodeCache{make([]atomic.Pointer[node], nodes), make([]atomic.Pointer[node], nodes)}
}

func (c *nodeCache) place(kind nodeKind, number uint64) *atomic.Pointer[node] {
	return &c[kind][number&uint64(len(c[kind])-1)]
}

// get returns nil if the cache does not have that version of the node.
func (c *nodeCache) get(kind nodeKind, ref nodeRef) *node {
	if n := c.place(kind, ref.number).Load(); n != nil && n.ref == ref {
		return n
	}
	return nil
}

func (c *nodeCache) put(kind nodeKind, n *node) {
	if len(n.plain) <= maxCachedNodeSize {
		c.place(kind, n.ref.number).Store(n)
	}
}
