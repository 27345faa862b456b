package index

import (
	"fmt"
	"time"
)

// Ino numbers an inode. Numbers are never reused.
type Ino uint64

// Inode is a file's attributes.
type Inode struct {
	Mode, Links, UID, GID, Device uint32
	// Size is a directory's number of entries, and any other file's length.
	Size                       int64
	Atime, Mtime, Ctime, Birth time.Time

	// DataBytes and StoredBytes are the plain and the compressed size of the blocks in its map.
	DataBytes, StoredBytes int64
	// XattrListBytes is the length of the list of its extended attributes' names.
	XattrListBytes int64

	Parent     Ino    // the directory in which it last got a name
	LastOffset uint64 // the highest that a directory has given an entry
	Target     string // of a symbolic link
}

// Each time is written as its difference from the one before, and they are often equal.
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
	return w.size(n.Size).size(n.DataBytes).size(n.StoredBytes).size(n.XattrListBytes).
		uint(uint64(n.Parent)).uint(n.LastOffset).text(n.Target)
}

func decodeInode(c change) (Inode, error) {
	r := readValue(c.value)
	n := Inode{Mode: r.uint32(), Links: r.uint32(), UID: r.uint32(), GID: r.uint32(), Device: r.uint32()}
	var seconds, nanoseconds int64
	for _, t := range n.times() {
		seconds, nanoseconds = seconds+r.int(), nanoseconds+r.int()
		r.require(nanoseconds >= 0 && nanoseconds < int64(time.Second))
		*t = time.Unix(seconds, nanoseconds)
	}
	n.Size, n.DataBytes, n.StoredBytes, n.XattrListBytes = r.size(), r.size(), r.size(), r.size()
	n.Parent, n.LastOffset, n.Target = Ino(r.uint()), r.uint(), r.text()
	return n, r.done(c.key)
}

// Inode returns an inode, and whether it exists.
func (r Reader) Inode(ino Ino) (Inode, bool, error) {
	k := tableInodes.with(uint64(ino))
	value, err := r.get(k)
	if value == nil {
		return Inode{}, false, err
	}
	n, err := decodeInode(change{k, value})
	return n, err == nil, err
}

// Inodes lists all inodes.
func (r Reader) Inodes(each func(Ino, Inode) error) error {
	return r.scanNumbered(tableInodes, 0, anyNumber, func(ino uint64, c change) error {
		n, err := decodeInode(c)
		if err != nil {
			return err
		}
		return each(Ino(ino), n)
	})
}

// SetInode stores an inode.
func (b *Batch) SetInode(ino Ino, n *Inode) {
	b.set(tableInodes.with(uint64(ino)), n.encode(b.generation))
}

// DeleteInode removes an inode's own record.
func (b *Batch) DeleteInode(ino Ino) { b.set(tableInodes.with(uint64(ino)), nil) }

// Orphans lists the inodes that had no name but were still in use.
func (r Reader) Orphans(each func(Ino) error) error {
	return r.scanNumbered(tableOrphans, 0, anyNumber, func(ino uint64, _ change) error { return each(Ino(ino)) })
}

// SetOrphan adds an inode to that list, or takes it off.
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
	in := readValue(value)
	if in.bad {
		return nil, false, fmt.Errorf("%w: attribute %q of inode %d is malformed", ErrDamaged, name, ino)
	}
	return in.rest, true, nil
}

// XattrNames lists an inode's extended attributes.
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

// DeleteXattr removes one.
func (b *Batch) DeleteXattr(ino Ino, name string) { b.set(xattrKey(ino, name), nil) }
