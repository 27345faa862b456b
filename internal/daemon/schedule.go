package daemon

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/schedule"
)

const (
	// scheduleUser is the name under which the schedule uses the volume.
	scheduleUser = "the snapshot schedule"
	// spaceInterval is how often the free space is compared with min_free.
	spaceInterval = time.Second
)

// followSchedule runs the snapshot schedule until the daemon finishes. It looks at the clock once a minute, because a timer
// that was set for the next period would miss a suspend or a step of the clock. Without a schedule it has no timer.
func (d *daemon) followSchedule() {
	if d.config.Options.ReadOnly() {
		return
	}
	for {
		var timer <-chan time.Time
		if delay := d.runScheduleIfDue(); delay > 0 {
			timer = time.After(delay)
		}
		select {
		case <-timer:
		case <-d.scheduleChanged:
		case <-d.ctx.Done():
			return
		}
	}
}

// runScheduleIfDue returns how long to wait before the next call, or zero if the schedule is off.
func (d *daemon) runScheduleIfDue() time.Duration {
	if d.lifecycle.acquire(scheduleUser) != serving {
		// A restore ends, and a restart can fail.
		return time.Second
	}
	defer d.lifecycle.release(scheduleUser)
	v := private.VolumeOf(d.volume)
	if v.ScheduleIsDue(time.Now()) && !d.isMountedReadOnly() {
		// The job logs its failures, and shows them in its status.
		_, _ = d.runSchedule(d.lifecycle.commandsContext())
	}
	switch status := v.Schedule(); {
	case status.Schedule.WatchesSpace():
		return spaceInterval
	case status.Schedule.IsOn() || status.Problem != nil:
		now := time.Now()
		return now.Truncate(time.Minute).Add(time.Minute).Sub(now)
	}
	return 0
}

func (d *daemon) runSchedule(ctx context.Context) (private.ScheduleOutcome, error) {
	defer d.watchSnapshots(ctx)()
	v, now := private.VolumeOf(d.volume.WithContext(ctx)), time.Now()
	// This drops cached pages, which a run for low space must not do every minute.
	if v.ScheduleMayTake(now) {
		d.server.WriteDirtyPages()
	}
	return v.RunSchedule(now)
}

func (d *daemon) setSchedule(c volumeCall, args api.ScheduleArgs) (api.ScheduleOutcome, error) {
	if err := schedule.CheckChange(args.Change); err != nil {
		return api.ScheduleOutcome{}, api.Errorf(api.CodeBadRequest, "%v", err)
	}
	v := private.VolumeOf(c.volume)
	if s, _ := schedule.Parse(args.Change); s.IsOn() && !v.Features().Has(features.Retention) {
		return api.ScheduleOutcome{}, features.Missing(features.Retention, d.config.Mountpoint)
	}
	if args.DryRun {
		outcome, err := v.PreviewSchedule(args.Change, time.Now())
		return d.describeRun(outcome), err
	}
	if err := d.checkWritable(); err != nil {
		return api.ScheduleOutcome{}, err
	}
	defer d.wakeSchedule()
	if err := v.ChangeSchedule(args.Change); err != nil {
		if c.ctx.Err() != nil {
			// The commit may go on, and the schedule must be woken after it. If it fails, the volume reports that by itself.
			_ = d.volume.WithContext(d.ctx).Sync()
		}
		return api.ScheduleOutcome{}, err
	}
	// The schedule is stored by now, so a run that fails is only its first problem, which the result has.
	outcome, _ := d.runSchedule(c.ctx)
	return d.describeRun(outcome), c.ctx.Err()
}

func (d *daemon) wakeSchedule() {
	select {
	case d.scheduleChanged <- struct{}{}:
	default:
	}
}

func (d *daemon) describeRun(o private.ScheduleOutcome) api.ScheduleOutcome {
	status := private.VolumeOf(d.volume).Schedule()
	status.Schedule = o.Schedule
	return api.ScheduleOutcome{
		Schedule: toapi.Schedule(status, d.isMountedReadOnly()), Created: api.Text(o.Created), Deleted: toapi.Deletion(o.Deletion),
	}
}
