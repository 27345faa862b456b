package vfs

import (
	"context"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// NewFile describes a file of any type that is to be created. volume.NewFile documents the fields.
type NewFile struct {
	Mode     uint32
	Umask    uint32
	UID, GID uint32
	Device   uint32
	Target   string
}

// Create creates a file under a name that is free.
func (fs *FS) Create(ctx context.Context, dir Ino, name string, file NewFile) (attr Attr, err error) {
	if len(file.Target) > maxTargetLength {
		return Attr{}, errno.NameTooLong
	}
	err = fs.updateToCreate(ctx, dir, txn.MetadataClaim+3*int64(len(file.Target)+len(name)), func(c *nameChange) error {
		d, err := c.find(dir, name)
		switch {
		case err != nil:
			return err
		case d.node != nil:
			return errno.Exists
		case FileType(file.Mode) == syscall.S_IFDIR && d.dir.current().Links >= MaxLinks:
			return errno.TooManyLinks
		}
		n, err := c.addInode(d.dir, d.label, file, 1)
		if err != nil {
			return err
		}
		c.setEntry(d, n)
		fs.nodes.addLookup(n.ino)
		c.completes(n.ino)
		attr = n.lockedAttr()
		return nil
	})
	return attr, err
}

// CreateUnnamed creates a regular file that has no name until Link gives it one.
func (fs *FS) CreateUnnamed(ctx context.Context, dir Ino, file NewFile) (attr Attr, err error) {
	err = fs.updateToCreate(ctx, dir, txn.MetadataClaim, func(c *nameChange) error {
		parent, err := c.pinDirectory(dir)
		if err != nil {
			return err
		}
		label, err := c.labelIn(parent)
		if err != nil {
			return err
		}
		n, err := c.addInode(parent, label, file, 0)
		if err != nil {
			return err
		}
		fs.nodes.addLookup(n.ino)
		fs.nodes.markOrphan(n.ino)
		c.completes(n.ino)
		attr = n.lockedAttr()
		return nil
	})
	return attr, err
}

// updateToCreate is updateNames for a change that adds an inode, which a quota may refuse.
func (fs *FS) updateToCreate(ctx context.Context, dir Ino, claim int64, apply func(*nameChange) error) error {
	return fs.retryAfterReclaim(ctx, func() error { return fs.updateNames(ctx, dir, claim, apply) })
}

// addInode adds an inode, with the group and the ACLs that it inherits from its directory.
func (c *nameChange) addInode(dir *node, label index.Ino, file NewFile, links uint32) (*node, error) {
	parent, kind := dir.current(), FileType(file.Mode)
	if err := checkMutable(parent.Flags); err != nil {
		return nil, err
	}
	inherited, err := dir.acl(&parent, defaultACL)
	if err != nil {
		return nil, err
	}
	inode := newInode(kind|file.Mode&permissionBits, file.UID, file.GID)
	inode.Links, inode.Device, inode.Parent = links, file.Device, dir.ino.InIndex()
	inode.Target, inode.Size = file.Target, int64(len(file.Target))
	if kind == syscall.S_IFDIR {
		inode.Links++
		inode.Mode |= parent.Mode & syscall.S_ISGID
	}
	if parent.Mode&syscall.S_ISGID != 0 {
		inode.GID = parent.GID
	}
	inode.Quota = label
	charged, err := c.admitInode(ownerOf(&inode))
	if err != nil {
		return nil, err
	}
	ino := Ino(c.lastIno.Add(1))
	if ino >= unprivilegedBit {
		// All numbers are used up.
		charged.accounts.Add(charged.amount.Negated())
		return nil, errno.NoSpace
	}
	c.txn.Redo.NoteInode(uint64(ino))
	switch {
	case kind == syscall.S_IFLNK:
	case inherited == nil:
		inode.Mode &^= file.Umask & 0o777
	default:
		c.inheritACL(ino, &inode, inherited)
	}
	n := c.nodes.add(ino, c.top, inode)
	n.charge = charged
	c.pinned = append(c.pinned, n)
	c.editInode(n, func(*index.Inode) {})
	return n, nil
}

// inheritACL applies a directory's default ACL to a new inode, in place of the umask.
func (c change) inheritACL(ino Ino, inode *index.Inode, inherited acl) {
	if FileType(inode.Mode) == syscall.S_IFDIR {
		c.addXattr(ino, inode, defaultACL, inherited.encode())
	}
	inode.Mode &= inherited.mode() | ^uint32(0o777)
	inherited.setMode(inode.Mode)
	if !inherited.isMinimal() {
		c.addXattr(ino, inode, accessACL, inherited.encode())
	}
}
