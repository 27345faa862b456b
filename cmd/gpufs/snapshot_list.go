package main

import (
	"context"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/text/human"
)

func snapshotListCommand() *cobra.Command {
	return snapshotSubcommand(listSnapshots, &cobra.Command{
		Use:     "list TARGET",
		Short:   "Show each snapshot's time, and the space that only it holds; TARGET is a mount or a store",
		Example: "  gpufs snapshot list /mnt/x",
		Args:    cobra.ExactArgs(1),
	})
}

func listSnapshots(ctx context.Context, a snapshotArgs) error {
	list, err := a.target.Snapshots(ctx)
	if err != nil {
		return err
	}
	results := make([]snapshotResult, len(list.Snapshots))
	for i, snapshot := range list.Snapshots {
		results[i] = snapshotResultOf(snapshot)
	}
	if a.asJSON {
		return printJSON(results)
	}
	if len(results) == 0 {
		fmt.Println("There are no snapshots.")
		return nil
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	// Flush reports a failed write.
	_, _ = fmt.Fprintln(table, "NAME\tTIME\tFILES\tDATA\tONLY HERE\tKIND")
	for _, s := range results {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%s\t%s\n",
			human.Escape(s.Name), s.Time.Local().Format(time.DateTime), s.Inodes, human.Bytes(s.LogicalBytes), human.Bytes(s.OwnBytes), s.Kind)
	}
	return table.Flush()
}
