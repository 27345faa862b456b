package vfs

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/redo"
	"github.com/gpufs/gpufs/internal/txn"
)

// replay rebuilds the dirty state from the redo log. It has the FS to itself, so it takes no lock, and it records nothing.
type replay struct {
	change
	// inBuffer has the block that each write buffer was last said to hold. The pool learns which are in use only at the end.
	inBuffer map[int]*dirtyBlock
	pending  []*node
	claims   txn.Replayed
}

// Replay brings back the changes that a daemon had not committed when it crashed. It must come before any other use of the FS.
// After an error, the FS must be closed.
func (fs *FS) Replay() error {
	var buffered []*dirtyBlock
	err := fs.txn.Replay(func(e *txn.Epoch) (_ txn.Replayed, err error) {
		r := &replay{change: change{fs, e, new(trace)}, inBuffer: map[int]*dirtyBlock{}}
		if err := fs.txn.Redo.Each(r.apply); err != nil {
			return r.claims, err
		}
		if buffered, err = r.adoptBlocks(); err != nil {
			return r.claims, err
		}
		r.restorePending()
		r.noteOrphans()
		return r.claims, nil
	})
	if err == nil {
		fs.writeback.submit(buffered...)
	}
	return err
}

func (r *replay) apply(op *redo.Op) error {
	switch op.Kind {
	case redo.SetEntry:
		r.epoch.SetEntry(nil, op.Ino, op.Entry)
	case redo.DeleteEntry:
		r.epoch.DeleteEntry(nil, op.Ino, op.Entry)
	case redo.SetXattr:
		r.epoch.SetXattr(nil, op.Ino, op.Name, op.Value)
	case redo.DeleteXattr:
		r.epoch.DeleteXattr(nil, op.Ino, op.Name)
	case redo.Claim:
		r.claims.RecordBytes += op.Claim
	case redo.WrittenBack:
		b := r.inBuffer[op.Buffer]
		if b == nil {
			return fmt.Errorf("write buffer %d was stored, but had no block", op.Buffer)
		}
		delete(r.inBuffer, op.Buffer)
		b.setStored(op.Block)
		r.recharge(b.node)
	default:
		return r.applyToNode(op)
	}
	return nil
}

func (r *replay) applyToNode(op *redo.Op) error {
	ino := Ino(op.Ino)
	n, err := r.pinToChange(ino)
	// A change can reach a file that an earlier epoch has deleted, if its caller had pinned the node.
	switch isMissing := errors.Is(err, errno.Stale); {
	case isMissing && op.Kind == redo.Pending:
		return nil
	case isMissing && op.Kind == redo.Inode && (op.Deleted || op.Ino > r.txn.State().LastIno):
		n, err = r.nodes.add(ino, r.top, index.Inode{}), nil
		n.charge = charge{accounts: r.quotas.ledger.AccountsOf(quota.Owner{})}
		r.lastIno.Store(max(r.lastIno.Load(), uint64(ino)))
	}
	if err != nil {
		return fmt.Errorf("inode %d: %w", ino, err)
	}
	defer r.nodes.unpin(n)
	r.touched = r.touched[:0]
	r.openCharge(n)
	defer r.recharge(n)
	r.markDirty(n)

	switch op.Kind {
	case redo.Inode:
		op.Inode.DataBytes, op.Inode.StoredBytes = n.inode.DataBytes, n.inode.StoredBytes
		n.inode, n.deleted, n.reclaiming = op.Inode, op.Deleted, op.Reclaiming
		return nil
	case redo.Pending:
		r.pending = append(r.pending, n)
		return nil
	case redo.Hole:
		return r.punchHole(n, txn.Span{First: op.Number, End: op.End})
	case redo.Buffered:
		return r.setBuffered(n, op)
	case redo.Stored:
		return r.setBlock(n, &dirtyBlock{number: op.Number, stored: op.Block})
	case redo.Shared:
		id := index.BlockID(op.ID)
		stored, err := r.txn.Index.BlockTable().Get(id)
		if err != nil {
			return err
		}
		return r.setBlock(n, &dirtyBlock{number: op.Number, stored: stored, shared: id})
	}
	return fmt.Errorf("an operation of kind %d has no replay", op.Kind)
}

func (r *replay) setBuffered(n *node, op *redo.Op) error {
	if b := r.inBuffer[op.Buffer]; b != nil && !b.replaced {
		// An open block has been written again.
		if b.node != n || b.number != op.Number {
			return fmt.Errorf("write buffer %d has two blocks", op.Buffer)
		}
		b.resize(op.Length)
		b.setting = op.Setting
		return nil
	}
	// A block that counts as submitted does not free its buffer when it is replaced.
	b := &dirtyBlock{
		number: op.Number, data: r.txn.Redo.Buffer(op.Buffer)[:op.Length], setting: op.Setting, submitted: true,
		stored: index.Block{PlainSum: op.Sum}, hasChecksum: op.HasSum,
	}
	r.inBuffer[op.Buffer] = b
	return r.setBlock(n, b)
}

func (r *replay) setBlock(n *node, b *dirtyBlock) error {
	if _, err := r.hide(n, oneBlock(b.number)); err != nil {
		return err
	}
	r.install(n, b)
	return nil
}

// adoptBlocks checks the blocks that the files are left with, and takes the buffers and the pins that they need. It returns those that
// have yet to be written back.
func (r *replay) adoptBlocks() (buffered []*dirtyBlock, err error) {
	var stored []*index.Block
	for _, n := range r.dirty.nodes {
		if n.dirty == nil {
			continue
		}
		for _, b := range n.dirty.blocks {
			switch {
			case b.data != nil && b.hasChecksum && codec.Checksum(b.data) != b.stored.PlainSum:
				return nil, fmt.Errorf("the data of inode %d at byte %d is damaged in memory", n.ino, b.number*r.blockSize)
			case b.data != nil:
				r.writeback.buffers.TakeAgain(b.data)
				buffered = append(buffered, b)
			case b.shared == 0 && b.stored.References > 0:
				stored = append(stored, &b.stored)
			}
		}
	}
	r.claims.PayloadBytes = r.txn.Claims.ForBlocks(len(buffered))
	slices.SortFunc(buffered, compareBlocks)
	if err := r.epoch.HoldBases(stored...); err != nil {
		return nil, err
	}
	r.dirty.appended, err = r.blocks.Adopt(stored)
	return buffered, err
}

// restorePending comes last, since a replayed change may have been the first to switch a job on.
func (r *replay) restorePending() {
	r.txn.Report("reading the pending work of delta=auto and dedup=auto", r.FS.pending.load())
	for _, n := range r.pending {
		r.markPending(n)
	}
}

func (r *replay) noteOrphans() {
	r.replayedOrphans = map[Ino]bool{}
	for _, n := range r.dirty.nodes {
		if isOrphan := n.inode.Links == 0 && !n.deleted; isOrphan != n.indexedAsOrphan {
			r.replayedOrphans[n.ino] = isOrphan
		}
	}
}

// eachOrphan lists the inodes that earlier daemons have left without a name, whether or not a commit has recorded that. It is for a
// volume that has just been opened.
func (fs *FS) eachOrphan(each func(Ino) error) error {
	err := fs.txn.Index.Orphans(func(ino index.Ino) error {
		if _, replayed := fs.replayedOrphans[Ino(ino)]; replayed {
			return nil
		}
		return each(Ino(ino))
	})
	for ino, isOrphan := range fs.replayedOrphans {
		if isOrphan && err == nil {
			err = each(ino)
		}
	}
	return err
}
