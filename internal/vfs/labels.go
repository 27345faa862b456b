package vfs

import (
	"context"
	"errors"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/txn"
)

// An inode's label, Inode.Quota, is the innermost directory above it that has a quota. A new inode gets it from its directory, and
// a rename or a link between two quotas fails with EXDEV, so labels stay right by themselves.
//
// They become wrong when a directory gains or loses its quota, and after a restore. A labelling then walks the tree below it in
// small steps, while programs go on. Meanwhile, a change to names does not trust labels: it climbs to the nearest quota, and labels
// what it creates or moves. Only one labelling runs at a time. After a crash it starts again from its top.

// labelling is such a walk. The lock of the whole tree guards its fields.
type labelling struct {
	top Ino
	// todo has the directories whose entries are still to be labelled. Their own labels are right.
	todo []directoryToLabel
	// entered has the directories that have ever been in todo.
	entered map[Ino]bool
}

// directoryToLabel has the offsets of the entries that are left. Later entries get their labels when they are made.
type directoryToLabel struct {
	ino        Ino
	next, last uint64
}

const (
	// labelsPerStep bounds the time for which a step keeps all other changes to names waiting.
	labelsPerStep = 64
	// labelClaim is the disk space for writing an inode again, and for keeping the old one in a snapshot.
	labelClaim = txn.MetadataClaim / 4
)

func directoryKey(dir Ino) quota.Key { return quota.Key{Kind: quota.Directory, ID: uint64(dir)} }

func (fs *FS) hasQuota(dir Ino) bool { return fs.quotas.ledger.HasLimit(directoryKey(dir)) }

// inheritedLabel returns the label for the entries of an unlocked directory whose own label is right.
func (fs *FS) inheritedLabel(dir *node) index.Ino {
	if fs.hasQuota(dir.ino) {
		return dir.ino.InIndex()
	}
	dir.mu.RLock()
	defer dir.mu.RUnlock()
	return dir.inode.Quota
}

// labelIn returns the label for a directory's entries. The change must not have locked any node yet.
func (c *nameChange) labelIn(dir *node) (index.Ino, error) {
	if c.quotas.labelling.Load() == nil {
		return c.inheritedLabel(dir), nil
	}
	return c.climbToQuota(dir.ino)
}

// climbToQuota returns the nearest directory with a quota, from one on upwards, or zero. The caller holds a name lock, so no
// directory moves meanwhile.
func (fs *FS) climbToQuota(dir Ino) (index.Ino, error) {
	// Only a damaged tree has a cycle, and no path is longer than there are inodes.
	for range fs.lastIno.Load() {
		if fs.hasQuota(dir) {
			return dir.InIndex(), nil
		}
		if dir == Root {
			break
		}
		attr, err := fs.Attr(dir)
		if err != nil {
			return 0, err
		}
		dir = attr.Parent
	}
	return 0, nil
}

// labelByParent returns the label that an inode would get in the directory where it last got a name. If that is gone, it returns
// the fallback.
func (fs *FS) labelByParent(inode *index.Inode, fallback index.Ino) (index.Ino, error) {
	label, err := fs.climbToQuota(Ino(inode.Parent))
	if errors.Is(err, errno.Stale) {
		return fallback, nil
	}
	return label, err
}

// checkLinkWithinQuota refuses to give a file a name in another directory quota than its own.
func (c *nameChange) checkLinkWithinQuota(n *node, to dentry) (err error) {
	inode := n.current()
	label := inode.Quota
	// No labelling reaches a file without a name.
	if c.quotas.labelling.Load() != nil || inode.Links == 0 {
		label, err = c.labelByParent(&inode, label)
	}
	if err == nil && label != to.label {
		return errno.CrossDevice
	}
	return err
}

// needsLabel reports whether an inode that has a name where entries get the label must take it. A file may have had names in two
// quotas since before they were set. It then counts towards one of them, and an inner one keeps it.
func (fs *FS) needsLabel(inode *index.Inode, label index.Ino) bool {
	if inode.Quota == label {
		return false
	}
	if inode.Links <= 1 || FileType(inode.Mode) == syscall.S_IFDIR {
		return true
	}
	staysInside := fs.hasQuota(Ino(inode.Quota)) && fs.quotas.ledger.IsWithin(uint64(inode.Quota), uint64(label))
	return fs.quotas.labelling.Load() != nil && !staysInside
}

// setLabel changes no time, and no limit refuses it.
func (c change) setLabel(n *node, label index.Ino) {
	c.lock(n)
	c.markDirty(n)
	n.inode.Quota = label
}

