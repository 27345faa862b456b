package snapshots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// findNames is the second step of a comparison. It makes every change reachable from the root of the newer tree, and finds the
// directories that the paths in the older tree go through.
func (c *comparison) findNames() error {
	if err := c.pickRenames(); err != nil {
		return err
	}
	var oldDirs []index.Ino
	for p := range c.renamed {
		oldDirs = append(oldDirs, p.dir)
	}
	for dir, names := range c.directories {
		for _, v := range names {
			if v.old.ino != 0 {
				oldDirs = append(oldDirs, dir)
				break
			}
		}
	}
	err := c.old.locate(oldDirs, func(p place, t target) { c.old.places[t.ino] = p })
	if err != nil {
		return err
	}
	wanted := slices.AppendSeq(slices.Collect(maps.Keys(c.directories)), maps.Keys(c.changed))
	return c.new.locate(wanted, func(p place, t target) { c.addVisit(p, visit{t, t}) })
}

// pickRenames leaves in c.departures as many of each inode's lost names as it has gained new ones.
func (c *comparison) pickRenames() error {
	for ino, places := range c.departures {
		old, _, oldErr := c.old.inode(ino)
		current, _, newErr := c.new.inode(ino)
		if err := errors.Join(oldErr, newErr); err != nil {
			return err
		}
		slices.SortFunc(places, func(p, q place) int { return cmp.Or(cmp.Compare(p.dir, q.dir), cmp.Compare(p.name, q.name)) })
		gained := len(places) + nameCount(current) - nameCount(old)
		c.departures[ino] = places[:max(min(gained, len(places)), 0)]
		for _, p := range c.departures[ino] {
			c.renamed[p] = true
		}
	}
	return nil
}

func nameCount(inode index.Inode) int {
	if vfs.FileType(inode.Mode) == syscall.S_IFDIR {
		return 1
	}
	return int(inode.Links)
}

// tree is one side of a comparison. Its methods fail once the context has ended.
type tree struct {
	index.Reader
	ctx context.Context
	// places has the names of the directories that path may be asked about, and of those above them.
	places map[index.Ino]place

	// last is the inode that was read last, since the records of an inode come together.
	lastIno index.Ino
	last    index.Inode
}

func newTree(ctx context.Context, r index.Reader) tree {
	return tree{Reader: r, ctx: ctx, places: map[index.Ino]place{}}
}

// inode is like Inode, but an inode without a name does not exist.
func (t *tree) inode(ino index.Ino) (_ index.Inode, exists bool, err error) {
	if err := t.ctx.Err(); err != nil {
		return index.Inode{}, false, err
	}
	if ino != t.lastIno {
		inode, _, err := t.Inode(ino)
		if err != nil {
			return index.Inode{}, false, err
		}
		t.last, t.lastIno = inode, ino
	}
	return t.last, t.last.Links > 0, nil
}

// locate lists every name of some inodes, and of the directories above those names. It may list one more than once.
//
// An inode says where it last got a name. One that is older than the feature change-lists knows only the directory, which is
// then read once for all such inodes. The other names of a file with hard links can be anywhere, so finding them takes one
// pass over the whole tree.
func (t *tree) locate(inos []index.Ino, found func(place, target)) error {
	s := nameSearch{tree: t, found: found, seen: map[index.Ino]bool{txn.Root: true}, missing: map[index.Ino]int{}}
	for len(inos) > 0 {
		s.parents, s.elsewhere = map[index.Ino]int{}, nil
		for _, ino := range inos {
			if err := s.followHints(ino); err != nil {
				return err
			}
		}
		if err := s.searchParents(); err != nil {
			return err
		}
		if err := s.searchEverywhere(); err != nil {
			return err
		}
		// These are directories, so the second round is the last.
		inos = s.elsewhere
	}
	return nil
}

// nameSearch is the state of one call of locate.
type nameSearch struct {
	*tree
	found func(place, target)
	seen  map[index.Ino]bool
	// missing has the number of names of each inode whose hint was not enough, and parents the sum of those for each directory
	// in which such inodes last got a name.
	missing, parents map[index.Ino]int
	// elsewhere has the directories in which searchEverywhere has found names.
	elsewhere []index.Ino
}

// followHints climbs from an inode to the root, or to a directory that it has passed before.
func (s *nameSearch) followHints(ino index.Ino) error {
	for !s.seen[ino] {
		inode, exists, err := s.inode(ino)
		if !exists {
			// This was the parent of a name that a file with hard links has lost.
			return err
		}
		s.seen[ino] = true
		missing := nameCount(inode)
		if missing == 1 && inode.ParentOffset != 0 {
			err = s.EntriesBetween(inode.Parent, inode.ParentOffset, inode.ParentOffset, func(e index.Entry) error {
				if e.Ino == ino {
					s.found(place{inode.Parent, e.Name}, targetOf(e))
					missing = 0
				}
				return nil
			})
		}
		if err != nil {
			return err
		}
		if missing > 0 {
			s.missing[ino] = missing
			s.parents[inode.Parent] += missing
		}
		ino = inode.Parent
	}
	return nil
}

// searchParents removes from s.missing the inodes that have all their names in the directory that they know.
func (s *nameSearch) searchParents() error {
	for dir, wanted := range s.parents {
		names := map[index.Ino]int{}
		err := s.Entries(dir, 0, func(e index.Entry) error {
			if s.missing[e.Ino] == 0 {
				return s.ctx.Err()
			}
			inode, _, err := s.inode(e.Ino)
			if err != nil || inode.Parent != dir {
				return err
			}
			s.found(place{dir, e.Name}, targetOf(e))
			names[e.Ino]++
			wanted--
			return stopIf(wanted == 0)
		})
		if err != nil {
			return err
		}
		for ino, count := range names {
			if count == s.missing[ino] {
				delete(s.missing, ino)
			}
		}
	}
	return nil
}

func (s *nameSearch) searchEverywhere() error {
	if len(s.missing) == 0 {
		return nil
	}
	err := s.AllEntries(func(dir index.Ino, e index.Entry) error {
		if s.missing[e.Ino] == 0 {
			return s.ctx.Err()
		}
		s.found(place{dir, e.Name}, targetOf(e))
		s.elsewhere = append(s.elsewhere, dir)
		s.missing[e.Ino]--
		if s.missing[e.Ino] == 0 {
			delete(s.missing, e.Ino)
		}
		return stopIf(len(s.missing) == 0)
	})
	if err == nil && len(s.missing) > 0 {
		return notInTree(slices.Min(slices.Collect(maps.Keys(s.missing))))
	}
	return err
}

// path returns the path of a name in a directory that has been located.
func (t *tree) path(p place) (string, error) {
	names := []string{p.name}
	for dir := p.dir; dir != txn.Root; {
		above, known := t.places[dir]
		if !known || len(names) > len(t.places) {
			return "", notInTree(dir)
		}
		names, dir = append(names, above.name), above.dir
	}
	slices.Reverse(names)
	return strings.Join(names, "/"), nil
}

func notInTree(ino index.Ino) error {
	return fmt.Errorf("%w: the names of inode %d are not as it records; run gpufs fsck", index.ErrDamaged, ino)
}
