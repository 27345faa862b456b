package recompress

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// Replacement is a new payload for a block, from blocks.Store.Compress.
type Replacement struct {
	ID      index.BlockID
	Payload blocks.Payload
	// File and Number say where the block is believed to be. If they are right, and nothing else has the block, only that
	// file needs a recount. Otherwise all files do.
	File   vfs.Ino
	Number int64
}

// Rewriter gives blocks new payloads, and remembers whose stored sizes that makes wrong. It is safe for concurrent use.
type Rewriter struct {
	job *Job
	// owner is nil unless the work is a user's.
	owner *owner
	// began is when the Rewriter got the job's lock. It is zero while it does not have that.
	began time.Time
	// shareCountAtStart shows whether any block can have passed to another file since the start.
	shareCountAtStart uint64

	mu        sync.Mutex // guards the next two
	toRecount map[vfs.Ino]bool
	// othersAffected says that files outside toRecount may have a rewritten block.
	othersAffected bool
}

// Rewrite calls work with the sole right to replace payloads, and then repairs the stored sizes of the files. If work fails,
// Resume repairs them later.
func (j *Job) Rewrite(ctx context.Context, work func(*Rewriter) error) error {
	return (&Rewriter{job: j}).run(ctx, work)
}

func (w *Rewriter) run(ctx context.Context, work func(*Rewriter) error) error {
	defer w.unlock()
	if err := w.begin(ctx); err != nil {
		return err
	}
	if err := work(w); err != nil {
		return err
	}
	return w.recount(ctx)
}

// begin takes the job's lock. The caller must call unlock even if it fails.
func (w *Rewriter) begin(ctx context.Context) error {
	j := w.job
	j.waiting.Add(1)
	err := j.running.Lock(ctx)
	j.waiting.Add(-1)
	if err != nil {
		return err
	}
	w.began = time.Now()
	w.toRecount, w.othersAffected, w.shareCountAtStart = map[vfs.Ino]bool{}, j.txn.State().Recounting, j.files.ShareCount()
	// After this commit, the reference counts include all the sharing that ShareCount has counted.
	err = j.txn.Sync(ctx)
	if w.owner != nil {
		w.owner.early = j.txn.CheckOwner(w.owner.uid)
	}
	return err
}

func (w *Rewriter) unlock() {
	if !w.began.IsZero() {
		w.began = time.Time{}
		w.job.running.Unlock()
	}
}

// recount repairs the stored sizes that the Rewriter has made wrong since begin.
func (w *Rewriter) recount(ctx context.Context) error {
	j := w.job
	switch {
	case !j.txn.State().Recounting:
		return nil
	case w.othersAffected:
		return j.recountAll(ctx)
	}
	for _, ino := range slices.Sorted(maps.Keys(w.toRecount)) {
		if err := j.files.Recount(ctx, ino); err != nil {
			return err
		}
	}
	return j.endRecount(ctx)
}

// Replace claims disk space, appends the payloads and commits them. It returns how many blocks it has changed. It skips a
// block that has been freed, and a delta that txn.Edit.ReplacePayload refuses.
func (w *Rewriter) Replace(ctx context.Context, batch []Replacement) (changed int, err error) {
	return w.ReplaceWith(ctx, batch, w.job.txn.Claims.Blocks)
}

// ReplaceWith is Replace with a choice of the claim. A batch that does not fit is done in smaller steps, each of which can
// free room for the next. So it returns errno.NoSpace only if not even one payload fits.
func (w *Rewriter) ReplaceWith(ctx context.Context, batch []Replacement, claim Claim) (changed int, err error) {
	for step := len(batch); len(batch) > 0; {
		step = min(step, len(batch))
		stepClaim := claim
		if step > 1 {
			stepClaim = w.job.txn.Claims.BlocksIfRoom
		}
		staged, err := w.Stage(ctx, batch[:step], stepClaim)
		if errors.Is(err, errno.NoSpace) && step > 1 {
			step /= 2
			continue
		}
		if err != nil {
			return changed, err
		}
		count, err := w.Commit(ctx, staged)
		changed += count
		if err != nil {
			return changed, err
		}
		batch = batch[step:]
	}
	return changed, nil
}

// Claim is the method Blocks or BlocksIfRoom of txn.Claims.
type Claim func(context.Context, []blocks.Payload) (release func(), err error)

// Staged is a batch whose payloads have been appended. It holds disk space and pins until it is passed to Commit.
type Staged struct {
	blocks  []stagedBlock
	release func()
}

type stagedBlock struct {
	id        index.BlockID
	record    index.Block
	file      vfs.Ino
	number    int64
	exclusive bool
}

