package check

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// maxDamagedListed bounds how often a report repeats itself. A damaged file is listed for each snapshot that has it,
// unless that makes more entries than this. Snapshots that have the same damage under the same paths then share one.
const maxDamagedListed = 10_000

// damagedInode is the records of an inode that has a bad block in some tree.
type damagedInode struct {
	pages timeline[[]badBlock]
	sizes timeline[int64]
	names timeline[directoryName]
}

type badBlock struct {
	number int64 // in its file
	cause  error
}

// FilesWith names the files that have some blocks, as of the volume's last commit. The map gives the cause of each block's damage.
func FilesWith(ctx context.Context, m *txn.Manager, bad map[index.BlockID]error) (files []DamagedFile, err error) {
	reader := m.Index.Reader
	if m.WritesIndex() {
		view, err := m.View(ctx)
		if err != nil {
			return nil, err
		}
		defer func() { m.Report("closing a view of the index", view.Close()) }()
		reader = view.Reader
	}
	a := newAudit(reader, m.Store.BlockSize(), new(Report))
	a.totals, err = reader.Totals()
	if err != nil {
		return nil, err
	}
	a.trees, err = readTrees(reader, a.totals)
	if err != nil {
		return nil, err
	}
	return a.filesWith(bad, maxDamagedListed)
}

// filesWith names the files that have bad blocks: those of the live tree, and then those of each snapshot. It reads each
// record once, however many snapshots share it.
func (a *audit) filesWith(bad map[index.BlockID]error, maxListed int) ([]DamagedFile, error) {
	inodes, err := a.inodesWith(bad)
	if err != nil {
		return nil, err
	}
	directories := parents{}
	err = a.eachEntry(func(dir index.Ino, entry index.Entry, run treeRun) {
		directories.add(dir, entry, run)
		if d := inodes[entry.Ino]; d != nil {
			d.names = append(d.names, dated[directoryName]{run, directoryName{dir, entry.Name}})
		}
	})
	if err != nil {
		return nil, err
	}
	directories.sort()

	var found timeline[DamagedFile]
	for _, ino := range slices.Sorted(maps.Keys(inodes)) {
		found = append(found, a.damageOf(ino, inodes[ino], directories)...)
	}
	return a.listDamage(found, maxListed), nil
}

func (a *audit) inodesWith(bad map[index.BlockID]error) (map[index.Ino]*damagedInode, error) {
	inodes := map[index.Ino]*damagedInode{}
	var page index.MapPage
	err := a.reader.MapPageVersions().Each(func(ino index.Ino, v index.Version) error {
		number, err := v.MapPage(&page)
		var blocks []badBlock
		for i, id := range page {
			if cause := bad[id]; cause != nil {
				blocks = append(blocks, badBlock{number*index.MapPageSize + int64(i), cause})
			}
		}
		run := a.trees.having(v)
		if err != nil || len(blocks) == 0 || run.isEmpty() {
			return err
		}
		if inodes[ino] == nil {
			inodes[ino] = new(damagedInode)
		}
		inodes[ino].pages = append(inodes[ino].pages, dated[[]badBlock]{run, blocks})
		return nil
	})
	if err != nil {
		return nil, err
	}
	return inodes, a.reader.InodeVersions().Each(func(ino index.Ino, v index.Version) error {
		d, run := inodes[ino], a.trees.having(v)
		if d == nil || run.isEmpty() {
			return nil
		}
		inode, err := v.Inode()
		d.sizes = append(d.sizes, dated[int64]{run, inode.Size})
		return err
	})
}

// sweepLine goes through a timeline whose values may overlap, from the first tree to the last.
type sweepLine[T any] struct{ coming, current timeline[T] }

func newSweepLine[T any](l timeline[T]) *sweepLine[T] {
	l.sort()
	return &sweepLine[T]{coming: l}
}

