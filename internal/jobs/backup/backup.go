// Package backup makes one store a copy of another, snapshots and all. It implements gpufs copy.
//
// A copy is a store of its own, with its own segments and commits, whose blocks have the same ids as in the source. The
// payloads that the target lacks are appended unchanged, and staged by a series of commits, so that a copy which is cut
// short can continue (stage.go). One last commit then makes all records those of the source (txn.Manager.Adopt). Until
// that commit, the target's files are as they were.
//
// A target can also keep earlier copies, as snapshots that the source does not have (plan.go). The same commit adds and drops those.
//
// A copy never makes its target worse (deltas.go says what that takes for deltas), and repairs it where it can
// (target.go). If it reports no damaged block, the target has a readable log and index, and the segment of every block.
// With Verify, each block was also decoded there.
//
// A copy has the target to itself. Its workers share two locks, which are leaves: one for the set of lost segments, and
// one that keeps the target's cleaner from moving a block that a worker is reading.
package backup

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/clean"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/txn"
)

// Options configure a copy. volume.CopyOptions and private.CopyConfig document the fields.
type Options struct {
	Verify     bool
	Keep       *int
	Progress   jobs.Progress
	StillNeeds func(segments []uint64) error
	// CatchUp brings the source up to date. It is nil unless the source is a follower.
	CatchUp func(context.Context) (bool, error)
}

// Counts are numbers of blocks. volume.CopyReport documents the fields.
type Counts struct {
	Blocks, StoredBytes, DamagedBlocks         int64
	KeptBlocks, RepairedBlocks, VerifiedBlocks int64
}

func (c *Counts) add(more Counts) {
	c.Blocks += more.Blocks
	c.StoredBytes += more.StoredBytes
	c.DamagedBlocks += more.DamagedBlocks
	c.KeptBlocks += more.KeptBlocks
	c.RepairedBlocks += more.RepairedBlocks
	c.VerifiedBlocks += more.VerifiedBlocks
}

// Details are the part of a Report that is not public.
type Details struct {
	Keeping Keeping
	// LostKeptBlocks counts the blocks that are missing or damaged in the target, and that only its kept copies have.
	LostKeptBlocks int64
	// Only Preview sets Changes.
	Changes Changes
}

// Report is all that a copy did.
type Report struct {
	Counts
	Details
	// Repairs says what was repaired in the target, besides blocks.
	Repairs []string
	Removed txn.Removed
	// State and Usage describe the target afterwards. They are set only if the copy has succeeded.
	State *txn.State
	Usage txn.Usage
}

var errSourceMovedOn = errors.New("the source's writer has deleted data that this copy had not read yet; " +
	"run the command again, which keeps what is already copied")

// copier is one call of Copy.
type copier struct {
	Report
	Options
	source, target *txn.Manager
	cleaner        *clean.Cleaner // the target's
	// moving is held shared while a worker reads blocks in the target, and exclusively while the cleaner runs.
	moving sync.RWMutex

	doneBytes int64 // stored bytes so far, including those that the target already had
	// pinned has the target's segments with staged blocks, which the cleaner would take for dead.
	pinned map[uint64]bool
	// lastNeeded has each source segment that must still be read, with the last block that is needed from it.
	lastNeeded map[uint64]position
	// basesToVerify are verified in the target even without Verify. lostBases are intact in neither store.
	basesToVerify, lostBases bitset.Set[index.BlockID]

	lostMu sync.Mutex
	lost   map[uint64]bool // segments that the source's log names, but that do not exist
}

