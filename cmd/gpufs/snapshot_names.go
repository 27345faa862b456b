package main

import (
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
)

// snapshotName is what a user who is no administrator gets of a snapshotResult.
type snapshotName struct {
	Name string    `json:"name"`
	Time time.Time `json:"time"`
}

// orNamesForUsers makes snapshot list show a user who is no administrator the names and times, which say nothing of others' files.
func orNamesForUsers(list *cobra.Command) *cobra.Command {
	listAll := list.RunE
	list.RunE = func(c *cobra.Command, args []string) error {
		if err := listAll(c, args); api.CodeOf(err) != api.CodeWrongUser {
			return err
		}
		found, err := target.SnapshotNames(c.Context(), args[0])
		if err != nil {
			return err
		}
		names := make([]snapshotName, len(found))
		for i, s := range found {
			names[i] = snapshotName{string(s.Name), s.Time}
		}
		if asJSON, _ := c.Flags().GetBool("json"); asJSON {
			return printJSON(names)
		}
		return printSnapshotNames(names)
	}
	return list
}

func printSnapshotNames(names []snapshotName) error {
	if len(names) == 0 {
		fmt.Println("There are no snapshots.")
		return nil
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	// Flush reports a failed write.
	_, _ = fmt.Fprintln(table, "NAME\tTIME")
	for _, s := range names {
		_, _ = fmt.Fprintf(table, "%s\t%s\n", human.Escape(s.Name), s.Time.Local().Format(time.DateTime))
	}
	return table.Flush()
}
