package snapshots

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/vfs"
)

// recordComparison is the first step of a comparison. It compares each replaced record with its successor.
type recordComparison struct {
	*comparison
	// lostNames has the rewritten directories, with the number of their names that the newer tree lacks.
	lostNames map[index.Ino]int64
	// resized has the files whose blocks add up to another size, though their length is the same.
	resized []index.Ino
	// buffer is for decoded blocks.
	buffer []byte
}

func (c *comparison) compareRecords(history index.Reader, from, to uint64) error {
	r := recordComparison{comparison: c, lostNames: map[index.Ino]int64{}}
	err := history.ReplacedBetween(from, to, index.Replaced{Inode: r.inode, Entry: r.entry, MapPage: r.mapPage, Xattr: r.xattr})
	if err != nil {
		return err
	}
	// A record with a new key replaces nothing, but it always changes a count in its inode, or comes with a deletion.
	for dir, lost := range r.lostNames {
		if err := r.findNewNames(dir, lost); err != nil {
			return err
		}
	}
	for _, ino := range r.resized {
		if err := r.findNewPages(ino); err != nil {
			return err
		}
	}
	return nil
}

func (r *recordComparison) note(ino index.Ino, differs bool, aspect Aspects) {
	if !differs {
		return
	}
	aspects := r.changed[ino] | aspect
	if aspects&Contents != 0 {
		aspects &^= Time
	}
	r.changed[ino] = aspects
}

// inode ignores what programs cannot set, such as the stored size, the change time and the number of links.
func (r *recordComparison) inode(ino index.Ino, old index.Inode) error {
	current, exists, err := r.new.inode(ino)
	if !exists || old.Links == 0 || vfs.FileType(old.Mode) != vfs.FileType(current.Mode) {
		return err
	}
	r.note(ino, old.Mode != current.Mode, Mode)
	r.note(ino, old.UID != current.UID || old.GID != current.GID, Owner)
	r.note(ino, old.Flags != current.Flags, Flags)
	if vfs.FileType(current.Mode) == syscall.S_IFDIR {
		r.lostNames[ino] += 0
	} else {
		r.note(ino, old.Size != current.Size, Contents)
		r.note(ino, !old.Mtime.Equal(current.Mtime), Time)
		if old.Size == current.Size && old.DataBytes != current.DataBytes {
			r.resized = append(r.resized, ino)
		}
	}
	if old.XattrListBytes == current.XattrListBytes && ino != vfs.Root.InIndex() {
		return nil
	}
	oldNames, oldErr := r.old.XattrNames(ino)
	newNames, newErr := r.new.XattrNames(ino)
	r.note(ino, !slices.Equal(slices.DeleteFunc(oldNames, vfs.IsHiddenXattr), slices.DeleteFunc(newNames, vfs.IsHiddenXattr)), Xattrs)
	return errors.Join(oldErr, newErr)
}

func (r *recordComparison) xattr(ino index.Ino, name string, old []byte) error {
	if isInBoth, err := r.isInBoth(ino); !isInBoth || vfs.IsHiddenXattr(name) {
		return err
	}
	current, exists, err := r.new.Xattr(ino, name)
	r.note(ino, !exists || !bytes.Equal(old, current), Xattrs)
	return err
}

func (r *recordComparison) isInBoth(ino index.Ino) (bool, error) {
	_, exists, err := r.new.inode(ino)
	if exists {
		_, exists, err = r.old.inode(ino)
	}
	return exists, err
}

func (r *recordComparison) entry(dir index.Ino, old index.Entry) error {
	p := place{dir, old.Name}
	_, dirExists, err := r.new.inode(dir)
	if err != nil {
		return err
	}
	if dirExists {
		current, exists, err := r.new.Lookup(dir, old.Name)
		if err != nil || targetOf(current) == targetOf(old) {
			return err
		}
		if !exists {
			r.lostNames[dir]++
		}
		r.addVisit(p, visit{targetOf(old), targetOf(current)})
	}
	inode, exists, err := r.new.Inode(old.Ino)
	if exists && inode.Links > 0 && vfs.FileType(inode.Mode) == old.Type {
		r.departures[old.Ino] = append(r.departures[old.Ino], p)
	}
	return err
}

// findNewNames adds the names that only the newer tree has in a directory. Its sizes say how many those are.
func (r *recordComparison) findNewNames(dir index.Ino, lost int64) error {
	old, _, oldErr := r.old.inode(dir)
	current, _, newErr := r.new.inode(dir)
	if err := errors.Join(oldErr, newErr); err != nil {
		return err
	}
	missing := current.Size - (old.Size - lost)
	search := func(first, last uint64) error {
		if missing <= 0 || first > last {
			return nil
		}
		return r.new.EntriesBetween(dir, first, last, func(e index.Entry) error {
			_, existed, err := r.old.Lookup(dir, e.Name)
			if err := errors.Join(err, r.ctx.Err()); err != nil || existed {
				return err
			}
			r.addVisit(place{dir, e.Name}, visit{new: targetOf(e)})
			missing--
			return stopIf(missing == 0)
		})
	}
	if err := search(old.LastOffset+1, current.LastOffset); err != nil {
		return err
	}
	// Only a restore gives out offsets that are lower, since it takes a directory back to an earlier state.
	return search(0, min(old.LastOffset, current.LastOffset))
}

func stopIf(done bool) error {
	if done {
		return index.ErrStop
	}
	return nil
}

func (r *recordComparison) mapPage(ino index.Ino, number int64, old *index.MapPage) error {
	if r.changed[ino]&Contents != 0 {
		return r.ctx.Err()
	}
	if isInBoth, err := r.isInBoth(ino); !isInBoth {
		return err
	}
	var current index.MapPage
	if err := r.new.MapPage(ino, number, &current); err != nil {
		return err
	}
	return r.comparePages(ino, old, &current)
}

// findNewPages looks for data where the older file had a whole page of holes.
func (r *recordComparison) findNewPages(ino index.Ino) error {
	if r.changed[ino]&Contents != 0 {
		return nil
	}
	var old index.MapPage
	return r.new.MapPages(ino, 0, math.MaxInt64, func(number int64, current *index.MapPage) error {
		if err := r.old.MapPage(ino, number, &old); err != nil {
			return err
		}
		if err := r.comparePages(ino, &old, current); err != nil {
			return err
		}
		return stopIf(r.changed[ino]&Contents != 0)
	})
}
