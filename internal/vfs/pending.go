package vfs

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/internal/txn"
)

// pendingXattr is the extended attribute of the root that records the pending work. Callers can neither see nor change it.
// It exists from the first delta=auto or dedup=auto on. As an ordinary record it needs no format feature, and snapshots,
// restores and copies keep it in step with the files.
const pendingXattr = "trusted.gpufs.pending"

// IsHiddenXattr reports whether an extended attribute in the index is one that callers never see.
func IsHiddenXattr(name string) bool { return name == pendingXattr }

// Pending is the set of files that delta=auto and dedup=auto have yet to look at. A change that writes, names or gives
// away a file adds it, and the same commit records that, so no crash forgets it. The set may also have files that need
// nothing, and inodes that are not files.
//
// One job at a time takes work from it. Its mutex is a leaf.
type Pending struct {
	fs *FS
	// inUse says that the root has pendingXattr. Until then, changes do nothing but read this flag.
	inUse atomic.Bool

	mu sync.Mutex // guards all below
	// Each of the trees stands for all files under a directory.
	trees, takenTrees inoSet
	files, takenFiles inoSet
	// failed has the files whose work is to be tried again later.
	failed inoSet
	// open has the files that wait for their last writer to close them.
	open map[Ino]bool
	// closing is the open file on which close(2) was last called, at closingAt.
	closing   Ino
	closingAt time.Time
	// inRound says that some work is done, but may not be committed yet.
	inRound bool
	// changedIn is the current epoch, if its commit must record the set.
	changedIn *txn.Epoch
	// recorded is the set as the last epoch that changed it has left it.
	recorded []byte
	// grown says that files has been added to outside a change, and so may have numbers that no commit has recorded.
	grown bool
}

// Pending returns the volume's set. That of a read-only volume is always empty.
func (fs *FS) Pending() *Pending { return &fs.pending }

// load reads the set that the last writer left. If that is malformed, every file counts as pending.
func (p *Pending) load() error {
	value, found, err := p.fs.txn.Index.Xattr(txn.Root, pendingXattr)
	if !found {
		return err
	}
	last := Ino(p.fs.lastIno.Load())
	trees, rest, treesOK := decodeInoSet(value, last)
	files, rest, filesOK := decodeInoSet(rest, last)
	if !treesOK || !filesOK || len(rest) > 0 {
		files.addRange(inoRange{Root, last + 1})
	}
	p.trees, p.files, p.recorded = trees, files, value
	p.inUse.Store(true)
	return nil
}

// encode needs the mutex. No file is open after a restart, so it records only two sets.
func (p *Pending) encode() []byte {
	var trees, files inoSet
	trees.addAll(p.takenTrees)
	trees.addAll(p.trees)
	for _, s := range [...]inoSet{p.takenFiles, p.failed, p.files} {
		files.addAll(s)
	}
	for ino := range p.open {
		files.add(ino)
	}
	return files.appendTo(trees.appendTo(nil))
}

// beginUse adds pendingXattr to the root, unless it is there.
func (p *Pending) beginUse(ctx context.Context) error {
	if p.inUse.Load() {
		return nil
	}
	return p.fs.updateInode(ctx, Root, txn.MetadataClaim, func(c change, root *node) error {
		_, exists, err := root.xattr(&root.inode, pendingXattr)
		if err != nil || exists {
			return err
		}
		c.markDirty(root)
		p.mu.Lock()
		defer p.mu.Unlock()
		c.addXattr(Root, &root.inode, pendingXattr, p.encode())
		p.inUse.Store(true)
		return nil
	})
}

// record puts the set into the epoch that has just ended, if that has changed it.
func (p *Pending) record() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.changedIn != nil {
		p.recorded = p.encode()
		p.changedIn.SetXattr(nil, txn.Root, pendingXattr, p.recorded)
		p.changedIn, p.grown = nil, false
	}
}

// markPending adds a locked node that the change has marked dirty. A directory stands for all files under it.
func (c change) markPending(n *node) {
	p := &c.pending
	if !p.inUse.Load() || n.awaitsClose {
		return
	}
	var set *inoSet
	switch FileType(n.inode.Mode) {
	case syscall.S_IFDIR:
		set = &p.trees
	case syscall.S_IFREG:
		set = &p.files
	default:
		return
	}
	// Finding the policy could take long, so the job does that unless the answer is at hand.
	if cached := n.policy.Load(); cached != nil && cached.version == c.policyVersion.Load() && !cached.HasJobs() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case set.has(n.ino) && !p.grown:
		return
	case n.writers > 0:
		n.awaitsClose, p.open[n.ino] = true, true
	default:
		set.add(n.ino)
		c.options.FilesPending()
	}
	p.changedIn = c.epoch
	c.epoch.RequireCommit()
	c.record.Pending(n.ino.InIndex())
}

