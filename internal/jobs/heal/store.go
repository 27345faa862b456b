package heal

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/jobs/recompress"
	"github.com/gpufs/gpufs/internal/txn"
)

// blocksPerStep is how many blocks are fetched together, and share a commit.
const blocksPerStep = 128

// Heal stores damaged blocks again, from a source or, if that is nil, from the volume's own. It decodes each block first, and leaves
// an intact one alone. For a delta it heals the bases first. The caller must hold no lock or pin.
//
// An outcome is nil if the block is now intact and committed, or has been freed. The error is for a context that has ended, a volume
// that has failed, or a read that has failed without proving damage.
func (j *Job) Heal(ctx context.Context, from *Source, damaged []blocks.Ref) (outcomes []error, err error) {
	if from == nil {
		from = j.source
	}
	ids := make([]index.BlockID, len(damaged))
	for i, ref := range damaged {
		ids[i] = ref.ID
	}
	r := j.newRepair(from)
	if err := r.healAll(ctx, ids); err != nil {
		return nil, err
	}
	outcomes = make([]error, len(ids))
	for i, id := range ids {
		outcomes[i] = r.failures[id]
	}
	return outcomes, nil
}

// repair is the healing of some blocks.
type repair struct {
	*Job
	// from is nil if only recent blocks can be used.
	from *Source
	// failures has the blocks that stay damaged, and why.
	failures     map[index.BlockID]error
	lostSegments map[uint64]bool
}

func (j *Job) newRepair(from *Source) *repair {
	return &repair{Job: j, from: from, failures: map[index.BlockID]error{}, lostSegments: map[uint64]bool{}}
}

