package scrub

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/internal/jobs"
)

const (
	// maxSleep bounds the wait for the next scrub, since a timer misses a suspend or a step of the clock.
	maxSleep   = time.Hour
	retryDelay = time.Minute
)

// background is the part of a Job that starts scrubs by itself. The job's mutex guards it.
type background struct {
	interval time.Duration
	task     *jobs.Task // nil unless there is an interval
	// commands counts the calls of Run. While there are any, nothing runs in the background.
	commands int
	// cancel ends the scrub in the background. It is nil unless one is running.
	cancel context.CancelFunc
}

// Start makes a scrub begin in the background whenever an interval has passed since the last has ended, unless the interval
// is zero. Call Start at most once.
func (j *Job) Start(scheduler *jobs.Scheduler, interval time.Duration) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.interval = interval
	if interval > 0 {
		j.task = scheduler.NewTask(jobs.Scrub, j.runInBackground)
		j.task.Wake(0)
	}
}

// suspendBackground ends the scrub in the background, and starts no other until resume is called.
func (j *Job) suspendBackground() (resume func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.commands++
	if j.cancel != nil {
		j.cancel()
	}
	return func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.commands--
		j.task.Wake(0)
	}
}

func (j *Job) runInBackground(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	task, hadProblem, isDue := j.beginIfDue(cancel)
	if !isDue {
		return
	}
	err := j.running.Lock(ctx)
	if err == nil {
		_, err = j.runLocked(ctx, nil, nil)
		j.running.Unlock()
	}
	j.mu.Lock()
	j.cancel = nil
	j.mu.Unlock()
	if err == nil {
		task.Wake(0)
		return
	}
	// A failure that lasts is logged only once.
	if !hadProblem && ctx.Err() == nil {
		j.txn.Report("the scrub", err)
	}
	task.Wake(retryDelay)
}

// beginIfDue registers the function that ends a scrub which is due. If none is due, it sets the task's timer.
func (j *Job) beginIfDue(cancel context.CancelFunc) (task *jobs.Task, hadProblem, isDue bool) {
	var writers *Summary
	if j.txn.Follows() {
		// The writer's scrubs read the same objects.
		writers = readState(j.txn).Last
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.commands > 0 {
		return nil, false, false
	}
	if writers != nil && (j.state.Last == nil || writers.Ended.After(j.state.Last.Ended)) {
		j.state.Last = writers
	}
	if delay := j.state.timeUntilDue(j.interval, time.Now()); delay > 0 {
		j.task.Wake(min(delay, maxSleep))
		return nil, false, false
	}
	j.cancel = cancel
	return j.task, j.problem != nil, true
}

// timeUntilDue does not believe an end that lies over an interval ahead, since a wrong clock must not put scrubs off for years.
func (s state) timeUntilDue(interval time.Duration, now time.Time) time.Duration {
	if s.Current != nil || s.Last == nil || s.Last.Ended.Sub(now) > interval {
		return 0
	}
	return s.Last.Ended.Add(interval).Sub(now)
}
