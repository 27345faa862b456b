package backup

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/clean"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/txn"
)

// ErrNotItsCopy is the error for a target that has something which a copy would destroy.
var ErrNotItsCopy = errors.New("the target is not an unchanged copy of the source")

// whyAhead lists the ways in which a target gets ahead of its source.
const whyAhead = "either the source has gone back to an earlier state, or another store, such as one that was restored from " +
	"this backup, has since been copied to it"

var errDiverged = fmt.Errorf("%w: it has changes that the source has lost or never had (%s)", ErrNotItsCopy, whyAhead)

// openTarget opens the target, makes sure that it may be overwritten, and repairs its index and its log from each other.
func (c *copier) openTarget(ctx context.Context, to *store.Store, options txn.Options) (err error) {
	options.ReadOnly, options.Manual = false, true
	c.target, err = openWithIntactIndex(*to, options)
	if err != nil {
		return explainOpening(err)
	}
	c.cleaner = clean.New(c.target, func() {})
	c.target.Attach(txn.Hooks{MakeRoom: func(ctx context.Context) {
		c.moving.Lock()
		defer c.moving.Unlock()
		c.cleaner.MakeRoom(ctx)
	}})
	if c.target.Recovery.IndexProblem != nil {
		c.Repairs = append(c.Repairs, "rebuilt the index from the log")
	}
	c.Repairs = append(c.Repairs, c.target.Recovery.SetAside...)
	err = c.checkTarget()
	if err == nil {
		err = features.CheckCopy(c.source.Features(), c.target.Features())
	}
	if err == nil {
		err = c.repairLog(ctx)
	}
	if err != nil {
		return errors.Join(err, c.target.Close())
	}
	return nil
}

func explainOpening(err error) error {
	if txn.IsMetadataDamage(err) {
		return fmt.Errorf("cannot open the target: %w; or copy to a new folder or prefix", err)
	}
	return fmt.Errorf("cannot open the target: %w", err)
}

// openWithIntactIndex reads every record, and opens the store again with a rebuilt index if one is damaged.
func openWithIntactIndex(to store.Store, options txn.Options) (*txn.Manager, error) {
	m, err := txn.Open(&to, options)
	if err != nil {
		return nil, err
	}
	options.IndexDamage = m.Index.Export(func([]byte) error { return nil })
	if !errors.Is(options.IndexDamage, index.ErrDamaged) {
		return m, nil
	}
	to.Reserved = m.Claims.ReserveFileSize()
	if err := m.Close(); err != nil {
		return nil, err
	}
	return txn.Open(&to, options)
}

func (c *copier) repairLog(ctx context.Context) error {
	if err := c.target.CheckLog(ctx, c.target.LastCommit()); !c.target.Blocks.ProvesDamage(err) {
		return err
	}
	c.Repairs = append(c.Repairs, "wrote a new log from the index")
	return c.target.Checkpoint(ctx)
}

func (c *copier) checkTarget() error {
	source, target, state := c.source, c.target, c.target.State()
	switch {
	case target.Store.BlockSize() != source.Store.BlockSize():
		return fmt.Errorf("%w: its block size differs", ErrNotItsCopy)
	case target.Store.Superblock.ID == source.Store.Superblock.ID:
		return fmt.Errorf("%w: it is the same store", ErrNotItsCopy)
	case state.LastIno <= txn.Root && len(state.Snapshots) == 0:
		return nil
	case target.Origin() != source.Origin():
		return fmt.Errorf("%w: it has other files", ErrNotItsCopy)
	case state.CopyOf == 0:
		return fmt.Errorf("%w: it has changes of its own", ErrNotItsCopy)
	case state.CopyOf > source.Generation():
		return fmt.Errorf("%w: it is newer (%s)", ErrNotItsCopy, whyAhead)
	}
	return c.checkAncestry()
}

// checkAncestry looks for proof that the source does not descend from the target's state. A source that went back to an
// older commit, or was restored from an older copy, gives out the numbers of the target's inodes and blocks again.
func (c *copier) checkAncestry() error {
	source, target := c.source.State(), c.target.State()
	if target.LastIno > source.LastIno || target.LastBlock > source.LastBlock {
		return errDiverged
	}
	parted, err := txn.HasParted(c.source.Index.Reader, c.target.Index.Reader)
	if err != nil {
		return err
	}
	if parted {
		return errDiverged
	}
	// A store without records of its writers has only its files and blocks to go by.
	err = c.target.Index.Inodes(func(ino index.Ino, inTarget index.Inode) error {
		inSource, found, err := c.source.Index.Inode(ino)
		if found && !inSource.Birth.Equal(inTarget.Birth) {
			return errDiverged
		}
		return err
	})
	if err != nil {
		return err
	}
	sourceBlocks := c.source.Index.BlockTable()
	return c.target.Index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, inTarget index.Block) error {
		inSource, err := sourceBlocks.Find(id)
		if inSource.References > 0 && !txn.SamePlain(inSource, inTarget) {
			return errDiverged
		}
		return err
	})
}

// isPresent reports whether a block's segment exists, and is long enough.
func isPresent(b index.Block, segmentSizes map[uint64]int64) bool {
	return b.Offset+b.Extent() <= segmentSizes[b.Segment]
}

// tidyStaged keeps what an unfinished copy has staged, as far as it is still wanted, and frees the rest, which may be the
// very room that this copy needs. A segment of which more than a tenth is not wanted is given up whole.
func (c *copier) tidyStaged(ctx context.Context) error {
	c.unpinStaged()
	segments, err := c.target.ListSegments()
	if err != nil {
		return err
	}
	lastTrusted, err := c.lastTrustedStaged()
	if err != nil {
		return err
	}
	sourceBlocks, sizes := c.source.Index.BlockTable(), c.target.Blocks.SegmentSizes()
	isWanted := func(id index.BlockID, staged index.Block) (bool, error) {
		b, err := sourceBlocks.Find(id)
		return id <= lastTrusted && txn.SamePayload(b, staged) && isPresent(staged, sizes), err
	}
	wantedBytes := map[uint64]int64{}
	err = c.target.Index.Staged(func(id index.BlockID, staged index.Block) error {
		wanted, err := isWanted(id, staged)
		if wanted {
			wantedBytes[staged.Segment] += staged.Extent()
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, s := range segments {
		if wanted := wantedBytes[s.Number]; wanted > 0 && wanted+s.LiveBytes >= s.Size/10*9 {
			c.pin(s.Number)
		}
	}

	const maxDroppedPerCommit = 1 << 16
	var dropped []blocks.Ref
	err = c.target.Index.Durable().Staged(func(id index.BlockID, staged index.Block) error {
		if wanted, err := isWanted(id, staged); err != nil || wanted && c.pinned[staged.Segment] {
			return err
		}
		dropped = append(dropped, blocks.Ref{ID: id})
		if len(dropped) < maxDroppedPerCommit {
			return nil
		}
		err := c.commitStaged(ctx, dropped)
		dropped = dropped[:0]
		return err
	})
	if err != nil {
		return err
	}
	if err := c.commitStaged(ctx, dropped); err != nil {
		return err
	}
	return c.cleaner.RemoveEmptySegments(ctx)
}

func (c *copier) pin(segment uint64) {
	if !c.pinned[segment] && c.target.Blocks.PinSegment(segment) {
		c.pinned[segment] = true
	}
}

func (c *copier) unpinStaged() {
	for segment := range c.pinned {
		c.target.Blocks.UnpinSegment(segment)
	}
	clear(c.pinned)
}
