package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/cli/quotas"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// restoreResult is the output of --json. Its keys are never removed or renamed.
type restoreResult struct {
	Name string `json:"name"`
	Undo string `json:"undo"`
}

func snapshotRestoreCommand() *cobra.Command {
	command := snapshotSubcommand(restoreSnapshot, &cobra.Command{
		Use:   "restore MOUNTPOINT NAME",
		Short: "Roll the volume, or one file or tree, back to a snapshot",
		Long: "Roll the volume back to a snapshot, after taking a snapshot of its current state. The mount must not be in use.\n" +
			"With --path, make one file or tree as it was in the snapshot, and leave the rest. The mount may be in use, and\n" +
			"the command runs with your own permissions. It keeps what it replaces, and says where.",
		Example: "  gpufs snapshot restore /mnt/x monday\n  gpufs snapshot restore /mnt/x monday --path projects/thesis",
		Args:    cobra.ExactArgs(2),
	})
	paths := command.Flags().StringArray("path", nil, "restore only the file or tree at `PATH`")
	restoreVolume := command.RunE
	command.RunE = func(c *cobra.Command, args []string) error {
		switch {
		case !c.Flags().Changed("path"):
			return restoreVolume(c, args)
		case len(*paths) != 1:
			return usage.Errorf("--path takes one path; run the command once for each")
		}
		asJSON, err := c.Flags().GetBool("json")
		if err != nil {
			return err
		}
		return restorePath(c.Context(), args[0], args[1], (*paths)[0], asJSON)
	}
	return command
}

func restoreSnapshot(ctx context.Context, a snapshotArgs) error {
	warnOfQuotas := quotas.WatchRestore(ctx, a.target)
	bar := progressBar{label: "restoring", unit: "record"}
	restored, err := a.target.Restore(ctx, a.name, bar.update)
	bar.erase()
	if err != nil {
		return err
	}
	result := restoreResult{Name: a.name, Undo: string(restored.Undo.Name)}
	if a.asJSON {
		err = printJSON(result)
	} else {
		fmt.Printf("Restored %s. The state before is kept as the snapshot %s.\n", human.Escape(result.Name), result.Undo)
	}
	warnOfQuotas()
	if restored.UndoLoss != "" {
		loss := fmt.Errorf("the snapshot %s is incomplete: in %s, %s", result.Undo, a.target.Mountpoint(), restored.UndoLoss)
		return errors.Join(err, target.MarkLoss(loss))
	}
	return err
}
