package vfs

import (
	"context"
	"slices"
	"strings"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/txn"
)

// xattr returns an extended attribute of the node, given its current inode. Most files have none, and need no lookup.
func (n *node) xattr(inode *index.Inode, name string) (value []byte, found bool, err error) {
	if inode.XattrListBytes == 0 {
		return nil, false, nil
	}
	value, found, err = n.records.Xattr(n.ino.InIndex(), name)
	return value, found, n.records.staleIfDeleted(err)
}

// Xattr returns an extended attribute.
func (fs *FS) Xattr(ino Ino, name string) ([]byte, error) {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return nil, err
	}
	defer fs.nodes.unpin(n)
	value, found, err := n.xattr(new(n.current()), name)
	if err == nil && (!found || ino.hidesXattr(name)) {
		return nil, errno.NoAttribute
	}
	return value, err
}

// XattrNames lists an inode's extended attributes.
func (fs *FS) XattrNames(ino Ino) ([]string, error) {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return nil, err
	}
	defer fs.nodes.unpin(n)
	if n.current().XattrListBytes == 0 {
		return nil, nil
	}
	names, err := n.records.XattrNames(ino.InIndex())
	names = slices.DeleteFunc(names, ino.hidesXattr)
	return names, n.records.staleIfDeleted(err)
}

// XattrOptions are the conditions of SetXattr. volume.XattrOptions documents the fields.
type XattrOptions struct {
	MustBeNew, MustExist bool
	DropSetGID           bool
}

// SetXattr sets an extended attribute. An access ACL also sets the permission bits.
func (fs *FS) SetXattr(ctx context.Context, ino Ino, name string, value []byte, options XattrOptions) error {
	switch {
	case name == "" || len(name) > MaxNameLength:
		return errno.Range
	case len(value) > MaxXattrBytes:
		return errno.ValueTooBig
	}
	value, err := normalizePolicyValue(name, value)
	if err != nil {
		return err
	}
	if err := fs.prepareSwitch(ctx, ino, name, value); err != nil {
		return err
	}
	var list acl
	if isACL(name) {
		var ok bool
		if list, ok = decodeACL(value); !ok {
			return errno.Invalid
		}
	}
	return fs.updateXattr(ctx, ino, name, txn.MetadataClaim+3*int64(len(value)), func(c change, n *node, exists bool) error {
		switch {
		case exists && options.MustBeNew:
			return errno.Exists
		case !exists && options.MustExist:
			return errno.NoAttribute
		case !exists && n.inode.XattrListBytes+XattrListBytes(name) > MaxXattrBytes:
			return errno.NoSpace
		}
		c.markChanged(n)
		if exists {
			c.deleteXattr(ino, &n.inode, name)
		}
		if name == accessACL {
			n.inode.Mode = n.inode.Mode&^0o777 | list.mode()
			if options.DropSetGID {
				n.inode.Mode &^= syscall.S_ISGID
			}
			if list.isMinimal() {
				return nil
			}
		}
		c.addXattr(ino, &n.inode, name, value)
		return nil
	})
}

// RemoveXattr removes an extended attribute. Removing an ACL that does not exist is not an error.
func (fs *FS) RemoveXattr(ctx context.Context, ino Ino, name string) error {
	return fs.updateXattr(ctx, ino, name, 0, func(c change, n *node, exists bool) error {
		if exists {
			c.markChanged(n)
			c.deleteXattr(ino, &n.inode, name)
		} else if !isACL(name) {
			return errno.NoAttribute
		}
		return nil
	})
}

// updateXattr runs a change to one extended attribute, and tells it whether the attribute exists.
func (fs *FS) updateXattr(ctx context.Context, ino Ino, name string, claim int64, apply func(c change, n *node, exists bool) error) error {
	if name == pendingXattr {
		return errno.NotPermitted
	}
	if strings.HasPrefix(name, policy.XattrPrefix) {
		defer fs.policyVersion.Add(1)
	}
	return fs.updateInode(ctx, ino, claim, func(c change, n *node) error {
		if err := checkUnflagged(n.inode.Flags); err != nil {
			return err
		}
		_, exists, err := n.xattr(&n.inode, name)
		if err != nil {
			return err
		}
		c.completes(ino)
		if err := apply(c, n, exists); err != nil || !isSwitchXattr(name) {
			return err
		}
		// The job must not find the old policy in a cache.
		fs.policyVersion.Add(1)
		c.markPending(n)
		return nil
	})
}

// XattrListBytes returns what a name takes in the list that listxattr(2) returns.
func XattrListBytes(name string) int64 { return int64(len(name) + 1) }

func (c change) addXattr(ino Ino, inode *index.Inode, name string, value []byte) {
	c.epoch.SetXattr(c.record, ino.InIndex(), name, value)
	inode.XattrListBytes += XattrListBytes(name)
}

func (c change) deleteXattr(ino Ino, inode *index.Inode, name string) {
	c.epoch.DeleteXattr(c.record, ino.InIndex(), name)
	inode.XattrListBytes -= XattrListBytes(name)
}
