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

func (v privateVolume) ReplayFailure() error {
	if v.txn.Redo.Loss() == nil {
		return nil
	}
	return v.Failure()
}
