package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/cli/treecopy"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/volume"
)

// exportResult is the output of --json. Its keys are never removed or renamed.
type exportResult struct {
	cloneResult
	Partial  int64    `json:"files_partial"`
	Problems []string `json:"problems"`
}

// addProblem records and prints the error for a file that was not copied.
func (r *exportResult) addProblem(err error) {
	err = target.WithCure(err)
	if errors.Is(err, index.ErrDamaged) {
		err = fmt.Errorf("%w; gpufs fsck --repair repairs the index", err)
	}
	r.Problems = append(r.Problems, err.Error())
	notice.Tell(err.Error())
}

// setCounts takes the final counts, and warns of the copies that lack metadata.
func (r *exportResult) setCounts(c *treecopy.Counts) {
	r.cloneResult = cloneResult{c.Files.Load(), c.Bytes.Load()}
	r.Partial = c.Partial.Load()
	withoutDeltas := c.WithoutDeltas.Load()
	if withoutDeltas > 0 {
		human.Tell(os.Stderr, fmt.Sprintf("warning: %s delta=auto, because %v", human.Count(withoutDeltas, "copy lacks", "copies lack"), *c.NoDeltas.Load()))
	}
	if others := r.Partial - withoutDeltas; others > 0 {
		human.Tell(os.Stderr, fmt.Sprintf("warning: %s owner or an extended attribute; keeping them all needs root, and a filesystem that supports them",
			human.Count(others, "copy lacks its", "copies lack their")))
	}
}

// failure returns an error if there were problems. Its message ends with what became of the other files.
func (r *exportResult) failure(otherFiles string) error {
	if len(r.Problems) > 0 {
		return fmt.Errorf("problems: %d, named above; %s", len(r.Problems), otherFiles)
	}
	return nil
}

func exportCommand() *cobra.Command {
	var export treecopy.Export
	var asJSON bool
	command := &cobra.Command{
		Use:   "export STORE DIR [PATH…]",
		Short: "Copy the files out of a store, without FUSE or a GPU",
		Long: "Copy all files, or those under each PATH, out of a store, with all their metadata. A store in a folder must not\n" +
			"be mounted writable. Each PATH is relative to the root of the store, and is copied to the same path under DIR.\n" +
			"Existing files in DIR are never changed. The readable parts of a damaged file are saved as NAME.damaged.",
		Example: "  gpufs export /data/store /other/disk\n  gpufs export /data/store /tmp/old runs/7 --snapshot monday",
		Args:    cobra.MinimumNArgs(2),
		RunE: func(c *cobra.Command, args []string) error {
			t, err := export.Resolve(args[0], args[1])
			if err != nil {
				return err
			}
			t.Key, export.Paths = keyOf(c), args[2:]
			return t.WithStore(false, func(source target.Offline) error {
				return source.WithVolume(func(v *volume.Volume) error {
					export.Volume, export.AbortReads = v, source.AbortRequests
					return runExport(c.Context(), &export, asJSON)
				})
			})
		},
	}
	command.Flags().StringVar(&export.Snapshot, "snapshot", "", "export from the snapshot with this `name`")
	jsonFlag(command, &asJSON)
	return takesKey(command)
}

func runExport(ctx context.Context, export *treecopy.Export, asJSON bool) error {
	result := exportResult{Problems: []string{}}
	export.Problem = result.addProblem
	bar := progressBar{label: "exporting", unit: "file"}
	err := bar.runInterruptibly(ctx, export.Run, func() (int64, int64) { return export.Files.Load(), 0 })
	if err != nil {
		return target.WithCure(err)
	}
	result.setCounts(&export.Counts)
	if asJSON {
		err = printJSON(result)
	} else {
		fmt.Printf("Exported %v.\n", result.cloneResult)
	}
	return errors.Join(err, result.failure("the rest is exported"))
}
