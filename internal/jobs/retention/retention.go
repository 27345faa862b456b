// Package retention takes the snapshots of the schedule, and chooses the snapshots that the schedule and prune delete.
// Package schedule has the rules, and package snapshots does the creating and deleting.
//
// The job has no timer and reads no clock. The daemon asks IsDue now and then, and calls Run, because only the daemon can fetch
// mapped pages from the kernel and tell it of new names. All that the job needs is in the schedule's setting and the list of
// snapshots, so after a crash the first Run does whatever was left.
//
// The lock `running` comes before those of package snapshots. The other mutex is a leaf.
package retention

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/snapshots"
	"github.com/gpufs/gpufs/internal/schedule"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// retryDelay follows a run that has failed, or that could do nothing about low space.
const retryDelay = time.Minute

var scheduleSetting = index.CopiedSetting("schedule")

// Job runs the schedule of one volume. It is safe for concurrent use.
type Job struct {
	txn       *txn.Manager
	files     *vfs.FS
	snapshots *snapshots.Job

	// running is held for a run, and for a change of the schedule.
	running wait.Mutex

	mu sync.Mutex // guards all below
	// checked is the time of the last run that has found the period's snapshot taken or needless. It is zero at first.
	checked time.Time
	// No run is due before retryAt, and none for low space before spaceRetryAt.
	retryAt, spaceRetryAt time.Time
	problem               error // of the last run
	// shortage is why the last run could not restore min_free, or nil.
	shortage error
}

// New returns the job of a volume.
func New(m *txn.Manager, files *vfs.FS, s *snapshots.Job) *Job {
	return &Job{txn: m, files: files, snapshots: s}
}

// Deletion describes some snapshots that were deleted together, or would be.
type Deletion struct {
	Names      []string
	FreedBytes int64
}

// Outcome is what a run did, or would do.
type Outcome struct {
	Schedule schedule.Schedule
	// Created is the name of the new snapshot, or empty.
	Created string
	Deletion
}

// Status describes the schedule.
type Status struct {
	Schedule schedule.Schedule
	// Last is the time of the newest scheduled snapshot, or zero.
	Last time.Time
	// InCopy means that the schedule does nothing, because the store is an unchanged copy that must stay equal to its source.
	InCopy bool
	// Problem is why the last run has failed or could not restore min_free, or nil.
	Problem error
}

// Status never waits for a commit.
func (j *Job) Status() Status {
	state := j.txn.State()
	s, err := j.stored()
	status := Status{Schedule: s, InCopy: state.CopyOf != 0, Problem: err}
	if newest := newestScheduled(state.Snapshots); newest != nil {
		status.Last = newest.Time
	}
	if s.IsOn() {
		j.mu.Lock()
		defer j.mu.Unlock()
		status.Problem = cmp.Or(j.problem, j.shortage)
	}
	return status
}

func (j *Job) stored() (schedule.Schedule, error) {
	text, err := j.txn.Index.Durable().Setting(scheduleSetting)
	if err != nil {
		return schedule.Schedule{}, err
	}
	s, err := schedule.Parse(text)
	if err != nil {
		err = fmt.Errorf("the stored schedule is not valid (%w); run gpufs snapshot schedule MOUNTPOINT off, and set it again", err)
	}
	return s, err
}

// changed returns the stored schedule after a change. Switching it off works even if it cannot be read.
func (j *Job) changed(change string) (schedule.Schedule, error) {
	old, err := j.stored()
	if err != nil && !strings.EqualFold(change, schedule.Schedule{}.String()) {
		return old, err
	}
	s, err := old.With(change)
	if err == nil && s.IsOn() {
		err = j.txn.Features().Require(features.Retention)
	}
	return s, err
}

