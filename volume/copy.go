package volume

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/parallel"
)

// A copy is a store of its own, with its own segments and commits, whose blocks have the ids of the original's. Payloads
// that it lacks are appended as they are, and staged by one commit after another, so that a copy that is cut short can go
// on. One last commit then makes all its records those of the original. Until that it is whole as it was before.

const (
	copyRun     = 16 << 20
	copyWorkers = 8
	// A writer that outruns the grace time can take blocks away from under a copy.
	copyAttempts = 5
)

// Copied is what a copy did.
type Copied struct {
	// Blocks were copied, with so many StoredBytes. DamagedBlocks of them could not be read, and cannot be in the copy.
	Blocks, StoredBytes, DamagedBlocks int64
	Usage                              Usage
}

// ErrNotItsCopy is for a target that has something that a copy would destroy.
var ErrNotItsCopy = errors.New("the target is not an unchanged copy of the source")

var errMovedOn = errors.New("the source has removed blocks meanwhile; run this again, which goes on from here")

// Copy makes a store equal to a read-only volume, snapshots and all. The store must be new, or be an earlier copy that has
// not been changed since.
func Copy(from *Volume, to Store, options Options, progress Progress) (Copied, error) {
	options.ReadOnly, options.manual, options.receiving = false, true, true
	v, err := Open(to, options)
	if err != nil {
		return Copied{}, err
	}
	c := &copier{from: from, to: v, progress: progress}
	// To the cleaner, a segment of staged blocks is dead.
	v.upkeep.holds.Add(1)
	for attempt := 1; ; attempt++ {
		if err = c.run(); !errors.Is(err, errMovedOn) || !from.Follows() || attempt == copyAttempts {
			break
		} else if _, err = from.catchUp(); err != nil {
			break
		}
	}
	if blockstore.IsFull(err) {
		err = errors.New("the target's disk is full; free space there, and run this again")
	}
	if err != nil {
		return c.Copied, errors.Join(err, v.closeFiles())
	}
	v.upkeep.holds.Add(-1)
	v.report("upkeep", v.tend(routine))
	c.Usage, err = v.Usage()
	return c.Copied, errors.Join(err, v.Close())
}

type copier struct {
	Copied
	from, to *Volume
	progress Progress
	done     int64 // stored bytes, also those that the target had
}

// origin is the same for a store and all its copies.
func (v *Volume) origin() uint64 {
	return cmp.Or(v.published.Load().Origin, binary.LittleEndian.Uint64(v.store.Superblock.ID[:])|1)
}

func (v *Volume) generation() uint64 {
	commit, _ := v.index.Progress()
	return commit + v.published.Load().Lead
}

func (c *copier) checkTarget() error {
	target := c.to.published.Load()
	switch {
	case c.to.blockSize != c.from.blockSize:
		return fmt.Errorf("%w: its block size differs", ErrNotItsCopy)
	case c.to.store.Superblock.ID == c.from.store.Superblock.ID:
		return fmt.Errorf("%w: it is the same store", ErrNotItsCopy)
	case target.LastIno <= Root.stored() && len(target.snapshots) == 0:
		return nil
	case c.to.origin() != c.from.origin():
		return fmt.Errorf("%w: it has other files", ErrNotItsCopy)
	case target.CopyOf == 0:
		return fmt.Errorf("%w: it has changes of its own", ErrNotItsCopy)
	case target.CopyOf > c.from.generation():
		return fmt.Errorf("%w: it is newer", ErrNotItsCopy)
	}
	return nil
}

func samePayload(a, b index.Block) bool {
	return a.References > 0 && a.StoredSize == b.StoredSize && a.StoredSum == b.StoredSum && a.PlainSize == b.PlainSize &&
		a.PlainSum == b.PlainSum && a.Codec == b.Codec && a.Filter == b.Filter
}

// run is neighbouring blocks that the target lacks. Copying it gives them their places there.
type run struct {
	ids     []index.BlockID
	blocks  []index.Block
	bytes   int64
	places  []blockstore.Place
	damaged int64
}

func (c *copier) run() error {
	if err := c.checkTarget(); err != nil {
		return err
	} else if c.from.published.Load().LastIno == 0 {
		// The source has never been mounted for writing.
		return nil
	}
	c.done, c.DamagedBlocks = 0, 0
	live, staged, runs := c.to.index.BlockTable(), c.to.index.StagedTable(), []*run{{}}
	err := c.from.index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		inUse, liveErr := live.Find(id)
		waiting, err := staged.Find(id)
		if c.done += int64(b.StoredSize); cmp.Or(liveErr, err) != nil || samePayload(inUse, b) || samePayload(waiting, b) {
			return cmp.Or(liveErr, err)
		}
		r := runs[len(runs)-1]
		if r.ids, r.blocks, r.bytes = append(r.ids, id), append(r.blocks, b), r.bytes+int64(b.StoredSize); r.bytes < copyRun-codec.MaxBlockSize {
			return nil
		} else if len(runs) == copyWorkers {
			err, runs = c.stage(runs), nil
		}
		runs = append(runs, &run{})
		return err
	})
	if err == nil {
		err = c.stage(runs)
	}
	if err != nil {
		return err
	}
	return c.to.commit(c.adopt)
}

