package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/cli/treecopy"
	"github.com/gpufs/gpufs/internal/text/human"
)

// restorePathResult is the output of --json. Its keys are never removed or renamed.
type restorePathResult struct {
	Name         string        `json:"name"`
	Path         string        `json:"path"`
	Files        int64         `json:"files"`
	LogicalBytes int64         `json:"logical_bytes"`
	Removed      int64         `json:"files_removed"`
	Partial      int64         `json:"files_partial"`
	Undo         string        `json:"undo"`
	Kept         []string      `json:"kept,omitempty"`
	Left         []string      `json:"left,omitempty"`
	EndedQuotas  []quotaResult `json:"quotas_ended,omitempty"`
}

func restorePath(ctx context.Context, mountpoint, name, path string, asJSON bool) error {
	r, err := treecopy.NewRestore(mountpoint, name, path)
	if err != nil {
		return err
	}
	bar := progressBar{label: "restoring", unit: "file"}
	failure := bar.runInterruptibly(ctx, r.Run, func() (int64, int64) { return r.Examined.Load(), 0 })
	if failure != nil && !r.Changed {
		return fmt.Errorf("%s is not restored, and is as it was: %w", r.Path, target.WithCure(failure))
	}
	result := restorePathResult{
		Name: name, Path: r.Path, Files: r.Restored, LogicalBytes: r.Bytes.Load(), Removed: r.Removed,
		Partial: r.Partial.Load(), Undo: r.Undo, Kept: r.Kept, Left: r.Left,
	}
	for _, q := range r.EndedQuotas {
		result.EndedQuotas = append(result.EndedQuotas, quotaResultOf(q))
	}
	if asJSON {
		err = printJSON(result)
	} else {
		result.print(r.Mountpoint, failure == nil)
	}
	if result.Partial > 0 {
		notice.Tell(fmt.Sprintf("note: the owner or an attribute of %s could not be set; root can restore those", human.Inodes(result.Partial)))
	}
	if failure != nil {
		failure = fmt.Errorf("%s is restored only in part, and the same command finishes it: %w", r.Path, target.WithCure(failure))
	}
	return errors.Join(failure, err, target.LossAt(r.Mountpoint))
}

func (r restorePathResult) print(mountpoint string, complete bool) {
	path, name := human.Escape(r.Path), human.Escape(r.Name)
	switch {
	case !complete:
	case r.Files == 0 && r.Removed == 0 && len(r.Left) > 0:
		fmt.Printf("Nothing in %s was restored from %s.\n", path, name)
	case r.Files == 0 && r.Removed == 0:
		fmt.Printf("%s is already as it is in %s.\n", path, name)
	default:
		fmt.Printf("Restored %s from %s: %s (%s).\n", path, name, human.Inodes(r.Files), human.Bytes(r.LogicalBytes))
	}
	if r.Removed > 0 {
		fmt.Printf("Took away %s that the snapshot does not have.\n", human.Count(r.Removed, "file or tree", "files or trees"))
	}
	r.printLeft()
	for _, kept := range r.Kept {
		fmt.Printf("What was there before is kept as %s. Delete it once you no longer need it.\n", human.Escape(kept))
	}
	if r.Undo != "" {
		fmt.Printf("The state before is kept as the snapshot %s. To undo this, run:\n  gpufs snapshot restore %s %[1]s --path %[3]s\n",
			r.Undo, human.ShellWord(mountpoint), human.ShellWord(r.Path))
	}
	for _, q := range r.EndedQuotas {
		limits := ""
		if q.LimitBytes != nil {
			limits += fmt.Sprint(" --size ", *q.LimitBytes)
		}
		if q.LimitFiles != nil {
			limits += fmt.Sprint(" --files ", *q.LimitFiles)
		}
		fmt.Printf("The quota on %s has ended with that directory. If you bring the directory back, root or the mount's owner "+
			"can set it again:\n  gpufs quota set %s%s\n", human.Escape(q.Name), human.ShellWord(q.Name), limits)
	}
}

func (r restorePathResult) printLeft() {
	const maxShown = 10
	if len(r.Left) == 0 {
		return
	}
	fmt.Printf("Left alone %s with other users' files, which they or root can restore:\n", human.Count(int64(len(r.Left)), "path", "paths"))
	for _, left := range r.Left[:min(len(r.Left), maxShown)] {
		fmt.Printf("  %s\n", human.Escape(left))
	}
	if len(r.Left) > maxShown {
		fmt.Printf("  and %d more, which --json lists\n", len(r.Left)-maxShown)
	}
}
