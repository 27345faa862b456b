package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpufs/gpufs/internal/api"
)

func (p *page) addScrub(s *api.ScrubStatus) {
	var ended, damagedBlocks, damagedFiles int64
	if s.Last != nil {
		ended, damagedBlocks, damagedFiles = s.Last.Ended.Unix(), s.Last.DamagedBlocks, s.Last.DamagedFiles
	}
	if s.Current != nil {
		damagedBlocks = max(damagedBlocks, s.Current.DamagedBlocks)
	}
	p.add(prometheus.GaugeValue, "scrub_interval_seconds", "The value of the option scrub, or 0.", s.Interval.Seconds(), nil)
	p.flag("scrub_running", "1 while a scrub is running.", s.Running)
	p.add(prometheus.GaugeValue, "scrub_progress_ratio", "Share of the unfinished scrub that is done, or 0.", s.Progress(), nil)
	p.flag("scrub_failing", "1 if the last attempt to scrub has ended with an error.", s.Problem != "")
	p.gauge("last_scrub_timestamp_seconds", "Unix time at which the last scrub ended, or 0 if none has.", ended)
	p.gauge("scrub_damaged_blocks", "Blocks that the last scrub, or the unfinished one, could not heal.", damagedBlocks)
	p.gauge("scrub_damaged_files", "Files that the last scrub has left damaged.", damagedFiles)
	p.counter("scrub_read_bytes_total", "Stored bytes that scrubs have read.", s.ReadBytes)
	p.counter("scrub_healed_blocks_total", "Damaged blocks that scrubs have healed.", s.HealedBlocks)
}
