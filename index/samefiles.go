package index

import (
	"errors"
)

// This file compares the files of two stores, as a user would. Births, stored sizes, access times and the sharing of blocks do not
// count, and neither do orphans. It is for a store and its copy, in which a file has the same inode number.

// FileTree is one tree of files, and the table that has its blocks.
type FileTree struct {
	Reader
	Blocks *BlockTable
}

// sameAttributes compares what a user can change.
func sameAttributes(a, b *Inode) bool {
	return a.Mode == b.Mode && a.Links == b.Links && a.UID == b.UID && a.GID == b.GID && a.Device == b.Device && a.Size == b.Size &&
		a.Birth.Equal(b.Birth) && a.Ctime.Equal(b.Ctime) && a.Mtime.Equal(b.Mtime) && a.Target == b.Target && a.Flags == b.Flags
}

// InodeDifferences lists the inodes that only one of two trees has, or that have other attributes. A missing one has no links.
func (t FileTree) InodeDifferences(other FileTree, each func(own, others *Inode) error) error {
	return withoutStop(diff(t.tableCursor(tableInodes), other.tableCursor(tableInodes), sameButForBirth, func(old, update change) (err error) {
		var inodes [2]Inode
		for i, c := range [...]change{old, update} {
			if c.value != nil && err == nil {
				inodes[i], err = decodeInode(c)
			}
		}
		if err != nil || inodes[0].Links == 0 && inodes[1].Links == 0 || sameAttributes(&inodes[0], &inodes[1]) {
			return err
		}
		return each(&inodes[0], &inodes[1])
	}))
}

// HasSameFiles reports whether two trees have the same names, attributes and data. Blocks with different ids are compared by
// their checksums.
func (t FileTree) HasSameFiles(other FileTree, skipsXattr func(name string) bool) (bool, error) {
	errDiffers := errors.New("the trees differ")
	err := t.InodeDifferences(other, func(_, _ *Inode) error { return errDiffers })
	// Nearly every change shows in an inode's times, but a clock can stand still or go back.
	for _, table := range [...]key{tableNames, tableXattrs, tableMaps} {
		if err != nil {
			break
		}
		err = diff(t.tableCursor(table), other.tableCursor(table), sameButForBirth, func(old, update change) error {
			ino, rest, err := update.key.splitInode()
			if err != nil || table == tableXattrs && skipsXattr(string(rest)) {
				return err
			}
			// The inodes are the same, so one that has no name here has none in the other tree either.
			inode, _, err := t.Inode(ino)
			if err != nil || inode.Links == 0 {
				return err
			}
			if table == tableMaps {
				if same, err := t.hasSameData(old, other, update); same || err != nil {
					return err
				}
			}
			return errDiffers
		})
	}
	if errors.Is(err, errDiffers) {
		return false, nil
	}
	return err == nil, err
}

// hasSameData compares a page of a block map with that of another tree. Either may be missing.
func (t FileTree) hasSameData(page change, other FileTree, otherPage change) (bool, error) {
	if page.value == nil || otherPage.value == nil {
		return false, nil
	}
	var ids, otherIDs MapPage
	if err := errors.Join(ids.decode(page), otherIDs.decode(otherPage)); err != nil {
		return false, err
	}
	for i, id := range ids {
		if id == otherIDs[i] {
			continue
		}
		if id == 0 || otherIDs[i] == 0 {
			return false, nil
		}
		b, err := t.Blocks.Get(id)
		if err != nil {
			return false, err
		}
		otherBlock, err := other.Blocks.Get(otherIDs[i])
		if err != nil || b.PlainSize != otherBlock.PlainSize || b.PlainSum != otherBlock.PlainSum {
			return false, err
		}
	}
	return true, nil
}

// EntryPairs lists each name that a directory has in either of two trees, in the order of the names. The entry of a tree that lacks
// the name has the inode number zero.
func (t FileTree) EntryPairs(other FileTree, dir Ino, each func(name string, own, others Entry) error) error {
	prefix := nameKey(dir, "")
	never := func(_, _ []byte) bool { return false }
	return diff(t.cursor(prefix, prefix.end()), other.cursor(prefix, prefix.end()), never, func(old, update change) (err error) {
		name := string(update.key[len(prefix):])
		var entries [2]Entry
		for i, c := range [...]change{old, update} {
			if c.value != nil && err == nil {
				entries[i], err = decodeNameEntry(c, name)
			}
		}
		if err != nil {
			return err
		}
		return each(name, entries[0], entries[1])
	})
}
