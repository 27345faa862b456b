package treecopy

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
	"github.com/gpufs/gpufs/volume"
)

// NewRestore checks the arguments of snapshot restore --path, as the user typed them. A relative path starts at the current
// directory if that leads into the mount, and otherwise at the first argument.
func NewRestore(mountpoint, snapshot, path string) (*Restore, error) {
	if err := volume.CheckSnapshotName(snapshot); err != nil {
		return nil, usage.Mark(err)
	}
	if path == "" {
		return nil, usage.ErrEmptyPath
	}
	named, err := locateMount(mountpoint)
	if err != nil {
		return nil, err
	}
	r := &Restore{Mountpoint: named.Mount.Point, Snapshot: snapshot}
	if err := r.checkSnapshot(named.Mount); err != nil {
		return nil, err
	}
	r.Path = r.resolve(path, named.Path)
	if !mounttable.Within(r.Path, r.Mountpoint) {
		return nil, fmt.Errorf("%s is not in %s; name a path in the mount", path, r.Mountpoint)
	}
	r.top, err = filepath.Rel(r.Mountpoint, r.Path)
	if err != nil {
		return nil, err
	}
	if mounttable.Within(r.top, volume.SnapshotsName) {
		return nil, target.InSnapshotError(path)
	}
	_, err = os.Lstat(filepath.Join(r.snapshotPath(snapshot), r.top))
	if isAny(err, unix.ENOENT, unix.ENOTDIR) {
		return nil, fmt.Errorf("the snapshot %s has no %s; check the path, or try another snapshot", snapshot, r.Path)
	}
	return r, target.WithCure(err)
}

// locateMount takes a path in a mount, or the name of a mounted store.
func locateMount(name string) (target.File, error) {
	file, err := target.Locate(name)
	if err != nil {
		if t, findErr := target.Find(name); findErr == nil && t.Daemon != nil {
			return target.Locate(t.Path)
		}
	}
	return file, err
}

func (r *Restore) checkSnapshot(m mounttable.Mount) error {
	switch {
	case m.Subtree:
		return fmt.Errorf("only a part of the volume is mounted on %s, without its snapshots; name the path where the store was mounted", m.Point)
	case m.ReadOnly():
		return fmt.Errorf("%s is mounted read-only; restore where the volume is writable, or copy from %s", m.Point, r.snapshotPath(r.Snapshot))
	}
	_, err := os.Lstat(r.snapshotPath(r.Snapshot))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("there is no snapshot %q; ls %s lists them", r.Snapshot, human.ShellWord(r.snapshotPath("")))
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("only root and the mount's owner may read the snapshots of %s; "+
			"ask them to restore the path, or to run gpufs restart %s -o self_service", m.Point, human.ShellWord(m.Point))
	}
	return target.WithCure(err)
}

// resolve returns the absolute path that the user means. A path in the snapshot itself stands for its place in the live tree.
func (r *Restore) resolve(path, named string) string {
	const maxLinks = 40
	resolved := r.follow("/", path, maxLinks)
	if !filepath.IsAbs(path) {
		current, err := unix.Getwd()
		resolved = r.follow(current, path, maxLinks)
		if err != nil || !mounttable.Within(resolved, r.Mountpoint) && !mounttable.Within(current, r.Mountpoint) {
			resolved = r.follow(named, path, maxLinks)
		}
	}
	if snapshot := r.snapshotPath(r.Snapshot); mounttable.Within(resolved, snapshot) {
		return filepath.Join(r.Mountpoint, strings.TrimPrefix(resolved, snapshot))
	}
	return resolved
}

// follow resolves a path from a directory. Inside the mount, it follows the symbolic links that the snapshot has, so that
// a link which has since replaced a directory cannot lead the restore elsewhere. It does not follow the last of those.
func (r *Restore) follow(directory, path string, linksLeft int) string {
	if filepath.IsAbs(path) {
		directory = "/"
	}
	parts := strings.Split(strings.TrimRight(path, "/"), "/")
	for i, part := range parts {
		next := filepath.Join(directory, part)
		link := next
		if mounttable.Within(next, r.Mountpoint) {
			if i == len(parts)-1 {
				return next
			}
			link = filepath.Join(r.snapshotPath(r.Snapshot), strings.TrimPrefix(next, r.Mountpoint))
		}
		if destination, err := os.Readlink(link); err == nil && linksLeft > 0 {
			next = r.follow(directory, destination+"/.", linksLeft/2)
		}
		directory = next
	}
	return directory
}
