package volume

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/snapshots"
	"github.com/gpufs/gpufs/internal/private"
)

// SnapshotInfo describes a snapshot.
type SnapshotInfo struct {
	Name                 string
	Time                 time.Time
	Inodes, LogicalBytes int64
	// OwnBytes is the stored data that nothing else holds, and that deleting the snapshot would free.
	OwnBytes int64
	// Kind says who made the snapshot: "manual" for a user, "scheduled" for the schedule, or "copy" for gpufs copy --keep.
	Kind string
}

// CheckSnapshotName returns an error that says why a snapshot cannot have the name, or nil.
func CheckSnapshotName(name string) error { return snapshots.CheckName(name) }

// Snapshots lists the snapshots, the oldest first.
func (v *Volume) Snapshots() ([]SnapshotInfo, error) {
	all, err := jobs.Run(v.ctx, v.scheduler, jobs.Measure, func(ctx context.Context) ([]snapshots.Info, error) {
		// A volume that has failed is described as of its last commit.
		_ = v.txn.Sync(ctx)
		return v.snapshots.List(ctx)
	})
	infos := make([]SnapshotInfo, len(all))
	for i, info := range all {
		infos[i] = SnapshotInfo(info)
	}
	return infos, err
}

// CreateSnapshot makes a snapshot that has every change made before the call. An empty name stands for the current time.
func (v *Volume) CreateSnapshot(name string) (info SnapshotInfo, err error) {
	created, err := jobs.RunUninterrupted(v.ctx, v.scheduler, func() (snapshots.Info, error) {
		// The snapshot's commit would otherwise have to rewrite the maps of large deleted files, to leave them out.
		v.reclaimDeleted(v.ctx)
		return v.snapshots.Create(v.ctx, name)
	})
	return SnapshotInfo(created), publicError(err)
}

// DeleteSnapshot removes a snapshot at once, and then frees what only it held. If that is cut short, it continues in the
// background, also after a crash. It works on a full disk.
func (v *Volume) DeleteSnapshot(name string, progress Progress) (o Outcome, err error) {
	return v.runJob(jobs.Snapshot, func(ctx context.Context) (jobs.Outcome, error) {
		return v.snapshots.Delete(ctx, name, jobs.Progress(progress))
	})
}

func (v privateVolume) DiffSnapshots(older, newer string, each func(snapshots.Change) error) error {
	return publicError(v.scheduler.Do(v.ctx, jobs.Measure, func(ctx context.Context) error {
		if newer == "" {
			// A volume that has failed is described as of its last commit.
			_ = v.txn.Sync(ctx)
		}
		return v.snapshots.Diff(ctx, older, newer, each)
	}))
}

func (v privateVolume) DeleteSnapshots(names []string, progress jobs.Progress) (freed int64, err error) {
	doomed, err := v.txn.State().Snapshots.FindAll(names)
	if err != nil {
		return 0, err
	}
	freed, err = jobs.Run(v.ctx, v.scheduler, jobs.Snapshot, func(ctx context.Context) (int64, error) {
		defer v.wakeMaintenance()
		return v.snapshots.DeleteSet(ctx, doomed, progress)
	})
	return freed, publicError(err)
}

func (v privateVolume) FreedByDeleting(names []string) (int64, error) {
	doomed, err := v.txn.State().Snapshots.FindAll(names)
	if err != nil {
		return 0, err
	}
	bytes, err := jobs.Run(v.ctx, v.scheduler, jobs.Measure, func(ctx context.Context) (int64, error) {
		// A volume that has failed is described as of its last commit.
		_ = v.txn.Sync(ctx)
		return v.snapshots.WouldFree(ctx, doomed)
	})
	return bytes, publicError(err)
}

func (v privateVolume) HeldForTree(path string, top private.Ino) (bytes int64, names []string, err error) {
	held, err := jobs.Run(v.ctx, v.scheduler, jobs.Measure, func(ctx context.Context) (snapshots.Held, error) {
		// A volume that has failed is described as of its last commit.
		_ = v.txn.Sync(ctx)
		return v.snapshots.HeldForTree(ctx, path, top.InIndex())
	})
	return held.Bytes, held.Snapshots, publicError(err)
}

// CheckRestore returns why BeginRestore would fail now, or nil.
func (v *Volume) CheckRestore(name string) error {
	return publicError(v.snapshots.CheckRestore(v.ctx, name))
}

// BeginRestore keeps the live tree as a new snapshot, which it returns, and refuses all further changes. When the volume is
// next opened, its live tree is that of the named snapshot. No file may be in use, and no context can cancel it.
func (v *Volume) BeginRestore(name string) (undo SnapshotInfo, err error) {
	info, err := v.snapshots.BeginRestore(context.Background(), v.files, name)
	return SnapshotInfo(info), publicError(err)
}
