package dedup

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/vfs"
)

// sharer compares pairs of blocks in batches, and shares the equal ones.
type sharer struct {
	*jobs.Pass
	// sameOwner forbids sharing between files of different owners.
	sameOwner bool
	// differs is told of a pair whose original cannot replace its duplicate. It may add pairs.
	differs func(pair)
	// keptLater is told of a pair whose duplicate is to replace its original.
	keptLater func(pair)

	pairs  []pair // waiting to be compared
	buffer []byte
}

func (r *sharer) pairsPerBatch() int {
	return r.Txn.Blocks.Memory.BatchBytes / r.Txn.Store.Superblock.BlockSize / 2
}

// compareUntilFewerThan compares batches of pairs, and shares the equal ones, until fewer than limit are waiting.
func (r *sharer) compareUntilFewerThan(ctx context.Context, limit int) error {
	for len(r.pairs) >= limit {
		batch := r.pairs[:min(len(r.pairs), r.pairsPerBatch())]
		r.pairs = slices.Clone(r.pairs[len(batch):])
		batch, err := r.chooseKept(batch)
		if err != nil {
			return err
		}
		equal, err := r.compare(batch)
		if err != nil {
			return err
		}
		for len(equal) > 0 {
			duplicate, original := leadingRuns(equal)
			equal = equal[len(duplicate.IDs):]
			shared, err := r.FS.ShareEqual(ctx, duplicate, original, r.sameOwner)
			if err != nil && !errors.Is(err, errno.Stale) {
				return err
			}
			if shared {
				r.Changed += int64(len(duplicate.IDs))
			}
		}
	}
	return nil
}

// chooseKept turns those pairs round in which the duplicate is a base of deltas. It drops those in which both blocks are.
func (r *sharer) chooseKept(batch []pair) (chosen []pair, err error) {
	table := r.Txn.Index.BlockTable()
	replaced := map[site]site{}
	for _, p := range batch {
		if kept, found := replaced[p.original]; found {
			p.original = kept
		}
		if p.original.id == p.duplicate.id {
			continue
		}
		duplicate, err := table.Find(p.duplicate.id)
		if err != nil {
			return nil, err
		}
		if duplicate.Dependants == 0 {
			chosen = append(chosen, p)
			continue
		}
		original, err := table.Find(p.original.id)
		if err != nil {
			return nil, err
		}
		if original.Dependants == 0 {
			r.keptLater(p)
			replaced[p.original] = p.duplicate
			chosen = append(chosen, pair{duplicate: p.original, original: p.duplicate, signature: p.signature})
		}
	}
	return chosen, nil
}

// compare returns the pairs whose bytes are equal.
func (r *sharer) compare(batch []pair) (equal []pair, err error) {
	if size := 2 * len(batch) * r.Txn.Store.Superblock.BlockSize; len(r.buffer) < size {
		r.buffer = make([]byte, size)
	}
	ids := make([]index.BlockID, 2*len(batch))
	for i, p := range batch {
		ids[i], ids[len(batch)+i] = p.duplicate.id, p.original.id
	}
	plain, err := r.Decode(ids, r.buffer)
	if err != nil {
		return nil, err
	}
	originals := plain[len(batch):]
	if err := r.dropDoubtful(ids[len(batch):], originals); err != nil {
		return nil, err
	}
	for i, p := range batch {
		switch {
		case plain[i] == nil:
		case bytes.Equal(plain[i], originals[i]):
			equal = append(equal, p)
		default:
			r.differs(p)
		}
	}
	return equal, nil
}

// dropDoubtful takes decoded blocks, and sets to nil those from a client about which the decoders disagree.
func (r *sharer) dropDoubtful(ids []index.BlockID, plain [][]byte) error {
	table := r.Txn.Index.BlockTable()
	refs := make([]blocks.Ref, len(ids))
	for i, id := range ids {
		b, err := table.Find(id)
		if err != nil {
			return err
		}
		refs[i] = blocks.Ref{ID: id, Block: b}
	}
	return r.Txn.Blocks.DropDoubtful(refs, plain)
}

// leadingRuns returns the first pair, extended by those after it that are consecutive in both files.
func leadingRuns(pairs []pair) (duplicate, original vfs.Run) {
	duplicate = vfs.Run{Ino: pairs[0].duplicate.ino, First: pairs[0].duplicate.number}
	original = vfs.Run{Ino: pairs[0].original.ino, First: pairs[0].original.number}
	continues := func(r vfs.Run, s site) bool { return s.ino == r.Ino && s.number == r.First+int64(len(r.IDs)) }
	for _, p := range pairs {
		if !continues(duplicate, p.duplicate) || !continues(original, p.original) {
			break
		}
		duplicate.IDs = append(duplicate.IDs, p.duplicate.id)
		original.IDs = append(original.IDs, p.original.id)
	}
	return duplicate, original
}
