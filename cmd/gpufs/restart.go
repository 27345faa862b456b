package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/cli/mounting"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

func restartCommand() *cobra.Command {
	var optionLists []string
	var all bool
	command := &cobra.Command{
		Use:   "restart MOUNTPOINT",
		Short: "Upgrade a live mount, or change its options",
		Long: "Hand a live mount to the binary that is now installed at the path that it was started from.\n" +
			"Programs keep their open files, and see only a pause. If the new binary cannot start, the old one goes on.\n" +
			"The options are those of gpufs mount, and the others keep their values.",
		Example: "  gpufs restart /mnt/x\n  gpufs restart /mnt/x -o codec=lz4,memory=4G\n  gpufs restart --all",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			switch {
			case all && len(args) == 0 && len(optionLists) == 0:
				return mounting.RestartAll(c.Context(), func(mountpoint string) { human.Tell(os.Stderr, "restarted "+mountpoint) })
			case all || len(args) == 0:
				return usage.Errorf("give either a MOUNTPOINT, or --all without options; see gpufs restart --help")
			}
			lists, err := mountopt.WithAbsoluteHealPaths(optionLists)
			if err != nil {
				return err
			}
			err = mounting.Restart(c.Context(), args[0], lists)
			if err == nil {
				human.Tell(os.Stderr, "restarted "+args[0])
			}
			return err
		},
	}
	command.Flags().StringArrayVarP(&optionLists, "options", "o", nil, "mount options to change, separated by commas")
	command.Flags().BoolVar(&all, "all", false, "restart every mount that was started from this binary's path")
	_ = command.RegisterFlagCompletionFunc("options", completeOptions) // It fails only for a flag that does not exist.
	return command
}
