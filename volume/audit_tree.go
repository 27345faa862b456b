package volume

import (
	"fmt"
	"syscall"

	"github.com/gpufs/gpufs/index"
)

// treeAudit is the part of an audit that is about one tree.
type treeAudit struct {
	*audit
	tree
	names   map[index.Ino]named
	orphans map[index.Ino]bool
	counted index.Snapshot
}

// named is what the directories say of an inode.
type named struct {
	count, kind uint32
}

func auditTree(whole *audit, t tree) error {
	a := treeAudit{audit: whole, tree: t, names: map[index.Ino]named{}, orphans: map[index.Ino]bool{}}
	defer func(before int) {
		for i := before; i < len(a.report.IndexProblems) && t.prefix != ""; i++ {
			a.report.IndexProblems[i] += ", in " + t.prefix
		}
	}(len(a.report.IndexProblems))
	err := walk(t.Reader, Root.stored(), func(_ string, entry index.Entry) error {
		a.names[entry.Ino] = named{a.names[entry.Ino].count + 1, entry.Type}
		return nil
	})
	if err != nil {
		return err
	}
	err = t.Orphans(func(ino index.Ino) error {
		a.orphans[ino] = true
		return nil
	})
	if err != nil {
		return err
	}
	if err := t.Inodes(a.inode); err != nil {
		return err
	}
	for ino := range a.names {
		a.problem(fmt.Sprintf("inode %d has a name, but does not exist", ino))
	}
	for ino := range a.orphans {
		a.problem(fmt.Sprintf("inode %d is listed as deleted, but does not exist", ino))
	}
	a.compare("inodes below", uint64(t.totals.LastIno)+1, t.totals.Inodes, a.counted.Inodes)
	a.compare("data bytes of inodes below", uint64(t.totals.LastIno)+1, t.totals.DataBytes, a.counted.DataBytes)
	return nil
}

func (a *treeAudit) inode(ino index.Ino, inode index.Inode) error {
	if ino <= a.tree.totals.LastIno {
		a.counted.Inodes++
	}
	names, orphan := a.names[ino], a.orphans[ino]
	delete(a.names, ino)
	delete(a.orphans, ino)
	if (names.count == 0) != (orphan || ino == Root.stored()) || names.count > 0 && names.kind != fileType(inode.Mode) {
		a.problem(fmt.Sprintf("inode %d does not agree with its %d names", ino, names.count))
	}

	xattrs, err := a.XattrNames(ino)
	if err != nil {
		return err
	}
	var list int64
	for _, name := range xattrs {
		list += listBytes(name)
	}
	a.compare("attribute names of inode", uint64(ino), inode.XattrListBytes, list)

	links := int64(names.count)
	if fileType(inode.Mode) == syscall.S_IFDIR {
		subdirectories, err := a.directory(ino, inode)
		if err != nil {
			return err
		}
		if !orphan {
			links = 2*max(links, 1) + subdirectories
		}
	}
	a.compare("links of inode", uint64(ino), int64(inode.Links), links)
	return a.data(ino, inode)
}

func (a *treeAudit) directory(ino index.Ino, inode index.Inode) (subdirectories int64, err error) {
	var entries int64
	err = a.Entries(ino, 0, func(listed index.Entry) error {
		entries++
		found, _, err := a.Lookup(ino, listed.Name)
		if err == nil && (found != listed || listed.Offset > inode.LastOffset) {
			a.problem(fmt.Sprintf("directory %d lists %q, but does not find it so", ino, listed.Name))
		}
		if err != nil || listed.Type != syscall.S_IFDIR {
			return err
		}
		subdirectories++
		child, _, err := a.Inode(listed.Ino)
		a.compare("parent of directory", uint64(listed.Ino), int64(child.Parent), int64(ino))
		return err
	})
	a.compare("entries of directory", uint64(ino), inode.Size, entries)
	return subdirectories, err
}

func (a *treeAudit) data(ino index.Ino, inode index.Inode) error {
	var plain, stored int64
	err := eachMapped(a.Reader, ino, everything, func(number int64, id index.BlockID) error {
		b, err := a.blocks.Get(id)
		if int64(b.PlainSize) > min(a.blockSize, inode.Size-number*a.blockSize) {
			a.problem(fmt.Sprintf("block %d reaches beyond its place in inode %d", id, ino))
		}
		plain, stored = plain+int64(b.PlainSize), stored+int64(b.StoredSize)
		return err
	})
	a.compare("data bytes of inode", uint64(ino), inode.DataBytes, plain)
	if a.exact {
		a.compare("stored bytes of inode", uint64(ino), inode.StoredBytes, stored)
	}
	a.counted.DataBytes += plain
	return err
}
