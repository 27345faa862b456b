package vfs

import (
	"context"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// Attr is an inode as callers see it. Its StoredBytes includes an estimate for uncommitted changes.
type Attr struct {
	index.Inode
	Ino Ino
	// Parent is the directory in which the inode last got a name.
	Parent Ino
	// Committed is false while a commit may still change DataBytes or StoredBytes.
	Committed bool
}

func (n *node) attr() Attr {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.lockedAttr()
}

func (n *node) lockedAttr() Attr {
	a := Attr{Inode: n.inode, Ino: n.ino, Parent: n.parent(&n.inode), Committed: n.dirty == nil && n.frozen == nil}
	a.StoredBytes = n.storedBytes()
	return a
}

// Attr returns an inode's attributes.
func (fs *FS) Attr(ino Ino) (Attr, error) {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return Attr{}, err
	}
	defer fs.nodes.unpin(n)
	return n.attr(), nil
}

// AttrChange has the attributes to set; the others are nil. volume.AttrChange documents the fields.
type AttrChange struct {
	Mode, UID, GID               *uint32
	Size                         *int64
	Atime, Mtime                 *time.Time
	DropSetID                    bool
	DropSetGID, DropCapabilities bool
	Touch                        bool
}

const permissionBits = 0o7777

// SetAttr changes all of the given attributes or none. Shrinking a file works on a full disk. A large file
// shrinks in steps, and keeps those that it has taken if the volume fails or the context ends.
func (fs *FS) SetAttr(ctx context.Context, ino Ino, wanted AttrChange) (Attr, error) {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return Attr{}, err
	}
	defer fs.nodes.unpin(n)
	if wanted.Size != nil {
		err = fs.truncate(ctx, n, wanted)
	} else {
		err = fs.retryAfterReclaim(ctx, func() error {
			return fs.updateNode(ctx, n, txn.MetadataClaim, func(c change) error {
				c.completes(ino)
				return c.setAttr(n, wanted, nil)
			})
		})
	}
	if err != nil {
		return Attr{}, err
	}
	return n.attr(), nil
}

// truncate is SetAttr for a change that includes the size.
func (fs *FS) truncate(ctx context.Context, n *node, wanted AttrChange) error {
	before, size := n.current(), *wanted.Size
	switch {
	case FileType(before.Mode) == syscall.S_IFDIR:
		return errno.IsDirectory
	case FileType(before.Mode) != syscall.S_IFREG || size < 0:
		return errno.Invalid
	case n.ino.InSnapshot():
		return errno.ReadOnly
	}
	step := func(c change, from int64) error {
		if from >= n.inode.Size {
			return nil
		}
		// The file must lose its privileges with its first byte.
		shrink := AttrChange{Size: &from, DropSetID: wanted.DropSetID, DropSetGID: wanted.DropSetGID, DropCapabilities: wanted.DropCapabilities}
		return c.setAttr(n, shrink, nil)
	}
	return fs.updateToErase(ctx, n, size, MaxFileSize, size < before.Size, step, func(c change, p *partialBlocks) error {
		return c.setAttr(n, wanted, p)
	})
}

// setAttr changes a locked node. p may be nil unless the new size lies inside a block.
func (c change) setAttr(n *node, wanted AttrChange, p *partialBlocks) error {
	if err := checkAttrChange(n.inode.Flags, wanted); err != nil {
		return err
	}
	return c.applyAttr(n, wanted, p)
}

// applyAttr is setAttr for a caller that has checked the inode's flags.
func (c change) applyAttr(n *node, wanted AttrChange, p *partialBlocks) (err error) {
	inode := &n.inode
	var access acl
	if wanted.Mode != nil {
		if access, err = n.acl(inode, accessACL); err != nil {
			return err
		}
	}
	dropCapabilities := false
	if wanted.DropCapabilities {
		if dropCapabilities, err = n.hasCapabilities(inode); err != nil {
			return err
		}
	}
	if err := c.admitOwner(n, wanted.UID, wanted.GID); err != nil {
		return err
	}
	if wanted.Size != nil {
		if err := c.erase(n, *wanted.Size, MaxFileSize, p); err != nil {
			return err
		}
		inode.Size = *wanted.Size
		c.markModified(n)
	} else {
		c.markChanged(n)
	}

	if wanted.DropSetID {
		inode.Mode = withoutSetID(inode.Mode)
	}
	if wanted.DropSetGID {
		inode.Mode &^= syscall.S_ISGID
	}
	if dropCapabilities {
		c.deleteXattr(n.ino, inode, capabilityXattr)
	}
	if wanted.Mode != nil {
		inode.Mode = FileType(inode.Mode) | *wanted.Mode&permissionBits
	}
	if access != nil {
		access.setMode(inode.Mode)
		c.epoch.SetXattr(c.record, n.ino.InIndex(), accessACL, access.encode())
	}
	if wanted.UID != nil && *wanted.UID != inode.UID && FileType(inode.Mode) == syscall.S_IFREG {
		// The file can now share blocks with those of its new owner.
		c.markPending(n)
	}
	assign(&inode.UID, wanted.UID)
	assign(&inode.GID, wanted.GID)
	assign(&inode.Atime, wanted.Atime)
	assign(&inode.Mtime, wanted.Mtime)
	return nil
}

// assign copies a value, unless it is nil.
func assign[T uint32 | time.Time](to, from *T) {
	if from != nil {
		*to = *from
	}
}
