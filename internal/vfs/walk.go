package vfs

import (
	"errors"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// This file has the listings that jobs work from.

// Walk lists every entry that can be reached from a directory, together with the directory that has it. It enters each
// directory once, even in a damaged tree that has a cycle. It holds no lock, so entries that come and go may be missed.
func Walk(r index.Reader, top index.Ino, each func(dir index.Ino, entry index.Entry) error) error {
	return walkWhere(r, top, func(index.Ino) bool { return true }, each)
}

func walkWhere(r index.Reader, top index.Ino, mayEnter func(index.Ino) bool, each func(dir index.Ino, entry index.Entry) error) error {
	entered := map[index.Ino]bool{top: true}
	for stack := []index.Ino{top}; len(stack) > 0; {
		dir := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		if !mayEnter(dir) {
			continue
		}
		err := r.Entries(dir, 0, func(entry index.Entry) error {
			if entry.Type == syscall.S_IFDIR && !entered[entry.Ino] {
				entered[entry.Ino] = true
				stack = append(stack, entry.Ino)
			}
			return each(dir, entry)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// EachFile lists the regular files that are among the tops or lie under them, once for each name. No lock is held while
// each runs.
func (fs *FS) EachFile(tops []Ino, each func(Attr) error) error {
	return fs.EachFileOf(nil, tops, each)
}

// EachFileOf is EachFile for the files that a user owns, and could find by listing directories. A nil user has all files.
func (fs *FS) EachFileOf(user *User, tops []Ino, each func(Attr) error) error {
	mayEnter := func(dir index.Ino) bool { return user == nil || fs.MayRead(user, Ino(dir)) }
	visit := func(ino Ino) error {
		attr, err := fs.Attr(ino)
		if err != nil || FileType(attr.Mode) != syscall.S_IFREG || user != nil && attr.UID != user.UID {
			return unlessStale(err)
		}
		return each(attr)
	}
	for _, top := range tops {
		if err := visit(top); err != nil {
			return err
		}
		err := walkWhere(fs.top.Reader, top.InIndex(), mayEnter, func(_ index.Ino, entry index.Entry) error {
			if entry.Type != syscall.S_IFREG {
				return nil
			}
			return visit(Ino(entry.Ino))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// unlessStale is for work on a file that may have been deleted meanwhile.
func unlessStale(err error) error {
	if errors.Is(err, errno.Stale) {
		return nil
	}
	return err
}

// EachBlock lists a file's committed blocks with their numbers. No lock is held while each runs, so a block may have been
// replaced by then. A file that has been deleted has no blocks.
func (fs *FS) EachBlock(ino Ino, each func(number int64, b blocks.Ref) error) error {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return unlessStale(err)
	}
	defer fs.nodes.unpin(n)
	var found []content
	collect := func(c content) error {
		if c.stored.ID != 0 {
			found = append(found, c)
		}
		return nil
	}
	return fs.scan(n, txn.WholeFile, collect, func() error {
		for _, c := range found {
			if err := each(c.number, c.stored); err != nil {
				return err
			}
		}
		found = found[:0]
		return nil
	})
}

// BlockAt returns one of a file's committed blocks, and the file's inode. The id is zero if there is no such block, or if
// the file has been deleted.
func (fs *FS) BlockAt(ino Ino, number int64) (b blocks.Ref, inode index.Inode, err error) {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return b, inode, unlessStale(err)
	}
	defer fs.nodes.unpin(n)
	n.mu.RLock()
	defer n.mu.RUnlock()
	err = fs.visit(n, oneBlock(number), func(c content) error {
		b = c.stored
		return nil
	})
	return b, n.inode, err
}
