package clean

import (
	"context"
	"errors"
	"slices"

	"github.com/gpufs/gpufs/internal/txn"
)

// Empty moves all live payloads out of some segments from ListSegments, however few dead bytes they have, and removes the segments.
// It skips those that are held or have uncommitted payloads, and leaves those with a payload that cannot be read.
func (c *Cleaner) Empty(ctx context.Context, listed []txn.SegmentInfo) error {
	if err := c.cleaning.Lock(ctx); err != nil {
		return err
	}
	defer c.cleaning.Unlock()
	if c.unreadable == nil {
		c.unreadable = map[uint64]bool{}
	}
	victims, err := c.txn.SealSegments(ctx, slices.DeleteFunc(slices.Clone(listed), func(s txn.SegmentInfo) bool { return c.IsHeld(s.Number) }))
	if err != nil {
		return err
	}
	moveErr := c.evacuate(ctx, victims)
	for i := range victims {
		// Sealing them again then skips those that are not empty.
		victims[i].LiveBytes = 0
	}
	return errors.Join(moveErr, c.removeIfEmptyLocked(ctx, victims))
}

// IsHeld reports whether a Hold keeps a segment.
func (c *Cleaner) IsHeld(segment uint64) bool { return c.holds.keep(segment) }
