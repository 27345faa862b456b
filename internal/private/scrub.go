package private

import (
	"time"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/scrub"
)

type (
	// ScrubReport is the result of a scrub.
	ScrubReport = scrub.Report
	// ScrubStatus says how a volume's scrubs stand.
	ScrubStatus = scrub.Status
	// ScrubSummary has the counts of one scrub.
	ScrubSummary = scrub.Summary
)

// Scrubs has the operations of a Volume that read all its stored blocks.
type Scrubs interface {
	// Scrub finishes the scrub that was interrupted, or else makes a new one. Damage is in the report, and is no error.
	Scrub(progress jobs.Progress) (ScrubReport, error)
	// ScrubFrom is like Scrub, but heals from the given backup and not from the volume's own, unless it is nil.
	ScrubFrom(from *Backup, progress jobs.Progress) (ScrubReport, error)
	// StartScrubs makes a scrub run in the background after each interval, unless that is zero. While isFrozen returns true, no
	// scrub or healing writes to the store. That is for a writable volume that is mounted read-only. Call it at most once.
	StartScrubs(interval time.Duration, isFrozen func() bool)
	// ScrubStatus never waits for a commit or for the store.
	ScrubStatus() ScrubStatus
}
