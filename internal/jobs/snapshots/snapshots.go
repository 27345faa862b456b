// Package snapshots creates, lists, compares, deletes and restores snapshots. It owns their names and the order of those
// operations; package txn keeps the records.
//
// Deleting and restoring each start with one commit that records the intent, and continue in steps. If they are cut
// short, Resume and FinishRestore continue them, also after a crash.
//
// Its locks come before all others, in this order:
//
//	sweeping  one deletion, until the records that only it needed are dropped
//	listing   one change to the list of snapshots
package snapshots

import (
	"context"
	"fmt"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

const maxSnapshots = 1 << 16

// Job manages the snapshots of one volume. It is safe for concurrent use.
type Job struct {
	// MaxStepWeight bounds one commit of a deletion or a restore. A record weighs one, and one more for every 4 blocks.
	MaxStepWeight int

	txn               *txn.Manager
	sweeping, listing wait.Mutex
}

// New returns a job whose steps each release about as many blocks as one commit should.
func New(m *txn.Manager) *Job { return &Job{txn: m, MaxStepWeight: int(m.MaxBlockWork() / 4)} }

// Resume continues the work that an unmount, a crash or a full disk has cut short.
func (j *Job) Resume(ctx context.Context) error {
	if err := j.resumeSweep(ctx); err != nil {
		return err
	}
	return j.FillChangeLists(ctx)
}

// Info describes a snapshot. volume.SnapshotInfo documents the fields.
type Info struct {
	Name                 string
	Time                 time.Time
	Inodes, LogicalBytes int64
	OwnBytes             int64
	Kind                 string
}

func infoOf(s *txn.Snapshot) Info {
	return Info{Name: s.Name, Time: s.Time, Inodes: s.Inodes, LogicalBytes: s.DataBytes, Kind: s.Kind.String()}
}

// List describes the snapshots as of the last commit, the oldest first.
func (j *Job) List(ctx context.Context) ([]Info, error) {
	all, committed := j.txn.State().Snapshots, j.txn.Index.Durable()
	// Deleting a snapshot would release the references of the pages that only it has.
	tallies := make(map[*txn.Snapshot]*index.Tally, len(all))
	for _, s := range all {
		tallies[s] = new(index.Tally)
	}
	err := committed.PastMapVersions(func(page index.Version) error {
		holders := all.Holding(page)
		if err := ctx.Err(); err != nil || len(holders) != 1 {
			return err
		}
		ids, err := page.Blocks()
		tallies[holders[0]].Add(ids...)
		return err
	})
	if err != nil {
		return nil, err
	}
	infos, table := make([]Info, len(all)), committed.BlockTable()
	for i, s := range all {
		infos[i] = infoOf(s)
		infos[i].OwnBytes, err = freedBy(tallies[s], table)
		if err != nil {
			return nil, err
		}
	}
	return infos, nil
}

// CheckName returns an error that says why a snapshot cannot have the name, or nil.
func CheckName(name string) error {
	if vfs.CheckName(name) != nil || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return fmt.Errorf("%q cannot name a snapshot; use 1 to %d bytes of text, other than . and .., without a slash",
			name, vfs.MaxNameLength)
	}
	return nil
}

// unusedName returns a prefix followed by the time, and by a number if that is taken.
func (j *Job) unusedName(prefix string, now time.Time) string {
	stem := prefix + now.UTC().Format("20060102T150405Z")
	name := stem
	for n := 2; j.txn.State().Snapshots.Named(name) != nil; n++ {
		name = fmt.Sprintf("%s-%d", stem, n)
	}
	return name
}

// Create makes a snapshot that has every change made before the call. An empty name stands for the current time.
func (j *Job) Create(ctx context.Context, name string) (Info, error) {
	return j.create(ctx, name, index.Manual, time.Now)
}

// CreateScheduled is Create for the schedule. It returns the name. The store must have the feature `retention`.
func (j *Job) CreateScheduled(ctx context.Context, now time.Time) (string, error) {
	info, err := j.create(ctx, j.ScheduledName(now), index.Scheduled, func() time.Time { return now })
	return info.Name, err
}

// ScheduledName returns the name that CreateScheduled would choose.
func (j *Job) ScheduledName(now time.Time) string { return j.unusedName("auto-", now) }

func (j *Job) create(ctx context.Context, name string, kind index.SnapshotKind, clock func() time.Time) (info Info, err error) {
	if err := j.listing.Lock(ctx); err != nil {
		return info, err
	}
	defer j.listing.Unlock()
	if name == "" {
		name = j.unusedName("", clock())
	}
	if err := CheckName(name); err != nil {
		return info, err
	}
	if j.txn.State().Snapshots.Named(name) != nil {
		return info, fmt.Errorf("there is a snapshot %q already; choose another name, or delete it first", name)
	}
	release, err := j.claimRoom(ctx, false)
	if err != nil {
		return info, err
	}
	defer release()
	err = j.txn.Commit(ctx, func(e *txn.Edit) error {
		s, err := e.AddSnapshotOfKind(name, kind, clock())
		if err == nil {
			info = infoOf(s)
		}
		return err
	})
	return info, err
}

// claimRoom checks that the volume can take another snapshot, and grows the reserve to what it must be afterwards.
func (j *Job) claimRoom(ctx context.Context, restoring bool) (release func(), err error) {
	if len(j.txn.State().Snapshots) >= maxSnapshots {
		return nil, fmt.Errorf("a volume can have %d snapshots; delete some first", maxSnapshots)
	}
	release, err = j.txn.Claims.Snapshot(ctx, restoring)
	return release, j.txn.Explain(err)
}
