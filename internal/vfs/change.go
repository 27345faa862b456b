package vfs

import (
	"context"
	"slices"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// change is one change in progress, inside txn.Update. Its methods must not wait for the store.
type change struct {
	*FS
	epoch *txn.Epoch
	*trace
}

// update runs a change, after claiming disk space for its records. A change that frees space claims none.
func (fs *FS) update(ctx context.Context, claim int64, apply func(change) error) error {
	return fs.txn.Update(ctx, claim, func(e *txn.Epoch) error {
		c := fs.begin(e)
		return c.end(ctx, claim, apply(c))
	})
}

// updateNode is like update, and holds the lock of a pinned node.
func (fs *FS) updateNode(ctx context.Context, n *node, claim int64, apply func(change) error) error {
	return fs.updateData(ctx, n, claim, func(c change) error {
		c.epoch.RequireCommit()
		return apply(c)
	})
}

// updateData is like updateNode, for a change that leaves fsync free to use the intent log. apply must pass each write to
// noteWrite, and must change nothing else that a program could see.
func (fs *FS) updateData(ctx context.Context, n *node, claim int64, apply func(change) error) error {
	if n.ino.InSnapshot() {
		return errno.ReadOnly
	}
	return fs.txn.UpdateData(ctx, claim, func(e *txn.Epoch) error {
		c := fs.begin(e)
		c.lock(n)
		return c.end(ctx, claim, apply(c))
	})
}

// updateInode is like updateNode, and pins the node itself.
func (fs *FS) updateInode(ctx context.Context, ino Ino, claim int64, apply func(change, *node) error) error {
	n, err := fs.pinToChange(ino)
	if err != nil {
		return err
	}
	defer fs.nodes.unpin(n)
	return fs.updateNode(ctx, n, claim, func(c change) error { return apply(c, n) })
}

func (fs *FS) pinToChange(ino Ino) (*node, error) {
	if ino.InSnapshot() {
		return nil, errno.ReadOnly
	}
	return fs.nodes.pin(ino)
}

// markDirty makes the epoch's commit write a locked node, and pins the node until then.
func (c change) markDirty(n *node) {
	if c.record != nil && !slices.Contains(c.locked, n) {
		c.record.Gap("gpufs has a bug, and changed an inode without a record")
	}
	set := c.dirty
	if n.dirtyIn == set {
		return
	}
	n.dirtyIn = set
	c.nodes.pinAgain(n)
	c.epoch.AddWeight(txn.InodeWeight)
	set.mu.Lock()
	defer set.mu.Unlock()
	if len(set.nodes) == 0 {
		set.redo = c.epoch.Redo
	}
	set.nodes = append(set.nodes, n)
}

// markChanged is like markDirty, and sets the change time.
func (c change) markChanged(n *node) {
	c.markDirty(n)
	n.inode.Ctime = time.Now()
}

// markModified is like markChanged, for a change to a file's data. It also sets the modification time.
func (c change) markModified(n *node) {
	c.markChanged(n)
	n.inode.Mtime = n.inode.Ctime
	c.markPending(n)
}

// editInode locks a node, sets its change time, and lets a function change its inode.
func (c change) editInode(n *node, edit func(*index.Inode)) {
	c.lock(n)
	c.markChanged(n)
	edit(&n.inode)
}