// Copy makes a store equal to a read-only source. The store must be new, or be an earlier copy that has not been changed
// since. If the source's writer is running, it must keep the segments that are needed: see Options.StillNeeds. In a
// bucket the grace period does that, and a copy that outlasts it catches up and tries again.
func Copy(ctx context.Context, source *txn.Manager, to *store.Store, targetOptions txn.Options, options Options) (Report, error) {
	c := &copier{Options: options, source: source, pinned: map[uint64]bool{}, lost: map[uint64]bool{}}
	if err := c.needLiveSegments(); err != nil {
		return c.Report, err
	}
	if err := c.openTarget(ctx, to, targetOptions); err != nil {
		return c.Report, err
	}
	err := c.checkReplacements(ctx)
	if err == nil {
		err = c.copyWithRetries(ctx)
	}
	if blockstore.IsFull(err) || errors.Is(err, errno.NoSpace) {
		err = c.explainFull()
	}
	if err == nil && len(c.Keeping.Copies) > 0 {
		err = c.checkKeptBlocks(ctx)
	}
	// The target is closed properly even if the copy was cancelled.
	ctx = context.WithoutCancel(ctx)
	if err != nil {
		if c.target.Blocks.LastSegment() > c.target.State().LastSegment {
			// If this fails too, the next writer at worst sets dead segments aside.
			_ = c.target.CommitLast(ctx)
		}
		c.target.Claims.FitReserve()
		return c.Report, errors.Join(err, c.target.Close())
	}
	c.unpinStaged()
	c.target.ReportUnlessFull("maintenance", c.cleaner.Maintain(ctx, txn.Routine))
	c.State = c.target.State()
	c.Usage, err = c.target.Usage()
	finishErr := c.cleaner.Finish(ctx)
	return c.Report, errors.Join(err, finishErr, c.target.Close())
}

func (c *copier) explainFull() error {
	const problem = "the target's disk is full, and the target is as it was; it needs room for the new blocks beside the old ones, so "
	// Deleting a snapshot that the source still has would not help, since the next run would copy it again.
	var deletable []string
	if stale := c.Keeping.RemovedSnapshots; len(stale) > 0 {
		deletable = append(deletable, fmt.Sprintf("snapshots that the source no longer has (such as %s)", stale[0]))
	}
	if len(c.Keeping.Copies)+len(c.Keeping.Expired) > len(c.Keeping.Added) {
		deletable = append(deletable, "kept copies")
	}
	if len(deletable) > 0 {
		return fmt.Errorf(problem+"free space there, raise its max_size, or mount it and delete %s with gpufs snapshot delete, "+
			"whose --dry-run says how much that frees; then unmount it, and run this again", strings.Join(deletable, " or "))
	}
	return errors.New(problem + "free space there or raise its max_size, and run this again")
}

func (c *copier) copyWithRetries(ctx context.Context) error {
	const maxAttempts = 5
	for attempt := 1; ; attempt++ {
		err := c.copyOnce(ctx)
		if !errors.Is(err, errSourceMovedOn) || c.CatchUp == nil || attempt == maxAttempts {
			return err
		}
		if _, err := c.CatchUp(ctx); err != nil {
			return err
		}
		// The source's writer may have enabled a feature meanwhile, and even a staged record may use it.
		if err := features.CheckCopy(c.source.Features(), c.target.Features()); err != nil {
			return err
		}
	}
}

func (c *copier) copyOnce(ctx context.Context) (err error) {
	if err := c.tidyStaged(ctx); err != nil {
		return err
	}
	if c.source.State().LastIno == 0 {
		// The source has never been mounted for writing.
		return nil
	}
	p := planner{source: c.source, target: c.target.Index.Reader, targetState: c.target.State(), now: time.Now()}
	adoption, err := p.plan(c.Keep)
	if err != nil {
		return err
	}
	c.Keeping = p.result
	c.doneBytes, c.DamagedBlocks, c.KeptBlocks, c.VerifiedBlocks = 0, 0, 0, 0
	c.lostBases = bitset.Set[index.BlockID]{}
	c.basesToVerify, err = c.findBasesToVerify()
	if err != nil {
		return err
	}
	if err := c.findNeededSegments(); err != nil {
		return err
	}
	if err := c.stageAll(ctx); err != nil {
		return err
	}
	if adoption.Snapshots != nil {
		if err := c.stageKeptDeltas(ctx); err != nil {
			return err
		}
	}
	c.Removed, err = c.target.Adopt(c.source, adoption)
	if !errors.Is(err, errno.NoSpace) {
		return err
	}
	// Cleaning moves blocks, so the commit must be made afresh afterwards.
	if err := c.target.Claims.MakeRoom(ctx); err != nil {
		return err
	}
	c.Removed, err = c.target.Adopt(c.source, adoption)
	return err
}
