package vfs

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
)

// nodeTable keeps the nodes that are pinned, and caches a bounded number of others.
//
// It also keeps each inode's lookup count, which is the number of references that callers have been given and have not
// yet returned with Forget. A file without names lives on until that count is zero. A count needs no node, since the
// kernel may hold millions of them.
type nodeTable struct {
	load     func(Ino) (*node, error)
	perShard int
	shards   [nodeShards]nodeShard
	// The inodes up to lastInherited are older than this process (mount.go). Their counts include only their open Files.
	lastInherited atomic.Uint64

	// On a follower, loading is held shared to pin a node, and exclusively to apply a commit. No node is then loaded from
	// an index that has only half of a commit.
	follows bool
	loading sync.RWMutex
}

const nodeShards = 32

type nodeShard struct {
	mu      sync.Mutex // guards all below
	nodes   map[Ino]*node
	lookups lookupCounts
	orphans map[Ino]bool // inodes that have a lookup count, but no name
}

func (t *nodeTable) init(load func(Ino) (*node, error), memoryBudget int, follows bool) {
	const budgetPerNode = 16 << 10
	t.load, t.follows = load, follows
	t.perShard = memoryBudget / budgetPerNode / nodeShards
	for i := range t.shards {
		s := &t.shards[i]
		s.nodes, s.lookups, s.orphans = map[Ino]*node{}, newLookupCounts(), map[Ino]bool{}
	}
}

// lock locks and returns an inode's shard.
func (t *nodeTable) lock(ino Ino) *nodeShard {
	s := &t.shards[ino%nodeShards]
	s.mu.Lock()
	return s
}

// eachShard calls a function with each shard locked in turn.
func (t *nodeTable) eachShard(each func(*nodeShard)) {
	for i := range Ino(nodeShards) {
		s := t.lock(i)
		each(s)
		s.mu.Unlock()
	}
}

// pin returns an inode's node, which the caller must unpin.
func (t *nodeTable) pin(ino Ino) (*node, error) {
	if t.follows {
		t.loading.RLock()
		defer t.loading.RUnlock()
	}
	s := t.lock(ino)
	defer s.mu.Unlock()
	n := s.nodes[ino]
	ofDeletedSnapshot := n != nil && n.records.isDeleted()
	if ofDeletedSnapshot && n.pins > 0 {
		return nil, errno.Stale
	}
	if n == nil || ofDeletedSnapshot {
		var err error
		if n, err = t.load(ino); err != nil {
			return nil, err
		}
		s.nodes[ino] = n
	}
	n.pins++
	if t.follows {
		n.usedAt = time.Now()
	}
	return n, nil
}

// add returns the pinned node of a new inode.
func (t *nodeTable) add(ino Ino, r records, inode index.Inode) *node {
	s := t.lock(ino)
	defer s.mu.Unlock()
	s.nodes[ino] = &node{ino: ino, records: r, inode: inode, pins: 1}
	return s.nodes[ino]
}

// pinAgain adds a pin to a node that has one.
func (t *nodeTable) pinAgain(n *node) {
	s := t.lock(n.ino)
	defer s.mu.Unlock()
	n.pins++
}

func (t *nodeTable) unpin(n *node) {
	s := t.lock(n.ino)
	defer s.mu.Unlock()
	n.pins--
	// Nobody holds the lock of a node without pins, so its fields can be read.
	if n.pins == 0 && (n.deleted || n.records.isDeleted()) {
		delete(s.nodes, n.ino)
	}
	if len(s.nodes) > t.perShard {
		s.evictSome()
	}
}

// evictSome evicts random nodes. It relies on Go's random order of iteration over a map.
func (s *nodeShard) evictSome() {
	const maxTries = 4
	tries := 0
	for ino, n := range s.nodes {
		if n.pins == 0 {
			delete(s.nodes, ino)
		}
		tries++
		if tries == maxTries {
			return
		}
	}
}

func (t *nodeTable) isInherited(ino Ino) bool {
	return uint64(ino) <= t.lastInherited.Load() && !ino.InSnapshot()
}

func (t *nodeTable) addLookup(ino Ino) {
	if !t.isInherited(ino) {
		t.addOpen(ino)
	}
}

// addOpen raises the count of any inode.
func (t *nodeTable) addOpen(ino Ino) {
	s := t.lock(ino)
	defer s.mu.Unlock()
	s.lookups.add(ino)
}

// forget lowers a lookup count, and reports whether the caller must now reclaim the inode. For any one inode, either
// forget or markOrphan says so, and only once. Neither does for an inherited inode.
func (t *nodeTable) forget(ino Ino, count uint64) (reclaim bool) {
	s := t.lock(ino)
	defer s.mu.Unlock()
	if !s.lookups.remove(ino, count) || t.isInherited(ino) {
		return false
	}
	reclaim = s.orphans[ino]
	delete(s.orphans, ino)
	return reclaim
}

// markOrphan is for an inode that has no name. It reports whether the caller must reclaim the inode at once, because
// nobody holds a reference to it.
func (t *nodeTable) markOrphan(ino Ino) (reclaim bool) {
	s := t.lock(ino)
	defer s.mu.Unlock()
	if !s.lookups.has(ino) && !t.isInherited(ino) {
		return true
	}
	s.orphans[ino] = true
	return false
}

// unmarkOrphan is for an inode that has got a name.
func (t *nodeTable) unmarkOrphan(ino Ino) {
	s := t.lock(ino)
	defer s.mu.Unlock()
	delete(s.orphans, ino)
}

// isUnusedOrphan reports whether an inherited inode has neither a name nor an open File.
func (t *nodeTable) isUnusedOrphan(ino Ino) bool {
	s := t.lock(ino)
	defer s.mu.Unlock()
	return s.orphans[ino] && !s.lookups.has(ino)
}

// takeUnusedOrphan is like isUnusedOrphan. It reports true only once, and the caller must then reclaim the inode.
func (t *nodeTable) takeUnusedOrphan(ino Ino) bool {
	s := t.lock(ino)
	defer s.mu.Unlock()
	if !s.orphans[ino] || s.lookups.has(ino) {
		return false
	}
	delete(s.orphans, ino)
	return true
}

func (t *nodeTable) inheritedOrphans() (orphans []Ino) {
	t.eachShard(func(s *nodeShard) { orphans = slices.AppendSeq(orphans, maps.Keys(s.orphans)) })
	return slices.DeleteFunc(orphans, func(ino Ino) bool { return !t.isInherited(ino) })
}

// takeOrphans returns all orphans, which the caller must reclaim.
func (t *nodeTable) takeOrphans() (orphans []Ino) {
	t.eachShard(func(s *nodeShard) {
		orphans = slices.AppendSeq(orphans, maps.Keys(s.orphans))
		clear(s.orphans)
	})
	return orphans
}
