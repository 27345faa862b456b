package metrics

import "github.com/gpufs/gpufs/internal/api"

func (p *page) addSchedule(s api.Schedule) {
	var last int64
	if !s.Last.IsZero() {
		last = s.Last.Unix()
	}
	p.flag("schedule_active", "1 if this mount runs a snapshot schedule.", s.Hourly+s.Daily+s.Weekly > 0 && s.Paused == "")
	p.flag("schedule_failing", "1 if the last run of the snapshot schedule has failed, or could not restore min_free.", s.Problem != "")
	p.gauge("last_scheduled_snapshot_timestamp_seconds", "Unix time of the newest scheduled snapshot, or 0. It stays while no file changes.", last)
}
