package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
)

// restoreResult is the output of --json. Its keys are never removed or renamed.
type restoreResult struct {
	Name string `json:"name"`
	Undo string `json:"undo"`
}

func snapshotRestoreCommand() *cobra.Command {
	return snapshotSubcommand(restoreSnapshot, &cobra.Command{
		Use:     "restore MOUNTPOINT NAME",
		Short:   "Roll the volume back to a snapshot, after taking a snapshot of its current state; the mount must not be in use",
		Example: "  gpufs snapshot restore /mnt/x monday",
		Args:    cobra.ExactArgs(2),
	})
}

func restoreSnapshot(ctx context.Context, a snapshotArgs) error {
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
	if restored.UndoLoss != "" {
		loss := fmt.Errorf("the snapshot %s is incomplete: in %s, %s", result.Undo, a.target.Mountpoint(), restored.UndoLoss)
		return errors.Join(err, target.MarkLoss(loss))
	}
	return err
}
