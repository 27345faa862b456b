package backup

import (
	"bytes"
	"context"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/sys/parallel"
	"github.com/gpufs/gpufs/internal/txn"
)

// A source that has gone back to an older state gives out the ids of the target's blocks again. checkAncestry notices that by the
// checksums, but those can be equal for different data: all records that end in their own CRC have the same one. A new payload for such
// an id would then change the files of the kept copies. So this file compares the bytes before a payload is replaced.
// It also keeps a copy from adopting the blocks that an unfinished copy of another history has staged.

// blocksPerComparison is how many blocks a worker compares at a time.
const blocksPerComparison = 32

// replacement is a block's record in the target, and the source's record, which has another payload.
type replacement struct{ inTarget, inSource index.Block }

// checkReplacements returns errDiverged if a new payload would change the bytes of a block, and the target keeps copies.
// It must run before the copy is planned, because a source that is a follower catches up when a decode misses a segment.
func (c *copier) checkReplacements(ctx context.Context) error {
	isKept := func(s *txn.Snapshot) bool { return s.Kind == index.KeptCopy }
	if (c.Keep == nil || *c.Keep == 0) && !slices.ContainsFunc(c.target.State().Snapshots, isKept) {
		return nil
	}
	var pending []replacement
	comparePending := func() error {
		shares := slices.Collect(slices.Chunk(pending, blocksPerComparison))
		pending = nil
		if err := parallel.Wait(len(shares), maxWorkers, func(i int) error { return c.compare(shares[i]) }); err != nil {
			return err
		}
		return c.Progress.Report(ctx, 0, c.source.State().StoredBytes)
	}
	sourceBlocks := c.source.Index.BlockTable()
	err := c.target.Index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, inTarget index.Block) error {
		inSource, err := sourceBlocks.Find(id)
		if err != nil || inSource.References == 0 || txn.SamePayload(inSource, inTarget) {
			return err
		}
		if pending = append(pending, replacement{inTarget, inSource}); len(pending) < maxWorkers*blocksPerComparison {
			return nil
		}
		return comparePending()
	})
	if err == nil && len(pending) > 0 {
		err = comparePending()
	}
	if err != nil {
		return err
	}
	// The source may have gained a feature by catching up.
	return features.CheckCopy(c.source.Features(), c.target.Features())
}

// compare skips a block that either store cannot decode. The copy deals with that later.
func (c *copier) compare(replacements []replacement) error {
	var inTarget, inSource []blocks.Ref
	for _, r := range replacements {
		inTarget, inSource = append(inTarget, blocks.Ref{Block: r.inTarget}), append(inSource, blocks.Ref{Block: r.inSource})
	}
	olds, news := decodeAll(c.target, inTarget), decodeAll(c.source, inSource)
	for i := range olds {
		if olds[i].Err == nil && news[i].Err == nil && !bytes.Equal(olds[i].Plain, news[i].Plain) {
			return errDiverged
		}
	}
	return nil
}

func decodeAll(m *txn.Manager, refs []blocks.Ref) []blocks.Decoded {
	room := 0
	for _, ref := range refs {
		room += m.Blocks.DecodeRoom(ref.Block)
	}
	return m.Blocks.Decode(refs, make([]byte, room))
}

// stagedBySetting has the source's last writer as of the last commit that has staged blocks. The target's own records of writers say
// nothing about those blocks, since they come only with the commit that ends a copy.
var stagedBySetting = index.LocalSetting("staged-by")

// noteStagedBy is for a commit that stages blocks.
func (c *copier) noteStagedBy(e *txn.Edit) error {
	if !c.target.Features().Has(features.Retention) {
		return nil
	}
	writer, err := txn.LastWriter(c.source.Index.Reader)
	if err == nil {
		e.SetSetting(stagedBySetting, writer)
	}
	return err
}

// lastTrustedStaged returns the id up to which the staged blocks come from the history of this source. Without any record of a
// writer, there are only their checksums to go by.
func (c *copier) lastTrustedStaged() (index.BlockID, error) {
	stagedBy, err := c.target.Index.Setting(stagedBySetting)
	if err != nil {
		return 0, err
	}
	writer, err := txn.LastWriter(c.source.Index.Reader)
	if err != nil || writer == "" && stagedBy == "" {
		return index.LastPossibleBlock, err
	}
	return txn.LastBlockSharedWith(stagedBy, c.source.Index.Reader)
}
