package du

import (
	"math/rand/v2"
	"path/filepath"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/control/inquiry"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/sys/dirwalk"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/volume"
)

const (
	// maxTinyBytes is the size up to which a file is tiny.
	maxTinyBytes = 8 << 10
	// minTellingBytes is the smallest block size that a store can have.
	minTellingBytes = 4 << 10
	// maxRegions and maxChecksums bound the memory. The checksums are enough for 128 GiB of large files.
	maxRegions   = 1 << 12
	maxChecksums = 1 << 21
)

// census sorts a tree's blocks by their settings and by how they are stored. It reads no data, and counts each block once.
type census struct {
	top      string
	features features.Set
	random   *rand.Rand

	// above has the region of each directory from the top down to the walk's place.
	above   []*region
	regions []*region
	// overflow stands for all the regions beyond maxRegions.
	overflow region
	seen     bitset.Set[uint64]

	storedBytes int64
	tiny        sample
	tinyFiles   int64
	tinyUnder   commonPath
	// heldTinyBytes is the part of the tiny files that a snapshot has.
	heldTinyBytes int64

	// checksums has the plain checksum and size of each block so far.
	checksums map[[2]uint32]struct{}
	// duplicateBytes is the blocks that look equal to an earlier one. heldDuplicateBytes is the part that a snapshot has.
	duplicateBytes, heldDuplicateBytes int64

	// numberFiles counts the files that have arrays of numbers, under a setting that allows deltas. numberBytes is those blocks.
	numberFiles, numberBytes int64
	// deltaSaving is what the existing deltas save, and sharingSaving what sharing arrays of numbers within the tree saves.
	deltaSaving, sharingSaving int64
}

// region is the files that take their setting from one place. Changing the setting at its path changes it for all of them.
type region struct {
	// path is the tree's top, or a file or directory below it that has a setting of its own.
	path string
	// setting is as the store applies it, and choices says where each of its keys was chosen.
	setting codec.Setting
	choices map[string]inquiry.Choice
	// current has the blocks that were written under the setting, and outdated has those that recompress would rewrite.
	current, outdated pile
	// deltaBytes is in neither pile. deltaSaving is what those deltas save.
	deltaBytes, deltaSaving int64
}

// pile is a set of blocks that are no deltas.
type pile struct {
	bytes  map[Cause]int64 // by the cause that the blocks' records suggest
	total  int64
	sample sample
	under  commonPath
}

// commonPath is the deepest path that has all of some files at or under it, or is empty.
type commonPath string

func (c *commonPath) include(path string) {
	if *c == "" {
		*c = commonPath(path)
	}
	for !mounttable.Within(path, string(*c)) {
		*c = commonPath(filepath.Dir(string(*c)))
	}
}

func newCensus(top string, has features.Set) *census {
	return &census{
		top: top, features: has, random: rand.New(rand.NewPCG(1, 1)),
		seen: bitset.Set[uint64]{}, checksums: map[[2]uint32]struct{}{},
	}
}

// effective returns a setting as the store applies it.
func (c *census) effective(setting codec.Setting) codec.Setting {
	setting.Floats = allowsFloats(setting) && c.features.Has(features.Floats)
	return setting
}

func allowsFloats(setting codec.Setting) bool { return setting.Codec == codec.Zstd && setting.Filter }

// enter is called for each directory, before its entries.
func (c *census) enter(directory *dirwalk.Entry) {
	// If the directory cannot be read, the walk reports that.
	r, _ := c.regionOf(directory)
	c.above = append(c.above[:directory.Depth], r)
}

func (c *census) regionOf(entry *dirwalk.Entry) (*region, error) {
	choices, err := inquiry.Setting(entry.ShortPath())
	if err != nil {
		return &c.overflow, err
	}
	setting, hasOwn := codec.Default(), false
	for _, key := range policy.Keys {
		if err := policy.Apply(&setting, key, choices[key].Value); err != nil {
			return &c.overflow, err
		}
		hasOwn = hasOwn || choices[key].From == "here"
	}
	setting = c.effective(setting)
	// A file with several names may inherit from another directory than this one.
	if entry.Depth > 0 && !hasOwn && c.above[entry.Depth-1].setting == setting {
		return c.above[entry.Depth-1], nil
	}
	if len(c.regions) == maxRegions {
		return &c.overflow, nil
	}
	r := &region{path: filepath.Join(c.top, entry.Path()), setting: setting, choices: choices}
	c.regions = append(c.regions, r)
	return r, nil
}

