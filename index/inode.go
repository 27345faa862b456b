package index

import (
	"encoding/binary"
	"fmt"
	"time"
)

// Ino is an inode number. Numbers are never reused.
type Ino uint64

// Inode is a file's attributes.
type Inode struct {
	Mode, Links, UID, GID, Device uint32
	// Size is a directory's number of entries, and any other file's length.
	Size                       int64
	Atime, Mtime, Ctime, Birth time.Time

	// DataBytes and StoredBytes are the plain and the compressed size of the blocks in its block map.
	DataBytes, StoredBytes int64
	// XattrListBytes is the length of the list of its extended attributes' names.
	XattrListBytes int64

	Parent     Ino    // the directory in which it last got a name
	LastOffset uint64 // the highest offset that a directory has given to an entry
	Target     string // of a symbolic link

	// Flags must be zero unless the store has the feature file-flags.
	Flags InodeFlags
	// ParentOffset is the offset of the name that it last got, or zero. That name may be gone, so this is only a hint. It must
	// be zero unless the store has the feature change-lists.
	ParentOffset uint64
	// Quota is the innermost directory above the inode that has a quota, or zero. It needs the feature quotas.
	Quota Ino
}

// InodeFlags are the flags that chattr sets. They have the values of Linux's FS_IMMUTABLE_FL and FS_APPEND_FL.
type InodeFlags uint32

const (
	// Immutable forbids every change to the file, and to its names.
	Immutable InodeFlags = 0x10
	// AppendOnly allows only appends to a file, and only new entries in a directory.
	AppendOnly InodeFlags = 0x20

	knownInodeFlags = Immutable | AppendOnly
)

// tagInodeFlags is the tag of the optional field that holds Inode.Flags.
const tagInodeFlags = 1

// tagInodeParentOffset is that of Inode.ParentOffset.
const tagInodeParentOffset = 3

// times returns the times in their stored order. Each is stored as its difference from the previous one, which is often zero.
func (n *Inode) times() [4]*time.Time { return [4]*time.Time{&n.Birth, &n.Ctime, &n.Mtime, &n.Atime} }

func (n *Inode) encode(birth uint64) []byte {
	w := newValue(birth)
	for _, field := range [...]uint32{n.Mode, n.Links, n.UID, n.GID, n.Device} {
		w = w.uint(uint64(field))
	}
	var seconds, nanoseconds int64
	for _, t := range n.times() {
		w = w.int(t.Unix() - seconds).int(int64(t.Nanosecond()) - nanoseconds)
		seconds, nanoseconds = t.Unix(), int64(t.Nanosecond())
	}
	w = w.size(n.Size).size(n.DataBytes).size(n.StoredBytes).size(n.XattrListBytes).
		uint(uint64(n.Parent)).uint(n.LastOffset).text(n.Target)
	if n.Flags != 0 {
		w = w.tagged(tagInodeFlags, encoder{}.uint(uint64(n.Flags)))
	}
	if n.Quota != 0 {
		w = w.tagged(tagInodeQuota, encoder{}.uint(uint64(n.Quota)))
	}
	if n.ParentOffset != 0 {
		var field [binary.MaxVarintLen64]byte
		w = w.tagged(tagInodeParentOffset, encoder(field[:0]).uint(n.ParentOffset))
	}
	return w
}