// noteWriter is called when the File writes. Until the File is closed, the jobs then leave the file alone.
func (f *File) noteWriter() {
	if f.wrote.Load() || f.wrote.Swap(true) {
		return
	}
	f.node.mu.Lock()
	defer f.node.mu.Unlock()
	f.node.writers++
}

// noteClosing is for close(2). That returns before the kernel releases the file, and Count must not be zero in between.
// Only the first call counts, or a script that logs to the mount would keep Count above zero with each command that it ran.
func (f *File) noteClosing() {
	p, ino := &f.fs.pending, f.node.ino
	if !p.inUse.Load() || f.sawClose.Swap(true) {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open[ino] {
		p.closing, p.closingAt = ino, time.Now()
	}
}

// dropWriter is for a File that has written, and is being closed.
func (f *File) dropWriter() {
	n, p := f.node, &f.fs.pending
	n.mu.Lock()
	defer n.mu.Unlock()
	n.writers--
	if n.writers > 0 || !n.awaitsClose {
		return
	}
	n.awaitsClose = false
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.open, n.ino)
	p.files.add(n.ino)
	p.grown = true
	f.fs.options.FilesPending()
}

// AwaitClose reports whether a file has a writer. If so, the file becomes pending again when the last one closes it.
func (p *Pending) AwaitClose(ino Ino) (hasWriter bool, err error) {
	n, err := p.fs.nodes.pin(ino)
	if err != nil {
		return false, err
	}
	defer p.fs.nodes.unpin(n)
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.writers > 0 {
		p.mu.Lock()
		defer p.mu.Unlock()
		n.awaitsClose, p.open[ino] = true, true
	}
	return n.writers > 0, nil
}

// Count returns about how many files and trees are pending, without the files that still have a writer. Once it is zero,
// all work is committed.
func (p *Pending) Count() int64 {
	if !p.inUse.Load() {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	count := p.trees.count() + p.takenTrees.count() + p.files.count() + p.takenFiles.count() + p.failed.count()
	// A file that is not released within a second is open elsewhere too.
	if p.inRound || p.open[p.closing] && time.Since(p.closingAt) < time.Second {
		return max(count, 1)
	}
	return count
}

// Has reports whether the job is sure to look at a file in future, or is doing so now.
func (p *Pending) Has(ino Ino) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.files.has(ino) || p.takenFiles.has(ino) || p.failed.has(ino) || p.open[ino]
}

// IsOpen reports whether a file waits for its last writer to close it.
func (p *Pending) IsOpen(ino Ino) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.open[ino]
}

// Add makes a file pending for the next call of EachBatch. It is for the functions that EachTree and EachBatch call.
func (p *Pending) Add(ino Ino) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.files.add(ino)
	p.grown = true
}

// Fail is like Add, but the file waits for RetryFailed.
func (p *Pending) Fail(ino Ino) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failed.add(ino)
}

// RetryFailed makes the files that were passed to Fail pending for the next call of EachBatch.
func (p *Pending) RetryFailed() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.files.addAll(p.failed)
	p.failed, p.grown = inoSet{}, true
}

// EachTree passes on the trees that are pending now. Each is done once the function has returned nil for it.
func (p *Pending) EachTree(each func(Ino) error) error {
	return p.drain(&p.trees, &p.takenTrees, 1, func(inos []Ino) error { return each(inos[0]) })
}

// EachBatch passes on the files that are pending now, in ascending order and up to batchSize at a time. A batch is done
// once the function has returned nil for it. A file that changes meanwhile is pending again afterwards.
func (p *Pending) EachBatch(batchSize int, each func([]Ino) error) error {
	return p.drain(&p.files, &p.takenFiles, batchSize, each)
}

func (p *Pending) drain(waiting, taken *inoSet, batchSize int, each func([]Ino) error) error {
	p.mu.Lock()
	taken.addAll(*waiting)
	*waiting = inoSet{}
	batch := taken.lowest(batchSize)
	p.mu.Unlock()
	for len(batch) > 0 {
		if err := each(batch); err != nil {
			return err
		}
		p.mu.Lock()
		taken.dropThrough(batch[len(batch)-1])
		p.inRound = true
		batch = taken.lowest(batchSize)
		p.mu.Unlock()
	}
	return nil
}

// Record makes the next commit record what is done. It works on a full disk.
func (p *Pending) Record(ctx context.Context) error {
	return p.fs.update(ctx, 0, func(c change) error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.inRound && !bytes.Equal(p.encode(), p.recorded) {
			p.changedIn = c.epoch
			c.epoch.AddWeight(1)
		}
		return nil
	})
}

// EndRound lets Count reach zero. Call it after Record, once the work on the files is committed.
func (p *Pending) EndRound() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inRound = false
}
