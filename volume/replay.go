package volume

import (
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/index"
)

// A replay that fails has changed nothing but this process's own memory, so Open closes all layers and starts again.
var (
	errReplayNeedsRebuild = errors.New("replaying the uncommitted changes")
	errReplayFailed       = errors.New("the uncommitted changes cannot be replayed")
)

// replay brings back the changes that were not committed when a daemon crashed.
func (l *layers) replay(rebuiltIndex bool) error {
	err := l.files.Replay()
	switch {
	case err == nil:
		return l.txn.FinishReplay()
	case errors.Is(err, index.ErrDamaged) && !rebuiltIndex:
		return fmt.Errorf("%w: %w", errReplayNeedsRebuild, err)
	}
	l.txn.Redo.Refuse(err)
	return errReplayFailed
}

// ReplayFailure is nil unless the volume's memory is kept, and acknowledged changes were lost with the last process that used it.
// It then says why. Such a volume is as of its last commit, and takes no changes. Close accepts the loss, and the next Open is as
// usual, unless a mount is still waiting to be adopted.
func (v *Volume) ReplayFailure() error {
	if v.txn.Redo.Loss() == nil {
		return nil
	}
	return v.Failure()
}
