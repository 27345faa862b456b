package vfs

import (
	"context"
	"errors"
	"syscall"

	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// RenameOptions are the flags of renameat2.
type RenameOptions struct {
	NoReplace, Exchange bool
	// Whiteout, if set, has the owner of a whiteout device that takes the old name.
	Whiteout *NewFile
}

// rename is one call of Rename.
type rename struct {
	RenameOptions
	fromDir, toDir   Ino
	fromName, toName string
	// diskIsFull allows the rename only if it deletes a file.
	diskIsFull bool
	// ancestors has both directories, each with itself and all directories above it. It is nil until it is needed.
	ancestors map[Ino]map[Ino]bool
}

// Rename moves a name atomically. A rename that replaces a file deletes that file, and so works on a full disk.
func (fs *FS) Rename(ctx context.Context, fromDir Ino, fromName string, toDir Ino, toName string, options RenameOptions) error {
	if options.Exchange && (options.NoReplace || options.Whiteout != nil) {
		return errno.Invalid
	}
	r := &rename{RenameOptions: options, fromDir: fromDir, fromName: fromName, toDir: toDir, toName: toName}
	err := fs.tryRename(ctx, r)
	if !errors.Is(err, txn.ErrRetry) {
		return err
	}

	// A directory is moving to another parent, which must not lie inside it. A deep tree takes long to climb, so that
	// happens before the change, and the lock keeps other directories from moving meanwhile.
	if err := fs.moving.Lock(ctx); err != nil {
		return err
	}
	defer fs.moving.Unlock()
	r.ancestors = map[Ino]map[Ino]bool{}
	for _, dir := range [...]Ino{fromDir, toDir} {
		r.ancestors[dir], err = fs.ancestorsOf(dir)
		if err != nil {
			return err
		}
	}
	return fs.tryRename(ctx, r)
}

func (fs *FS) tryRename(ctx context.Context, r *rename) error {
	r.diskIsFull = false
	err := fs.updateNames(ctx, wholeTree, txn.MetadataClaim, r.apply)
	if errors.Is(err, errno.NoSpace) {
		r.diskIsFull = true
		err = fs.updateNames(ctx, wholeTree, 0, r.apply)
	}
	return err
}

func (fs *FS) ancestorsOf(dir Ino) (map[Ino]bool, error) {
	ancestors := map[Ino]bool{}
	// The root is its own parent.
	for !ancestors[dir] {
		ancestors[dir] = true
		attr, err := fs.Attr(dir)
		if errors.Is(err, errno.Stale) {
			// It has just been removed, and so has every directory below it.
			return nil, errno.NoEntry
		}
		if err != nil {
			return nil, err
		}
		dir = attr.Parent
	}
	return ancestors, nil
}

func (r *rename) apply(c *nameChange) error {
	from, err := c.find(r.fromDir, r.fromName)
	if err != nil {
		return err
	}
	to, err := c.find(r.toDir, r.toName)
	if err != nil {
		return err
	}
	if err := r.check(from, to); err != nil || from.node == to.node {
		return err
	}
	if from.label != to.label {
		return errno.CrossDevice
	}
	replaces := to.node != nil && !r.Exchange
	if r.diskIsFull && (!replaces || r.Whiteout != nil) {
		return errno.NoSpace
	}

	switch {
	case r.Whiteout != nil:
		whiteout, err := c.addInode(from.dir, from.label, NewFile{Mode: syscall.S_IFCHR, UID: r.Whiteout.UID, GID: r.Whiteout.GID}, 1)
		if err != nil {
			return err
		}
		c.setEntry(from, whiteout)
	case r.Exchange:
		c.setEntry(from, to.node)
		c.noteMoved(to.node, from)
	default:
		c.deleteEntry(from)
	}
	c.setEntry(to, from.node)
	c.noteMoved(from.node, to)
	if replaces {
		c.dropLink(to)
	}
	c.completes(from.node.ino)
	return nil
}

func (r *rename) check(from, to dentry) error {
	switch {
	case from.node == nil, to.node == nil && r.Exchange:
		return errno.NoEntry
	case to.node != nil && r.NoReplace:
		return errno.Exists
	case from.node == to.node:
		return nil
	}
	if err := r.checkNotIntoItself(from, to.dir); err != nil {
		return err
	}
	if err := from.checkFlags(); err != nil {
		return err
	}
	if err := to.checkFlags(); err != nil {
		return err
	}
	switch {
	case r.Exchange:
		return r.checkNotIntoItself(to, from.dir)
	case to.node != nil:
		return to.checkRemovable(from.isDirectory())
	case from.isDirectory() && to.dir.current().Links >= MaxLinks:
		return errno.TooManyLinks
	}
	return nil
}

// checkNotIntoItself returns txn.ErrRetry if it needs the ancestors, and they have not been found yet.
func (r *rename) checkNotIntoItself(moved dentry, into *node) error {
	switch {
	case !moved.isDirectory() || moved.dir == into:
		return nil
	case r.ancestors == nil:
		return txn.ErrRetry
	case r.ancestors[into.ino][moved.node.ino]:
		return errno.Invalid
	}
	return nil
}
