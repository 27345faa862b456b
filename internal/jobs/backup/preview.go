package backup

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"time"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// maxPathsListed bounds each list of paths in a preview.
const maxPathsListed = 1000

// Changes are what a copy would do to the target's live tree, besides what Report.Removed counts.
type Changes struct {
	AddedInodes, AddedBytes int64
	// ChangedInodes leaves out directories, which change whenever a name in them does.
	ChangedInodes int64
	// Added and Removed have the paths that only one side has. A path that was renamed is in both.
	Added, Removed Paths
}

// Paths are the topmost paths of some files. That of a directory ends in a slash, and stands for all that is in it.
type Paths struct {
	Listed []string
	// More counts those that are left out of the list.
	More int64
}

// Preview reports what Copy would do, and changes nothing. It fails if Copy would refuse the target. to is nil for a store that does
// not exist yet.
func Preview(ctx context.Context, source *txn.Manager, to *store.Store, targetOptions txn.Options, options Options) (_ Report, err error) {
	c := &copier{Options: options, source: source}
	p := planner{source: source, target: index.InMemory().Reader, targetState: &txn.State{Features: features.All()}, now: time.Now()}
	var sizes map[uint64]int64
	if to != nil {
		targetOptions.ReadOnly, targetOptions.Manual = true, true
		c.target, err = txn.Open(to, targetOptions)
		if err != nil {
			return Report{}, explainOpening(err)
		}
		defer func() { err = errors.Join(err, c.target.Close()) }()
		if err := c.checkTarget(); err != nil {
			return Report{}, err
		}
		if err := features.CheckCopy(source.Features(), c.target.Features()); err != nil {
			return Report{}, err
		}
		state := *c.target.State()
		state.Features = c.target.Features()
		p.target, p.targetState = c.target.Index.Reader, &state
		sizes, err = to.Disk.List(blockstore.Segment, 0)
		if err != nil {
			return Report{}, err
		}
	}
	if source.State().LastIno == 0 {
		return Report{}, nil
	}
	if _, err := p.plan(options.Keep); err != nil {
		return Report{}, err
	}
	c.Keeping = p.result
	if err := c.countBlocksToCopy(ctx, targetView{c, p.target.BlockTable(), p.target.StagedTable(), sizes}); err != nil {
		return Report{}, err
	}
	err = c.compareFiles(ctx, liveTree(p.target), liveTree(source.Index.Reader))
	return c.Report, err
}

func (c *copier) countBlocksToCopy(ctx context.Context, target targetView) error {
	return c.source.Index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		item, _, err := target.itemFor(id, b)
		if err != nil {
			return err
		}
		if !item.present {
			c.Blocks, c.StoredBytes = c.Blocks+1, c.StoredBytes+int64(b.StoredSize)
		}
		return ctx.Err()
	})
}

func (c *copier) compareFiles(ctx context.Context, target, source index.FileTree) error {
	err := target.InodeDifferences(source, func(inTarget, inSource *index.Inode) error {
		switch {
		case inTarget.Links == 0:
			c.Changes.AddedInodes++
			c.Changes.AddedBytes += inSource.DataBytes
		case inSource.Links == 0:
			c.Removed.Inodes++
			c.Removed.LogicalBytes += inTarget.DataBytes
		case vfs.FileType(inSource.Mode) != syscall.S_IFDIR:
			c.Changes.ChangedInodes++
		}
		return ctx.Err()
	})
	if err != nil {
		return err
	}
	return c.Changes.findPaths(ctx, target, source, txn.Root, nil)
}

// findPaths descends into the directories that both trees have at the same path.
func (c *Changes) findPaths(ctx context.Context, target, source index.FileTree, dir index.Ino, path []string) error {
	return target.EntryPairs(source, dir, func(name string, inTarget, inSource index.Entry) error {
		switch {
		case inTarget.Ino != inSource.Ino:
			c.Removed.add(path, inTarget)
			c.Added.add(path, inSource)
		case inTarget.Type == syscall.S_IFDIR:
			return c.findPaths(ctx, target, source, inTarget.Ino, append(path, name))
		}
		return ctx.Err()
	})
}

func (p *Paths) add(dir []string, entry index.Entry) {
	switch {
	case entry.Ino == 0:
	case len(p.Listed) == maxPathsListed:
		p.More++
	case entry.Type == syscall.S_IFDIR:
		p.Listed = append(p.Listed, strings.Join(append(dir, entry.Name, ""), "/"))
	default:
		p.Listed = append(p.Listed, strings.Join(append(dir, entry.Name), "/"))
	}
}
