package jobs

import (
	"context"
	"sync"
	"time"
)

// Task is a background job that runs only when it has been woken, so an idle volume does nothing. Two runs never
// overlap. A nil Task ignores all calls, which suits a volume without background work.
type Task struct {
	scheduler *Scheduler
	kind      Kind
	job       func(context.Context)

	mu      sync.Mutex // guards all below
	timer   *time.Timer
	dueAt   time.Time // zero unless a run is wanted
	running bool
}

// NewTask returns a task that has not been woken yet.
func (s *Scheduler) NewTask(kind Kind, job func(context.Context)) *Task {
	return &Task{scheduler: s, kind: kind, job: job}
}

// Wake makes the task start within the delay. If it is running then, it starts again as soon as it has ended.
func (t *Task) Wake(delay time.Duration) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if dueAt := time.Now().Add(delay); t.dueAt.IsZero() || dueAt.Before(t.dueAt) {
		t.dueAt = dueAt
		t.setTimer()
	}
}

// setTimer needs the mutex.
func (t *Task) setTimer() {
	if t.timer != nil {
		t.timer.Stop()
	}
	if !t.running && !t.dueAt.IsZero() && t.scheduler.ctx.Err() == nil {
		t.timer = time.AfterFunc(time.Until(t.dueAt), t.run)
	}
}

func (t *Task) run() {
	t.mu.Lock()
	// A timer that was replaced may have fired all the same.
	start := !t.running && !t.dueAt.IsZero() && t.scheduler.ctx.Err() == nil && t.scheduler.begin()
	if start {
		t.running, t.dueAt = true, time.Time{}
	}
	t.mu.Unlock()
	if !start {
		return
	}
	defer t.scheduler.running.Done()
	end := t.scheduler.count(t.kind)
	t.job(t.scheduler.ctx)
	end()

	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = false
	t.setTimer()
}
