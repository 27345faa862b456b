package vfs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/transfer"
	"github.com/gpufs/gpufs/internal/txn"
)

// A client that saves deltas first borrows their bases. It may write the deltas much later, when it has no other copy of the
// data, and the base files may be gone by then. So a borrow also shares the base blocks into a holder, which is an unnamed file of
// the client's, and the write names them by their numbers there. The holder needs no other state, and a crash removes it.

// BorrowBases fills a batch with the blocks that its spans name, and appends those blocks to this file. If they do not all fit,
// it serves only the first positions. A position for which nothing can be lent gets no ranges.
func (f *File) BorrowBases(ctx context.Context, batch *transfer.Batch) error {
	fs := f.fs
	if f.node.ino.InSnapshot() {
		return errno.ReadOnly
	}
	if !fs.txn.State().Features.Has(features.Deltas) {
		return errno.Invalid
	}
	if err := fs.commitBases(ctx, batch); err != nil {
		return err
	}
	var plan *basePlan
	var wanted []baseBytes
	err := fs.update(ctx, txn.MetadataClaim+txn.BlockRecordClaim*int64(batch.MaxBases), func(c change) error {
		plan = fs.newBasePlan(batch)
		plan.lends = true
		wanted = plan.addSpans()
		return c.holdLoan(f.node, plan, wanted)
	})
	if err != nil {
		return err
	}
	batch.Entries = batch.Entries[:0]
	handover := fs.blocks.NewHandover(batch)
	plan.complete(handover, wanted)
	return handover.Wait(ctx)
}

// commitBases commits if a base has been written lately, since a block that has no id yet cannot be lent.
func (fs *FS) commitBases(ctx context.Context, batch *transfer.Batch) error {
	for _, ino := range batch.Files {
		if attr, err := fs.Attr(Ino(ino)); err == nil && !attr.Committed {
			return fs.txn.Sync(ctx)
		}
	}
	return nil
}

// addSpans plans the base bytes of each position in turn, until there is no more room.
func (p *basePlan) addSpans() (wanted []baseBytes) {
	spans, outcome, blockSize := p.batch.Spans, &p.batch.Outcome, p.fs.blockSize
	var ranges []index.BaseRange
	for position := range p.batch.Entries {
		start := int64(position) * blockSize
		for len(spans) > 0 && int64(spans[0].At)+int64(spans[0].Length) <= start {
			spans = spans[1:]
		}
		ranges = p.appendRanges(ranges[:0], spans, start)
		bases := index.BasesOf(ranges[:min(len(ranges), index.MaxBaseRanges)])
		switch result := p.add(bases, 0, 0); {
		case result == planned && bases != "":
			wanted = append(wanted, baseBytes{position, bases})
		case result == withheld:
			outcome.Withheld++
		case result == noRoom && position > 0:
			return wanted
		}
		outcome.Served++
	}
	return wanted
}

// appendRanges cuts the spans' part of the block that begins at start into ranges of single base blocks.
func (p *basePlan) appendRanges(ranges []index.BaseRange, spans []transfer.Span, start int64) []index.BaseRange {
	blockSize := p.fs.blockSize
	for _, s := range spans {
		at, end := max(int64(s.At), start), min(int64(s.At)+int64(s.Length), start+blockSize)
		if at >= end || len(ranges) > index.MaxBaseRanges {
			break
		}
		ino := Ino(p.batch.Files[s.File])
		for at < end {
			offset := s.Offset + at - int64(s.At)
			number, within := offset/blockSize, offset%blockSize
			length, b := min(end-at, blockSize-within), p.at(ino, number)
			if stored := min(length, int64(b.PlainSize)-within); stored > 0 {
				ranges = appendShallow(ranges, b, index.BaseRange{
					At: uint32(at - start), Length: uint32(stored), Block: b.ID, Offset: uint32(within), File: ino.InIndex(), Number: number,
				})
			}
			at += length
		}
	}
	return ranges
}

// appendShallow appends a range of a block. If that block is too deep to be a base, its own base bytes stand in for it.
func appendShallow(ranges []index.BaseRange, b blocks.Ref, r index.BaseRange) []index.BaseRange {
	if b.Depth < index.MaxDepth {
		return appendMerged(ranges, r)
	}
	for i := range b.Bases.Len() {
		inner := b.Bases.Range(i)
		from, to := max(inner.At, r.Offset), min(inner.At+inner.Length, r.Offset+r.Length)
		if from < to {
			inner.At, inner.Length, inner.Offset = r.At+from-r.Offset, to-from, inner.Offset+from-inner.At
			ranges = appendMerged(ranges, inner)
		}
	}
	return ranges
}

