package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/schedule"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

func snapshotPruneCommand() *cobra.Command {
	var args api.PruneArgs
	var keepLast, olderThan string
	command := &cobra.Command{
		Use:   "prune MOUNTPOINT",
		Short: "Delete all but the newest snapshots",
		Long: "Delete all but the newest snapshots. With both --keep-last and --older-than, a snapshot stays if either keeps it.\n" +
			"If the volume has snapshots of several kinds, such as scheduled ones and ones made by hand, --kind must say which to prune.",
		Example: "  gpufs snapshot prune /mnt/x --keep-last 10 --dry-run\n  gpufs snapshot prune /mnt/x --older-than 30d --kind manual",
		Args:    cobra.ExactArgs(1),
		PreRunE: func(c *cobra.Command, _ []string) (err error) {
			hasCount, hasAge := c.Flags().Changed("keep-last"), c.Flags().Changed("older-than")
			if !hasCount && !hasAge {
				return usage.Errorf("say what to keep, with --keep-last N or --older-than TIME")
			}
			if hasCount {
				count, err := human.ParseCount(keepLast)
				if err != nil {
					return usage.Errorf("--keep-last: %q is not a number of snapshots; use one such as 10", keepLast)
				}
				args.KeepLast = new(int(count))
			}
			if hasAge {
				args.OlderThan, err = human.ParseAge(olderThan)
				if err != nil {
					return usage.Errorf("--older-than: %v", err)
				}
				// The protocol takes zero for a missing argument.
				args.OlderThan = max(args.OlderThan, 1)
			}
			args.Kind = strings.ToLower(args.Kind)
			if err := schedule.CheckPruneKind(args.Kind); err != nil {
				return usage.Errorf("--kind: %v", err)
			}
			return nil
		},
	}
	command.Flags().StringVar(&keepLast, "keep-last", "", "keep the newest `N` snapshots")
	command.Flags().StringVar(&olderThan, "older-than", "", "delete only snapshots that are older than `TIME`, such as 12h, 30d or 4w")
	command.Flags().StringVar(&args.Kind, "kind", "", "count and delete only snapshots of this `KIND`: "+strings.Join(schedule.PruneKinds, ", "))
	// This fails only for a flag that does not exist.
	_ = command.RegisterFlagCompletionFunc("kind", cobra.FixedCompletions(schedule.PruneKinds, cobra.ShellCompDirectiveNoFileComp))
	dryRunFlag(command, &args.DryRun)
	return snapshotSubcommand(func(ctx context.Context, a snapshotArgs) error { return pruneSnapshots(ctx, a, args) }, command)
}

func pruneSnapshots(ctx context.Context, a snapshotArgs, args api.PruneArgs) error {
	if err := checkMayDelete(a.target, args.DryRun); err != nil {
		return err
	}
	// A user who names a part of the volume means only that part, and would lose the history of all the rest.
	if t := a.target; t.Path != t.Mount.Point || t.Mount.Subtree {
		return fmt.Errorf("snapshots cover the whole volume, and %s is only a part of it; to prune them, name the mountpoint %s",
			t.Path, t.Mountpoint())
	}
	bar := progressBar{label: "freeing", unit: "record"}
	deletion, _, err := target.Do(ctx, a.target.Daemon, api.PruneSnapshots, args, bar.update)
	bar.erase()
	result := deleteResultOf(deletion, args.DryRun)
	switch {
	case err != nil:
		return err
	case a.asJSON:
		return printJSON(result)
	case len(result.Names) == 0:
		fmt.Println("There is no snapshot to delete.")
	default:
		result.print()
	}
	return nil
}
