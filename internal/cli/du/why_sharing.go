package du

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/bench"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/text/human"
)

func (e *explainer) explainDuplicates() {
	if !e.matters(e.duplicateBytes) {
		return
	}
	f := Finding{
		Cause: Duplicates, StoredBytes: e.duplicateBytes, SavingBytes: e.duplicateBytes - e.heldDuplicateBytes,
		Description: "Blocks that are stored more than once.", Command: "gpufs dedup " + human.ShellWord(e.top),
	}
	if e.heldDuplicateBytes > 0 {
		f.Description += fmt.Sprintf(" Snapshots have %s of them, which return only when those are deleted.", human.Bytes(e.heldDuplicateBytes))
	}
	e.report(f)
}

func (e *explainer) explainDeltas() {
	if e.numberFiles < 2 || !e.matters(e.numberBytes) {
		return
	}
	estimate, err := bench.EstimateDeltasIn(e.top)
	if err != nil {
		e.Notes = append(e.Notes, fmt.Sprintf("What deltas would save is not known: %v.", err))
		return
	}
	// The estimate is for a tree that shares nothing and has no deltas yet. A small remainder is within its error.
	saving := estimate.Saving - e.deltaSaving - e.sharingSaving
	if saving < estimate.Saving/5 || !e.matters(saving) {
		return
	}
	f := Finding{
		Cause: NoDeltas, StoredBytes: e.numberBytes, SavingBytes: min(saving, e.numberBytes),
		Description: "Files of tensors that resemble each other, and could be stored as differences.",
	}
	if !e.features.Has(features.Deltas) {
		f.Description += " Once deltas are enabled, an older gpufs cannot open the store."
		f.Command = fmt.Sprintf("gpufs features %s --enable deltas", human.ShellWord(e.file.Mount.Point))
	}
	f.Command = joinCommands(f.Command, "gpufs delta "+human.ShellWord(e.top))
	e.report(f)
}

// explainSnapshots asks the daemon, since the files that only snapshots have cannot be found by walking the tree.
func (e *explainer) explainSnapshots(ctx context.Context) error {
	t, err := e.file.Target()
	e.isAdmin = err == nil
	switch {
	case e.file.Ino.InSnapshot() || e.isAdmin && t.Daemon.Status.Usage.Snapshots == 0:
		return nil
	case !e.isAdmin || e.file.Mount.Subtree:
		e.Notes = append(e.Notes, "What snapshots hold is left out. Root and the mount's owner see it, where the whole volume is mounted.")
		return nil
	}
	path, err := filepath.Rel(e.file.Mount.Point, e.top)
	if err != nil {
		return err
	}
	held, _, err := target.Do(ctx, t.Daemon, api.MeasureHeld, api.HeldArgs{Path: api.Text(path), Inode: uint64(e.file.Ino)}, nil)
	if err != nil {
		return fmt.Errorf("cannot measure what snapshots hold of %s: %w", e.Path, err)
	}
	command := "gpufs snapshot delete " + human.ShellWord(e.file.Mount.Point)
	separated := false
	for _, name := range held.Snapshots {
		if name[0] == '-' && !separated {
			command, separated = command+" --", true
		}
		command += " " + human.ShellWord(string(name))
	}
	e.report(Finding{
		Cause: Snapshots, StoredBytes: held.StoredBytes, SavingBytes: held.StoredBytes, Command: command,
		Description: fmt.Sprintf("Deleted or overwritten data, held by %s. Deleting a snapshot cannot be undone, and concerns the whole "+
			"volume; --dry-run shows all that it would free.", human.Count(int64(len(held.Snapshots)), "snapshot", "snapshots")),
	})
	return nil
}
