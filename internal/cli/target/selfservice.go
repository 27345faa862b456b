package target

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/volume"
)

// locateForSelfService finds a file and its mount. It fails for an ordinary user unless the mount has the option self_service.
func locateForSelfService(path string) (File, Target, error) {
	file, err := Locate(path)
	if err != nil {
		return File{}, Target{}, err
	}
	t, err := file.TargetForAnyUser()
	if err != nil {
		return File{}, Target{}, err
	}
	return file, t, t.Daemon.CheckSelfService()
}

// SnapshotNames lists the snapshots of the mount that contains a path, for a user who may read its directory of snapshots.
func SnapshotNames(ctx context.Context, path string) ([]api.SnapshotName, error) {
	_, t, err := locateForSelfService(path)
	if err != nil {
		return nil, err
	}
	directory := filepath.Join(t.Mount.Point, volume.SnapshotsName)
	proof, err := t.Daemon.Proof(directory)
	if err != nil {
		return nil, fmt.Errorf("cannot read %s: %w; name a mount of the whole volume", directory, err)
	}
	list, _, err := control.Do(ctx, t.Daemon, api.NameSnapshots, api.ProofArgs{Proof: proof}, nil)
	return list.Snapshots, err
}
