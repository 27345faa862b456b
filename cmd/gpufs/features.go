package main

import (
	"fmt"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// featuresResult and featureResult are the output of --json. Their keys are never removed or renamed.
type featuresResult struct {
	Features []featureResult `json:"features"`
}

type featureResult struct {
	Name        string `json:"name"`
	Enabled     bool   `json:"enabled"`
	Known       bool   `json:"known"`
	Class       string `json:"class"`
	Description string `json:"description"`
}

const followerWarning = "warning: followers of this bucket that run the first release of gpufs now stop following, and log that " +
	"the index is damaged, which it is not; upgrade gpufs on those machines, and mount again"

func featuresCommand() *cobra.Command {
	var asJSON bool
	var enable []string
	command := &cobra.Command{
		Use:   "features TARGET",
		Short: "List or enable a store's format features",
		Long: "List the format features of a store, or enable some. TARGET is a path in a mount, or a store.\n" +
			"A new store has all features but encryption, which only -o encrypt gives.\n" +
			"An older store gets the others only from this command.\n\n" +
			"A feature cannot be disabled again, and a gpufs that lacks it refuses to write to the store. The first release\n" +
			"cannot read such a store either. So upgrade gpufs on every machine that uses the store first.",
		Example: "  gpufs features /mnt/x\n  gpufs features /mnt/x --enable file-flags\n  gpufs features s3://backups/node7 --enable all",
		Args: func(c *cobra.Command, args []string) error {
			if len(args) > 1 {
				return fmt.Errorf("%q is one argument too many; name features as in --enable NAME,NAME", args[1])
			}
			return cobra.ExactArgs(1)(c, args)
		},
		RunE: func(c *cobra.Command, args []string) (err error) {
			var wanted features.Set
			if c.Flags().Changed("enable") {
				wanted, err = features.Parse(strings.Join(enable, ","))
				if err != nil {
					return usage.Mark(err)
				}
			}
			t, err := findTarget(c, args[0])
			if err != nil {
				return err
			}
			var list api.FeatureList
			if wanted.Empty() {
				list, err = t.Features(c.Context())
			} else {
				list, err = t.EnableFeatures(c.Context(), wanted)
			}
			if err != nil {
				return err
			}
			if !wanted.Empty() && t.Store.IsBucket() {
				human.Tell(os.Stderr, followerWarning)
			}
			return printFeatures(list, asJSON)
		},
	}
	command.Flags().StringArrayVar(&enable, "enable", nil, "enable the features with these `names`, separated by commas, or all")
	_ = command.RegisterFlagCompletionFunc("enable", // fails only for a flag that does not exist
		cobra.FixedCompletions(append(features.All().Names(), "all"), cobra.ShellCompDirectiveNoFileComp))
	jsonFlag(command, &asJSON)
	return takesKey(command)
}

func printFeatures(list api.FeatureList, asJSON bool) error {
	if asJSON {
		var result featuresResult
		for _, f := range list.Features {
			result.Features = append(result.Features, featureResult(f))
		}
		return printJSON(result)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	// Flush reports a failed write.
	_, _ = fmt.Fprintln(table, "FEATURE\tSTATE\tCLASS\tPROVIDES")
	lacksSome := false
	for _, f := range list.Features {
		state := "enabled"
		if !f.Enabled {
			state, lacksSome = "not enabled", true
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", human.Escape(f.Name), state, human.Escape(f.Class), human.Escape(f.Description))
	}
	_, _ = fmt.Fprintln(table, "The first release of gpufs cannot open a store with any feature enabled, not even with -o ro.\n"+
		"CLASS is only about later releases: one that lacks a read-compatible feature can still mount with -o ro.")
	if lacksSome {
		_, _ = fmt.Fprintln(table, "To enable a feature, add --enable NAME. That cannot be undone, and an older gpufs may then refuse the store.")
	}
	return table.Flush()
}
