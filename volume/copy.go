package volume

import (
	"time"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/backup"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/txn"
)

// Copied is what a copy did.
type Copied struct {
	// Blocks and StoredBytes count what was copied. DamagedBlocks could not be read in the source.
	Blocks, StoredBytes, DamagedBlocks int64
	// Usage describes the target afterwards.
	Usage Usage
}

// CopyReport is Copied with more details.
type CopyReport struct {
	Copied
	// KeptBlocks are those of the DamagedBlocks of which the target has an intact copy, which stays.
	KeptBlocks int64
	// MendedBlocks were missing or damaged in the target, and were copied again. Mended says what else was repaired.
	MendedBlocks int64
	Mended       []string
	// VerifiedBlocks were decoded in the target, and are intact.
	VerifiedBlocks int64
	// These count the files and directories that the target had and the source has not, and their logical bytes.
	RemovedInodes, RemovedBytes int64
	// RemovedSnapshots names the snapshots that the target had and the source has not.
	RemovedSnapshots []string
	// SourceProblem is why the source, and so the copy, may lack its newest changes.
	SourceProblem error
}

// CopyOptions configure a copy.
type CopyOptions struct {
	// Verify decodes every block in the target, and copies those again that fail.
	Verify   bool
	Progress Progress
}

// ErrNotItsCopy is the error for a target that has something which a copy would destroy.
var ErrNotItsCopy = backup.ErrNotItsCopy

// Copy makes a store equal to a read-only volume, snapshots and all. The store must be new, or be an earlier copy that has
// not been changed since. If gpufs copy --keep has told it to keep earlier copies, it goes on doing so.
func Copy(from *Volume, to Store, options Options, progress Progress) (Copied, error) {
	report, err := CopyWith(from, to, options, CopyOptions{Progress: progress})
	return report.Copied, err
}

// CopyWith is like Copy, with more options and a fuller report. It uses the source's context, and returns only once it has
// closed the target.
func CopyWith(from *Volume, to Store, options Options, how CopyOptions) (CopyReport, error) {
	if err := options.Setting.Check(); err != nil {
		return CopyReport{}, err
	}
	config := from.copyConfig
	converted := backup.Options{Verify: how.Verify, Progress: jobs.Progress(how.Progress), StillNeeds: config.StillNeeds, Keep: config.Keep}
	if from.follower != nil {
		converted.CatchUp = from.follower.CatchUp
	}
	var r backup.Report
	var err error
	switch {
	case !config.DryRun:
		r, err = backup.Copy(from.ctx, from.txn, to.internal(), options.forTxn(), converted)
	case to.Disk != nil:
		r, err = backup.Preview(from.ctx, from.txn, to.internal(), options.forTxn(), converted)
	default:
		r, err = backup.Preview(from.ctx, from.txn, nil, txn.Options{}, converted)
	}
	if config.Details != nil {
		*config.Details = r.Details
	}
	report := CopyReport{
		Copied:     Copied{Blocks: r.Blocks, StoredBytes: r.StoredBytes, DamagedBlocks: r.DamagedBlocks},
		KeptBlocks: r.KeptBlocks, MendedBlocks: r.RepairedBlocks, Mended: r.Repairs, VerifiedBlocks: r.VerifiedBlocks,
		RemovedInodes: r.Removed.Inodes, RemovedBytes: r.Removed.LogicalBytes, RemovedSnapshots: r.Keeping.RemovedSnapshots,
	}
	if r.State != nil {
		report.Usage = publicUsage(r.State, r.Usage, to.Superblock.BlockSize)
		report.SourceProblem = from.txn.Recovery.LostCommits
	}
	return report, publicError(err)
}

func (v privateVolume) ConfigureCopy(config private.CopyConfig) { v.copyConfig = config }

func (v privateVolume) RecordBackup(began time.Time) error {
	return publicError(v.lastBackup.Record(v.ctx, v.txn, began))
}

func (v privateVolume) HoldSegments() (private.SegmentHold, error) {
	hold := v.cleaner.NewHold()
	// A volume that has failed is copied as of its last commit.
	if err := v.Sync(); err != nil && v.Failure() == nil {
		hold.Release()
		return nil, err
	}
	return hold, nil
}

// Hold commits, and keeps every segment for as long as wait runs, so that another process can copy the volume.
// wait should return once closing reports true.
func (v *Volume) Hold(wait func(closing func() bool) error) error {
	hold, err := v.private().HoldSegments()
	if err != nil {
		return err
	}
	defer hold.Release()
	return wait(func() bool { return v.scheduler.Context().Err() != nil })
}
