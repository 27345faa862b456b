// Package du measures the logical, stored and shared size of trees in a mount, and explains why they are not smaller. It
// reads each file's block list through the mount, so any user may run it, and sees only the files that they may read. It
// holds no shared state.
package du

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/control/inquiry"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/sys/dirwalk"
	"github.com/gpufs/gpufs/volume"
)

// Usage is the size of a tree. It counts a file with several names once.
type Usage struct {
	Path         string
	Files        int64
	LogicalBytes int64
	// StoredBytes counts each block once. It includes the stranded bases of the tree's deltas, since no file has those.
	// SharedBytes is the part of it that has more than one reference.
	StoredBytes, SharedBytes int64
	// BaseBytes is the other blocks that the tree's deltas depend on. Files outside the tree, or snapshots, have them.
	BaseBytes int64
	// Codecs splits StoredBytes by the name of the codec.
	Codecs map[string]int64
	// Children are the largest entries of the tree's top directory, the largest first.
	Children []Usage
}

// Scanner measures trees. It is not safe for concurrent use.
type Scanner struct {
	MaxChildren int
	// Progress is called with the number of files that this Scanner has visited so far.
	Progress func(files int64)
	// Unreadable is called for each file or directory that cannot be read. The scan goes on without it.
	Unreadable func(error)

	visited int64
}

// Measure commits, and then measures the tree at a path. It leaves out what is mounted inside the tree.
func (s *Scanner) Measure(path string) (Usage, error) {
	top, err := target.Locate(path)
	if err != nil {
		return Usage{}, err
	}
	return s.measure(path, top, nil)
}

// measure also shows the tree to a census, unless that is nil.
func (s *Scanner) measure(path string, top target.File, census *census) (Usage, error) {
	target.CommitMountOf(top.Path)
	total := newCounter(path)
	var child *counter // counts the entry of the top directory that the walk is in
	err := dirwalk.Walk(top.Path, func(entry *dirwalk.Entry, err error) error {
		inOtherMount := entry.Stat.Dev != top.Mount.Device
		if err == nil && inOtherMount && entry.IsDir() {
			return fs.SkipDir
		}
		if err == nil && entry.Depth == 1 {
			total.addChild(child, s.MaxChildren)
			child = newCounter(filepath.Join(path, entry.Name))
		}
		if err == nil && census != nil && entry.IsDir() {
			census.enter(entry)
		}
		if err == nil && entry.IsRegular() && !inOtherMount {
			err = s.measureFile(entry, census, total, child)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			s.Unreadable(fmt.Errorf("cannot read %s: %w", filepath.Join(top.Path, entry.Path()), err))
		}
		return nil
	})
	total.addChild(child, s.MaxChildren)
	return total.Usage, err
}

// measureFile adds a file to each of the counters that is not nil and has not seen it under another name.
func (s *Scanner) measureFile(file *dirwalk.Entry, census *census, total, child *counter) error {
	stat := &file.Stat
	counters := slices.DeleteFunc([]*counter{total, child}, func(c *counter) bool { return c == nil || stat.Nlink > 1 && !c.inodes.Add(stat.Ino) })
	for _, c := range counters {
		c.Files++
	}
	s.visited++
	s.Progress(s.visited)
	if len(counters) == 0 || stat.Size == 0 {
		return nil
	}
	hasDeltas := false
	add := func(block volume.BlockInfo) {
		hasDeltas = hasDeltas || codec.Codec(block.Codec) == codec.Delta
		for _, c := range counters {
			c.addBlock(block)
		}
	}
	var err error
	if census != nil && counters[0] == total {
		err = census.addFile(file, add)
	} else {
		err = inquiry.Blocks(file.ShortPath(), add)
	}
	if err != nil || !hasDeltas {
		return err
	}
	return inquiry.Bases(file.ShortPath(), func(base private.BaseInfo) {
		for _, c := range counters {
			c.addBase(base)
		}
	})
}

// counter accumulates a Usage. It remembers the inodes with several names, and the blocks that it may meet again.
type counter struct {
	Usage
	inodes bitset.Set[uint64]
	// blocks has the shared blocks and the stranded bases in StoredBytes, and bases has the blocks that were added to BaseBytes.
	blocks, bases bitset.Set[uint64]
}

func newCounter(path string) *counter {
	return &counter{Usage{Path: path, Codecs: map[string]int64{}}, bitset.Set[uint64]{}, bitset.Set[uint64]{}, bitset.Set[uint64]{}}
}

func (c *counter) addBlock(block volume.BlockInfo) {
	c.LogicalBytes += int64(block.PlainSize)
	if block.Shared && !c.blocks.Add(block.ID) {
		return
	}
	if c.bases.Has(block.ID) {
		// The base has turned out to be inside the tree. A job may have changed its size since it was counted.
		c.BaseBytes = max(c.BaseBytes-int64(block.StoredSize), 0)
	}
	c.addStored(int64(block.StoredSize), codec.Codec(block.Codec), block.Shared)
}

func (c *counter) addBase(base private.BaseInfo) {
	switch {
	case c.blocks.Has(base.ID) || c.bases.Has(base.ID):
	case base.Stranded:
		c.blocks.Add(base.ID)
		c.addStored(int64(base.StoredSize), codec.Codec(base.Codec), base.Shared)
	default:
		c.bases.Add(base.ID)
		c.BaseBytes += int64(base.StoredSize)
	}
}

func (c *counter) addStored(size int64, with codec.Codec, shared bool) {
	c.StoredBytes += size
	c.Codecs[with.String()] += size
	if shared {
		c.SharedBytes += size
	}
}

// addChild keeps a child if it is among the largest. It ignores nil.
func (c *counter) addChild(child *counter, maxChildren int) {
	if child == nil {
		return
	}
	c.Children = append(c.Children, child.Usage)
	slices.SortStableFunc(c.Children, func(a, b Usage) int { return cmp.Compare(b.StoredBytes, a.StoredBytes) })
	c.Children = c.Children[:min(len(c.Children), maxChildren)]
}