// noteMoved is for a rename that has put a locked node in a place which a labelling may have passed already.
func (c *nameChange) noteMoved(n *node, to dentry) {
	if l := c.quotas.labelling.Load(); l != nil && (l.top == Root || l.top == Ino(to.label)) {
		c.enter(l, n.ino, &n.inode)
	}
}

// enter adds an inode to a labelling, if it is a directory whose entries may need it. The labels in an inner quota stay as they are,
// except after a restore, whose labelling starts at the root.
func (fs *FS) enter(l *labelling, ino Ino, inode *index.Inode) {
	isInner := ino != l.top && l.top != Root && fs.hasQuota(ino)
	if FileType(inode.Mode) == syscall.S_IFDIR && !isInner && !l.entered[ino] {
		l.entered[ino] = true
		l.todo = append(l.todo, directoryToLabel{ino: ino, last: inode.LastOffset})
	}
}

func newLabelling(top Ino) *labelling { return &labelling{top: top, entered: map[Ino]bool{}} }

// finishLabelling completes the labelling, if there is one. The caller holds quotas.changing. After an error, the next call goes on.
func (fs *FS) finishLabelling(ctx context.Context) error {
	l := fs.quotas.labelling.Load()
	if l == nil {
		return nil
	}
	for done := false; !done; {
		if err := ctx.Err(); err != nil {
			return err
		}
		err := fs.updateNames(ctx, wholeTree, int64(fs.options.LabelStep)*labelClaim, func(c *nameChange) error {
			err := c.labelSome(l)
			done = len(l.todo) == 0
			return err
		})
		if err != nil {
			return err
		}
	}
	if err := fs.labelStrays(ctx, l.top); err != nil {
		return err
	}
	err := fs.txn.Commit(ctx, func(e *txn.Edit) error {
		e.SetLabelling(0)
		return nil
	})
	if err == nil {
		fs.quotas.labelling.Store(nil)
	}
	return err
}

// labelSome takes one step, in the directory that was entered last.
func (c *nameChange) labelSome(l *labelling) error {
	if !l.entered[l.top] {
		top, err := c.pin(l.top)
		if err != nil {
			return unlessStale(err)
		}
		c.enter(l, l.top, new(top.current()))
	}
	at := len(l.todo) - 1
	if at < 0 {
		return nil
	}
	work := l.todo[at]
	nodes, next, err := c.pinEntries(work)
	if err != nil {
		return err
	}
	if len(nodes) == 0 {
		l.todo = l.todo[:at]
		return nil
	}
	dir, err := c.pin(work.ino)
	if err != nil {
		return err
	}
	label := c.inheritedLabel(dir)
	l.todo[at].next = next
	for _, n := range nodes {
		c.lock(n)
		if c.needsLabel(&n.inode, label) {
			c.setLabel(n, label)
		}
		c.enter(l, n.ino, &n.inode)
	}
	return nil
}

// pinEntries returns the nodes of a step's entries, and the offset after them.
func (c *nameChange) pinEntries(dir directoryToLabel) (nodes []*node, next uint64, err error) {
	err = c.top.Entries(dir.ino.InIndex(), dir.next, func(entry index.Entry) error {
		if entry.Offset > dir.last || len(nodes) == c.options.LabelStep {
			return index.ErrStop
		}
		n, err := c.pin(Ino(entry.Ino))
		nodes, next = append(nodes, n), entry.Offset+1
		return err
	})
	return nodes, next, err
}

// labelStrays follows the walk below a directory that has lost its quota. Inodes that still have its label have no name there any
// more, so it takes a scan of all inodes to find them. That is rare.
func (fs *FS) labelStrays(ctx context.Context, top Ino) error {
	hasStrays := func() bool { return !fs.hasQuota(top) && fs.quotas.ledger.Status(directoryKey(top)).Used.Files > 0 }
	if !hasStrays() {
		return nil
	}
	if err := fs.txn.Sync(ctx); err != nil {
		return err
	}
	var outer index.Ino
	if around := fs.quotas.ledger.Around(uint64(top)); len(around) > 0 {
		outer = index.Ino(around[0].ID)
	}
	return fs.top.Inodes(func(ino index.Ino, stored index.Inode) error {
		if err := ctx.Err(); err != nil || Ino(stored.Quota) != top {
			return err
		}
		return unlessStale(fs.updateNames(ctx, wholeTree, labelClaim, func(c *nameChange) error {
			n, err := c.pin(Ino(ino))
			if err != nil {
				return err
			}
			label, err := c.labelByParent(new(n.current()), outer)
			if err == nil {
				c.setLabel(n, label)
			}
			return err
		}))
	})
}
