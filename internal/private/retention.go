package private

import (
	"time"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/retention"
)

type (
	// ScheduleStatus describes the schedule.
	ScheduleStatus = retention.Status
	// ScheduleOutcome is what a run of the schedule did, or would do.
	ScheduleOutcome = retention.Outcome
	// PruneRule selects the snapshots that prune deletes.
	PruneRule = retention.PruneRule
	// Deletion describes some snapshots that were deleted together, or would be.
	Deletion = retention.Deletion
)

// Retention has the operations of the snapshot schedule and of prune. The periods of the schedule are those of the time zone
// of now. A volume never runs its schedule by itself.
type Retention interface {
	// Schedule describes the schedule. It never waits for a commit or for the store.
	Schedule() ScheduleStatus
	// ChangeSchedule stores a change such as "daily=7" or "off". Keys that it does not name keep their values.
	ChangeSchedule(change string) error
	// PreviewSchedule returns what ChangeSchedule and then RunSchedule would do.
	PreviewSchedule(change string, now time.Time) (ScheduleOutcome, error)
	// ScheduleIsDue reports whether RunSchedule has anything to look at. It is cheap.
	ScheduleIsDue(now time.Time) bool
	// ScheduleMayTake reports whether RunSchedule may take a snapshot, rather than only delete some. It is cheap.
	ScheduleMayTake(now time.Time) bool
	// RunSchedule takes the snapshot that is due, and deletes the scheduled ones that have expired or must go for lack of space.
	RunSchedule(now time.Time) (ScheduleOutcome, error)
	// PruneSnapshots deletes the snapshots that a rule selects. With dryRun it only says what they would free.
	PruneSnapshots(rule PruneRule, dryRun bool, progress jobs.Progress) (Deletion, error)
	// SnapshotNames lists the names of the snapshots, the oldest first. It never waits.
	SnapshotNames() []string
}