func decodeInode(c change) (Inode, error) {
	d := decodeValue(c.value)
	n := Inode{Mode: d.uint32(), Links: d.uint32(), UID: d.uint32(), GID: d.uint32(), Device: d.uint32()}
	var seconds, nanoseconds int64
	for _, t := range n.times() {
		seconds, nanoseconds = seconds+d.int(), nanoseconds+d.int()
		d.require(nanoseconds >= 0 && nanoseconds < int64(time.Second))
		*t = time.Unix(seconds, nanoseconds)
	}
	n.Size, n.DataBytes, n.StoredBytes, n.XattrListBytes = d.size(), d.size(), d.size(), d.size()
	n.Parent, n.LastOffset, n.Target = Ino(d.uint()), d.uint(), d.text()
	d.tagged(func(tag uint64, field *decoder) bool {
		if tag == tagInodeQuota {
			n.Quota = Ino(field.uint())
			return true
		}
		if tag == tagInodeParentOffset {
			n.ParentOffset = field.uint()
			return true
		}
		if tag != tagInodeFlags {
			return false
		}
		flags := field.uint()
		n.Flags = InodeFlags(flags) & knownInodeFlags
		if unknown := flags &^ uint64(knownInodeFlags); unknown != 0 {
			field.noteUnknown(fmt.Sprintf("the inode flags %#x", unknown))
		}
		return true
	})
	return n, d.finish(c.key)
}

// Inode returns an inode, and whether it exists.
func (r Reader) Inode(ino Ino) (Inode, bool, error) {
	k := tableInodes.with(uint64(ino))
	value, err := r.get(k)
	if value == nil {
		return Inode{}, false, err
	}
	n, err := decodeInode(change{k, value})
	err = r.skipUnknown(err)
	return n, err == nil, err
}

// Inodes lists all inodes.
func (r Reader) Inodes(each func(Ino, Inode) error) error { return r.InodesFrom(0, each) }

// InodesFrom lists the inodes from a number on.
func (r Reader) InodesFrom(first Ino, each func(Ino, Inode) error) error {
	return r.scanNumbered(tableInodes, uint64(first), maxNumber, func(ino uint64, c change) error {
		n, err := decodeInode(c)
		if err := r.skipUnknown(err); err != nil {
			return err
		}
		return each(Ino(ino), n)
	})
}

// SetInode stores an inode.
func (b *Batch) SetInode(ino Ino, n *Inode) {
	b.set(tableInodes.with(uint64(ino)), n.encode(b.generation))
}

// DeleteInode removes an inode's own record. The caller removes its block map and its extended attributes.
func (b *Batch) DeleteInode(ino Ino) { b.set(tableInodes.with(uint64(ino)), nil) }

// Orphans lists the inodes that have no name, and were kept because they were still in use.
func (r Reader) Orphans(each func(Ino) error) error {
	return r.scanNumbered(tableOrphans, 0, maxNumber, func(ino uint64, c change) error {
		if err := r.skipUnknown(findUnknown(c)); err != nil {
			return err
		}
		return each(Ino(ino))
	})
}

// SetOrphan adds an inode to the list of orphans, or takes it off.
func (b *Batch) SetOrphan(ino Ino, orphan bool) {
	var value []byte
	if orphan {
		value = newValue(b.generation)
	}
	b.set(tableOrphans.with(uint64(ino)), value)
}

func xattrKey(ino Ino, name string) key { return tableXattrs.with(uint64(ino)) + key(name) }

// Xattr returns an extended attribute, and whether it exists.
func (r Reader) Xattr(ino Ino, name string) ([]byte, bool, error) {
	value, err := r.get(xattrKey(ino, name))
	if value == nil {
		return nil, false, err
	}
	d := decodeValue(value)
	if d.malformed {
		return nil, false, fmt.Errorf("%w: attribute %q of inode %d is malformed", ErrDamaged, name, ino)
	}
	return d.rest, true, nil
}

// XattrNames returns the names of an inode's extended attributes.
func (r Reader) XattrNames(ino Ino) (names []string, err error) {
	prefix := xattrKey(ino, "")
	err = r.scan(prefix, prefix.end(), func(c change) error {
		names = append(names, string(c.key[len(prefix):]))
		return nil
	})
	return names, err
}

// SetXattr stores an extended attribute.
func (b *Batch) SetXattr(ino Ino, name string, value []byte) {
	b.set(xattrKey(ino, name), append(newValue(b.generation), value...))
}

// DeleteXattr removes an extended attribute.
func (b *Batch) DeleteXattr(ino Ino, name string) { b.set(xattrKey(ino, name), nil) }
