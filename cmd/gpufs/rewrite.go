package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
)

// rewriteResult is the output of dedup, recompress and delta with --json. Its keys are never removed or renamed.
type rewriteResult struct {
	Files        int64 `json:"files"`
	LogicalBytes int64 `json:"logical_bytes"`
	Changed      int64 `json:"blocks_changed"`
	Unreadable   int64 `json:"blocks_unreadable"`
	StoredBefore int64 `json:"stored_bytes_before"`
	StoredAfter  int64 `json:"stored_bytes_after"`
	Excluded     int64 `json:"files_excluded"`
	Serving      int64 `json:"files_serving"`
	Held         int64 `json:"blocks_held"`

	// ownOnly is set if this user is no administrator of a mount, and so has worked only on their own files there.
	ownOnly bool
}

func (r *rewriteResult) add(o api.Outcome) {
	r.Files += o.Files
	r.LogicalBytes += o.LogicalBytes
	r.Changed += o.Changed
	r.Unreadable += o.Unreadable
	r.StoredBefore += o.StoredBefore
	r.StoredAfter += o.StoredAfter
	r.Excluded += o.Excluded
	r.Serving += o.Serving
	r.Held += o.Held
}

// rewrite describes a command that makes the daemon go through the blocks of some trees.
type rewrite[Args any] struct {
	command api.Command[Args, api.Outcome]
	// argsFor returns the arguments for one mount, or says why the command cannot run there.
	argsFor func(*target.Trees) (Args, error)
	// barLabel names the work in the progress bar, and pastTense names it in the report.
	barLabel, pastTense string
	// snapshotNote is printed first if the mount has snapshots.
	snapshotNote string
	// explain returns the lines that follow the report. It may be nil.
	explain func(rewriteResult) []string
}

func treeArgs(trees *target.Trees) (api.TreeArgs, error) { return trees.Args, nil }

func dedupCommand() *cobra.Command {
	return rewrite[api.TreeArgs]{
		command: api.Dedup, argsFor: treeArgs, barLabel: "comparing", pastTense: "Shared",
		snapshotNote: "a duplicate that a snapshot holds is freed only when that snapshot is deleted",
	}.complete(&cobra.Command{
		Use:   "dedup PATH…",
		Short: "Share blocks that are equal",
		Long: "Find equal blocks in the files under the paths, compare their bytes, and keep one copy of each.\n" +
			"The mount stays usable meanwhile. The command can be interrupted and run again.",
		Example: "  gpufs dedup /mnt/x/envs",
	})
}

func recompressCommand() *cobra.Command {
	return rewrite[api.TreeArgs]{
		command: api.Recompress, argsFor: treeArgs, barLabel: "recompressing", pastTense: "Rewrote",
		snapshotNote: "snapshots keep sharing their blocks in the new form, so they do not make the store grow",
	}.complete(&cobra.Command{
		Use:   "recompress PATH…",
		Short: "Rewrite existing data with its current setting",
		Long: "Rewrite the blocks that were written with a setting other than the one that gpufs set shows now.\n" +
			"Timestamps, holes and sharing are kept. The command can be interrupted; the next run skips what is done.",
		Example: "  gpufs set /mnt/x/archive level=9\n  gpufs recompress /mnt/x/archive",
	})
}

// complete adds the flags, the arguments and the action to a command that has only its help.
func (r rewrite[Args]) complete(command *cobra.Command) *cobra.Command {
	var asJSON bool
	jsonFlag(command, &asJSON)
	command.Args = cobra.MinimumNArgs(1)
	command.RunE = func(c *cobra.Command, paths []string) error {
		result, losses, err := r.run(c.Context(), paths)
		switch {
		case err != nil:
			return err
		case asJSON:
			err = printJSON(result)
		default:
			whose := "The volume's"
			if result.ownOnly {
				whose = "Their"
			}
			fmt.Printf("Examined %s (%s). %s %s. %s data took %s, and now takes %s.\n",
				human.Files(result.Files), human.Bytes(result.LogicalBytes), r.pastTense, human.Blocks(result.Changed), whose,
				human.Bytes(result.StoredBefore), human.Bytes(result.StoredAfter))
			r.printNotes(result)
		}
		if err == nil && result.Unreadable > 0 {
			err = fmt.Errorf("some blocks could not be read, and are left as they were; gpufs fsck %s names their files", paths[0])
		}
		return errors.Join(append(losses, err)...)
	}
	return command
}

const linksNote = "Symbolic links under the paths are not followed. Name the folder that has the files themselves, such as blobs in the Hugging Face cache."

func (r rewrite[Args]) printNotes(result rewriteResult) {
	if result.Held > 0 {
		fmt.Printf("Left %s alone that snapshots, deltas, other users or files outside these paths also hold. Only the administrator "+
			"can rewrite what is not yours alone.\n", human.Blocks(result.Held))
	}
	if result.Files == 0 && result.ownOnly {
		fmt.Println("Only files that you own are examined, in the directories that you may list.")
	}
	if result.Files == 0 {
		fmt.Println(linksNote)
	} else if r.explain != nil {
		for _, line := range r.explain(result) {
			fmt.Println(line)
		}
	}
}

// run checks all the paths first, and then works on one mount after another.
func (r rewrite[Args]) run(ctx context.Context, paths []string) (result rewriteResult, losses []error, err error) {
	mounts, err := target.FindTrees(paths)
	if err != nil {
		return result, nil, err
	}
	args := make([]Args, len(mounts))
	for i, trees := range mounts {
		args[i], err = r.argsFor(trees)
		if err != nil {
			return result, nil, err
		}
	}
	for i, trees := range mounts {
		if status := trees.Daemon.Status; r.snapshotNote != "" && status.Usage.Snapshots > 0 && !status.MountedReadOnly {
			human.Tell(os.Stderr, "note: "+r.snapshotNote)
		}
		bar := progressBar{label: r.barLabel}
		outcome, status, err := target.Do(ctx, trees.Daemon, r.command, args[i], bar.update)
		bar.erase()
		if err != nil {
			return result, nil, err
		}
		result.add(outcome)
		result.ownOnly = result.ownOnly || trees.Daemon.Limited
		losses = append(losses, target.LossIn(status))
	}
	return result, losses, nil
}
