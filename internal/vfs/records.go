package vfs

import (
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// records reads the live tree, or the tree of one snapshot.
type records struct {
	index.Reader
	snapshot *txn.Snapshot // nil for the live tree
}

func (r records) isDeleted() bool { return r.snapshot != nil && r.snapshot.Deleted.Load() }

// staleIfDeleted replaces an error with errno.Stale if its cause is that the snapshot has been deleted.
func (r records) staleIfDeleted(err error) error {
	if errors.Is(err, index.ErrGone) || err != nil && r.isDeleted() {
		return errno.Stale
	}
	return err
}

func (fs *FS) recordsOfSnapshot(s *txn.Snapshot) records {
	return records{fs.txn.Index.Durable().At(s.Commit, &s.Deleted), s}
}

// recordsOf returns the records of the tree that an inode belongs to.
func (fs *FS) recordsOf(ino Ino) (records, error) {
	if !ino.InSnapshot() {
		return fs.top, nil
	}
	s := fs.txn.State().Snapshots.Numbered(ino.snapshotNumber())
	if s == nil {
		return records{}, errno.Stale
	}
	return fs.recordsOfSnapshot(s), nil
}

// loadNode reads an inode from the index.
func (fs *FS) loadNode(ino Ino) (*node, error) {
	if ino == SnapshotsDirectory {
		inode := newInode(syscall.S_IFDIR|0o500, uint32(os.Geteuid()), uint32(os.Getegid()))
		// Tools take a link count of one to mean that the number of subdirectories is not known.
		inode.Links = 1
		inode.Parent, inode.Birth = txn.Root, time.Unix(0, 0)
		return &node{ino: ino, inode: inode}, nil
	}
	r, err := fs.recordsOf(ino)
	if err != nil {
		return nil, err
	}
	inode, found, err := r.Inode(ino.InIndex())
	if err != nil {
		return nil, r.staleIfDeleted(err)
	}
	if !found {
		return nil, errno.Stale
	}
	if ino.isUnprivileged() {
		removePrivileges(&inode)
	}
	return &node{
		ino: ino, records: r, inode: inode, logicalBytes: inode.DataBytes,
		mappedBlocks: blocksIn(inode.Size, fs.blockSize), indexed: true, indexedAsOrphan: inode.Links == 0,
	}, nil
}

func entryOfSnapshot(s *txn.Snapshot) Entry {
	return Entry{Name: s.Name, Ino: InoInSnapshot(s, txn.Root), Type: syscall.S_IFDIR, Offset: FirstOffset + s.Commit}
}

func entryIn(dir Ino, e index.Entry) Entry {
	return Entry{Name: e.Name, Ino: dir.inSameTree(e.Ino), Type: e.Type, Offset: e.Offset}
}

// findEntry looks up a name in any directory, including SnapshotsDirectory and those under it.
func (fs *FS) findEntry(dir Ino, name string) (entry Entry, found bool, err error) {
	switch {
	case dir == Root && name == SnapshotsName:
		return Entry{Name: name, Ino: SnapshotsDirectory, Type: syscall.S_IFDIR}, true, nil
	case dir == SnapshotsDirectory:
		if s := fs.txn.State().Snapshots.Named(name); s != nil {
			return entryOfSnapshot(s), true, nil
		}
		return Entry{}, false, nil
	}
	r, err := fs.recordsOf(dir)
	if err != nil {
		return Entry{}, false, err
	}
	stored, found, err := r.Lookup(dir.InIndex(), name)
	return entryIn(dir, stored), found, r.staleIfDeleted(err)
}

// listEntries lists any directory from an offset on, until each returns false.
func (fs *FS) listEntries(dir Ino, from uint64, each func(Entry) bool) error {
	if dir == SnapshotsDirectory {
		all := fs.txn.State().Snapshots
		for _, s := range all[all.FirstFrom(max(from, FirstOffset)-FirstOffset):] {
			if !each(entryOfSnapshot(s)) {
				break
			}
		}
		return nil
	}
	r, err := fs.recordsOf(dir)
	if err != nil {
		return err
	}
	return r.staleIfDeleted(r.Entries(dir.InIndex(), from, func(stored index.Entry) error {
		if !each(entryIn(dir, stored)) {
			return index.ErrStop
		}
		return nil
	}))
}
