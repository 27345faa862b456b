package treecopy

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/cli/quotas"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// Restore makes one file or tree as it is in a snapshot, while the mount is in use.
//
// It changes the tree in place. Replacing the whole tree by a clone would be simpler, but a directory's quota, the programs
// that work in it and the mounts of it all belong to its inode. A clone would also count twice towards quotas. So directories
// and unchanged files stay, and there are three steps:
//
//  1. plan compares the two trees (restore_plan.go).
//  2. stage clones what differs under temporary names, each in its final directory. This is the step that needs space
//     and quota. If it fails or is interrupted, the clones are removed again.
//  3. install renames each clone into place, and takes away what it displaces (restore_undo.go). A name that both trees
//     have always leads to a whole file, the old one or the new one.
//
// A killed run leaves only files that the snapshot does not have, so the next run needs no record of it.
//
// Each directory that is kept or built is pinned (pins.go).
//
// All names are relative to the volume's root, and are the same in the snapshot and in the live tree.
type Restore struct {
	// Path is the absolute path to restore.
	Mountpoint, Snapshot, Path string
	// Clone does the copying. Its Bytes and Partial count for the restore.
	Clone
	// Examined counts the files of the snapshot that have been compared. It may be read while the restore runs.
	Examined atomic.Int64

	// Changed is set once the tree has begun to change.
	Changed bool
	// Restored counts the files and directories that differed. Removed counts the files and whole trees that the snapshot lacks.
	Restored, Removed int64
	// Undo names the snapshot that has the state before, if one was taken. Kept has the paths of what was moved aside.
	Undo string
	Kept []string
	// Left has the paths that may differ from the snapshot, and that stay as they are because of other users' files.
	Left []string
	// EndedQuotas has the quotas of the directories that were taken away.
	EndedQuotas []quotas.Named

	top  string // the name of Path
	plan restorePlan
	undo undoState
	// adjusted has the old access of the directories that adjustDirectories has changed.
	adjusted map[string]access
}

// Run does the restore. After an error, the tree is as it was unless Changed is set. The context has no effect from then on.
func (r *Restore) Run(ctx context.Context) (err error) {
	target.CommitMountOf(r.Mountpoint)
	r.from, err = openRootOfTree(r.snapshotPath(r.Snapshot))
	if err != nil {
		return err
	}
	defer closeQuietly(r.from.top)
	r.to, err = openRootOfTree(r.Mountpoint)
	if err != nil {
		return err
	}
	defer closeQuietly(r.to.top)

	if err := r.makePlan(ctx); err != nil {
		return err
	}
	if err := r.prepareUndo(ctx); err != nil {
		return err
	}
	defer closeQuietly(r.undo.files.top)
	if err := r.stage(ctx); err != nil {
		return errors.Join(r.withFinalPath(err), r.unstage(), r.dropUndo(context.WithoutCancel(ctx)))
	}
	atRisk := r.quotasAtRisk(context.WithoutCancel(ctx))
	r.Changed = true
	defer target.CommitMountOf(r.Mountpoint)
	err = r.install()
	r.EndedQuotas = r.endedQuotas(atRisk)
	return err
}

func openRootOfTree(directory string) (root, error) {
	top, err := os.OpenFile(directory, unix.O_PATH|unix.O_DIRECTORY, 0)
	return root{tree{top, map[string]uint64{}}, "."}, err
}

func (r *Restore) snapshotPath(name string) string {
	return path.Join(r.Mountpoint, volume.SnapshotsName, name)
}

// stagedName chooses where a file is built: in its directory if that is being built too, and else under a temporary name.
func (p *restorePlan) stagedName(name string) string {
	if parent, isNew := p.newDirectories[path.Dir(name)]; isNew {
		return path.Join(parent, path.Base(name))
	}
	temporary := path.Join(path.Dir(name), ".gpufs-restore-"+rand.Text())
	p.swaps = append(p.swaps, swap{temporary, name})
	p.touched[path.Dir(name)] = true
	return temporary
}

func (r *Restore) stage(ctx context.Context) error {
	if err := r.adjustDirectories(); err != nil {
		return err
	}
	if err := r.stageDirectories(ctx); err != nil {
		return err
	}
	return r.stageContents(ctx)
}

