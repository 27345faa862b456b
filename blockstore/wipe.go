package blockstore

import (
	"errors"
	"io/fs"
	"slices"
	"sync"
)

// A recycled file keeps its bytes, and a segment that is borrowed from it overwrites only their start. So bytes that are sealed
// under a master key could outlive that key's rotation. Space therefore wipes its spare files for a rotation.

// wipeStep is how much of a spare file is wiped while claims wait.
const wipeStep = 1 << 20

// wiping says whether a segment is wiped before it is recycled.
type wiping struct {
	// mu is shared while a file is discarded, and comes before Space.mu.
	mu sync.RWMutex
	on bool
}

// WipeRecycled says whether a removed segment is overwritten with zeros before it becomes a spare file.
func (s *Space) WipeRecycled(on bool) {
	s.wiping.mu.Lock()
	defer s.wiping.mu.Unlock()
	s.wiping.on = on
}

// WipeSpares durably overwrites the spare files with zeros. It removes those that the filesystem has no room to overwrite, and skips
// those that are taken for use meanwhile.
func (s *Space) WipeSpares() error {
	var files []spare
	hasSpares := s.withSpares(func(all *spares) bool {
		// This drops a file that has another hard link, whose bytes are not ours to change.
		all.verify()
		files = slices.Concat(all.segments, all.log)
		return true
	})
	if !hasSpares {
		return nil
	}
	for _, file := range files {
		err := s.wipe(file, func(step func() error) (err error) {
			s.withSpares(func(all *spares) bool {
				if all.has(file.Name) {
					err = step()
				}
				return true
			})
			return err
		})
		if IsFull(err) {
			s.withSpares(func(all *spares) bool { return all.drop(file.Name) })
			s.Fit()
		} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	// A crash must not bring back a file that was removed with its bytes.
	return errors.Join(s.syncSpareNames(spareSegment), s.syncSpareNames(spareLog))
}

func (s *Space) syncSpareNames(kind Kind) error {
	if err := s.disk.SyncNames(kind); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// wipe zeroes a file and flushes it. It passes each step to run.
func (s *Space) wipe(target spare, run func(step func() error) error) error {
	file, err := s.allocator().Reopen(target.Name)
	if err != nil {
		return err
	}
	for from := int64(0); from < target.size && err == nil; from += wipeStep {
		err = run(func() error { return clearRange(file, from, min(from+wipeStep, target.size)) })
	}
	if err == nil {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}

// wipeForRecycling wipes a dead segment if the reserve wants it, and reports whether it did.
func (s *Space) wipeForRecycling(name Name, size int64) bool {
	// Allocate refuses a file that has another hard link.
	return s.withSpares(func(all *spares) bool { return all.wants(name.Kind, size, s.needed(0, 0)) }) &&
		s.allocator().Allocate(name, size) == nil &&
		s.wipe(spare{name, size}, func(step func() error) error { return step() }) == nil
}

func (all *spares) has(name Name) bool {
	named := func(file spare) bool { return file.Name == name }
	return slices.ContainsFunc(all.segments, named) || slices.ContainsFunc(all.log, named)
}

// drop removes a spare file, and reports whether it was still one.
func (all *spares) drop(name Name) bool {
	if !all.has(name) {
		return false
	}
	listed := slices.Concat(all.segments, all.log)
	*all = spares{disk: all.disk, last: all.last, verified: all.verified, lent: all.lent}
	for _, file := range listed {
		if file.Name != name {
			all.add(file)
		}
	}
	_ = all.resize(spare{Name: name}, 0)
	return true
}