// addFile counts a regular file, and passes all its blocks on.
func (c *census) addFile(file *dirwalk.Entry, each func(volume.BlockInfo)) error {
	r, err := c.regionOf(file)
	if err != nil {
		return err
	}
	path, isTiny := filepath.Join(c.top, file.Path()), file.Stat.Size <= maxTinyBytes
	numberBytes, tinyBytes := c.numberBytes, c.tiny.total
	var cause Cause
	err = inquiry.BlockDetails(file.ShortPath(), func(b private.BlockDetail) {
		each(volume.BlockInfo{ID: b.ID, PlainSize: b.PlainSize, StoredSize: b.StoredSize, Codec: uint8(b.Codec), Shared: b.Shared})
		// The short end of a file says little about its data, and so goes with the block before it.
		if b.PlainSize >= minTellingBytes || cause == "" || cause == Deltas || b.Codec == codec.Delta {
			cause = causeOf(b, isTiny)
		}
		switch {
		case !b.Shared || c.seen.Add(b.ID):
			c.addBlock(r, sampledBlock{BlockDetail: b, path: path, cause: cause})
		case cause == Numbers || cause == Deltas:
			c.sharingSaving += int64(max(b.StoredSize, b.AloneSize))
		}
	})
	if c.numberBytes > numberBytes {
		c.numberFiles++
	}
	if c.tiny.total > tinyBytes {
		c.tinyFiles++
		c.tinyUnder.include(filepath.Dir(path))
	}
	return err
}

// causeOf says what a block's record suggests. A trial may show that the real cause is its setting.
func causeOf(b private.BlockDetail, inTinyFile bool) Cause {
	switch {
	case b.Codec == codec.Delta:
		return Deltas
	case inTinyFile:
		return TinyFiles
	case b.Codec == codec.Float || b.Filter != codec.NoFilter:
		return Numbers
	case !isWorthwhile(float64(b.PlainSize), float64(b.StoredSize)):
		return AlreadyCompressed
	}
	return Compressed
}

func (c *census) addBlock(r *region, b sampledBlock) {
	size := int64(b.StoredSize)
	c.storedBytes += size
	c.noteChecksum(b.BlockDetail)
	if (b.cause == Numbers || b.cause == Deltas) && allowsFloats(r.setting) {
		c.numberBytes += size
	}
	if b.cause == Deltas {
		alone := b.AloneSize
		if alone == 0 {
			alone = b.PlainSize
		}
		r.deltaBytes += size
		r.deltaSaving += int64(alone) - size
		c.deltaSaving += int64(alone) - size
		return
	}
	p := &r.current
	if b.Recipe != index.RecipeOf(r.setting) {
		p = &r.outdated
	}
	if p.bytes == nil {
		p.bytes = map[Cause]int64{}
	}
	p.bytes[b.cause] += size
	p.total += size
	p.under.include(b.path)
	p.sample.offer(b, c.random, blocksPerSample)
	if b.cause == TinyFiles {
		c.tiny.offer(b, c.random, 4*blocksPerSample)
		if b.InSnapshot {
			c.heldTinyBytes += size
		}
	}
}

func (c *census) noteChecksum(b private.BlockDetail) {
	key := [2]uint32{b.PlainSum, b.PlainSize}
	if _, isDuplicate := c.checksums[key]; !isDuplicate {
		if len(c.checksums) < maxChecksums {
			c.checksums[key] = struct{}{}
		}
		return
	}
	c.duplicateBytes += int64(b.StoredSize)
	if b.InSnapshot {
		c.heldDuplicateBytes += int64(b.StoredSize)
	}
}
