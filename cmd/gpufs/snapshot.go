package main

import (
	"cmp"
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/usage"
	"github.com/gpufs/gpufs/volume"
)

// snapshotResult describes a snapshot in the output of --json. Its keys are never removed or renamed.
type snapshotResult struct {
	Name         string    `json:"name"`
	Time         time.Time `json:"time"`
	Inodes       int64     `json:"inodes"`
	LogicalBytes int64     `json:"logical_bytes"`
	OwnBytes     int64     `json:"own_bytes"`
	Kind         string    `json:"kind"`
}

func snapshotResultOf(s api.Snapshot) snapshotResult {
	return snapshotResult{string(s.Name), s.Time, s.Inodes, s.LogicalBytes, s.OwnBytes, cmp.Or(s.Kind, "manual")}
}

// snapshotArgs are the checked arguments of a snapshot command.
type snapshotArgs struct {
	target target.Target
	name   string
	asJSON bool
}

func snapshotCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "snapshot",
		Short: "Create, schedule, compare, restore and delete snapshots",
		Long: "A snapshot is a read-only copy of the whole volume at one instant. Its files are under MOUNTPOINT/.snapshots/NAME.\n" +
			"Only root and the mount's owner can use snapshots, unless the mount option self_service lets other users read them.",
		Example: "  gpufs snapshot create /mnt/x monday\n  cp /mnt/x/.snapshots/monday/notes /mnt/x/\n  gpufs snapshot delete /mnt/x monday",
		RunE:    needsSubcommand,
	}
	command.AddCommand(
		snapshotCreateCommand(),
		takesKey(orNamesForUsers(snapshotListCommand())),
		snapshotDiffCommand(),
		snapshotRestoreCommand(),
		snapshotDeleteCommand(),
		snapshotPruneCommand(),
		snapshotScheduleCommand(),
	)
	return command
}

// snapshotSubcommand completes a command whose arguments are a target and perhaps a snapshot's name.
func snapshotSubcommand(run func(context.Context, snapshotArgs) error, command *cobra.Command) *cobra.Command {
	var parsed snapshotArgs
	jsonFlag(command, &parsed.asJSON)
	command.RunE = func(c *cobra.Command, args []string) (err error) {
		if len(args) > 1 {
			parsed.name = args[1]
			if err := volume.CheckSnapshotName(parsed.name); err != nil {
				return usage.Mark(err)
			}
		}
		parsed.target, err = findTarget(c, args[0])
		if err != nil {
			return err
		}
		return run(c.Context(), parsed)
	}
	return command
}
