package volume

import (
	"bytes"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/jobs/snapshots"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/vfs"
)

func changesOf(v *Volume, older, newer string) (changes []private.Change, err error) {
	err = private.VolumeOf(v).DiffSnapshots(older, newer, func(c private.Change) error {
		changes = append(changes, c)
		return nil
	})
	return changes, err
}

// plainName is a name in a model, which stays the same when its directory moves.
type plainName struct {
	dir  Ino
	name string
}

// flatTree has each path of a model, with its file and its name.
type flatTree struct {
	files map[string]*plainFile
	names map[string]plainName
	paths map[plainName]string
	byIno map[Ino]*plainFile
}

func flatten(root *plainFile) flatTree {
	t := flatTree{map[string]*plainFile{}, map[string]plainName{}, map[plainName]string{}, map[Ino]*plainFile{}}
	root.each(".", func(at string, file *plainFile) {
		at = path.Clean(at)
		t.files[at], t.byIno[file.ino] = file, file
		if at != "." {
			t.names[at] = plainName{t.files[path.Dir(at)].ino, path.Base(at)}
		}
		t.paths[t.names[at]] = at
	})
	return t
}

func (t flatTree) has(name plainName, ino Ino) bool {
	at, exists := t.paths[name]
	return exists && t.files[at].ino == ino
}

func aspectsOf(old, current *plainFile) (what snapshots.Aspects) {
	for aspect, differs := range map[snapshots.Aspects]bool{
		snapshots.Contents: !bytes.Equal(old.data, current.data), snapshots.Mode: old.mode != current.mode,
		snapshots.Xattrs: !maps.Equal(old.xattrs, current.xattrs), snapshots.Flags: old.flags != current.flags,
		snapshots.Owner: old.uid != current.uid,
	} {
		if differs {
			what |= aspect
		}
	}
	return what
}

// checkChanges returns an error unless the changes account for each difference between two models exactly once, and have
// nothing else. The model has no times, so it takes the volume's word for those.
func checkChanges(older, newer *plainFile, changes []private.Change) error {
	old, current := flatten(older), flatten(newer)
	lost, gained, altered := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for at, file := range old.files {
		if !current.has(old.names[at], file.ino) {
			lost[at] = true
		}
	}
	for at, file := range current.files {
		if !old.has(current.names[at], file.ino) {
			gained[at] = true
		} else if aspectsOf(old.byIno[file.ino], file) != 0 {
			altered[at] = true
		}
	}
	take := func(set map[string]bool, at string) bool {
		defer delete(set, at)
		return set[at]
	}
	// An inode that is both removed and added was renamed.
	actions := map[Ino]snapshots.Action{}
	isOnly := func(file *plainFile, action snapshots.Action) bool {
		defer func() { actions[file.ino] = action }()
		return actions[file.ino] == "" || actions[file.ino] == action
	}
	for _, c := range changes {
		file, what := current.files[c.Path], c.What&^snapshots.Time
		var isRight bool
		switch {
		case c.Action == snapshots.Removed:
			file = old.files[c.Path]
			isRight = take(lost, c.Path) && isOnly(file, c.Action)
		case c.Action == snapshots.Added:
			isRight = take(gained, c.Path) && isOnly(file, c.Action)
		case c.Action == snapshots.Renamed:
			isRight = take(lost, c.From) && take(gained, c.Path) && old.files[c.From].ino == file.ino && what == aspectsOf(old.files[c.From], file)
		case c.What == snapshots.Replaced:
			isRight = take(gained, c.Path) && take(lost, old.paths[current.names[c.Path]])
		default:
			isRight = file != nil && old.has(current.names[c.Path], file.ino) && what == aspectsOf(old.byIno[file.ino], file) &&
				(take(altered, c.Path) || c.What == snapshots.Time)
		}
		if !isRight || c.Type != vfs.FileType(file.mode) {
			return fmt.Errorf("%+v is wrong, from\n%sto\n%s", c, older, newer)
		}
	}
	if len(lost)+len(gained)+len(altered) > 0 {
		return fmt.Errorf("%+v lacks the lost %v, the gained %v and the altered %v", changes, lost, gained, altered)
	}
	inNewerTree := slices.DeleteFunc(slices.Clone(changes), func(c private.Change) bool { return c.Action == snapshots.Removed || c.Path == "." })
	byPath := func(c, d private.Change) int {
		return slices.Compare(strings.Split(c.Path, "/"), strings.Split(d.Path, "/"))
	}
	if !slices.IsSortedFunc(inNewerTree, byPath) {
		return fmt.Errorf("%+v is out of order", changes)
	}
	return nil
}

// requireRightDiffs compares each snapshot with a later one, or with the live tree.
func (w *workload) requireRightDiffs() {
	trees := append(slices.Clip(w.kept), plainSnapshot{"", w.root})
	for i, old := range w.kept {
		current := trees[i+1+w.pick(len(w.kept)-i)]
		changes, err := changesOf(w.Volume, old.name, current.name)
		require.NoError(w.t, err)
		require.NoError(w.t, checkChanges(old.root, current.root, changes))
	}
}

// checkOldestDiff compares the oldest snapshot with the live tree, and checks that against what reading them gives.
func checkOldestDiff(v *Volume) error {
	state := v.txn.State()
	if len(state.Snapshots) == 0 || state.Restoring != 0 {
		return nil
	}
	oldest := state.Snapshots[0]
	older, err := readTree(v, inSnapshot(oldest, Root))
	if err != nil {
		return err
	}
	newer, err := readTree(v, Root)
	if err != nil {
		return err
	}
	changes, err := changesOf(v, oldest.Name, "")
	if err != nil {
		return err
	}
	return checkChanges(older, newer, changes)
}

// deleteSnapshots deletes some snapshots together, which must free just what was foretold.
func (w *workload) deleteSnapshots() {
	var names []string
	for _, s := range w.kept {
		if w.pick(3) > 0 {
			names = append(names, s.name)
		}
	}
	if len(names) == 0 {
		return
	}
	require.NoError(w.t, w.resume())
	foretold, err := w.private().FreedByDeleting(names)
	require.NoError(w.t, err)
	before := w.txn.State().StoredBytes
	freed, err := w.private().DeleteSnapshots(names, nil)
	w.durably(err)
	require.Equal(w.t, []int64{foretold, foretold}, []int64{freed, before - w.txn.State().StoredBytes})
	w.kept = slices.DeleteFunc(w.kept, func(s plainSnapshot) bool { return slices.Contains(names, s.name) })
}
