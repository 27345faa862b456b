package volume

import (
	"context"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/check"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/txn"
)

// Usage is how much a volume holds, as of its last commit, and how much more it could.
type Usage struct {
	Inodes    int64
	Snapshots int
	// LogicalBytes is the files' data without holes. StoredBytes is what that and the snapshots' data take after
	// compression.
	LogicalBytes, StoredBytes int64
	// DiskBytes is all that the store occupies, including ReserveBytes. FreeBytes is how much more data it accepts, counted
	// before compression.
	DiskBytes, ReserveBytes, FreeBytes int64
	BlockSize                          int
	// HeldBytes is the dead space that cannot be given back until a running copy has read its segments.
	HeldBytes int64
}

func publicUsage(state *txn.State, u txn.Usage, blockSize int) Usage {
	return Usage{
		Inodes: state.Inodes, Snapshots: len(state.Snapshots), LogicalBytes: state.DataBytes, StoredBytes: state.StoredBytes,
		DiskBytes: u.DiskBytes, ReserveBytes: u.ReserveBytes, FreeBytes: u.FreeBytes, BlockSize: blockSize,
	}
}

// Usage never waits for a commit or for a bucket.
func (v *Volume) Usage() (Usage, error) {
	disk, err := v.txn.Usage()
	usage := publicUsage(v.txn.State(), disk, v.txn.Store.Superblock.BlockSize)
	usage.HeldBytes = v.cleaner.HeldBytes()
	return usage, err
}

// Activity is what a volume has done since it was opened, and how full its buffers are now.
type Activity struct {
	// BytesWritten and BytesRead count the data of files.
	BytesWritten, BytesRead int64
	Commits                 int64
	// BufferedBytes is the part of BufferBytes, the size of the write buffers, that holds dirty blocks.
	BufferedBytes, BufferBytes int64
	// BytesMoved is the size of the payloads that the cleaner has copied, and BytesRemoved that of the segments it removed.
	BytesMoved, BytesRemoved int64
	// BytesLost were written through shared mappings, and could not be stored.
	BytesLost int64
	// PendingFiles is about how many closed files delta=auto and dedup=auto have yet to look at. Zero is exact.
	PendingFiles int64
	// PendingProblem says why those files are waiting, or is empty.
	PendingProblem string
}

// Activity never waits for a commit or for a bucket.
func (v *Volume) Activity() Activity {
	a := v.files.Activity()
	moved, removed := v.cleaner.Activity()
	pending, problem := v.auto.Status()
	return Activity{
		PendingFiles: pending, PendingProblem: problem,
		BytesWritten: a.BytesWritten, BytesRead: a.BytesRead, Commits: v.txn.CommitCount(),
		BufferedBytes: a.BufferedBytes, BufferBytes: a.BufferBytes, BytesMoved: moved, BytesRemoved: removed, BytesLost: a.BytesLost,
	}
}

func (v privateVolume) Contents(earlier private.Contents) (private.Contents, error) {
	commit := v.txn.LastCommit()
	if earlier.Measured && earlier.Commit == commit {
		return earlier, nil
	}
	// The bitmap takes a 64th of the memory budget. By default that is enough for 8 TiB in one pass.
	idsPerPass := index.BlockID(v.txn.Blocks.Memory.Budget / 64 * 8)
	c, err := jobs.Run(v.ctx, v.scheduler, jobs.Measure, func(ctx context.Context) (check.Contents, error) {
		return check.MeasureContents(ctx, v.txn, idsPerPass)
	})
	return private.Contents{
		PlainBytes: c.PlainBytes, StoredBytes: c.StoredBytes, SnapshotBytes: c.SnapshotBytes,
		DeltaPlainBytes: c.DeltaPlainBytes, DeltaBytes: c.DeltaBytes, StrandedBytes: c.StrandedBytes,
		Measured: err == nil, Commit: commit,
	}, err
}
