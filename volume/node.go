package volume

import (
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/index"
)

// node is an inode in memory.
type node struct {
	ino         Ino
	records     records
	policy      atomic.Pointer[knownPolicy]
	syncedOften atomic.Bool // by a File that is open
	pins        int         // guarded by its shard; a pinned node stays in the table
	usedAt      time.Time   // likewise; only a follower keeps it

	mu    sync.RWMutex // guards all below, and the blocks of its layers
	inode index.Inode  // current, but for DataBytes and StoredBytes, which are those of the map
	// pending has this epoch's changes to its data, and committing those of the epoch being committed.
	pending, committing *layer
	mappedBlocks        int64  // the map names no block from here on
	changedIn           uint64 // the last epoch that changed it
	deleted             bool
	remains             []content // its blocks, if it is a follower's and deleted

	// What the index has. Only the committer uses these.
	indexed, listedOrphan bool
}

func newInode(mode, uid, gid uint32) index.Inode {
	now := time.Now()
	return index.Inode{Mode: mode, UID: uid, GID: gid, Atime: now, Mtime: now, Ctime: now, Birth: now}
}

func fileType(mode uint32) uint32 { return mode & syscall.S_IFMT }

func (n *node) current() index.Inode {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.inode
}

func (n *node) isDeleted() bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.deleted
}

// nodeTable keeps the nodes that are in use, and a bounded number of others. It also counts callers' references,
// which keep a file without names alive; those cost no node, since the kernel may hold millions.
type nodeTable struct {
	load     func(Ino) (*node, error)
	loading  *sync.RWMutex // a follower's, or nil
	perShard int
	shards   [nodeShards]nodeShard
}

const nodeShards = 32

type nodeShard struct {
	mu         sync.Mutex
	nodes      map[Ino]*node
	references references
	orphans    map[Ino]bool // referenced, and without a name
}

func (t *nodeTable) init(load func(Ino) (*node, error), budget int) {
	const budgetPerNode = 16 << 10
	t.load, t.perShard = load, budget/budgetPerNode/len(t.shards)
	for i := range t.shards {
		s := &t.shards[i]
		s.nodes, s.references, s.orphans = map[Ino]*node{}, newReferences(), map[Ino]bool{}
	}
}

func (t *nodeTable) lock(ino Ino) *nodeShard {
	s := &t.shards[ino%Ino(len(t.shards))]
	s.mu.Lock()
	return s
}

// pin returns an inode's node, which the caller must unpin.
func (t *nodeTable) pin(ino Ino) (*node, error) {
	if t.loading != nil {
		t.loading.RLock()
		defer t.loading.RUnlock()
	}
	s := t.lock(ino)
	defer s.mu.Unlock()
	n := s.nodes[ino]
	if n != nil && n.records.isGone() && n.pins > 0 {
		return nil, errStale
	} else if n == nil || n.records.isGone() {
		var err error
		if n, err = t.load(ino); err != nil {
			return nil, err
		}
		s.nodes[ino] = n
	}
	if n.pins++; t.loading != nil {
		n.usedAt = time.Now()
	}
	return n, nil
}

func blocksIn(size, blockSize int64) int64 { return size/blockSize + min(size%blockSize, 1) }

// add returns the pinned node of a new inode.
func (t *nodeTable) add(ino Ino, r index.Reader, inode index.Inode) *node {
	s := t.lock(ino)
	defer s.mu.Unlock()
	s.nodes[ino] = &node{ino: ino, records: records{Reader: r}, inode: inode, pins: 1}
	return s.nodes[ino]
}

func (t *nodeTable) pinAgain(n *node) {
	s := t.lock(n.ino)
	defer s.mu.Unlock()
	n.pins++
}

func (t *nodeTable) unpin(n *node) {
	s := t.lock(n.ino)
	defer s.mu.Unlock()
	// Nobody holds the lock of a node without pins, so its fields can be read.
	if n.pins--; n.pins == 0 && (n.deleted || n.records.isGone()) {
		delete(s.nodes, n.ino)
	}
	if len(s.nodes) > t.perShard {
		s.evictSome()
	}
}

// evictSome relies on maps being visited in random order.
func (s *nodeShard) evictSome() {
	tries := 4
	for ino, n := range s.nodes {
		if n.pins == 0 {
			delete(s.nodes, ino)
		}
		if tries--; tries == 0 {
			return
		}
	}
}

func (t *nodeTable) reference(ino Ino) {
	s := t.lock(ino)
	defer s.mu.Unlock()
	s.references.add(ino)
}

// dereference reports whether the inode must now be reclaimed. Of it and setOrphan, only one ever says so.
func (t *nodeTable) dereference(ino Ino, count uint64) bool {
	s := t.lock(ino)
	defer s.mu.Unlock()
	if !s.references.remove(ino, count) {
		return false
	}
	orphan := s.orphans[ino]
	delete(s.orphans, ino)
	return orphan
}

// setOrphan reports whether an inode that has lost its last name must be reclaimed at once.
func (t *nodeTable) setOrphan(ino Ino, orphan bool) bool {
	s := t.lock(ino)
	defer s.mu.Unlock()
	if orphan && s.references.has(ino) {
		s.orphans[ino] = true
		return false
	}
	delete(s.orphans, ino)
	return orphan
}

func (t *nodeTable) takeOrphans() (orphans []Ino) {
	for i := range t.shards {
		s := t.lock(Ino(i))
		for ino := range s.orphans {
			orphans = append(orphans, ino)
		}
		clear(s.orphans)
		s.mu.Unlock()
	}
	return orphans
}

func (t *nodeTable) hasOrphans() (found bool) {
	for i := range t.shards {
		s := t.lock(Ino(i))
		found = found || len(s.orphans) > 0
		s.mu.Unlock()
	}
	return found
}
