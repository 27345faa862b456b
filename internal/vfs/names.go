package vfs

import (
	"context"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/txn"
)

// nameChange is a change to directories. It holds the name locks, so what it has read stays true, and it reads
// everything that it needs before it changes anything.
type nameChange struct {
	change
	pinned []*node
	room   [4]*node // for pinned, which then needs no allocations of its own
}

// updateNames runs a change with one directory locked, or with wholeTree all of them.
func (fs *FS) updateNames(ctx context.Context, dir Ino, claim int64, apply func(*nameChange) error) error {
	return fs.txn.Update(ctx, claim, func(e *txn.Epoch) error {
		unlock := fs.names.lockToChange(dir)
		c := nameChange{change: fs.begin(e)}
		c.pinned = c.room[:0]
		err := c.end(ctx, claim, apply(&c))
		for _, n := range c.pinned {
			fs.nodes.unpin(n)
		}
		unlock()
		return err
	})
}

// pin returns a node that stays pinned until the change ends.
func (c *nameChange) pin(ino Ino) (*node, error) {
	n, err := c.pinToChange(ino)
	if err == nil {
		c.pinned = append(c.pinned, n)
	}
	return n, err
}

// pinDirectory is like pin, for a directory that can take new entries.
func (c *nameChange) pinDirectory(ino Ino) (*node, error) {
	dir, err := c.pin(ino)
	if err != nil {
		return nil, err
	}
	switch inode := dir.current(); {
	case FileType(inode.Mode) != syscall.S_IFDIR:
		return nil, errno.NotDirectory
	case inode.Links == 0:
		return nil, errno.NoEntry
	}
	return dir, nil
}

// dentry is a name in a directory, and the node that has it.
type dentry struct {
	dir   *node
	entry index.Entry
	node  *node // nil if the name is free
	// label is the quota label that the directory gives its entries.
	label index.Ino
}

func (d dentry) isDirectory() bool { return d.entry.Type == syscall.S_IFDIR }

func (c *nameChange) find(dir Ino, name string) (d dentry, err error) {
	if err := CheckName(name); err != nil {
		return d, err
	}
	d.dir, err = c.pinDirectory(dir)
	if err != nil {
		return d, err
	}
	if dir == Root && name == SnapshotsName {
		return d, errno.ReadOnly
	}
	d.label, err = c.labelIn(d.dir)
	if err != nil {
		return d, err
	}
	entry, found, err := c.txn.Index.Lookup(dir.InIndex(), name)
	if found {
		d.node, err = c.pin(Ino(entry.Ino))
	}
	d.entry = entry
	d.entry.Name = name
	return d, err
}

// setEntry makes a name point to a node, in place of any that it pointed to. The caller updates the nodes' link counts.
func (c *nameChange) setEntry(d dentry, n *node) {
	c.lock(n)
	entry := index.Entry{Name: d.entry.Name, Offset: d.entry.Offset, Ino: n.ino.InIndex(), Type: FileType(n.inode.Mode)}
	c.editInode(d.dir, func(dir *index.Inode) {
		dir.Mtime = dir.Ctime
		if d.node == nil {
			dir.Size++
			dir.LastOffset = max(dir.LastOffset+1, FirstOffset)
			entry.Offset = dir.LastOffset
		}
		// Each subdirectory's ".." counts as a link.
		if d.isDirectory() {
			dir.Links--
		}
		if entry.Type == syscall.S_IFDIR {
			dir.Links++
		}
	})
	c.epoch.SetEntry(c.record, d.dir.ino.InIndex(), entry)
	c.editInode(n, func(inode *index.Inode) {
		if c.txn.State().Features.Has(features.ChangeLists) {
			inode.ParentOffset = entry.Offset
		}
		if c.needsLabel(inode, d.label) {
			inode.Quota = d.label
		}
		parent := d.dir.ino.InIndex()
		moved := inode.Parent != parent
		if moved {
			inode.Parent = parent
			c.policyVersion.Add(1)
		}
		// A directory that is only renamed keeps its policy, and so do its files.
		if inode.Size > 0 && (moved || entry.Type == syscall.S_IFREG) {
			c.markPending(n)
		}
	})
}

// deleteEntry removes a name. The caller updates the link count of the node that had it.
func (c *nameChange) deleteEntry(d dentry) {
	c.editInode(d.dir, func(dir *index.Inode) {
		dir.Mtime = dir.Ctime
		dir.Size--
		if d.isDirectory() {
			dir.Links--
		}
	})
	c.epoch.DeleteEntry(c.record, d.dir.ino.InIndex(), d.entry)
}

// dropLink lowers the link count of the node that had a name, and reclaims the node if nothing else keeps it.
func (c *nameChange) dropLink(d dentry) {
	n := d.node
	c.lock(n)
	c.markChanged(n)
	n.inode.Links--
	if d.isDirectory() {
		n.inode.Links = 0
	}
	switch {
	case n.inode.Links > 0:
	case c.nodes.markOrphan(n.ino):
		c.reportReclaim(c.reclaimOrQueue(n))
	default:
		c.noteDeparture(n)
	}
}

// checkRemovable returns a refusal unless the name can be removed by a call that does, or does not, expect a directory.
func (d dentry) checkRemovable(directory bool) error {
	if d.node == nil {
		return errno.NoEntry
	}
	if err := d.checkFlags(); err != nil {
		return err
	}
	switch {
	case d.isDirectory() && !directory:
		return errno.IsDirectory
	case !d.isDirectory() && directory:
		return errno.NotDirectory
	case directory && d.node.current().Size > 0:
		return errno.NotEmpty
	}
	return nil
}

// Remove removes the name of a file, or of an empty directory. It works on a full disk.
func (fs *FS) Remove(ctx context.Context, dir Ino, name string, directory bool) error {
	scope := dir
	if directory {
		scope = wholeTree
	}
	return fs.updateNames(ctx, scope, 0, func(c *nameChange) error {
		d, err := c.find(dir, name)
		if err != nil {
			return err
		}
		if err := d.checkRemovable(directory); err != nil {
			return err
		}
		c.deleteEntry(d)
		c.dropLink(d)
		c.completes(d.node.ino)
		return nil
	})
}

// Link gives a file another name.
func (fs *FS) Link(ctx context.Context, ino, dir Ino, name string) (attr Attr, err error) {
	err = fs.updateNames(ctx, wholeTree, txn.MetadataClaim, func(c *nameChange) error {
		d, err := c.find(dir, name)
		if err != nil {
			return err
		}
		n, err := c.pin(ino)
		if err != nil {
			return err
		}
		switch inode := n.current(); {
		case d.node != nil:
			return errno.Exists
		case FileType(inode.Mode) == syscall.S_IFDIR, inode.Flags != 0:
			return errno.NotPermitted
		case inode.Links >= MaxLinks:
			return errno.TooManyLinks
		}
		if err := d.checkFlags(); err != nil {
			return err
		}
		if err := c.checkLinkWithinQuota(n, d); err != nil {
			return err
		}
		c.setEntry(d, n)
		c.editInode(n, func(inode *index.Inode) { inode.Links++ })
		fs.nodes.unmarkOrphan(ino)
		fs.nodes.addLookup(ino)
		c.completes(ino)
		attr = n.lockedAttr()
		return nil
	})
	return attr, err
}
