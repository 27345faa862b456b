package target

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/volume"
)

// Compact frees all the dead space that it can, and returns the sizes before and after.
func (t Target) Compact(ctx context.Context) (before, after api.Usage, err error) {
	if t.Daemon != nil {
		return t.compactMount(ctx)
	}
	err = t.WithVolume(true, func(v *volume.Volume) error {
		usage, err := v.Usage()
		if err != nil {
			return err
		}
		before = toapi.Usage(usage)
		if err := v.Compact(); err != nil {
			return err
		}
		usage, err = v.Usage()
		after = toapi.Usage(usage)
		return err
	})
	return before, after, err
}

func (t Target) compactMount(ctx context.Context) (before, after api.Usage, err error) {
	if err := t.CheckWritable(); err != nil {
		return before, after, err
	}
	status, _, err := TryCommit(ctx, t.Daemon)
	if err != nil {
		return before, after, err
	}
	before = status.Usage
	_, status, err = Do(ctx, t.Daemon, api.Compact, api.None{}, nil)
	return before, status.Usage, err
}

// Trees are the files and directories in one mount that dedup, recompress or delta works on.
type Trees struct {
	Daemon *control.Daemon
	Args   api.TreeArgs
	// first is the first of the files.
	first File
}

// FindTrees checks that all the paths can be changed, and groups them by their mount.
func FindTrees(paths []string) ([]*Trees, error) {
	var groups []*Trees
	byDevice := map[uint64]*Trees{}
	for _, path := range paths {
		file, t, err := locateForSelfService(path)
		if err != nil {
			return nil, err
		}
		if file.Ino.InSnapshot() {
			return nil, InSnapshotError(path)
		}
		if err := t.CheckWritable(); err != nil {
			return nil, err
		}
		group := byDevice[file.Mount.Device]
		if group == nil {
			group = &Trees{Daemon: t.Daemon, first: file}
			byDevice[file.Mount.Device] = group
			groups = append(groups, group)
		}
		group.Args.Inodes = append(group.Args.Inodes, uint64(file.Ino))
		if group.Daemon.Limited {
			proof, err := group.proofOf(file)
			if err != nil {
				return nil, err
			}
			group.Args.Proofs = append(group.Args.Proofs, proof)
		}
	}
	return groups, nil
}

func (t *Trees) proofOf(file File) (string, error) {
	proof, err := t.Daemon.Proof(file.Path)
	switch {
	case errors.Is(err, unix.ENODATA):
		return "", fmt.Errorf("%s is neither a regular file nor a directory; name one of those", file.Path)
	case err != nil:
		return "", fmt.Errorf("cannot read %s: %w", file.Path, WithCure(err))
	}
	return proof, nil
}

// FindBase checks that a path can be the base of deltas in the trees: a regular file in their volume that this user can read.
// It also returns the proof of that.
func (t *Trees) FindBase(path string) (ino volume.Ino, proof string, err error) {
	base, err := Locate(path)
	if err != nil {
		return 0, "", err
	}
	if base.Mount.Device != t.first.Mount.Device {
		return 0, "", fmt.Errorf("the base %s is not in the same mount as %s; copy it there first", path, t.first.Path)
	}
	if info, err := os.Stat(base.Path); err == nil && !info.Mode().IsRegular() {
		return 0, "", fmt.Errorf("the base %s is not a regular file; name one, or leave out --base and add this path to the others", path)
	}
	if err := unix.Access(base.Path, unix.R_OK); err != nil {
		return 0, "", fmt.Errorf("cannot read the base %s: %w", path, WithCure(err))
	}
	proof, err = t.proofOf(base)
	return base.Ino, proof, err
}
