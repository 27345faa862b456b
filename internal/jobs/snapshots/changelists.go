package snapshots

import (
	"context"
	"errors"

	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
)

// FillChangeLists completes the change lists of a store that got that feature when it had snapshots already. It goes on from
// where an earlier call ended, also after a crash. On a full disk it leaves the rest for later, since the lists only save time.
func (j *Job) FillChangeLists(ctx context.Context) error {
	for {
		hasGap, err := j.txn.Index.Durable().ChangeListsHaveGap()
		if err != nil || !hasGap {
			return err
		}
		err = j.fillStep(ctx)
		if errors.Is(err, errno.NoSpace) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (j *Job) fillStep(ctx context.Context) error {
	const bytesPerEntry, maxBytes = 32, 256 << 10
	bytes := min(j.MaxStepWeight*bytesPerEntry, maxBytes)
	claim := int64(txn.MetadataClaim + 3*bytes)
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := j.txn.Claims.IfRoom(ctx, 0, claim); err != nil {
		return err
	}
	defer j.txn.Claims.ReleaseRecords(claim)
	defer j.txn.WaitForIndexFile(ctx)
	return j.txn.Commit(ctx, func(e *txn.Edit) error { return e.FillChangeLists(bytes) })
}
