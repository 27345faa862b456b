package delta

import (
	"errors"
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/relatives"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/vfs"
)

// A block that becomes a delta does so in every file that has it. If one of those has another owner, as after cp of a public
// model, its size would show how much it resembles a file that its readers may not open. They could not load it directly either.

// findPlan chooses a file's bases. It leaves out the tensors that have a block in common with a file of another owner.
func (r *run) findPlan(file *relatives.File) relatives.Plan {
	plan := r.catalog.Plan(file)
	// In a user's pass, the Rewriter leaves such blocks out without reading other users' block maps.
	if len(plan.Matches) == 0 || r.pass.User != nil {
		return plan
	}
	blockSize, leftOut := r.txn.Store.BlockSize(), map[relatives.Match]bool{}
	r.sources.fail(r.files.EachBlock(vfs.Ino(file.ID), func(number int64, b blocks.Ref) error {
		if isShared(b) && r.sharedByOthers(file.Owner).Has(b.ID) {
			for _, m := range plan.Matches.Touching(number*blockSize, number*blockSize+int64(b.PlainSize)) {
				leftOut[m] = true
			}
		}
		return nil
	}))
	plan.Matches = slices.DeleteFunc(plan.Matches, func(m relatives.Match) bool { return leftOut[m] })
	return plan
}

func isShared(b blocks.Ref) bool { return b.References-b.Dependants > 1 }

// sharedByOthers returns the shared blocks in the files of all owners but one. It reads those files' block maps once in a run,
// which costs no more than the recount that follows the replacement of a shared block.
func (r *run) sharedByOthers(owner uint32) bitset.Set[index.BlockID] {
	if shared, known := r.sharedByOthersThan[owner]; known {
		return shared
	}
	shared := bitset.Set[index.BlockID]{}
	r.sharedByOthersThan[owner] = shared
	r.sources.fail(r.txn.Index.Durable().Inodes(func(ino index.Ino, inode index.Inode) error {
		if inode.UID == owner || inode.Links == 0 || vfs.FileType(inode.Mode) != syscall.S_IFREG {
			return r.sources.failure()
		}
		err := r.files.EachBlock(vfs.Ino(ino), func(_ int64, b blocks.Ref) error {
			if isShared(b) {
				shared.Add(b.ID)
			}
			return r.sources.failure()
		})
		if errors.Is(err, index.ErrDamaged) {
			// One damaged file must not stop the work on all others.
			return nil
		}
		return err
	}))
	return shared
}
