package backup

import (
	"errors"
	"io/fs"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/metalog"
)

// confirmLoss returns nil if an error from reading a block of the source shows that the block is lost. It returns an
// error if the block only cannot be reached now, or if the source's writer has moved it.
func (c *copier) confirmLoss(b index.Block, readErr error) error {
	if !c.source.Blocks.ProvesDamage(readErr) {
		return readErr
	}
	writerMayBeRunning := c.source.Store.PrivateIndex
	if !errors.Is(readErr, fs.ErrNotExist) || !writerMayBeRunning {
		return nil
	}
	c.lostMu.Lock()
	defer c.lostMu.Unlock()
	if !c.lost[b.Segment] {
		if err := c.findLostSegments(); err != nil {
			return err
		}
	}
	if !c.lost[b.Segment] {
		return errSourceMovedOn
	}
	return nil
}

// findLostSegments compares the source's segments with its log as it is now. A writer removes a segment only after a
// commit that empties it. So a segment that is missing first, and is in use according to the log afterwards, is lost.
func (c *copier) findLostSegments() error {
	present, err := c.source.Store.Disk.List(blockstore.Segment, 0)
	if err != nil {
		return err
	}
	inUse, err := c.segmentsInUseNow()
	if store.IsLost(err) {
		return errSourceMovedOn
	}
	if err != nil {
		return err
	}
	for number := range inUse {
		if _, found := present[number]; !found && number <= c.source.State().LastSegment {
			c.lost[number] = true
		}
	}
	return nil
}

func (c *copier) segmentsInUseNow() (map[uint64]bool, error) {
	log, err := c.source.OpenLog()
	if err != nil {
		return nil, err
	}
	inUse, base := map[uint64]bool{}, metalog.Position{}
	applyPart := func(part []byte) error { return index.FollowSegments(inUse, part) }
	for _, commit := range log.Checkpoints() {
		if position, err := log.ReadCheckpoint(commit, applyPart); err == nil {
			base = position
			break
		}
		// That checkpoint may still be being written.
		clear(inUse)
	}
	_, err = log.Replay(base, func(_ metalog.Link, parts [][]byte) error {
		for _, part := range parts {
			if err := applyPart(part); err != nil {
				return err
			}
		}
		return nil
	})
	return inUse, err
}