// Change applies a change in the words of schedule.Schedule.With, and stores the result. It makes a run due. It works on a
// full disk, since the reserve always has room for a commit that is this small.
func (j *Job) Change(ctx context.Context, change string) error {
	if err := j.txn.CheckWritable(); err != nil {
		return j.txn.Explain(err)
	}
	if err := j.running.Lock(ctx); err != nil {
		return err
	}
	defer j.running.Unlock()
	s, err := j.changed(change)
	if err != nil {
		return err
	}
	if old, err := j.stored(); err == nil && old == s {
		return nil
	}
	text := ""
	if s.IsOn() {
		text = s.String()
	}
	j.mu.Lock()
	j.checked, j.retryAt, j.spaceRetryAt, j.problem, j.shortage = time.Time{}, time.Time{}, time.Time{}, nil, nil
	j.mu.Unlock()
	return j.txn.Commit(ctx, func(e *txn.Edit) error {
		e.SetSetting(scheduleSetting, text)
		return nil
	})
}

// mayRun reports whether the schedule may change the volume.
func (j *Job) mayRun(s schedule.Schedule) bool {
	return s.IsOn() && j.txn.CheckWritable() == nil && j.txn.State().CopyOf == 0
}

// IsDue reports whether Run has anything to look at. It is cheap, and never waits for a commit.
func (j *Job) IsDue(now time.Time) bool {
	s, err := j.stored()
	if err != nil || !j.mayRun(s) {
		return false
	}
	j.mu.Lock()
	checked, retryAt, spaceRetryAt := j.checked, j.retryAt, j.spaceRetryAt
	failed, wasShort := j.problem != nil, j.shortage != nil
	j.mu.Unlock()
	if now.Before(retryAt) {
		return false
	}
	if failed || s.IsDue(checked, now) {
		return true
	}
	missing, _, err := j.missingSpace(s)
	if err == nil && missing <= 0 {
		// A run must note that the shortage is over.
		return wasShort
	}
	return err == nil && !now.Before(spaceRetryAt)
}

// MayTake reports whether Run may take a snapshot, rather than only delete some. It is as cheap as IsDue.
func (j *Job) MayTake(now time.Time) bool {
	s, err := j.stored()
	if err != nil || !j.mayRun(s) || !j.isUnchecked(s, now) {
		return false
	}
	newest := newestScheduled(j.txn.State().Snapshots)
	return newest == nil || s.IsDue(newest.Time, now)
}

// isUnchecked reports whether no run has yet found the present period's snapshot taken or needless.
func (j *Job) isUnchecked(s schedule.Schedule, now time.Time) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return s.IsDue(j.checked, now)
}

// Run takes the snapshot that is due, deletes those that have expired, and then those that must go for lack of space. Periods
// are those of now's time zone. A step that fails does not stop the later ones, since deleting may be the cure.
func (j *Job) Run(ctx context.Context, now time.Time) (o Outcome, err error) {
	if err := j.running.Lock(ctx); err != nil {
		return o, err
	}
	defer j.running.Unlock()
	o.Schedule, err = j.stored()
	if err != nil || !j.mayRun(o.Schedule) {
		return o, err
	}
	var takeErr error
	o.Created, takeErr = j.Take(ctx, o.Schedule, now)
	expireErr := j.delete(ctx, Expired(o.Schedule, j.txn.State().Snapshots, now.Location()), &o.Deletion)
	err = errors.Join(takeErr, expireErr, j.dropForSpace(ctx, o.Schedule, now, &o.Deletion))
	if ctx.Err() != nil {
		// The next run must finish the work.
		j.mu.Lock()
		defer j.mu.Unlock()
		j.checked = time.Time{}
		return o, err
	}
	j.noteRun(now, o, err)
	j.noteShortage(o.Schedule, now)
	return o, err
}

// noteRun decides when to try again after a failure. A failure that lasts is logged only once.
func (j *Job) noteRun(now time.Time, o Outcome, err error) {
	j.mu.Lock()
	hadProblem := j.problem != nil
	j.problem, j.retryAt = err, time.Time{}
	if err != nil && len(o.Names) == 0 {
		j.retryAt = now.Add(retryDelay)
	}
	j.mu.Unlock()
	if !hadProblem {
		j.txn.Report("the snapshot schedule", err)
	} else if err == nil {
		j.txn.Logger().Info("the snapshot schedule works again")
	}
}

