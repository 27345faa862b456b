package snapshots

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/jobs"
)

// A comparison of two trees takes three steps, and none of them visits a part of the trees that has not changed:
//
//  1. The change lists give the older tree's records that have been replaced. Those show which inodes differ, and which names
//     are gone. Each directory that has changed is then asked for its new names (diff_records.go, diff_blocks.go).
//  2. The changed inodes, and the directories above them, get their names (diff_names.go).
//  3. A walk from the root follows those names, and reports the changes in order (diff_report.go).
//
// Only the last step enters a directory that was added or removed, so the files in it take no memory.

// Action says what happened to a path.
type Action string

// The actions. These words are in the protocol, so they never change.
const (
	Added   Action = "added"
	Changed Action = "changed"
	Removed Action = "removed"
	Renamed Action = "renamed"
)

// Aspects is a set of ways in which a file can differ.
type Aspects uint8

// The aspects.
const (
	// Replaced means that another file of the same type has taken the name. It comes alone.
	Replaced Aspects = 1 << iota
	Contents
	Mode
	Owner
	// Time is the modification time. It is left out along with Contents, and for a directory.
	Time
	Xattrs
	Flags
)

// Names returns the words for the aspects. They are in the protocol, so they never change.
func (a Aspects) Names() (names []string) {
	for bit, name := range [...]string{"replaced", "contents", "mode", "owner", "time", "xattrs", "flags"} {
		if a&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	return names
}

// Change is one difference between two trees.
type Change struct {
	Action Action
	// Path is relative to the root, which is ".". It is a path in the older tree for Removed, and otherwise one in the newer tree.
	Path string
	// From is the path in the older tree, for Renamed.
	From string
	// Type is the S_IFMT bits of the file's mode.
	Type uint32
	// What is set for Changed, and for a file that was changed as well as Renamed.
	What Aspects
}

// Diff lists the differences between a snapshot and a later one. If newer is empty, that is the live tree as of the last commit.
// A directory comes before its contents, and the names in it are in order.
//
// It holds no lock, so each may take its time. Its memory grows with the changes in the directories that both trees have.
func (j *Job) Diff(ctx context.Context, older, newer string, each func(Change) error) (err error) {
	state := j.txn.State()
	from, err := state.Snapshots.Find(older)
	if err != nil {
		return err
	}
	to := from
	if newer != "" {
		if to, err = state.Snapshots.Find(newer); err != nil {
			return err
		}
	}
	if to.Commit < from.Commit {
		return fmt.Errorf("the snapshot %q is newer than %q; name the older one first", older, newer)
	}
	if newer == "" && state.Restoring != 0 {
		return errors.New("a restore is unfinished, so there is no live tree to compare with; name a second snapshot, or mount the store")
	}
	view, err := j.txn.Index.View()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, view.Close()) }()
	if from.Deleted.Load() || to.Deleted.Load() {
		return index.ErrGone
	}
	newCommit, newReader := uint64(index.Alive), view.Reader
	if newer != "" {
		newCommit, newReader = to.Commit, view.At(to.Commit, nil)
	}
	c := newComparison(ctx, view.At(from.Commit, nil), newReader, view.BlockTable(), &jobs.Pass{Txn: j.txn})
	if err := c.compareRecords(view.Reader, from.Commit, newCommit); err != nil {
		return err
	}
	if err := c.findNames(); err != nil {
		return err
	}
	return c.report(each)
}

// comparison is the state of one call of Diff.
type comparison struct {
	ctx      context.Context
	old, new tree
	blocks   *index.BlockTable
	decoder  *jobs.Pass

	// changed has the inodes that are in both trees, and differ.
	changed map[index.Ino]Aspects
	// directories has the names that the report must visit, in each directory that leads to a change.
	directories map[index.Ino]visits
	// departures has the names that inodes of both trees have lost. After findNames, it has only those that were renamed.
	departures map[index.Ino][]place
	// renamed has the same places from then on.
	renamed map[place]bool
}

// place is a name in a directory.
type place struct {
	dir  index.Ino
	name string
}

// visits are the names in one directory that have changed, or that lead to a change.
type visits map[string]visit

// visit has the inodes that a name has in the two trees. They are equal if the name has stayed.
type visit struct{ old, new target }

// target is what a name stands for. Its inode is zero if there is no such name.
type target struct {
	ino      index.Ino
	fileType uint32
}

func targetOf(e index.Entry) target { return target{e.Ino, e.Type} }

func newComparison(ctx context.Context, older, newer index.Reader, blocks *index.BlockTable, decoder *jobs.Pass) *comparison {
	return &comparison{
		ctx: ctx, old: newTree(ctx, older), new: newTree(ctx, newer), blocks: blocks, decoder: decoder,
		changed: map[index.Ino]Aspects{}, directories: map[index.Ino]visits{},
		departures: map[index.Ino][]place{}, renamed: map[place]bool{},
	}
}

// addVisit does nothing if the name has a visit already.
func (c *comparison) addVisit(p place, v visit) {
	if c.directories[p.dir] == nil {
		c.directories[p.dir] = visits{}
	}
	if _, exists := c.directories[p.dir][p.name]; !exists {
		c.directories[p.dir][p.name] = v
	}
}
