package volume

import (
	"syscall"

	"github.com/gpufs/gpufs/index"
)

// NewFile describes a file of any type that is to be made.
type NewFile struct {
	Mode uint32
	// Umask is left unused in a directory with a default ACL.
	Umask    uint32
	UID, GID uint32
	Device   uint32
	Target   string // of a symbolic link
}

// Create makes a file under a name that is free.
func (v *Volume) Create(dir Ino, name string, file NewFile) (attr Attr, err error) {
	if len(file.Target) > maxTargetLength {
		return Attr{}, errNameTooLong
	}
	err = v.changeNames(dir, metadataClaim+3*int64(len(file.Target)+len(name)), func(m *naming) error {
		s, err := m.slot(dir, name)
		switch {
		case err != nil:
			return err
		case s.node != nil:
			return errExists
		case fileType(file.Mode) == syscall.S_IFDIR && s.dir.current().Links >= MaxLinks:
			return errTooManyLinks
		}
		n, err := m.make(s.dir, file, 1)
		if err != nil {
			return err
		}
		m.fill(s, n)
		v.nodes.reference(n.ino)
		attr = n.attr()
		return nil
	})
	return attr, err
}

// CreateUnnamed makes a regular file that has no name until Link gives it one.
func (v *Volume) CreateUnnamed(dir Ino, file NewFile) (attr Attr, err error) {
	err = v.changeNames(dir, metadataClaim, func(m *naming) error {
		parent, err := m.directory(dir)
		if err != nil {
			return err
		}
		n, err := m.make(parent, file, 0)
		if err != nil {
			return err
		}
		v.nodes.reference(n.ino)
		v.nodes.setOrphan(n.ino, true)
		attr = n.attr()
		return nil
	})
	return attr, err
}

// make adds an inode, with what it inherits from its directory.
func (m *naming) make(dir *node, file NewFile, links uint32) (*node, error) {
	v, parent, kind := m.volume, dir.current(), fileType(file.Mode)
	inherited, err := dir.acl(&parent, defaultACL)
	if err != nil {
		return nil, err
	}
	ino := Ino(v.lastIno.Add(1))
	if ino.InSnapshot() {
		return nil, errNoSpace
	}
	inode := newInode(kind|file.Mode&permissionBits, file.UID, file.GID)
	inode.Links, inode.Device, inode.Target, inode.Size = links, file.Device, file.Target, int64(len(file.Target))
	if inode.Parent = dir.ino.stored(); kind == syscall.S_IFDIR {
		inode.Links++
		inode.Mode |= parent.Mode & syscall.S_ISGID
	}
	if parent.Mode&syscall.S_ISGID != 0 {
		inode.GID = parent.GID
	}

	switch {
	case kind == syscall.S_IFLNK:
	case inherited == nil:
		inode.Mode &^= file.Umask & 0o777
	default:
		if kind == syscall.S_IFDIR {
			m.addXattr(ino, &inode, defaultACL, inherited.encode())
		}
		inode.Mode &= inherited.mode() | ^uint32(0o777)
		if inherited.setMode(inode.Mode); !inherited.isMinimal() {
			m.addXattr(ino, &inode, accessACL, inherited.encode())
		}
	}
	n := v.nodes.add(ino, v.present, inode)
	m.pinned = append(m.pinned, n)
	m.update(n, func(*index.Inode) {})
	return n, nil
}
