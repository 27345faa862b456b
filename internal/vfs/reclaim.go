package vfs

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gpufs/gpufs/internal/sys/wait"
)

// An inode is reclaimed, that is, deleted together with its blocks, when it has neither names nor lookups. Most are
// reclaimed by the call that brings that about. A large file goes to a queue instead, and is freed in steps in the
// background. Until an inode is gone the index lists it as an orphan, so after a crash or an error the next mount
// finishes the work.

type reclaimQueue struct {
	running wait.Mutex // held by ReclaimDeleted

	mu    sync.Mutex // guards queue
	queue []Ino
	// finished counts the files that have left the queue, or the departures.
	finished atomic.Uint64
}

// Forget gives back lookups of an inode.
func (fs *FS) Forget(ctx context.Context, ino Ino, count uint64) {
	if fs.nodes.isInherited(ino) {
		fs.mount.reclaimIfDropped(ctx, ino)
	} else if fs.nodes.forget(ino, count) {
		fs.reportReclaim(fs.reclaimInode(ctx, ino))
	}
}

// forgetOpen gives back the count of a File.
func (fs *FS) forgetOpen(ctx context.Context, ino Ino) {
	if fs.nodes.isInherited(ino) {
		fs.nodes.forget(ino, 1)
	}
	fs.Forget(ctx, ino, 1)
}

func (fs *FS) reportReclaim(err error) { fs.txn.Report("removing a deleted file", err) }

// ReclaimIndexedOrphans reclaims the orphans that an earlier mount has left. If that mount goes on, it only notes them.
func (fs *FS) ReclaimIndexedOrphans(ctx context.Context) error {
	return fs.eachOrphan(func(ino Ino) error {
		if !fs.nodes.markOrphan(ino) {
			return nil
		}
		return fs.reclaimInode(ctx, ino)
	})
}

// ReclaimAllOrphans reclaims every file without a name, even if it still has lookups. No file may be in use any more.
func (fs *FS) ReclaimAllOrphans(ctx context.Context) {
	for _, ino := range fs.nodes.takeOrphans() {
		fs.reportReclaim(fs.reclaimInode(ctx, ino))
	}
	fs.reportReclaim(fs.ReclaimDeleted(ctx))
}

func (fs *FS) reclaimInode(ctx context.Context, ino Ino) error {
	defer fs.endDeparture(ino)
	return fs.updateInode(ctx, ino, 0, change.reclaimOrQueue)
}

// reclaimOrQueue deletes a locked node, or queues it if it is large and the epoch has no room for that much work.
func (c change) reclaimOrQueue(n *node) error {
	step := c.options.ReclaimStep
	// A follower of the first release would mistake the steps for a truncation, and give its readers a short file. It cannot
	// follow a store that has any format feature.
	mayHaveOldFollowers := c.txn.Store.Shared && c.txn.Features().Empty()
	if mayHaveOldFollowers || n.mappedBlocks <= step/16 || n.mappedBlocks+c.epoch.BlockWork() <= step {
		return c.deleteNode(n)
	}
	c.reclaim.mu.Lock()
	c.reclaim.queue = append(c.reclaim.queue, n.ino)
	c.reclaim.mu.Unlock()
	if c.options.LargeFileDeleted != nil {
		c.options.LargeFileDeleted()
	}
	return nil
}

// deleteNode deletes a locked node's attributes, its remaining blocks and its inode.
func (c change) deleteNode(n *node) error {
	if n.inode.XattrListBytes > 0 {
		names, err := c.txn.Index.XattrNames(n.ino.InIndex())
		if err != nil {
			return err
		}
		for _, name := range names {
			c.deleteXattr(n.ino, &n.inode, name)
		}
	}
	c.markDirty(n)
	if FileType(n.inode.Mode) == syscall.S_IFREG {
		if err := c.erase(n, 0, MaxFileSize, nil); err != nil {
			return err
		}
	}
	n.inode.Size = 0
	n.reclaiming, n.deleted = true, true
	return nil
}

// ReclaimDeleted frees the large files that have been deleted, and returns when the queue is empty. If the context ends
// first, the next call goes on from there.
func (fs *FS) ReclaimDeleted(ctx context.Context) error {
	fs.mount.askIfDue(ctx)
	q := &fs.reclaim
	if err := q.running.Lock(ctx); err != nil {
		return err
	}
	defer q.running.Unlock()
	var errs []error
	for ino, found := q.first(); found; ino, found = q.first() {
		err := fs.reclaimLargeFile(ctx, ino)
		if err != nil && ctx.Err() != nil {
			return ctx.Err()
		}
		errs = append(errs, err)
		q.dropFirst()
	}
	return errors.Join(errs...)
}

func (fs *FS) reclaimLargeFile(ctx context.Context, ino Ino) error {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return err
	}
	defer fs.nodes.unpin(n)
	_, err = fs.eraseInSteps(ctx, n, 0, MaxFileSize, fs.options.ReclaimStep, func(c change, from int64) error {
		if err := c.erase(n, from, MaxFileSize, nil); err != nil {
			return err
		}
		n.inode.Size = min(n.inode.Size, from)
		n.reclaiming = true
		return nil
	})
	if err != nil {
		return err
	}
	return fs.updateNode(ctx, n, 0, func(c change) error { return c.deleteNode(n) })
}

func (q *reclaimQueue) first() (ino Ino, found bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.queue) == 0 {
		return 0, false
	}
	return q.queue[0], true
}

func (q *reclaimQueue) dropFirst() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queue = q.queue[1:]
	q.finished.Add(1)
}
