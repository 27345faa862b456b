package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/bucket"
	"github.com/gpufs/gpufs/internal/mounttable"
	"github.com/gpufs/gpufs/internal/treecopy"
	"github.com/gpufs/gpufs/volume"
)

// exportResult is the output of --json. Its keys are never removed or renamed.
type exportResult struct {
	cloneResult
	Partial  int64    `json:"files_partial"`
	Problems []string `json:"problems"`
}

func (r *exportResult) problem(err error) {
	if err = withCure(err); errors.Is(err, index.ErrDamaged) {
		err = fmt.Errorf("%w; gpufs fsck --repair mends the index", err)
	}
	r.Problems = append(r.Problems, err.Error())
	tellOverBar(err.Error())
}

func (r *exportResult) count(c *treecopy.Counts) {
	if r.cloneResult, r.Partial = (cloneResult{c.Files.Load(), c.Bytes.Load()}), c.Partial.Load(); r.Partial > 0 {
		tell(os.Stderr, fmt.Sprintf("warning: %d copies lack their owner or an extended attribute; "+
			"keeping all needs root, and a filesystem that can hold them", r.Partial))
	}
}

func (r *exportResult) verdict(rest string) error {
	if len(r.Problems) > 0 {
		return fmt.Errorf("problems: %d, named above; %s", len(r.Problems), rest)
	}
	return nil
}

func exportCommand() *cobra.Command {
	var x treecopy.Export
	var asJSON bool
	command := &cobra.Command{
		Use:   "export STORE DIR [PATH…]",
		Short: "Copy the files out of a store, with no FUSE and no GPU",
		Long: "Copy all files, or those under each PATH, out of a store, with all metadata. A folder must not be mounted.\n" +
			"PATH is from the top of the store, and keeps its place under DIR. Nothing that DIR has is changed.\n" +
			"What can be read of a damaged file is saved as NAME.damaged.",
		Example: "  gpufs export /data/store /other/disk\n  gpufs export /data/store /tmp/old runs/7 --snapshot monday",
		Args:    cobra.MinimumNArgs(2),
		RunE: func(_ *cobra.Command, args []string) (err error) {
			if args[0] == "" || args[1] == "" {
				return errEmptyPath
			}
			if x.To, err = mounttable.Resolve(args[1]); err != nil {
				return err
			}
			t, err := findTarget(args[0])
			switch x.Paths = args[2:]; {
			case err != nil:
				return err
			case t.daemon != nil && !t.daemon.Status.ReadOnly && !bucket.IsURL(t.store):
				return fmt.Errorf("store %s is mounted; unmount %s first, or copy from there with cp -a", t.store, t.daemon.Status.Mountpoint)
			case liesIn(x.To, t.store):
				return fmt.Errorf("%s is inside the store; name a directory outside it", args[1])
			}
			return t.withVolume(false, func(v *volume.Volume) error {
				x.Volume = v
				return runExport(&x, asJSON)
			})
		},
	}
	command.Flags().StringVar(&x.Snapshot, "snapshot", "", "take the files from the snapshot of that `name`")
	jsonFlag(command, &asJSON)
	return command
}

func runExport(x *treecopy.Export, asJSON bool) error {
	result := exportResult{Problems: []string{}}
	x.Problem = result.problem
	ctx, stop := interruptible()
	defer stop()
	bar := progressBar{label: "exporting", unit: "files"}
	stopBar := bar.follow(func() (int64, int64) { return x.Files.Load(), 0 })
	err := x.Run(ctx)
	if stopBar(); err != nil {
		return withCure(err)
	}
	if result.count(&x.Counts); asJSON {
		err = printJSON(result)
	} else {
		fmt.Printf("Exported %d files and directories of %s.\n", result.Files, humanBytes(result.LogicalBytes))
	}
	return cmp.Or(err, result.verdict("the rest is exported"))
}
