package snapshots

import (
	"context"
	"errors"
	"strings"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/txn"
)

// Held is the data of a tree that only snapshots have.
type Held struct {
	Bytes int64
	// Snapshots names those that have any of it, the oldest first.
	Snapshots []string
}

// HeldForTree finds the blocks that only the old block maps of a tree's files refer to, as of the last commit. An old map
// belongs to the tree if, in the newest snapshot that has the map, its file lay under the path or under the inode top.
//
// It reads the old block maps twice, and visits no tree, so its time does not grow with the number of snapshots.
func (j *Job) HeldForTree(ctx context.Context, path string, top index.Ino) (held Held, err error) {
	view, err := j.txn.Index.View()
	if err != nil {
		return held, err
	}
	defer func() { err = errors.Join(err, view.Close()) }()
	all, err := txn.ReadSnapshots(view.Reader)
	if err != nil {
		return held, err
	}
	tree := pastTree{live: view.Reader, path: path, top: top, inside: map[pastInode]bool{}, tops: map[uint64]index.Ino{}}
	var released index.Tally
	err = view.PastMapVersions(func(page index.Version) error {
		holders := all.Holding(page)
		if err := ctx.Err(); err != nil || len(holders) == 0 {
			return err
		}
		inside, err := tree.hasFileOf(page, holders[len(holders)-1].Commit)
		if err != nil || !inside {
			return err
		}
		ids, err := page.Blocks()
		released.Add(ids...)
		return err
	})
	if err != nil {
		return held, err
	}
	freed, table := bitset.Set[index.BlockID]{}, view.BlockTable()
	if err := released.AddBasesOfFreed(table); err != nil {
		return held, err
	}
	err = released.Each(func(id index.BlockID, references uint64) error {
		b, err := table.Find(id)
		if b.References == references {
			freed.Add(id)
			held.Bytes += int64(b.StoredSize)
		}
		return errors.Join(err, ctx.Err())
	})
	if err == nil && held.Bytes > 0 {
		held.Snapshots, err = holdersOf(ctx, view.Reader, all, freed)
	}
	return held, err
}

// holdersOf names the snapshots that have any of some blocks, which the live tree lacks.
func holdersOf(ctx context.Context, r index.Reader, all txn.Snapshots, blocks bitset.Set[index.BlockID]) (names []string, err error) {
	// A run of holders adds one at its start, and subtracts one after its end.
	steps := make([]int, len(all)+1)
	err = r.PastMapVersions(func(page index.Version) error {
		ids, err := page.Blocks()
		for _, id := range ids {
			if blocks.Has(id) {
				steps[all.FirstFrom(page.Birth)]++
				steps[all.FirstFrom(page.Death)]--
				break
			}
		}
		return errors.Join(err, ctx.Err())
	})
	runs := 0
	for i, s := range all {
		runs += steps[i]
		if runs > 0 {
			names = append(names, s.Name)
		}
	}
	return names, err
}

// pastTree says which files lay in a tree when a snapshot was taken.
type pastTree struct {
	live index.Reader
	path string
	top  index.Ino
	// inside remembers earlier answers. tops has the inode of the path, or zero, by the snapshot's commit.
	inside map[pastInode]bool
	tops   map[uint64]index.Ino
}

type pastInode struct {
	commit uint64
	ino    index.Ino
}

func (t *pastTree) hasFileOf(page index.Version, commit uint64) (inside bool, err error) {
	const maxRemembered = 1 << 16
	ino, err := page.Ino()
	if err != nil {
		return false, err
	}
	snapshot := t.live.At(commit, nil)
	topThen, err := t.topAt(snapshot, commit)
	if err != nil || topThen == txn.Root {
		return true, err
	}
	if len(t.inside) > maxRemembered {
		clear(t.inside)
	}
	var climbed []pastInode
	for ino != txn.Root && ino != 0 && ino != topThen && ino != t.top {
		if answer, known := t.inside[pastInode{commit, ino}]; known {
			inside = answer
			break
		}
		// This entry also ends a circle, which only a damaged index can have.
		t.inside[pastInode{commit, ino}] = false
		climbed = append(climbed, pastInode{commit, ino})
		// The parent of a file with several names may be gone, and the zero inode then ends the climb.
		inode, _, err := snapshot.Inode(ino)
		if err != nil {
			return false, err
		}
		ino = inode.Parent
	}
	inside = inside || ino != 0 && (ino == topThen || ino == t.top)
	for _, key := range climbed {
		t.inside[key] = inside
	}
	return inside, nil
}

func (t *pastTree) topAt(snapshot index.Reader, commit uint64) (index.Ino, error) {
	ino, known := t.tops[commit]
	if known {
		return ino, nil
	}
	ino = txn.Root
	for name := range strings.SplitSeq(t.path, "/") {
		if name == "" || name == "." || ino == 0 {
			continue
		}
		entry, _, err := snapshot.Lookup(ino, name)
		if err != nil {
			return 0, err
		}
		ino = entry.Ino
	}
	t.tops[commit] = ino
	return ino, nil
}
