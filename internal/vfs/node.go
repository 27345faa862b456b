package vfs

import (
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/txn"
)

// node is an inode in memory.
type node struct {
	ino     Ino
	records records
	policy  atomic.Pointer[cachedPolicy]
	// syncedOften is set while an open File of this inode makes small fsyncs; see tail.go.
	syncedOften atomic.Bool
	readAhead   readAhead

	// The node's shard of the table guards these two. A pinned node stays in the table.
	pins   int
	usedAt time.Time // kept only on a follower

	mu    sync.RWMutex // guards the next group, and the blocks in the layers
	inode index.Inode  // current, except that DataBytes and StoredBytes describe the committed block map
	// dirty has the current epoch's changes to the data. frozen has those of the epoch that is being committed.
	dirty, frozen *layer
	dataVersion   uint64    // goes up whenever a layer replaces any of the file's blocks
	mappedBlocks  int64     // the block map names no block from this number on
	dirtyIn       *dirtySet // the set of the last epoch that changed the node, until its commit
	reclaiming    bool      // the inode has neither names nor users, and its blocks are being freed
	deleted       bool
	writers       int  // the open Files that have written
	awaitsClose   bool // the file becomes pending when it has no more writers
	// logicalBytes is what DataBytes will be after the next commits, unless an open block turns out to be all zeros.
	logicalBytes int64
	// allocatedBytes is what fallocate holds for the file, and no such page starts at allocatedEnd or later. Like the charge, they
	// are set by openCharge.
	allocatedBytes, allocatedEnd int64
	charge                       charge
	// lastBlocks is set on a follower, when the writer has deleted a file that is open here.
	lastBlocks []content

	// These say what the index has. Only the commit in progress uses them.
	indexed, indexedAsOrphan bool
}

func newInode(mode, uid, gid uint32) index.Inode {
	now := time.Now()
	return index.Inode{Mode: mode, UID: uid, GID: gid, Atime: now, Mtime: now, Ctime: now, Birth: now}
}

// FileType returns the S_IFMT bits of a mode.
func FileType(mode uint32) uint32 { return mode & syscall.S_IFMT }

// current returns a copy of the inode. The node must not be locked.
func (n *node) current() index.Inode {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.inode
}

func (n *node) size() int64 {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.inode.Size
}

func (n *node) isDeleted() bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.deleted
}

// parent returns the directory that the inode names as its parent. The root of a snapshot lies in SnapshotsDirectory.
func (n *node) parent(inode *index.Inode) Ino {
	if n.ino != Root && n.ino.InIndex() == txn.Root {
		return SnapshotsDirectory
	}
	return n.ino.inSameTree(inode.Parent)
}
