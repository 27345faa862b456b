package delta

import (
	"context"
	"errors"
	"runtime"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/jobs/recompress"
	"github.com/gpufs/gpufs/internal/relatives"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

const (
	// maxWorkers is enough to keep the GPU's lanes busy, though a batch spends most of its time being read, checked and appended.
	maxWorkers = 7
	// commitBlocks is how many blocks share a commit.
	commitBlocks = 4096

	// A match is judged in pieces of up to pieceBlocks. A piece with minTrialBlocks or more is converted only if a trial gains,
	// which takes one of its blocks, and one more for each blocksPerTrial.
	pieceBlocks    = 256
	minTrialBlocks = 8
	blocksPerTrial = 128
)

// converter carries out plans, one after another.
type converter struct {
	*run
	rewriter   *recompress.Rewriter
	workers    []worker
	unreadable atomic.Int64

	// room is shared by the workers that stage and commit. One whose batch does not fit takes it alone, so that no other holds
	// a claim or takes what the cleaner frees.
	room sync.RWMutex

	mu           sync.Mutex // guards all below, and is not held during a commit
	staged       []recompress.Staged
	stagedBlocks int
	changed      int64
}

func (r *run) withConverter(ctx context.Context, work func(*converter) error) error {
	return r.recompressor.RewriteFor(ctx, r.pass, func(w *recompress.Rewriter) error {
		c := &converter{run: r, rewriter: w, workers: make([]worker, min(runtime.GOMAXPROCS(0)+1, maxWorkers))}
		for i := range c.workers {
			defer c.workers[i].free()
		}
		return work(c)
	})
}

// conversion is the work on one file.
type conversion struct {
	*converter
	file    *relatives.File
	setting codec.Setting
	// depth is the greatest that a block may get. matches says where the base bytes come from.
	depth   int
	matches relatives.Matches

	// window has the file's blocks within windowSpan. Listing them tensor by tensor would decode each page of the index many times.
	window     []vfs.NumberedBlock
	windowSpan txn.Span
}

// site is a block that may become a delta.
type site struct {
	vfs.NumberedBlock
	// verdict is nil unless this is a trial, whose payload is not kept. The trial sets it if the piece is worth converting.
	verdict *atomic.Bool
}

// convert returns once the file's deltas are committed, since the next file's plan depends on them.
func (c *converter) convert(ctx context.Context, file *relatives.File, plan relatives.Plan, report func(offset int64) error) error {
	if len(plan.Matches) == 0 {
		return nil
	}
	v := &conversion{converter: c, file: file, setting: c.files.SettingOf(vfs.Ino(file.ID)), depth: plan.Depth, matches: plan.Matches.Joined()}
	worthwhile, err := v.try(ctx, v.inPieces(plan.Matches))
	if err != nil {
		return err
	}
	v.matches = worthwhile.Joined()
	err = v.onWorkers(ctx, func(add func(site) error) error {
		var found []vfs.NumberedBlock
		next := int64(0) // Two pieces can have parts of one block.
		for _, piece := range worthwhile {
			var err error
			if found, err = v.appendWanted(found[:0], piece, next); err != nil {
				return err
			}
			for _, b := range found {
				if err := add(site{NumberedBlock: b}); err != nil {
					return err
				}
				next = b.Number + 1
			}
			if err := report(piece.End()); err != nil {
				return err
			}
		}
		return nil
	})
	// What has been appended is kept even if the job is cancelled.
	return errors.Join(err, c.commit(context.WithoutCancel(ctx), 1))
}

func (v *conversion) inPieces(matches relatives.Matches) (pieces relatives.Matches) {
	// The pieces are larger in a huge file, which may be nearly all holes.
	const maxPieces = 1 << 16
	step := max(pieceBlocks*v.txn.Store.BlockSize(), v.file.Size/maxPieces)
	for _, m := range matches {
		for m.Length > 0 {
			piece := m.Within(m.Offset, m.Offset+min(step, m.Length))
			pieces, m = append(pieces, piece), m.Within(piece.End(), m.End())
		}
	}
	return pieces
}

// try returns the pieces that are worth converting.
func (v *conversion) try(ctx context.Context, pieces relatives.Matches) (worthwhile relatives.Matches, err error) {
	verdicts := make([]atomic.Bool, len(pieces))
	err = v.onWorkers(ctx, func(add func(site) error) error {
		var found []vfs.NumberedBlock
		for i, piece := range pieces {
			var err error
			if found, err = v.appendWanted(found[:0], piece, 0); err != nil {
				return err
			}
			if len(found) < minTrialBlocks {
				verdicts[i].Store(true)
				continue
			}
			trials := 1 + len(found)/blocksPerTrial
			for n := range trials {
				if err := add(site{found[len(found)*(2*n+1)/(2*trials)], &verdicts[i]}); err != nil {
					return err
				}
			}
		}
		return nil
	})
	for i, piece := range pieces {
		if verdicts[i].Load() {
			worthwhile = append(worthwhile, piece)
		}
	}
	return worthwhile, err
}

// appendWanted appends the blocks of a piece that may become deltas, from a block number on.
func (v *conversion) appendWanted(list []vfs.NumberedBlock, piece relatives.Match, first int64) ([]vfs.NumberedBlock, error) {
	span := spanOf(piece.Offset, piece.End(), v.txn.Store.BlockSize())
	span.First = max(span.First, first)
	if span.First >= span.End {
		return list, nil
	}
	if span.First < v.windowSpan.First || span.End > v.windowSpan.End {
		const windowBlocks = 2048
		v.windowSpan = txn.Span{First: span.First, End: max(span.End, span.First+windowBlocks)}
		var err error
		v.window, err = v.files.AppendBlocks(v.window[:0], vfs.Ino(v.file.ID), v.windowSpan)
		if err != nil {
			return nil, err
		}
	}
	i := sort.Search(len(v.window), func(i int) bool { return v.window[i].Number >= span.First })
	for ; i < len(v.window) && v.window[i].Number < span.End; i++ {
		b := v.window[i]
		if !v.wants(b.Block) {
			continue
		}
		allowed, err := v.rewriter.MayReplace(b.Ref, vfs.Ino(v.file.ID), b.Number)
		if err != nil {
			return nil, err
		}
		if allowed {
			list = append(list, b)
		}
	}
	return list, nil
}

// wants leaves a delta alone, unless a user has named a base. A base cannot become a delta, which would be deeper.
func (v *conversion) wants(b index.Block) bool {
	if b.Codec == codec.Delta {
		return v.namedBase != nil
	}
	return b.Dependants == 0 && int64(b.PlainSize) <= v.txn.Store.BlockSize()
}

// onWorkers gives the workers the sites that list adds, in batches, and waits for them. It stops at the first error.
func (v *conversion) onWorkers(ctx context.Context, list func(add func(site) error) error) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	idle := make(chan *worker, len(v.workers))
	for i := range v.workers {
		idle <- &v.workers[i]
	}
	var running sync.WaitGroup
	var filling *worker
	start := func() {
		w := filling
		filling = nil
		running.Go(func() {
			if err := w.work(ctx, v); err != nil {
				stop(err)
			}
			idle <- w
		})
	}
	err := list(func(s site) error {
		if filling == nil {
			filling = <-idle
			filling.sites = filling.sites[:0]
		}
		filling.sites = append(filling.sites, s)
		if len(filling.sites) == v.batchBlocks() {
			start()
		}
		return context.Cause(ctx)
	})
	if err != nil {
		stop(err)
	} else if filling != nil {
		start()
	}
	running.Wait()
	return context.Cause(ctx)
}