// Take is the first step of Run. It returns the name of the new snapshot, or "" if none is needed.
func (j *Job) Take(ctx context.Context, s schedule.Schedule, now time.Time) (name string, err error) {
	if !j.isUnchecked(s, now) {
		return "", nil
	}
	needed, err := j.needsSnapshot(ctx, s, now)
	if err != nil {
		return "", err
	}
	if needed {
		// The snapshot's commit would otherwise have to rewrite the maps of large deleted files, to leave them out.
		j.txn.Report("removing a deleted file", j.files.ReclaimDeleted(ctx))
		if name, err = j.snapshots.CreateScheduled(ctx, now); err != nil {
			return "", err
		}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.checked = now
	return name, nil
}

// needsSnapshot compares with the newest scheduled snapshot, and with no other, because a user may delete one of their own
// at any time.
func (j *Job) needsSnapshot(ctx context.Context, s schedule.Schedule, now time.Time) (bool, error) {
	newest := newestScheduled(j.txn.State().Snapshots)
	if newest == nil {
		return s.IsOn(), nil
	}
	if !s.IsDue(newest.Time, now) {
		return false, nil
	}
	if err := j.txn.Sync(ctx); err != nil {
		return false, err
	}
	changed, err := j.txn.Index.Durable().ChangedSince(newest.Commit, ctx.Err)
	if newest.Deleted.Load() {
		// Its history may have gone during the search.
		return true, nil
	}
	return changed, err
}

// Preview returns what Change and then Run would do. It changes nothing.
func (j *Job) Preview(ctx context.Context, change string, now time.Time) (o Outcome, err error) {
	o.Schedule, err = j.changed(change)
	if err != nil || !o.Schedule.IsOn() {
		return o, err
	}
	if err := j.txn.Sync(ctx); err != nil {
		return o, err
	}
	needed, err := j.needsSnapshot(ctx, o.Schedule, now)
	if err != nil {
		return o, err
	}
	all := ofKind(j.txn.State().Snapshots, index.Scheduled)
	if needed {
		o.Created = j.snapshots.ScheduledName(now)
		all = append(all, &txn.Snapshot{Snapshot: index.Snapshot{Kind: index.Scheduled, Time: now}})
	}
	doomed, _, err := j.enoughForSpace(ctx, o.Schedule, all, Expired(o.Schedule, all, now.Location()))
	if err != nil {
		return o, err
	}
	o.Deletion, err = j.wouldDelete(ctx, doomed)
	return o, err
}

// Expired returns the scheduled snapshots in a list that the schedule no longer keeps.
func Expired(s schedule.Schedule, all txn.Snapshots, zone *time.Location) (expired txn.Snapshots) {
	scheduled := ofKind(all, index.Scheduled)
	times := make([]time.Time, len(scheduled))
	for i, snapshot := range scheduled {
		times[i] = snapshot.Time
	}
	for i, keep := range s.Keeps(times, zone) {
		if !keep {
			expired = append(expired, scheduled[i])
		}
	}
	return expired
}

// delete deletes some snapshots, and adds them to a result.
func (j *Job) delete(ctx context.Context, doomed txn.Snapshots, d *Deletion) error {
	if len(doomed) == 0 {
		return nil
	}
	freed, err := j.snapshots.DeleteSet(ctx, doomed, nil)
	d.FreedBytes += freed
	for _, s := range doomed {
		if s.Deleted.Load() {
			d.Names = append(d.Names, s.Name)
		}
	}
	return err
}

func (j *Job) wouldDelete(ctx context.Context, doomed txn.Snapshots) (d Deletion, err error) {
	d.Names = Names(doomed)
	d.FreedBytes, err = j.snapshots.WouldFree(ctx, doomed)
	return d, err
}

// Names returns the names of some snapshots.
func Names(list txn.Snapshots) (names []string) {
	for _, s := range list {
		names = append(names, s.Name)
	}
	return names
}

func ofKind(all txn.Snapshots, kind index.SnapshotKind) txn.Snapshots {
	return slices.DeleteFunc(slices.Clone(all), func(s *txn.Snapshot) bool { return s.Kind != kind })
}

func newestScheduled(all txn.Snapshots) *txn.Snapshot {
	for _, s := range slices.Backward(all) {
		if s.Kind == index.Scheduled {
			return s
		}
	}
	return nil
}