func appendMerged(ranges []index.BaseRange, r index.BaseRange) []index.BaseRange {
	if len(ranges) > 0 {
		last := &ranges[len(ranges)-1]
		if last.Block == r.Block && last.At+last.Length == r.At && last.Offset+last.Length == r.Offset {
			last.Length += r.Length
			return ranges
		}
	}
	return append(ranges, r)
}

// holdLoan appends a plan's blocks to an unlocked node, and gives the batch the ranges that name them there.
func (c change) holdLoan(n *node, plan *basePlan, wanted []baseBytes) error {
	if len(wanted) == 0 {
		return nil
	}
	c.lock(n)
	if err := checkUnflagged(n.inode.Flags); err != nil {
		return err
	}
	first := blocksIn(n.inode.Size, c.blockSize)
	span := txn.Span{First: first, End: first + int64(len(plan.bases))}
	if span.End > MaxFileSize/c.blockSize {
		return errno.TooBig
	}
	held := make([]content, len(plan.bases))
	for i, b := range plan.bases {
		held[i] = content{number: first + int64(i), stored: b}
	}
	if err := c.shareBlocks(n, span, held, 0); err != nil {
		return err
	}
	n.inode.Size = span.End * c.blockSize
	c.markModified(n)
	for _, w := range wanted {
		for i := range w.bases.Len() {
			r := w.bases.Range(i)
			plan.batch.Ranges = append(plan.batch.Ranges, transfer.Range{
				Position: uint32(w.position), At: r.At, Length: r.Length, Offset: r.Offset,
				Held: first + int64(plan.indexOf[r.Block]), File: uint64(r.File), Number: r.Number,
			})
		}
	}
	return nil
}

// basesOfStoredWrite returns the bases of a write's deltas, by their positions. It finds them in the holder, which is the file of
// the write's one key. The caller must hold no node's lock.
func (fs *FS) basesOfStoredWrite(batch *transfer.Batch) (map[int]index.Bases, error) {
	all, finder, rest := map[int]index.Bases{}, fs.newBlockFinder(), batch.Ranges
	var ranges []index.BaseRange
	for position, e := range batch.Entries {
		count := 0
		for count < len(rest) && int(rest[count].Position) == position {
			count++
		}
		own := rest[:count]
		rest = rest[count:]
		if e.Codec != codec.Delta {
			continue
		}
		if len(batch.Files) != 1 || len(own) > index.MaxBaseRanges {
			return nil, errno.Invalid
		}
		ranges = ranges[:0]
		for _, lent := range own {
			b := finder.at(Ino(batch.Files[0]), lent.Held)
			r := index.BaseRange{
				At: lent.At, Length: lent.Length, Block: b.ID, Offset: lent.Offset,
				File: Ino(lent.File).InIndex(), Number: min(lent.Number, MaxFileSize/fs.blockSize),
			}
			if !b.CanServe(r) {
				return nil, errno.Invalid
			}
			ranges = append(ranges, r)
		}
		all[position] = index.BasesOf(ranges)
		if !all[position].Valid(e.PlainSize) {
			return nil, errno.Invalid
		}
	}
	return all, nil
}

// holdBases gives a write's deltas their bases, and keeps those fit for that until the epoch's commit.
func (c change) holdBases(w *storedWrite) error {
	bases, err := c.basesOfStoredWrite(w.batch)
	if err != nil || len(bases) == 0 {
		return err
	}
	deltas := make([]*index.Block, 0, len(bases))
	for i := range w.blocks {
		if b := &w.blocks[i].stored; b.Codec == codec.Delta {
			b.Bases, deltas = bases[i], append(deltas, b)
		}
	}
	return c.epoch.HoldBases(deltas...)
}

// writeDecoded writes the appended blocks in the ordinary way. It is for deltas whose bases a job has made too deep since they
// were borrowed.
func (w *storedWrite) writeDecoded(ctx context.Context, f *File) error {
	fs, number := w.fs, w.batch.First
	buffer := make([]byte, maxWriteBytes)
	for group := range slices.Chunk(w.blocks, int(maxWriteBytes/fs.blockSize)) {
		var refs []blocks.Ref
		for i := range group {
			if b := group[i].stored; b.References > 0 {
				b.Depth = 0 // it has no valid one
				refs = append(refs, blocks.Ref{Block: b})
			}
		}
		decoded := fs.blocks.Decode(refs, buffer)
		for i := range group {
			plain := zeros[:fs.lengthOfBlock(number, f.node.current().Size)]
			if group[i].stored.References > 0 {
				if err := decoded[0].Err; errors.Is(err, codec.ErrDamaged) {
					return errno.BadMessage
				} else if err != nil {
					return fmt.Errorf("decoding a block for inode %d: %w", f.node.ino, err)
				}
				plain, decoded = decoded[0].Plain, decoded[1:]
			}
			if err := f.writeAt(ctx, plain, number*fs.blockSize, false); err != nil {
				return err
			}
			number++
		}
	}
	return nil
}