// batchBlocks is a third of the usual batch, so that all workers' blocks, with their bases and payloads, fit in the cache.
func (c *converter) batchBlocks() int {
	return max(c.txn.Blocks.Memory.BatchBytes/3/c.txn.Store.Superblock.BlockSize, 1)
}

// stage appends a batch of deltas, and commits if enough are waiting.
func (c *converter) stage(ctx context.Context, batch []recompress.Replacement) error {
	if err := c.stageIfRoom(ctx, batch); !errors.Is(err, errNoRoomToStage) {
		return err
	}
	c.room.Lock()
	defer c.room.Unlock()
	// The payloads that the waiting batches replace become free with their commit.
	if err := c.commit(ctx, 1); err != nil {
		return err
	}
	changed, err := c.rewriter.ReplaceWith(ctx, batch, c.claim)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changed += int64(changed)
	return err
}

var errNoRoomToStage = errors.New("the batch does not fit")

func (c *converter) stageIfRoom(ctx context.Context, batch []recompress.Replacement) error {
	c.room.RLock()
	defer c.room.RUnlock()
	staged, err := c.rewriter.Stage(ctx, batch, c.txn.Claims.BlocksIfRoom)
	if errors.Is(err, errno.NoSpace) {
		return errNoRoomToStage
	} else if err != nil {
		return err
	}
	c.mu.Lock()
	c.staged, c.stagedBlocks = append(c.staged, staged), c.stagedBlocks+len(batch)
	c.mu.Unlock()
	return c.commit(ctx, commitBlocks)
}

// commit commits the waiting batches, if they have at least so many blocks.
func (c *converter) commit(ctx context.Context, minBlocks int) error {
	c.mu.Lock()
	var batches []recompress.Staged
	if c.stagedBlocks >= minBlocks {
		batches, c.staged, c.stagedBlocks = c.staged, nil, 0
	}
	c.mu.Unlock()
	if len(batches) == 0 {
		return nil
	}
	changed, err := c.rewriter.Commit(ctx, batches...)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changed += int64(changed)
	return err
}
