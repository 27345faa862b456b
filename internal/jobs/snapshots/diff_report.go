package snapshots

import (
	"maps"
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/txn"
)

// report is the last step of a comparison.
func (c *comparison) report(each func(Change) error) error {
	r := reporter{comparison: c, each: each}
	if what := c.changed[txn.Root]; what != 0 {
		if err := each(Change{Action: Changed, Path: ".", Type: syscall.S_IFDIR, What: what}); err != nil {
			return err
		}
	}
	return r.commonDirectory(txn.Root, newTrail(""))
}

type reporter struct {
	*comparison
	each func(Change) error
}

// trail is the path that a walk has taken. All levels share it, since a tree can have any depth.
type trail struct {
	prefix []byte // empty, or ends in a slash
	inside map[index.Ino]bool
}

func newTrail(prefix string) *trail { return &trail{[]byte(prefix), map[index.Ino]bool{}} }

func (t *trail) to(name string) string { return string(t.prefix) + name }

// enter calls walk with the trail extended into a directory. Only a damaged index can lead it in a circle.
func (t *trail) enter(name string, dir index.Ino, walk func(index.Ino, *trail) error) error {
	if t.inside[dir] {
		return notInTree(dir)
	}
	length := len(t.prefix)
	t.prefix, t.inside[dir] = append(append(t.prefix, name...), '/'), true
	err := walk(dir, t)
	t.prefix = t.prefix[:length]
	delete(t.inside, dir)
	return err
}

func (t target) isDirectory() bool { return t.fileType == syscall.S_IFDIR }

func (r *reporter) emit(c Change) error {
	if err := r.ctx.Err(); err != nil {
		return err
	}
	return r.each(c)
}

// commonDirectory reports the changes under a directory that both trees have.
func (r *reporter) commonDirectory(dir index.Ino, t *trail) error {
	names := r.directories[dir]
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if err := r.visit(place{dir, name}, names[name], t); err != nil {
			return err
		}
	}
	return nil
}

func (r *reporter) visit(p place, v visit, t *trail) error {
	if v.old == v.new {
		return r.stayed(p.name, v.new, t)
	}
	isRemoved := v.old.ino != 0 && !r.renamed[p]
	if isRemoved && v.old.fileType == v.new.fileType && !v.new.isDirectory() && len(r.departures[v.new.ino]) == 0 {
		// That is how most programs save a file.
		return r.emit(Change{Action: Changed, Path: t.to(p.name), Type: v.new.fileType, What: Replaced})
	}
	if isRemoved {
		path, err := r.old.path(p)
		if err != nil {
			return err
		}
		if err := r.removed(p.name, v.old, newTrail(path[:len(path)-len(p.name)])); err != nil {
			return err
		}
	}
	if v.new.ino == 0 {
		return nil
	}
	return r.arrived(p.name, v.new, t)
}

func (r *reporter) stayed(name string, file target, t *trail) error {
	if what := r.changed[file.ino]; what != 0 {
		if err := r.emit(Change{Action: Changed, Path: t.to(name), Type: file.fileType, What: what}); err != nil {
			return err
		}
	}
	if !file.isDirectory() {
		return nil
	}
	return t.enter(name, file.ino, r.commonDirectory)
}

// arrived reports a name that the file does not have in the older tree.
func (r *reporter) arrived(name string, file target, t *trail) error {
	change, walk := Change{Action: Added, Path: t.to(name), Type: file.fileType}, r.addedDirectory
	if sources := r.departures[file.ino]; len(sources) > 0 {
		from, err := r.old.path(sources[0])
		if err != nil {
			return err
		}
		r.departures[file.ino] = sources[1:]
		change.Action, change.From, change.What, walk = Renamed, from, r.changed[file.ino], r.commonDirectory
	}
	if err := r.emit(change); err != nil || !file.isDirectory() {
		return err
	}
	return t.enter(name, file.ino, walk)
}

func (r *reporter) addedDirectory(dir index.Ino, t *trail) error {
	return r.new.EntriesByName(dir, func(e index.Entry) error { return r.arrived(e.Name, targetOf(e), t) })
}

func (r *reporter) removed(name string, file target, t *trail) error {
	if err := r.emit(Change{Action: Removed, Path: t.to(name), Type: file.fileType}); err != nil || !file.isDirectory() {
		return err
	}
	return t.enter(name, file.ino, r.removedDirectory)
}

func (r *reporter) removedDirectory(dir index.Ino, t *trail) error {
	return r.old.EntriesByName(dir, func(e index.Entry) error {
		if r.renamed[place{dir, e.Name}] {
			return nil
		}
		return r.removed(e.Name, targetOf(e), t)
	})
}