// healAll takes the blocks and their bases in the order of depth. A delta that only had a damaged base is intact when its turn comes.
func (r *repair) healAll(ctx context.Context, ids []index.BlockID) error {
	var byDepth [index.MaxDepth + 1][]index.BlockID
	table := r.txn.Index.BlockTable()
	add := func(ref blocks.Ref) bool {
		byDepth[ref.Depth] = append(byDepth[ref.Depth], ref.ID)
		return true
	}
	for _, id := range ids {
		b, err := table.Find(id)
		if err != nil {
			return err
		}
		add(blocks.Ref{ID: id, Block: b})
		if err := blocks.EachBase(b, table.Find, add); err != nil {
			return err
		}
	}
	for _, level := range byDepth {
		slices.Sort(level)
		for step := range slices.Chunk(slices.Compact(level), blocksPerStep) {
			if err := r.healStep(ctx, step); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *repair) healStep(ctx context.Context, ids []index.BlockID) error {
	damaged, err := r.findDamaged(ids)
	if err != nil {
		return err
	}
	var refs []blocks.Ref
	var copies []goodCopy
	results := r.fetchOrRecall(ctx, damaged)
	mayWrite := len(results) > 0 && r.MayWrite()
	for i, f := range results {
		switch id := damaged[i].ID; {
		case f.err != nil:
			r.failures[id] = f.err
		case !mayWrite:
			r.failures[id] = ErrReadOnly
		default:
			refs, copies = append(refs, damaged[i]), append(copies, f.goodCopy)
		}
	}
	if err := ctx.Err(); err != nil || len(refs) == 0 {
		return err
	}

	err = r.store(ctx, refs, copies)
	unhealed := errors.New("it was stored again, but does not read back; check the store's disk")
	if errors.Is(err, errno.NoSpace) || blockstore.IsFull(err) {
		unhealed, err = fmt.Errorf("%w, since it is full; free some space", ErrReadOnly), r.txn.Failure()
	}
	if err != nil {
		return err
	}
	return r.confirm(refs, unhealed)
}

func (r *repair) fetchOrRecall(ctx context.Context, refs []blocks.Ref) []fetched {
	if r.from != nil {
		return r.fetch(ctx, r.from, refs)
	}
	results := make([]fetched, len(refs))
	for i, ref := range refs {
		good, found := r.recent.find(ref.ID)
		results[i].goodCopy = good
		if !found {
			results[i].err = ErrNoBackup
		}
	}
	return results
}

// findDamaged returns the current records of the blocks that do not decode.
func (r *repair) findDamaged(ids []index.BlockID) (damaged []blocks.Ref, err error) {
	table := r.txn.Index.BlockTable()
	var refs []blocks.Ref
	for _, id := range ids {
		b, err := table.Find(id)
		if err != nil {
			return nil, err
		}
		if b.References > 0 {
			refs = append(refs, blocks.Ref{ID: id, Block: b})
		}
	}
	for i, result := range r.decode(refs) {
		switch ref := refs[i]; {
		case result.Err == nil || errors.Is(result.Err, blocks.ErrFreed):
			r.recent.remove(ref.ID)
		case errors.Is(result.Err, index.ErrDamaged) || !r.txn.Blocks.ProvesDamage(result.Err):
			return nil, result.Err
		default:
			damaged = append(damaged, ref)
			if isLostSegment(result.Err) && !r.hasFailedBase(ref.Block) {
				r.lostSegments[ref.Segment] = true
			}
		}
	}
	return damaged, nil
}

func (j *Job) decode(refs []blocks.Ref) []blocks.Decoded {
	room := 0
	for _, ref := range refs {
		room += j.txn.Blocks.DecodeRoom(ref.Block)
	}
	return j.txn.Blocks.Decode(refs, make([]byte, room))
}

func (r *repair) hasFailedBase(b index.Block) bool {
	return slices.ContainsFunc(b.Bases.Blocks(), func(id index.BlockID) bool { return r.failures[id] != nil })
}

// store gives each block the very payload that it has lost, if the backup has that. No size changes then, and a delta stays one. It
// compresses the other blocks afresh, without bases.
func (r *repair) store(ctx context.Context, refs []blocks.Ref, copies []goodCopy) error {
	if err := r.repairing.Lock(ctx); err != nil {
		return err
	}
	defer r.repairing.Unlock()
	if err := r.txn.SealSegmentsOf(ctx, refs); err != nil {
		return err
	}
	var same, others []int
	payloads, table := make([]blocks.Payload, len(refs)), r.txn.Index.BlockTable()
	for i, ref := range refs {
		current, err := table.Find(ref.ID)
		switch {
		case err != nil:
			return err
		case current.References == 0 || blocks.PlaceOf(current) != blocks.PlaceOf(ref.Block):
			// It has been freed or healed meanwhile.
		case txn.SamePayload(copies[i].stored.Block, ref.Block) && !r.hasFailedBase(ref.Block):
			payloads[i], same = blocks.Payload{Block: ref.Block, Bytes: copies[i].stored.Bytes}, append(same, i)
		default:
			others = append(others, i)
		}
	}
	if err := r.putBack(ctx, pick(refs, same), pick(payloads, same)); err != nil {
		return err
	}
	return r.encodeAgain(ctx, pick(refs, others), pick(copies, others))
}

// putBack appends payloads, and commits their places as the cleaner would.
func (r *repair) putBack(ctx context.Context, refs []blocks.Ref, payloads []blocks.Payload) error {
	if len(refs) == 0 {
		return nil
	}
	release, err := r.txn.Claims.BlocksIfRoom(ctx, payloads)
	if err != nil {
		return err
	}
	defer release()
	places, err := r.txn.Blocks.Append(payloads, blockstore.Promised)
	if err != nil {
		return err
	}
	defer r.txn.Blocks.Unpin(places)
	err = r.txn.CommitMoves(ctx, refs, payloads)
	if err == nil {
		r.count(refs)
	}
	return err
}

// errRecountLater ends a rewrite before it corrects the files' stored sizes. Maintenance then does that once for many steps.
var errRecountLater = errors.New("the recount is left to maintenance")

func (r *repair) encodeAgain(ctx context.Context, refs []blocks.Ref, copies []goodCopy) error {
	if len(refs) == 0 {
		return nil
	}
	plain, size := make([]blocks.Plain, len(refs)), 0
	for i, ref := range refs {
		plain[i] = blocks.Plain{Bytes: copies[i].plain, Checksum: ref.PlainSum, Setting: settingOf(ref.Block)}
		size += len(copies[i].plain)
	}
	payloads, err := r.txn.Blocks.Compress(plain, make([]byte, size))
	if err != nil {
		return err
	}
	batch := make([]recompress.Replacement, len(refs))
	for i, ref := range refs {
		batch[i] = recompress.Replacement{ID: ref.ID, Payload: payloads[i]}
	}
	err = r.recompressor.Rewrite(ctx, func(w *recompress.Rewriter) error {
		if _, err := w.Replace(ctx, batch); err != nil {
			return err
		}
		return errRecountLater
	})
	if !errors.Is(err, errRecountLater) {
		return err
	}
	r.count(refs)
	return nil
}

// settingOf returns the setting that a block was written under. A client's payload has none, and gets the default.
func settingOf(b index.Block) codec.Setting {
	if setting, found := b.Recipe.Setting(); found {
		return setting
	}
	if b.Codec == codec.None {
		return codec.Setting{Codec: codec.None, Level: codec.DefaultLevel}
	}
	return codec.Default()
}

func (r *repair) count(stored []blocks.Ref) {
	for _, ref := range stored {
		r.healedBytes.Add(int64(ref.PlainSize))
	}
	r.healed.Add(int64(len(stored)))
	r.txn.Logger().Warn("healed damaged blocks from the backup; check the store's disk", "blocks", len(stored))
}

// confirm reads blocks back, and records the given failure for those that are still damaged.
func (r *repair) confirm(refs []blocks.Ref, failure error) error {
	ids := make([]index.BlockID, len(refs))
	for i, ref := range refs {
		ids[i] = ref.ID
	}
	damaged, err := r.findDamaged(ids)
	for _, ref := range damaged {
		r.failures[ref.ID] = failure
	}
	return err
}
