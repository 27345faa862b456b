package api

import "time"

// Scrub reads every stored block, and heals what it can. It continues a scrub that was interrupted, so a client that sends it
// again after a restart loses no work.
var Scrub = Command[ScrubArgs, ScrubReport]{Name: "scrub", Repeatable: true}

// ScrubArgs are the arguments of Scrub.
type ScrubArgs struct {
	// From is the absolute path or the URL of a backup to heal from. If it is empty, the mount's heal_from is used.
	From Text `json:"from,omitempty"`
	// FromKey is the secret of that backup. Without it, an encrypted backup is tried with the key of the mount's options.
	FromKey []byte `json:"from_key,omitempty"`
}

// ScrubReport is the result of Scrub.
type ScrubReport struct {
	Summary ScrubSummary `json:"summary"`
	// Resumed is set if the scrub had begun before the command.
	Resumed bool          `json:"resumed"`
	Damaged []DamagedFile `json:"damaged_files,omitempty"`
	// BackupProblem says why the mount's heal_from does not open, or is empty.
	BackupProblem Text `json:"backup_problem,omitempty"`
}

// ScrubSummary says what a scrub has done.
type ScrubSummary struct {
	Began time.Time `json:"began"`
	Ended time.Time `json:"ended,omitzero"`
	// Blocks and StoredBytes have been read. TotalBytes is about how many StoredBytes there will be in the end.
	Blocks      int64 `json:"blocks"`
	StoredBytes int64 `json:"stored_bytes"`
	TotalBytes  int64 `json:"total_bytes"`
	// HealedBlocks were damaged, and are intact now. DamagedBlocks are still damaged, and NotHealed says why the first is.
	HealedBlocks  int64  `json:"healed_blocks"`
	DamagedBlocks int64  `json:"damaged_blocks"`
	NotHealed     string `json:"not_healed"`
	// DamagedFiles is set at the end. FirstFiles then names the first few, escaped for printing.
	DamagedFiles int64    `json:"damaged_file_count"`
	FirstFiles   []string `json:"first_damaged_files,omitempty"`
}

// ScrubStatus describes the scrubs of a volume.
type ScrubStatus struct {
	// Interval is zero unless the mount has the option scrub.
	Interval time.Duration `json:"interval_nanoseconds"`
	Running  bool          `json:"running"`
	// Current is the scrub that is running or was interrupted, and Last the latest that has ended. Either may be nil.
	Current *ScrubSummary `json:"current,omitempty"`
	Last    *ScrubSummary `json:"last,omitempty"`
	// Problem says why the last attempt has failed, or is empty.
	Problem Text `json:"problem"`
	// ReadBytes and HealedBlocks count since the daemon started.
	ReadBytes    int64 `json:"read_bytes"`
	HealedBlocks int64 `json:"healed_blocks"`
}

// Progress returns the share of the current scrub that is done, from 0 to 1. It is 0 if there is none.
func (s *ScrubStatus) Progress() float64 {
	if s.Current == nil {
		return 0
	}
	return float64(s.Current.StoredBytes) / float64(max(s.Current.TotalBytes, 1))
}
