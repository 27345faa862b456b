package volume

import (
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/vfs"
)

func (v privateVolume) Features() features.Set { return v.txn.Features() }

func (v privateVolume) EnableFeatures(wanted features.Set) error {
	err := v.scheduler.DoUninterrupted(v.ctx, func() error { return v.txn.Explain(v.txn.EnableFeatures(v.ctx, wanted)) })
	if err != nil {
		return publicError(err)
	}
	if err := v.scheduler.Do(v.ctx, jobs.Quota, v.files.CountInodes); err != nil {
		return publicError(err)
	}
	return publicError(v.scheduler.Do(v.ctx, jobs.Snapshot, v.snapshots.FillChangeLists))
}

// Flags are the flags that chattr sets on a regular file or a directory.
type Flags = index.InodeFlags

// The volume refuses every change that a flag forbids with EPERM, whoever asks for it.
const (
	// Immutable forbids every change to the inode and to its names.
	Immutable = index.Immutable
	// AppendOnly does too, except that a file may grow at its end, and a directory may get new entries.
	AppendOnly = index.AppendOnly
)

// SetFlags replaces an inode's flags. Setting one fails with EOPNOTSUPP unless the store has the feature file-flags.
// Clearing them works on a full disk.
func (v *Volume) SetFlags(ino Ino, flags Flags) error {
	return publicError(v.files.SetFlags(v.ctx, vfs.Ino(ino), flags))
}
