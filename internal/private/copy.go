package private

import (
	"time"

	"github.com/gpufs/gpufs/internal/jobs/backup"
)

// Copies are the operations of a Volume that is the source of gpufs copy.
type Copies interface {
	// ConfigureCopy applies to the next calls of volume.CopyWith that have this volume as their source.
	ConfigureCopy(config CopyConfig)
	// RecordBackup notes when a copy of the volume began that has ended well. Health gives that time.
	RecordBackup(began time.Time) error
}

// CopyConfig has the options that volume.CopyOptions lacks.
type CopyConfig struct {
	// StillNeeds is for a source whose writer is another process that has a SegmentHold. It is called at the start of the copy, and
	// then whenever the list shrinks, with the segments that the copy has yet to read.
	StillNeeds func(segments []uint64) error
	// Keep, unless it is nil, replaces the number of copies that the target keeps. It is at most MaxKeptCopies.
	Keep *int
	// DryRun only reports what would be done. The target may then be the zero Store, which stands for one that does not exist.
	DryRun bool
	// Details, unless it is nil, is filled with what volume.CopyReport lacks.
	Details *CopyDetails
}

// MaxKeptCopies is the most copies that a target can keep.
const MaxKeptCopies = backup.MaxKeep

// ErrNeedsRetention is the error for a target that lacks the format feature for keeping copies.
var ErrNeedsRetention = backup.ErrNeedsRetention

type (
	// CopyDetails are more results of a copy.
	CopyDetails = backup.Details
	// CopyPaths are paths that a copy would add or remove.
	CopyPaths = backup.Paths
)
