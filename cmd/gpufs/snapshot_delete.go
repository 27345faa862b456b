package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
)

// deleteResult is the output of --json. Its keys are never removed or renamed.
type deleteResult struct {
	Name       string `json:"name"`
	FreedBytes int64  `json:"freed_bytes"`
}

func snapshotDeleteCommand() *cobra.Command {
	return snapshotSubcommand(deleteSnapshot, &cobra.Command{
		Use:     "delete MOUNTPOINT NAME",
		Short:   "Delete a snapshot, and free the space that only it holds",
		Example: "  gpufs snapshot delete /mnt/x monday",
		Args:    cobra.ExactArgs(2),
	})
}

func deleteSnapshot(ctx context.Context, a snapshotArgs) error {
	if err := a.target.CheckMountedWritable(); err != nil {
		return err
	}
	bar := progressBar{label: "freeing", unit: "record"}
	outcome, _, err := target.Do(ctx, a.target.Daemon, api.DeleteSnapshot, api.SnapshotArgs{Name: api.Text(a.name)}, bar.update)
	bar.erase()
	if err != nil {
		return err
	}
	result := deleteResult{Name: a.name, FreedBytes: max(outcome.StoredBefore-outcome.StoredAfter, 0)}
	if a.asJSON {
		return printJSON(result)
	}
	fmt.Printf("Deleted %s, which frees %s.\n", human.Escape(result.Name), human.Bytes(result.FreedBytes))
	return nil
}
