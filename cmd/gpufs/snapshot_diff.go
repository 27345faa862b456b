package main

import (
	"bufio"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
	"github.com/gpufs/gpufs/volume"
)

// changeResult is an element of the output of --json. Its keys are never removed or renamed.
type changeResult struct {
	Action string   `json:"action"`
	Path   string   `json:"path"`
	From   string   `json:"from,omitempty"`
	Type   string   `json:"type"`
	What   []string `json:"what,omitempty"`
}

func snapshotDiffCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "diff TARGET OLD [NEW]",
		Short: "List the paths that were added, changed, removed or renamed since a snapshot; TARGET is a mount or a store",
		Long: "Compare the snapshot OLD with the later snapshot NEW, or with the files as they are now.\n" +
			"The list covers the whole volume, and its paths are relative to the volume's root.",
		Example: "  gpufs snapshot diff /mnt/x monday\n  gpufs snapshot diff /mnt/x monday tuesday --json",
		Args:    cobra.RangeArgs(2, 3),
		RunE: func(c *cobra.Command, args []string) error {
			var names [2]string
			for i, name := range args[1:] {
				if err := volume.CheckSnapshotName(name); err != nil {
					return usage.Mark(err)
				}
				names[i] = name
			}
			t, err := findTarget(c, args[0])
			if err != nil {
				return err
			}
			changes, err := t.Diff(c.Context(), names[0], names[1])
			if err != nil {
				return err
			}
			if asJSON {
				return printChangesAsJSON(changes)
			}
			return printChanges(changes)
		},
	}
	jsonFlag(command, &asJSON)
	return takesKey(command)
}

func printChangesAsJSON(changes []api.Change) error {
	results := make([]changeResult, len(changes))
	for i, c := range changes {
		results[i] = changeResult{c.Action, string(c.Path), string(c.From), c.Type, c.What}
	}
	return printJSON(results)
}

// printChanges prints nothing if there are none, as diff(1) does.
func printChanges(changes []api.Change) error {
	out := bufio.NewWriter(os.Stdout)
	for _, c := range changes {
		suffix := ""
		if c.Type == "directory" {
			suffix = "/"
		}
		line := string(c.Path) + suffix
		if c.From != "" {
			line = string(c.From) + suffix + " -> " + line
		}
		if len(c.What) > 0 {
			line += " (" + strings.Join(c.What, ", ") + ")"
		}
		// Flush reports a failed write.
		_, _ = fmt.Fprintf(out, "%-7s  %s\n", c.Action, human.Escape(line))
	}
	return out.Flush()
}
