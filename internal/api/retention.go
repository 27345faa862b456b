package api

import "time"

// The commands of the snapshot schedule, and those that delete several snapshots. A read-only mount refuses each unless it is a
// dry run.
var (
	// SetSchedule changes the snapshot schedule, and runs it once.
	SetSchedule     = Command[ScheduleArgs, ScheduleOutcome]{Name: "set-schedule"}
	DeleteSnapshots = Command[DeleteArgs, Deletion]{Name: "delete-snapshots"}
	PruneSnapshots  = Command[PruneArgs, Deletion]{Name: "prune-snapshots"}
)

// ScheduleArgs are the arguments of SetSchedule.
type ScheduleArgs struct {
	// Change has the words of gpufs snapshot schedule, such as "daily=7 min_free=10%" or "off".
	Change string `json:"change,omitempty"`
	DryRun bool   `json:"dry_run,omitempty"`
}

// DeleteArgs are the arguments of DeleteSnapshots.
type DeleteArgs struct {
	Names  []Text `json:"names,omitempty"`
	DryRun bool   `json:"dry_run,omitempty"`
}

// PruneArgs are the arguments of PruneSnapshots. At least one of KeepLast and OlderThan must be set.
type PruneArgs struct {
	KeepLast  *int          `json:"keep_last,omitempty"`
	OlderThan time.Duration `json:"older_than_nanoseconds,omitempty"`
	Kind      string        `json:"kind,omitempty"`
	DryRun    bool          `json:"dry_run,omitempty"`
}

// Deletion describes some snapshots that were deleted together, or would be.
type Deletion struct {
	Names      []Text `json:"names,omitempty"`
	FreedBytes int64  `json:"freed_bytes"`
}

// Schedule describes the snapshot schedule. Its counts are all zero if it is off.
type Schedule struct {
	Hourly         int   `json:"hourly"`
	Daily          int   `json:"daily"`
	Weekly         int   `json:"weekly"`
	MinFreeBytes   int64 `json:"min_free_bytes"`
	MinFreePercent int64 `json:"min_free_percent"`
	// Last is the time of the newest scheduled snapshot.
	Last time.Time `json:"last,omitzero"`
	// Paused says why this mount does not run the schedule, and Problem why its last run has failed or could not restore
	// min_free. Either may be empty.
	Paused  Text `json:"paused"`
	Problem Text `json:"problem"`
}

// ScheduleOutcome is the result of SetSchedule.
type ScheduleOutcome struct {
	Schedule Schedule `json:"schedule"`
	// Created is the name of the new snapshot, or empty.
	Created Text     `json:"created"`
	Deleted Deletion `json:"deleted"`
}
