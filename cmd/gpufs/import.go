package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/cli/treecopy"
	"github.com/gpufs/gpufs/internal/text/human"
)

// importResult is the output of --json. Its keys are never removed or renamed.
type importResult struct {
	exportResult
	Found   int64    `json:"files_found"`
	Removed int64    `json:"files_removed"`
	LeftOut []string `json:"left_out"`
}

func importCommand() *cobra.Command {
	var m treecopy.Import
	var asJSON bool
	command := &cobra.Command{
		Use:   "import DIR DEST",
		Short: "Copy or move a tree into a mount, and verify it",
		Long: "Copy the contents of DIR into the directory DEST in a mount, with all metadata, and read each copy back to\n" +
			"verify it. The command can be killed and run again.\n\n" +
			"With --move, each original is removed once its copy is durable and verified, unless it has changed or is open\n" +
			"for writing. So DIR and the store can share a disk that is nearly full.",
		Example: "  gpufs import /data/sets /mnt/x/sets --move --dry-run\n  gpufs import /data/sets /mnt/x/sets --move",
		Args:    cobra.ExactArgs(2),
		RunE: func(c *cobra.Command, args []string) error {
			if err := m.Resolve(args[0], args[1]); err != nil {
				return err
			}
			err := runImport(c.Context(), &m, asJSON)
			if m.DryRun {
				return err
			}
			return errors.Join(err, target.LossAt(m.To))
		},
	}
	command.Flags().BoolVar(&m.Move, "move", false, "remove each original once its copy is durable and verified")
	command.Flags().BoolVarP(&m.DryRun, "dry-run", "n", false, "say what would be done, and change nothing")
	command.Flags().BoolVar(&m.Overwrite, "overwrite", false, "replace files in DEST that differ from their originals")
	jsonFlag(command, &asJSON)
	return command
}

func runImport(ctx context.Context, m *treecopy.Import, asJSON bool) error {
	result := importResult{exportResult: exportResult{Problems: []string{}}, LeftOut: []string{}}
	m.Problem = result.addProblem
	m.LeftOut = func(path, why string) {
		result.LeftOut = append(result.LeftOut, path)
		notice.Tell("leaving out " + path + ": " + why)
	}
	bar := progressBar{label: "importing"}
	err := bar.runInterruptibly(ctx, m.Run, func() (int64, int64) { return m.Done.Load(), m.Total.Load() })

	result.setCounts(&m.Counts)
	result.Found, result.Removed = m.Found.Load(), m.Removed.Load()
	switch {
	case asJSON:
		err = errors.Join(err, printJSON(result))
	case m.DryRun:
		fmt.Printf("Would copy %v; %s there already.\n", result.cloneResult, human.Count(result.Found, "is", "are"))
		if m.Move {
			fmt.Printf("Would remove %s.\n", human.Count(m.Removable.Load(), "original", "originals"))
		}
	default:
		fmt.Printf("Copied and verified %v; %s there already.\n", result.cloneResult, human.Count(result.Found, "was", "were"))
		if m.Move {
			fmt.Printf("Removed %s.\n", human.Count(result.Removed, "original", "originals"))
		}
	}
	switch {
	case errors.Is(err, unix.ENOSPC) && !m.Move:
		return errors.New("the store is full, and nothing is lost; free space or use --move, and run this again")
	case errors.Is(err, unix.ENOSPC):
		return errors.New("the store is full, and nothing is lost; free some space, and run this again")
	case errors.Is(err, unix.EDQUOT):
		return fmt.Errorf("the import has stopped: %w; nothing is lost, so raise the limit that gpufs quota list shows, and run this again", err)
	case errors.Is(err, unix.ENOTCONN), errors.Is(err, unix.ECONNABORTED):
		return errors.New("the daemon has died, and nothing is lost; mount again, and run this again")
	case errors.Is(err, context.Canceled):
		return errors.New("the import has stopped, because it was interrupted; nothing is lost, and running the command again resumes it")
	case err != nil:
		return fmt.Errorf("the import has stopped: %w; nothing is lost, so fix that and run the command again", target.WithCure(err))
	case m.DryRun:
		return result.failure("the rest would be imported")
	}
	return result.failure("the rest is imported, so fix each of them and run the command again")
}
