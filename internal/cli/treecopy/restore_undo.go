package treecopy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/volume"
)

// A restore destroys nothing. For root and the mount's owner it takes a snapshot first, and deletes a displaced file if that
// snapshot has it as it is. Every other displaced file is moved aside: one that was written to since, and all those of a user
// who may not take snapshots.

type undoState struct {
	// label is "before-restore-TIME". It names the snapshot, and ends the names of what is moved aside.
	label string
	// daemon is nil, and files is empty, unless a snapshot was taken.
	daemon *control.Daemon
	files  tree
}

// prepareUndo takes the snapshot, if the restore needs one and the caller may.
func (r *Restore) prepareUndo(ctx context.Context) error {
	r.undo.label = r.unusedLabel()
	if !r.plan.losesState {
		return nil
	}
	t, err := target.FindMounted(r.Mountpoint)
	if err != nil {
		return nil //nolint:nilerr // The caller may not control the daemon, or cannot reach it from a container.
	}
	for {
		_, _, err = target.Do(ctx, t.Daemon, api.CreateSnapshot, api.SnapshotArgs{Name: api.Text(r.undo.label)}, nil)
		if err == nil {
			break
		}
		// Another restore may have taken the name.
		if _, taken := os.Lstat(r.snapshotPath(r.undo.label)); taken != nil || ctx.Err() != nil {
			return fmt.Errorf("cannot take a snapshot of the state before: %w", err)
		}
		r.undo.label = r.unusedLabel()
	}
	r.Undo, r.undo.daemon = r.undo.label, t.Daemon
	files, err := openRootOfTree(r.snapshotPath(r.Undo))
	r.undo.files = files.tree
	return err
}

func (r *Restore) unusedLabel() string {
	stem := "before-restore-" + time.Now().UTC().Format("20060102T150405Z")
	for n, label := 2, stem; ; n, label = n+1, fmt.Sprintf("%s-%d", stem, n) {
		_, asSnapshot := os.Lstat(r.snapshotPath(label))
		_, beside := r.to.stat(withLabel(r.top, label))
		_, inside := r.to.stat(path.Join(r.top, label))
		if asSnapshot != nil && beside != nil && inside != nil {
			return label
		}
	}
}

// withLabel appends a label to a name, which it shortens if the result would be too long.
func withLabel(name, label string) string {
	directory, base := path.Split(name)
	return directory + base[:min(len(base), volume.MaxNameLength-1-len(label))] + "." + label
}

// dropUndo deletes the snapshot of a restore that has changed nothing.
func (r *Restore) dropUndo(ctx context.Context) error {
	if r.Undo == "" {
		return nil
	}
	_, _, err := target.Do(ctx, r.undo.daemon, api.DeleteSnapshot, api.SnapshotArgs{Name: api.Text(r.Undo)}, nil)
	return err
}

// displace takes away the file or tree that had a name, and is now at current.
func (r *Restore) displace(current, name string) error {
	if r.deleteIfInUndo(current, name) {
		return nil
	}
	// A tree's displaced files go into one directory, beside it or else inside it. Permissions or a quota can forbid both.
	var holders []string
	if r.top != name && r.top != "." {
		holders = append(holders, withLabel(r.top, r.undo.label))
	}
	if r.top != name {
		holders = append(holders, path.Join(r.top, r.undo.label))
	}
	for _, holder := range holders {
		if r.moveAside(current, holder, strings.TrimPrefix(name, r.top+"/")) == nil {
			return nil
		}
	}
	if err := r.moveAside(current, withLabel(name, r.undo.label), "."); err != nil {
		return fmt.Errorf("what was at %s is now at %s: %w", r.to.path(name), r.to.path(current), err)
	}
	return nil
}

// deleteIfInUndo deletes what the undo snapshot has of a file or tree. It reports whether nothing is left.
func (r *Restore) deleteIfInUndo(current, name string) bool {
	is, err := r.to.stat(current)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	was, err := r.undo.files.stat(name)
	if err != nil || !isSameInode(&was, &is) {
		return false
	}
	if !isDirectory(&is) {
		return was.Size == is.Size && was.Mtim == is.Mtim && r.to.remove(current, 0) == nil
	}
	// After either error, the directory is not empty, and so it stays.
	if isOwnAndReadOnly(&is) {
		_ = r.to.chmodDirectory(current, is.Mode|unix.S_IRWXU)
	}
	entries, _ := r.to.list(current)
	for _, entry := range entries {
		r.deleteIfInUndo(path.Join(current, entry), path.Join(name, entry))
	}
	return r.to.remove(current, unix.AT_REMOVEDIR) == nil
}

// moveAside moves a file to a relative path in a holder, which is "." if the file is to be the holder itself. It creates the
// directories on the way as private ones, since the file may have been private only through its old directory.
func (r *Restore) moveAside(current, holder, relative string) (err error) {
	var made []string
	directory := holder
	for part := range strings.SplitSeq(relative, "/") {
		if part == "." || err != nil {
			break
		}
		var isNew bool
		isNew, err = r.makePrivateDirectory(directory)
		if isNew {
			made = append(made, directory)
		}
		directory = path.Join(directory, part)
	}
	if err == nil {
		err = r.to.rename(current, path.Join(holder, relative), unix.RENAME_NOREPLACE)
	}
	if err != nil {
		for _, directory := range slices.Backward(made) {
			err = errors.Join(err, r.to.remove(directory, unix.AT_REMOVEDIR))
		}
		return err
	}
	if kept := r.to.path(holder); relative == "." || !slices.Contains(r.Kept, kept) {
		r.Kept = append(r.Kept, kept)
	}
	return nil
}

// makePrivateDirectory refuses an existing directory that belongs to another user.
func (r *Restore) makePrivateDirectory(name string) (made bool, err error) {
	made, err = r.to.makeDirectory(name)
	if err != nil || made {
		return made, err
	}
	if stat, err := r.to.stat(name); err != nil || int(stat.Uid) != os.Geteuid() {
		return false, pathError("create", r.to.path(name), unix.EEXIST)
	}
	return false, nil
}
