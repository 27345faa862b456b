package vfs

import (
	"cmp"
	"slices"
	"sync"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/redo"
	"github.com/gpufs/gpufs/internal/txn"
)

// dirtySet is everything that one epoch has changed in the file layer. Once the epoch has ended, it is the
// txn.FrozenFiles of that epoch's commit.
type dirtySet struct {
	fs *FS
	// serial orders the sets of successive epochs.
	serial uint64
	// inWriteback counts the blocks that have been submitted, and are not in a segment yet.
	inWriteback sync.WaitGroup

	// redo is the epoch's region of the redo log, or nil. It is set with the first node.
	redo *redo.Region

	mu       sync.Mutex         // guards the next two
	nodes    []*node            // pinned
	appended []blockstore.Place // pinned

	// Freeze sets these.
	frozen  []frozenNode
	lastIno index.Ino
}

// frozenNode is a node as an epoch left it.
type frozenNode struct {
	node                *node
	inode               index.Inode
	logicalBytes        int64
	layer               *layer
	deleted, reclaiming bool
	blocks              []numberedBlock // those of the layer, in order; dirtySet.sort sets it
}

// Freeze implements txn.Files. It submits the epoch's open blocks, and moves each dirty layer down to become the frozen
// one, so that the next epoch's writes start a new layer.
func (fs *FS) Freeze() txn.FrozenFiles {
	fs.pending.record()
	set := fs.dirty
	fs.dirty = &dirtySet{fs: fs, serial: set.serial + 1}
	set.lastIno = index.Ino(fs.lastIno.Load())
	set.frozen = make([]frozenNode, len(set.nodes))
	for i, n := range set.nodes {
		n.mu.Lock()
		fs.writeback.submit(n.dirty.openBlocks()...)
		n.frozen, n.dirty, n.dirtyIn = n.dirty, nil, nil
		set.frozen[i] = frozenNode{
			node: n, inode: n.inode, logicalBytes: n.logicalBytes, layer: n.frozen, deleted: n.deleted, reclaiming: n.reclaiming,
		}
		n.mu.Unlock()
	}
	return set
}

// HasOrphans implements txn.Files.
func (fs *FS) HasOrphans() (found bool) {
	fs.nodes.eachShard(func(s *nodeShard) { found = found || len(s.orphans) > 0 })
	return found
}

// WakeWriters implements txn.Files.
func (fs *FS) WakeWriters() {
	fs.writeback.mu.Lock()
	defer fs.writeback.mu.Unlock()
	fs.writeback.progress.Broadcast()
}

// LastIno implements txn.FrozenFiles.
func (set *dirtySet) LastIno() index.Ino { return set.lastIno }

// WriteBack implements txn.FrozenFiles. It reads the frozen layers without locks, since no block enters or leaves them,
// and nothing changes a block that is stored.
func (set *dirtySet) WriteBack() []txn.FileEdit {
	var sorting sync.WaitGroup
	if set.fs.txn.Store.Remote {
		// Sorting takes milliseconds for each GiB, which pass anyway while the last batches are uploaded.
		sorting.Go(set.sort)
	} else {
		set.sort()
	}
	set.fs.writeback.drain(set)
	sorting.Wait()
	edits := make([]txn.FileEdit, len(set.frozen))
	for i := range set.frozen {
		f, edit := &set.frozen[i], &edits[i]
		*edit = txn.FileEdit{
			Ino: f.node.ino.InIndex(), Inode: f.inode, Deleted: f.deleted, Reclaiming: f.reclaiming,
			WasIndexed: f.node.indexed, WasOrphan: f.node.indexedAsOrphan,
		}
		if f.layer != nil {
			edit.Holes, edit.Blocks, edit.Recount = f.layer.holes, f.blockEdits(), f.layer.recount
		}
	}
	return edits
}

// numberedBlock is an entry of layer.blocks.
type numberedBlock struct {
	number int64
	block  *dirtyBlock
}

// sort puts the frozen nodes, and the blocks of each, in order.
func (set *dirtySet) sort() {
	slices.SortFunc(set.frozen, func(a, b frozenNode) int { return cmp.Compare(a.node.ino, b.node.ino) })
	for i := range set.frozen {
		f := &set.frozen[i]
		if f.layer == nil {
			continue
		}
		f.blocks = make([]numberedBlock, 0, len(f.layer.blocks))
		for number, b := range f.layer.blocks {
			f.blocks = append(f.blocks, numberedBlock{number, b})
		}
		slices.SortFunc(f.blocks, func(a, b numberedBlock) int { return cmp.Compare(a.number, b.number) })
	}
}

func (f *frozenNode) blockEdits() []txn.BlockEdit {
	edits := make([]txn.BlockEdit, len(f.blocks))
	for i, b := range f.blocks {
		edits[i] = txn.BlockEdit{Number: b.number, Shared: b.block.shared, New: b.block.stored}
	}
	return edits
}

// Finish implements txn.FrozenFiles. The block maps now have what the frozen layers had, so it drops those.
func (set *dirtySet) Finish(edits []txn.FileEdit) {
	fs := set.fs
	onResize := fs.onResize.Load()
	for i := range set.frozen {
		f, edit := &set.frozen[i], &edits[i]
		n := f.node
		n.indexed, n.indexedAsOrphan = !edit.Deleted, edit.IsOrphan()
		n.mu.Lock()
		resized := n.inode.StoredBytes != edit.Inode.StoredBytes
		n.frozen = nil
		n.mappedBlocks = blocksIn(edit.Inode.Size, fs.blockSize)
		n.inode.DataBytes, n.inode.StoredBytes = edit.Inode.DataBytes, edit.Inode.StoredBytes
		fs.openCharge(n)
		n.logicalBytes += edit.Inode.DataBytes - f.logicalBytes
		fs.recharge(n)
		n.mu.Unlock()
		fs.nodes.unpin(n)
		if resized && f.layer != nil && f.layer.needsKernelInvalidation && onResize != nil {
			(*onResize)(n.ino)
		}
	}
	// Readers now find these blocks by id, and can follow them if the cleaner moves them.
	fs.blocks.Unpin(set.appended)
}

// OnResize registers a function that is called when a job has changed a file's stored size. It runs during a commit, and
// must not call the volume.
func (fs *FS) OnResize(notify func(Ino)) {
	fs.onResize.Store(&notify)
}
