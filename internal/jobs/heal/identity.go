package heal

import (
	"context"
	"errors"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
)

// Two stores of one line give the same id to different blocks once their histories have parted. Either of two proofs shows that an id
// comes from before that point:
//
//   - The stores' records of their writers say so (txn.LastSharedBlock). That takes a few lookups.
//   - Both stores have the id in the same snapshot, or at the same place in a file whose times agree to the nanosecond. That takes a
//     scan of the block maps, and is for blocks that were written without the feature retention, or by an older gpufs.

// fileProof holds the ids that have the second proof. They are collected once for each view, when they are first needed.
type fileProof struct {
	collecting wait.Mutex
	ids        bitset.Set[index.BlockID] // nil until they are all collected
}

// isSameBlock reports whether an id is proven to mean the same bytes in the volume and in the view.
func (v *view) isSameBlock(ctx context.Context, own *txn.Manager, lastShared, id index.BlockID) (bool, error) {
	if id <= lastShared {
		return true, nil
	}
	if err := v.proof.collecting.Lock(ctx); err != nil {
		return false, err
	}
	defer v.proof.collecting.Unlock()
	if v.proof.ids == nil {
		ids, err := v.collectSharedIDs(ctx, own)
		if err != nil {
			return false, err
		}
		v.proof.ids = ids
	}
	return v.proof.ids.Has(id), nil
}

func (v *view) collectSharedIDs(ctx context.Context, own *txn.Manager) (_ bitset.Set[index.BlockID], err error) {
	// An inode and its block map must be read at one commit.
	reader := own.Index.Reader
	if own.WritesIndex() {
		committed, viewErr := own.View(ctx)
		if viewErr != nil {
			return nil, viewErr
		}
		defer func() { err = errors.Join(err, committed.Close()) }()
		reader = committed.Reader
	}
	ids := bitset.Set[index.BlockID]{}
	if err := addUnchangedFiles(ctx, ids, reader, v.Index.Reader); err != nil {
		return nil, err
	}
	return ids, addSharedSnapshots(ctx, ids, reader, v.State().Snapshots)
}

// addUnchangedFiles relies on the change time, which every write sets and no program can choose.
func addUnchangedFiles(ctx context.Context, ids bitset.Set[index.BlockID], own, backup index.Reader) error {
	var inBackup index.MapPage
	return own.Inodes(func(ino index.Ino, inode index.Inode) error {
		if err := ctx.Err(); err != nil || inode.DataBytes == 0 {
			return err
		}
		other, found, err := backup.Inode(ino)
		if !found || !other.Birth.Equal(inode.Birth) || !other.Ctime.Equal(inode.Ctime) || other.Size != inode.Size {
			return err
		}
		return own.MapPages(ino, 0, inode.Size/index.MapPageSize, func(number int64, page *index.MapPage) error {
			if err := backup.MapPage(ino, number, &inBackup); err != nil {
				return err
			}
			for i, id := range page {
				if id != 0 && id == inBackup[i] {
					ids.Add(id)
				}
			}
			return ctx.Err()
		})
	})
}

// addSharedSnapshots leaves kept copies out, since each backup makes its own.
func addSharedSnapshots(ctx context.Context, ids bitset.Set[index.BlockID], own index.Reader, inBackup txn.Snapshots) error {
	snapshots, err := txn.ReadSnapshots(own)
	if err != nil {
		return err
	}
	var commits []uint64
	for _, s := range snapshots {
		if other := inBackup.Named(s.Name); other != nil && other.Time.Equal(s.Time) && s.Kind != index.KeptCopy {
			commits = append(commits, s.Commit)
		}
	}
	if len(commits) == 0 {
		return nil
	}
	slices.Sort(commits)
	return own.MapVersions(func(page index.Version) error {
		if first, _ := slices.BinarySearch(commits, page.Birth); first == len(commits) || commits[first] >= page.Death {
			return ctx.Err()
		}
		inPage, err := page.Blocks()
		for _, id := range inPage {
			ids.Add(id)
		}
		return err
	})
}
