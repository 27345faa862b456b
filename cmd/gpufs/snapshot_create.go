package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/volume"
)

func snapshotCreateCommand() *cobra.Command {
	return snapshotSubcommand(createSnapshot, &cobra.Command{
		Use:     "create MOUNTPOINT [NAME]",
		Short:   "Take a snapshot of the volume; NAME defaults to the current time",
		Example: "  gpufs snapshot create /mnt/x monday",
		Args:    cobra.RangeArgs(1, 2),
	})
}

func createSnapshot(ctx context.Context, a snapshotArgs) error {
	if err := a.target.CheckMountedWritable(); err != nil {
		return err
	}
	snapshot, status, err := target.Do(ctx, a.target.Daemon, api.CreateSnapshot, api.SnapshotArgs{Name: api.Text(a.name)}, nil)
	if err != nil {
		return err
	}
	if a.asJSON {
		err = printJSON(snapshotResultOf(snapshot))
	} else {
		fmt.Printf("Created %s.\n", human.Escape(a.target.Mountpoint()+"/"+volume.SnapshotsName+"/"+string(snapshot.Name)))
	}
	return errors.Join(err, target.LossIn(status))
}
