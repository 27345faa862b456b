package toapi

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
)

// ScrubReport converts the result of a scrub.
func ScrubReport(r private.ScrubReport) api.ScrubReport {
	report := api.ScrubReport{Summary: *scrubSummary(&r.Summary), Resumed: r.Resumed, BackupProblem: ErrorText(r.BackupProblem)}
	for _, file := range r.Files {
		damaged := api.DamagedFile{Ino: uint64(file.Ino), Paths: api.Texts(file.Paths), Cause: api.Text(file.Cause)}
		for _, lost := range file.Lost {
			damaged.Lost = append(damaged.Lost, api.Range(lost))
		}
		report.Damaged = append(report.Damaged, damaged)
	}
	return report
}

// ScrubStatus converts the state of a volume's scrubs.
func ScrubStatus(s private.ScrubStatus) *api.ScrubStatus {
	return &api.ScrubStatus{
		Interval: s.Interval, Running: s.Running, Current: scrubSummary(s.Current), Last: scrubSummary(s.Last),
		Problem: ErrorText(s.Problem), ReadBytes: s.ReadBytes, HealedBlocks: s.HealedBlocks,
	}
}

func scrubSummary(s *private.ScrubSummary) *api.ScrubSummary {
	if s == nil {
		return nil
	}
	return &api.ScrubSummary{
		Began: s.Began, Ended: s.Ended, Blocks: s.Blocks, StoredBytes: s.Bytes, TotalBytes: s.TotalBytes,
		HealedBlocks: s.HealedBlocks, DamagedBlocks: s.DamagedBlocks, NotHealed: s.NotHealed,
		DamagedFiles: s.DamagedFiles, FirstFiles: s.FirstFiles,
	}
}