func (r *Restore) stageDirectories(ctx context.Context) error {
	// In this order, parents come before their children.
	for _, name := range slices.Sorted(maps.Keys(r.plan.newDirectories)) {
		staged := r.plan.newDirectories[name]
		if _, err := r.to.makeDirectory(staged); err != nil {
			return err
		}
		if err := r.to.pinNew(staged); err != nil {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// stageContents clones the files, and then gives the new directories their attributes.
func (r *Restore) stageContents(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	produce := func(send func(stagedFile)) {
		for _, file := range r.plan.files {
			send(file)
		}
	}
	fanOut(ctx, produce, func(files func(func(stagedFile) bool)) {
		for file := range files {
			if err := r.stageFile(ctx, file); err != nil {
				fail(err)
			}
		}
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(r.plan.newDirectories))) {
		staged := []string{r.plan.newDirectories[name]}
		if err := r.withOriginal(name, func(_ *os.File, a attributes, _ int64) error { return r.finishByName(staged, a) }); err != nil {
			return err
		}
	}
	return nil
}

func (r *Restore) stageFile(ctx context.Context, file stagedFile) error {
	if file.intact == 0 {
		return r.copyFile(ctx, file.original, file.names)
	}
	return r.to.withHandle(file.original, func(handle *os.File) error {
		var stat unix.Stat_t
		if err := unix.Fstat(descriptor(handle), &stat); err != nil || stat.Ino != file.intact {
			return pathError("link to", handle.Name(), errReplaced)
		}
		for _, name := range file.names {
			if err := r.to.link(handle, name); err != nil {
				return err
			}
		}
		return nil
	})
}

// unstage removes what stage has made.
func (r *Restore) unstage() (err error) {
	for _, s := range r.plan.swaps {
		err = errors.Join(err, r.to.removeBuilt(s.temporary))
	}
	return errors.Join(err, r.revertDirectories())
}

// withFinalPath replaces a temporary name in an error by the name that the user knows.
func (r *Restore) withFinalPath(err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		for _, s := range r.plan.swaps {
			if rest, found := strings.CutPrefix(failure.Path, r.to.path(s.temporary)); found {
				failure.Path = r.to.path(s.name) + rest
			}
		}
	}
	return err
}

// install goes on after an error, and returns the first.
func (r *Restore) install() (first error) {
	note := func(err error) {
		if first == nil {
			first = err
		}
	}
	for _, s := range r.plan.swaps {
		note(r.swapIn(s))
	}
	for _, name := range r.plan.extras {
		note(r.displace(name, name))
	}
	for _, d := range slices.Backward(r.plan.directories) {
		if d.differs || r.plan.touched[d.name] || d.name == r.top && len(r.Kept) > 0 || d.live.Mtim != d.want.times[1] {
			note(r.resetDirectory(d))
		}
	}
	return first
}

func (r *Restore) swapIn(s swap) error {
	err := r.to.rename(s.temporary, s.name, unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.EEXIST) {
		err = r.to.rename(s.temporary, s.name, unix.RENAME_EXCHANGE)
		if err == nil {
			r.unpinStaged(s)
			return r.displace(s.temporary, s.name)
		}
	}
	if err != nil {
		return errors.Join(err, r.to.removeBuilt(s.temporary))
	}
	return nil
}

// unpinStaged is for a temporary name that now leads to the displaced file or tree.
func (r *Restore) unpinStaged(s swap) {
	if _, isDirectory := r.to.pinned[s.temporary]; isDirectory {
		maps.DeleteFunc(r.to.pinned, func(name string, _ uint64) bool { return mounttable.Within(name, s.temporary) })
	}
}

// resetDirectory gives a directory that has stayed the attributes that it has in the snapshot.
func (r *Restore) resetDirectory(d keptDirectory) error {
	dir, err := r.to.open(d.name, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer closeQuietly(dir)
	if _, wasAdjusted := r.adjusted[d.name]; !d.differs && !wasAdjusted {
		// Only a directory's owner may set its times. Another user's restore is complete without them.
		if err := d.want.times.apply(dir); !isAny(err, unix.EPERM) {
			return err
		}
		return nil
	}
	present, err := xattrNames(dir)
	for _, name := range present {
		if _, wanted := d.want.xattrs[name]; !wanted && err == nil {
			err = unix.Removexattr(procPath(dir), name)
		}
	}
	if err != nil && !isAny(err, unix.EPERM, unix.EACCES) {
		return pathError("remove an attribute of", dir.Name(), err)
	}
	lacks, failure := d.want.apply(dir)
	refused := isAny(failure, unix.EPERM, unix.EACCES)
	if err != nil || refused || lacks.partial || lacks.noDeltas != nil {
		r.Partial.Add(1)
	}
	if refused {
		return nil
	}
	return failure
}
