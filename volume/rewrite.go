package volume

import (
	"context"

	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/vfs"
)

// Progress is told how much of some work is done. A total of zero means that the total is not known. If it returns an
// error, the work ends with that error.
type Progress func(done, total int64) error

// Outcome is what a job did to blocks.
type Outcome struct {
	// Files and LogicalBytes are what it looked at. A file with several names counts once for each.
	Files, LogicalBytes int64
	// Changed is the number of blocks that it shared or rewrote. Unreadable blocks are damaged, and were left as they are.
	Changed, Unreadable int64
	// StoredBefore and StoredAfter are the stored bytes of the whole volume.
	StoredBefore, StoredAfter int64
	// Excluded is the number of files that Delta has left alone, because their setting excludes the float codec. Serving is the number
	// of files that could not take a named base, because most of their blocks are bases themselves.
	Excluded, Serving int64
}

// Dedup makes equal blocks within the trees share one stored block. It changes no times, and works on a full disk.
func (v *Volume) Dedup(tops []Ino, progress Progress) (Outcome, error) {
	return v.runJob(jobs.Dedup, func(ctx context.Context) (jobs.Outcome, error) {
		return v.dedup.Run(ctx, internalInos(tops), jobs.Progress(progress))
	})
}

// Recompress rewrites those blocks of the trees that were not written under their file's current setting. It changes no
// times. A block that is shared by files with different settings gets the setting of the last.
func (v *Volume) Recompress(tops []Ino, progress Progress) (Outcome, error) {
	return v.runJob(jobs.Recompress, func(ctx context.Context) (jobs.Outcome, error) {
		return v.recompressor.Run(ctx, internalInos(tops), jobs.Progress(progress))
	})
}

// Delta stores the files in the trees as differences from similar files, where that is smaller. It changes no times, and needs
// the format feature "deltas".
//
// If base is zero, it looks among the trees for older files of tensors that have the same owner. Otherwise base is the one
// regular file to use, which may have any format and may be in a snapshot. The caller must be allowed to read it.
func (v *Volume) Delta(tops []Ino, base Ino, progress Progress) (Outcome, error) {
	return v.runJob(jobs.Delta, func(ctx context.Context) (jobs.Outcome, error) {
		return v.delta.Run(ctx, internalInos(tops), vfs.Ino(base), jobs.Progress(progress))
	})
}

// runJob runs a job that changes blocks. If the job is cut short, maintenance finishes what must be finished.
func (v *Volume) runJob(kind jobs.Kind, job func(context.Context) (jobs.Outcome, error)) (Outcome, error) {
	outcome, err := jobs.Run(v.ctx, v.scheduler, kind, func(ctx context.Context) (jobs.Outcome, error) {
		defer v.wakeMaintenance()
		return job(ctx)
	})
	return Outcome(outcome), publicError(err)
}

func internalInos(all []Ino) []vfs.Ino {
	return convertAll(all, func(ino Ino) vfs.Ino { return vfs.Ino(ino) })
}
