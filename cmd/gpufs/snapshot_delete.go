package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
	"github.com/gpufs/gpufs/volume"
)

// deleteResult is the output of delete and prune with --json. Its keys are never removed or renamed.
type deleteResult struct {
	// Name is set only by a delete of one snapshot.
	Name       string   `json:"name,omitempty"`
	Names      []string `json:"names"`
	FreedBytes int64    `json:"freed_bytes"`
	DryRun     bool     `json:"dry_run"`
}

func deleteResultOf(d api.Deletion, dryRun bool) deleteResult {
	result := deleteResult{Names: []string{}, FreedBytes: d.FreedBytes, DryRun: dryRun}
	for _, name := range d.Names {
		result.Names = append(result.Names, string(name))
	}
	return result
}

func (r deleteResult) print() {
	verb := "Deleted"
	frees := "which frees"
	if r.DryRun {
		verb, frees = "Would delete", "which would free"
	}
	if len(r.Names) == 1 {
		fmt.Printf("%s %s, %s %s.\n", verb, human.Escape(r.Names[0]), frees, human.Bytes(r.FreedBytes))
		return
	}
	fmt.Printf("%s %d snapshots, %s %s:\n", verb, len(r.Names), frees, human.Bytes(r.FreedBytes))
	for _, name := range r.Names {
		fmt.Println(" ", human.Escape(name))
	}
}

func dryRunFlag(command *cobra.Command, dryRun *bool) {
	command.Flags().BoolVarP(dryRun, "dry-run", "n", false, "change nothing, and say what would be deleted and how much that would free")
}

// checkMayDelete lets a dry run use a read-only mount.
func checkMayDelete(t target.Target, dryRun bool) error {
	if dryRun && t.Daemon != nil {
		return nil
	}
	return t.CheckMountedWritable()
}

func snapshotDeleteCommand() *cobra.Command {
	var asJSON, dryRun bool
	command := &cobra.Command{
		Use:   "delete MOUNTPOINT NAME...",
		Short: "Delete snapshots, and free the space that only they hold",
		Long: "Delete snapshots, and free the space that only they hold. If any name is wrong, none is deleted.\n" +
			"Several snapshots often free more together than the sum of their ONLY HERE; --dry-run says how much.",
		Example: "  gpufs snapshot delete /mnt/x monday\n  gpufs snapshot delete /mnt/x monday tuesday --dry-run",
		Args:    cobra.MinimumNArgs(2),
		RunE: func(c *cobra.Command, args []string) error {
			for _, name := range args[1:] {
				if err := volume.CheckSnapshotName(name); err != nil {
					return usage.Mark(err)
				}
			}
			t, err := target.Find(args[0])
			if err != nil {
				return err
			}
			deletion, err := deleteSnapshots(c.Context(), t, api.DeleteArgs{Names: api.Texts(args[1:]), DryRun: dryRun})
			if err != nil {
				return err
			}
			result := deleteResultOf(deletion, dryRun)
			if len(result.Names) == 1 {
				result.Name = result.Names[0]
			}
			if asJSON {
				return printJSON(result)
			}
			result.print()
			return nil
		},
	}
	jsonFlag(command, &asJSON)
	dryRunFlag(command, &dryRun)
	return command
}

func deleteSnapshots(ctx context.Context, t target.Target, args api.DeleteArgs) (api.Deletion, error) {
	if err := checkMayDelete(t, args.DryRun); err != nil {
		return api.Deletion{}, err
	}
	bar := progressBar{label: "freeing", unit: "record"}
	defer bar.erase()
	if len(args.Names) == 1 && !args.DryRun {
		// The daemon of an older release knows only this command.
		outcome, _, err := target.Do(ctx, t.Daemon, api.DeleteSnapshot, api.SnapshotArgs{Name: args.Names[0]}, bar.update)
		return api.Deletion{Names: args.Names, FreedBytes: max(outcome.StoredBefore-outcome.StoredAfter, 0)}, err
	}
	deletion, _, err := target.Do(ctx, t.Daemon, api.DeleteSnapshots, args, bar.update)
	return deletion, err
}
