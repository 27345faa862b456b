package vfs

import (
	"context"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/txn"
)

// An inode can be immutable or append-only, as with chattr on ext4. These flags bind every caller, including root:
//
//   - Nothing about an immutable inode changes, except its access time.
//   - An append-only file only grows, and an append-only directory only gains entries. Its times may be set to now, and it
//     may lose its privileges.
//   - Neither kind of inode gains or loses a name.
//
// Each change checks the flags under the lock that it holds while it applies, and SetFlags takes both kinds of lock. So no
// change that the flags forbid happens after SetFlags has returned. Jobs that change only how data is stored do not check.

// SetFlags replaces the flags of a regular file or a directory. The caller checks who may do that. Clearing flags works on
// a full disk, since the file cannot be deleted otherwise.
func (fs *FS) SetFlags(ctx context.Context, ino Ino, flags index.InodeFlags) error {
	if flags&^(index.Immutable|index.AppendOnly) != 0 {
		return errno.NotSupported
	}
	claim := int64(0)
	if flags != 0 {
		claim = txn.MetadataClaim
	}
	return fs.updateNames(ctx, wholeTree, claim, func(c *nameChange) error {
		n, err := c.pin(ino)
		if err != nil {
			return err
		}
		switch inode := n.current(); {
		case FileType(inode.Mode) != syscall.S_IFREG && FileType(inode.Mode) != syscall.S_IFDIR:
			return errno.Invalid
		case flags != 0 && !fs.txn.Features().Has(features.FileFlags):
			return errno.NotSupported
		case inode.Flags&flags&index.Immutable != 0 && flags != inode.Flags:
			// The other flag of an immutable inode is part of what cannot change.
			return errno.NotPermitted
		}
		c.editInode(n, func(inode *index.Inode) { inode.Flags = flags })
		c.completes(ino)
		return nil
	})
}

// checkUnflagged is for the changes that both flags forbid.
func checkUnflagged(flags index.InodeFlags) error {
	if flags != 0 {
		return errno.NotPermitted
	}
	return nil
}

// checkMutable is for the changes that an append-only inode allows.
func checkMutable(flags index.InodeFlags) error { return checkUnflagged(flags & index.Immutable) }

// checkWrite is for a write that starts at an offset. An append-only file takes none beyond its end either, since one at
// the largest offset would stop all further appends.
func checkWrite(inode *index.Inode, offset int64) error {
	if offset != inode.Size {
		return checkUnflagged(inode.Flags)
	}
	return checkMutable(inode.Flags)
}

// checkAttrChange is for SetAttr.
func checkAttrChange(flags index.InodeFlags, wanted AttrChange) error {
	setsTimes := (wanted.Atime != nil || wanted.Mtime != nil) && !wanted.Touch
	if setsTimes || wanted.Mode != nil || wanted.UID != nil || wanted.GID != nil || wanted.Size != nil {
		return checkUnflagged(flags)
	}
	return checkMutable(flags)
}

// checkFlags is for a change that removes or replaces a name, or that adds it if it is free.
func (d dentry) checkFlags() error {
	if d.node == nil {
		return checkMutable(d.dir.flags())
	}
	return checkUnflagged(d.dir.flags() | d.node.flags())
}

// flags returns the inode's flags. The node must not be locked.
func (n *node) flags() index.InodeFlags {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.inode.Flags
}
