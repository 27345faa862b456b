package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/text/human"
)

// scrubStats is a part of the output of stats --json.
type scrubStats struct {
	IntervalSeconds float64       `json:"interval_seconds"`
	Running         bool          `json:"running"`
	Progress        float64       `json:"progress"`
	Current         *scrubSummary `json:"current,omitempty"`
	Last            *scrubSummary `json:"last,omitempty"`
	Problem         string        `json:"problem"`
}

type scrubSummary struct {
	Began         time.Time `json:"began"`
	Ended         time.Time `json:"ended,omitzero"`
	Blocks        int64     `json:"blocks"`
	StoredBytes   int64     `json:"stored_bytes"`
	TotalBytes    int64     `json:"total_bytes"`
	HealedBlocks  int64     `json:"healed_blocks"`
	DamagedBlocks int64     `json:"damaged_blocks"`
	NotHealed     string    `json:"not_healed"`
	DamagedFiles  int64     `json:"damaged_file_count"`
	FirstFiles    []string  `json:"first_damaged_files,omitempty"`
}

func scrubStatsOf(s *api.ScrubStatus) *scrubStats {
	if s == nil {
		return nil
	}
	return &scrubStats{
		IntervalSeconds: s.Interval.Seconds(), Running: s.Running, Progress: s.Progress(),
		Current: (*scrubSummary)(s.Current), Last: (*scrubSummary)(s.Last), Problem: string(s.Problem),
	}
}

func (s *scrubStats) print() {
	if s == nil {
		return
	}
	if c := s.Current; c != nil {
		state := "running"
		if !s.Running {
			state = "interrupted (gpufs scrub continues it)"
		}
		printRow("scrub", fmt.Sprintf("%s, %.0f%% of %s read: %s", state, 100*s.Progress, human.Bytes(c.TotalBytes),
			scrubFindings(c.HealedBlocks, c.DamagedBlocks)))
	}
	if s.Problem != "" {
		printRow("SCRUB FAILED", s.Problem)
	}
	last := s.Last
	if last == nil {
		return
	}
	text := fmt.Sprintf("ended at %s: %s", last.Ended.Local().Format(time.DateTime), scrubFindings(last.HealedBlocks, last.DamagedBlocks))
	if s.IntervalSeconds > 0 && s.Current == nil {
		text += "; the next is due at " + last.Ended.Add(durationOf(s.IntervalSeconds)).Local().Format(time.DateTime)
	}
	printRow("last scrub", text)
	if last.DamagedFiles > 0 {
		names := strings.Join(last.FirstFiles, ", ")
		if more := last.DamagedFiles - int64(len(last.FirstFiles)); more > 0 {
			names += fmt.Sprintf(", and %d more, which gpufs scrub names", more)
		}
		printRow("DAMAGED", names)
	}
}
