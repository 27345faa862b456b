package vfs

import (
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/txn"
)

// Ino numbers an inode. A file in a snapshot has the number that it had in the live tree, with the snapshot's number in
// the bits above.
type Ino uint64

const inoBits = 64 - txn.SnapshotNumberBits

const (
	// Root is the top directory.
	Root = Ino(txn.Root)
	// SnapshotsDirectory is the directory in Root that has an entry for each snapshot. Listings of Root leave it out.
	SnapshotsDirectory Ino = 1<<inoBits - 1
	// SnapshotsName is its name.
	SnapshotsName = ".snapshots"
)

// InoInSnapshot returns the number under which a snapshot shows one of its inodes.
func InoInSnapshot(s *txn.Snapshot, ino index.Ino) Ino { return Ino(s.Number)<<inoBits | Ino(ino) }

// InSnapshot reports whether the inode is SnapshotsDirectory or lies under it, and so can never be changed.
func (ino Ino) InSnapshot() bool { return ino >= SnapshotsDirectory }

// InIndex returns the number by which the index knows the inode.
func (ino Ino) InIndex() index.Ino { return index.Ino(ino.Original() & SnapshotsDirectory) }

// inSameTree returns the number of another inode in the same snapshot as this one, or in the live tree.
func (ino Ino) inSameTree(other index.Ino) Ino { return ino&^SnapshotsDirectory | Ino(other) }

func (ino Ino) snapshotNumber() uint32 { return uint32(ino >> inoBits) }