// moveTo makes the values of a tree current. It returns the next tree that has others, or until if that is earlier.
func (s *sweepLine[T]) moveTo(tree, until int32) int32 {
	for ; len(s.coming) > 0 && s.coming[0].first <= tree; s.coming = s.coming[1:] {
		s.current = append(s.current, s.coming[0])
	}
	s.current = slices.DeleteFunc(s.current, func(d dated[T]) bool { return d.end <= tree })
	for _, d := range s.current {
		until = min(until, d.end)
	}
	if len(s.coming) > 0 {
		until = min(until, s.coming[0].first)
	}
	return until
}

// damageOf describes an inode's damage once for each run of trees in which it is the same. Paths start at the tree's root.
func (a *audit) damageOf(ino index.Ino, d *damagedInode, directories parents) (found timeline[DamagedFile]) {
	pages, sizes, names := newSweepLine(d.pages), newSweepLine(d.sizes), newSweepLine(d.names)
	var until int32
	for tree := int32(0); tree < a.trees.count(); tree = until {
		until = pages.moveTo(tree, a.trees.count())
		until = sizes.moveTo(tree, until)
		until = names.moveTo(tree, until)
		if len(pages.current) == 0 || len(sizes.current) == 0 {
			continue
		}

		file, size := DamagedFile{Ino: vfs.Ino(ino)}, sizes.current[0].value
		slices.SortFunc(pages.current, func(x, y dated[[]badBlock]) int { return cmp.Compare(x.value[0].number, y.value[0].number) })
		for _, page := range pages.current {
			for _, b := range page.value {
				file.lose(Range{b.number * a.blockSize, min(a.blockSize, size-b.number*a.blockSize)}, b.cause)
			}
		}
		for _, name := range names.current {
			path, reachable, changes := directories.path(name.value, tree)
			until = min(until, changes)
			if reachable {
				file.Paths = append(file.Paths, path)
			}
		}
		slices.Sort(file.Paths)

		if last := len(found) - 1; last >= 0 && found[last].end == tree && found[last].value.equals(file) {
			found[last].end = until
		} else {
			found = append(found, dated[DamagedFile]{treeRun{tree, until}, file})
		}
	}
	return found
}

// listDamage gives each file its paths in each of its trees, or in the newest snapshot of each run if there are too many.
func (a *audit) listDamage(found timeline[DamagedFile], maxListed int) []DamagedFile {
	total := 0
	for _, d := range found {
		total += int(d.end - d.first)
	}
	live := a.trees.live()
	byTree := make([][]DamagedFile, live+1)
	for _, d := range found {
		first, newest := d.first, min(d.end, live)-1
		if total > maxListed {
			first = max(first, newest)
		}
		for tree := first; tree < d.end; tree++ {
			file := d.value
			file.Paths = nil
			for _, path := range d.value.Paths {
				file.Paths = append(file.Paths, a.trees.prefix(tree)+path)
			}
			if tree < live {
				file.Ino = vfs.InoInSnapshot(a.trees.snapshots[tree], file.Ino.InIndex())
			}
			if tree == first && first > d.first {
				file.Cause += fmt.Sprintf("; the same in each earlier snapshot from %q on", a.trees.snapshots[d.first].Name)
			}
			byTree[tree] = append(byTree[tree], file)
		}
	}
	return slices.Concat(byTree[live], slices.Concat(byTree[:live]...))
}

func (f *DamagedFile) equals(other DamagedFile) bool {
	return f.Cause == other.Cause && slices.Equal(f.Lost, other.Lost) && slices.Equal(f.Paths, other.Paths)
}

func (f *DamagedFile) lose(r Range, cause error) {
	last := len(f.Lost) - 1
	if last < 0 {
		f.Cause = cause.Error()
	} else if f.Lost[last].Offset+f.Lost[last].Length == r.Offset {
		f.Lost[last].Length += r.Length
		return
	}
	f.Lost = append(f.Lost, r)
}
