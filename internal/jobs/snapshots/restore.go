package snapshots

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// CheckRestore returns why BeginRestore would fail now, or nil.
func (j *Job) CheckRestore(ctx context.Context, name string) error {
	if _, err := j.txn.State().Snapshots.Find(name); err != nil {
		return err
	}
	release, err := j.claimRoom(ctx, true)
	if err == nil {
		release()
	}
	return err
}

// BeginRestore refuses all further changes to files, and records that the live tree is to become the named snapshot. It
// keeps the live tree as a new snapshot, which it returns. No file may be in use. FinishRestore does the work when the
// volume is next opened.
func (j *Job) BeginRestore(ctx context.Context, files *vfs.FS, name string) (undo Info, err error) {
	if err := j.listing.Lock(ctx); err != nil {
		return undo, err
	}
	defer j.listing.Unlock()
	s, err := j.txn.State().Snapshots.Find(name)
	if err != nil {
		return undo, err
	}
	release, err := j.claimRoom(ctx, true)
	if err != nil {
		return undo, err
	}
	defer release()
	files.ReclaimAllOrphans(ctx)
	j.txn.RefuseChanges()
	if err := j.txn.Sync(ctx); err != nil {
		return undo, err
	}
	undoName := j.unusedName("before-restore-", time.Now())
	err = j.txn.Commit(ctx, func(e *txn.Edit) error {
		undo = infoOf(e.BeginRestore(s, undoName))
		return nil
	})
	return undo, err
}

// FinishRestore completes a restore that has begun, if there is one. It must run before the file layer is created.
func (j *Job) FinishRestore(ctx context.Context, progress jobs.Progress) error {
	s, err := j.txn.State().BeingRestored()
	if err != nil || s == nil {
		return err
	}
	steps := steps{job: j, progress: progress}
	err = j.txn.Index.Durable().Replacements(s.Commit, func(replaced, record index.Record) error {
		// The commit also moves the replaced record to the history table.
		return steps.add(ctx, record, record.Size()+replaced.Size(), func(e *txn.Edit) error { return e.RestoreRecord(record) })
	})
	if err == nil {
		err = steps.finish(ctx, func(e *txn.Edit) { e.EndRestore(s) })
	}
	if err != nil {
		return errors.Join(fmt.Errorf("snapshot %q is not restored in full; meanwhile a mount with ro shows it", s.Name), err)
	}
	return nil
}