// Stage is the first half of Replace, for a caller that commits many batches at once. The batch and its payloads' memory can
// be reused when it returns.
func (w *Rewriter) Stage(ctx context.Context, batch []Replacement, claim Claim) (Staged, error) {
	m := w.job.txn
	payloads := make([]blocks.Payload, len(batch))
	for i, r := range batch {
		payloads[i] = r.Payload
		if r.Payload.Bases != "" {
			payloads[i].File, payloads[i].Number = r.File.InIndex(), r.Number
		}
	}
	// Whoever has a block at the commit had it now too, unless ShareCount changes.
	exclusive, err := w.findExclusive(batch)
	if err != nil {
		return Staged{}, err
	}
	release, err := claim(ctx, payloads)
	if err != nil {
		return Staged{}, err
	}
	places, err := m.Blocks.Append(payloads, blockstore.Promised)
	if err != nil {
		release()
		return Staged{}, err
	}
	staged := Staged{make([]stagedBlock, len(batch)), func() {
		m.Blocks.Unpin(places)
		release()
	}}
	for i, r := range batch {
		staged.blocks[i] = stagedBlock{r.ID, payloads[i].Block, r.File, r.Number, exclusive[i]}
	}
	return staged, nil
}

// Commit is the second half of Replace. It releases the batches even if it fails.
func (w *Rewriter) Commit(ctx context.Context, batches ...Staged) (changed int, err error) {
	m := w.job.txn
	for _, staged := range batches {
		defer staged.release()
	}
	defer m.WaitForIndexFile(ctx)
	err = m.Commit(ctx, func(e *txn.Edit) error {
		w.mu.Lock()
		defer w.mu.Unlock()
		replace := func(b stagedBlock) (bool, error) { return w.replace(e, b) }
		if w.owner != nil {
			check := e.CheckOwner(w.owner.uid)
			replace = func(b stagedBlock) (bool, error) { return w.replaceOwn(e, check, b) }
		}
		for _, staged := range batches {
			for _, b := range staged.blocks {
				replaced, err := replace(b)
				if err != nil {
					return err
				}
				if replaced {
					changed++
				}
			}
		}
		return nil
	})
	return changed, err
}

// replace needs the mutex.
func (w *Rewriter) replace(e *txn.Edit, b stagedBlock) (changed bool, err error) {
	references, err := e.ReplacePayload(b.id, b.record)
	if err != nil || references == 0 {
		return false, err
	}
	if b.exclusive && w.job.files.ShareCount() == w.shareCountAtStart {
		w.toRecount[b.file] = true
	} else {
		w.othersAffected = true
	}
	return true, nil
}

// findExclusive reports, for each replacement, whether no block map has the block but that of its File, live or in snapshots.
//
// Commits go on meanwhile. Reading the counts before and after the maps, and taking the higher, makes that err on the safe side.
func (w *Rewriter) findExclusive(batch []Replacement) ([]bool, error) {
	committed := w.job.txn.Index.Durable()
	holders := make([]uint64, len(batch))
	if err := raiseToHolders(committed, batch, holders); err != nil {
		return nil, err
	}
	inFile := make([]uint64, len(batch))
	for first, end := 0, 0; first < len(batch); first = end {
		file, number := batch[first].File, batch[first].Number/index.MapPageSize
		for end < len(batch) && batch[end].File == file && batch[end].Number/index.MapPageSize == number {
			end++
		}
		if err := countInPage(committed, batch[first:end], inFile[first:end]); err != nil {
			return nil, err
		}
	}
	if err := raiseToHolders(committed, batch, holders); err != nil {
		return nil, err
	}
	exclusive := make([]bool, len(batch))
	for i := range batch {
		exclusive[i] = batch[i].File != 0 && inFile[i] >= holders[i]
	}
	return exclusive, nil
}

// raiseToHolders raises each count to the number of slots in block maps that name the block.
func raiseToHolders(committed index.Reader, batch []Replacement, counts []uint64) error {
	table := committed.BlockTable()
	for i := range batch {
		b, err := table.Find(batch[i].ID)
		if err != nil {
			return err
		}
		counts[i] = max(counts[i], b.References-b.Dependants)
	}
	return nil
}

// countInPage takes replacements whose places are in one page of a block map. It counts the versions of that page which have
// each block at its place. The live page comes last, so a page that moves to the history meanwhile is not counted twice.
func countInPage(committed index.Reader, run []Replacement, counts []uint64) error {
	ino, number := run[0].File.InIndex(), run[0].Number/index.MapPageSize
	count := func(page *index.MapPage) {
		for i := range run {
			if page[run[i].Number%index.MapPageSize] == run[i].ID {
				counts[i]++
			}
		}
	}
	if err := committed.PastMapPages(ino, number, count); err != nil {
		return err
	}
	var live index.MapPage
	if err := committed.MapPage(ino, number, &live); err != nil {
		return err
	}
	count(&live)
	return nil
}