// stage commits the runs that it could copy, also if others fail.
func (c *copier) stage(runs []*run) error {
	err := parallel.Wait(len(runs), copyWorkers, func(i int) error { return c.copyRun(runs[i]) })
	if runs = slices.DeleteFunc(runs, func(r *run) bool { return len(r.places) == 0 }); len(runs) > 0 {
		err = cmp.Or(err, c.to.commit(func(f *folding) error {
			table := f.batch.StagedTable()
			defer table.Save()
			for _, r := range runs {
				for i, b := range r.blocks {
					b.Segment, b.Offset, f.LastSegment = r.places[i].Segment, r.places[i].Offset, max(f.LastSegment, r.places[i].Segment)
					if err := table.Set(r.ids[i], b); err != nil {
						return err
					}
				}
			}
			return nil
		}))
	}
	for _, r := range runs {
		c.to.segments.Settle(r.places)
		c.Blocks, c.StoredBytes, c.DamagedBlocks = c.Blocks+int64(len(r.ids)), c.StoredBytes+r.bytes, c.DamagedBlocks+r.damaged
	}
	c.to.keepUpWithCommits()
	if errors.Is(err, fs.ErrNotExist) && c.from.store.PrivateIndex {
		err = errMovedOn
	}
	return cmp.Or(err, c.to.advance(c.progress, c.done, c.from.published.Load().StoredBytes))
}

func (c *copier) copyRun(r *run) (err error) {
	payloads := make([][]byte, len(r.blocks))
	for i, err := range c.from.readPayloads(r.blocks, payloads, new([]byte)) {
		b := &r.blocks[i]
		if err == nil && codec.Checksum(payloads[i]) == b.StoredSum {
			continue
		} else if err != nil && !c.isDamage(err) {
			return err
		}
		// With another checksum it reads as damaged, and the next copy tries it again.
		clear(payloads[i])
		b.StoredSum, r.damaged = b.StoredSum^1, r.damaged+1
		if b.StoredSum == codec.Checksum(payloads[i]) {
			b.StoredSum ^= 2
		}
	}
	r.places, err = c.to.segments.Append(payloads, blockstore.Optional)
	return err
}

// isDamage tells a block that is lost from one that cannot be reached now, or that a writer has moved.
func (c *copier) isDamage(err error) bool {
	if !errors.Is(err, fs.ErrNotExist) {
		return !c.from.writeOnce || errors.Is(err, blockstore.ErrDamaged)
	} else if !c.from.store.PrivateIndex {
		return true
	}
	commit, _ := c.from.index.Progress()
	later, err := c.from.store.Disk.List(blockstore.Journal, commit)
	return c.from.writeOnce && err == nil && len(later) == 0
}

// adopt makes the target's records those of the source, but for the places of the blocks.
func (c *copier) adopt(f *folding) error {
	source, theirs, staged := c.from.published.Load(), c.from.index.BlockTable(), c.to.index.StagedTable()
	err := c.to.index.Durable().Blocks(0, index.LastPossibleBlock, func(id index.BlockID, old index.Block) error {
		if b, err := theirs.Find(id); err != nil || b.References > 0 {
			return err
		}
		f.countInSegment(id, old, -1)
		return f.blocks.Set(id, index.Block{})
	})
	if err != nil {
		return err
	}
	err = c.from.index.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		old, err := f.blocks.Find(id)
		now := old
		if err == nil && !samePayload(old, b) {
			if now, err = staged.Get(id); err == nil && old.References > 0 {
				f.countInSegment(id, old, -1)
			}
			f.countInSegment(id, now, +1)
		}
		if now.References, now.Recipe = b.References, b.Recipe; err != nil || now == old {
			return err
		}
		return f.blocks.Set(id, now)
	})
	if err := cmp.Or(err, f.batch.MatchTree(c.from.index.Reader), f.batch.DropStaged()); err != nil {
		return err
	}

	own, generation := f.Totals, c.from.generation()
	f.summary = *source
	f.StoredBytes, f.LastSegment, f.Origin, f.CopyOf = own.StoredBytes, own.LastSegment, c.from.origin(), generation
	// What this store changes from now on must be born after all that it has been given.
	f.Lead = own.Lead + max(generation, f.generation) - f.generation
	// The source's history is whole, and the target's old records are not to be added to it.
	f.newest = index.Snapshot{}
	c.to.lastIno.Store(uint64(f.LastIno))
	return nil
}

// dropUnfinishedCopy comes before the cleaner can take the segments of staged blocks.
func (v *Volume) dropUnfinishedCopy() error {
	if found, err := v.index.HasStaged(); !found {
		return err
	}
	return v.commit(func(f *folding) error { return f.batch.DropStaged() })
}

// Hold keeps all segments while wait runs, so that another process can copy the volume as it is at the start, or later.
func (v *Volume) Hold(wait func(closing func() bool) error) error {
	v.cleaning.Lock()
	v.upkeep.holds.Add(1)
	v.cleaning.Unlock()
	defer v.wakeUpkeep()
	defer v.upkeep.holds.Add(-1)
	// A volume that has failed is copied as of its last commit.
	_ = v.Sync()
	return wait(v.upkeep.stopped.Load)
}
