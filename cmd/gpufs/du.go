package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/cli/du"
	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/text/human"
)

// treeUsage is the output of --json. Its keys are never removed or renamed.
type treeUsage struct {
	Path         string           `json:"path"`
	Files        int64            `json:"files"`
	LogicalBytes int64            `json:"logical_bytes"`
	StoredBytes  int64            `json:"stored_bytes"`
	SharedBytes  int64            `json:"shared_bytes"`
	BaseBytes    int64            `json:"base_bytes"`
	Ratio        float64          `json:"ratio"`
	Codecs       map[string]int64 `json:"codecs"`
	Children     []treeUsage      `json:"children,omitempty"`
	Why          []causeResult    `json:"why,omitempty"`
	Notes        []string         `json:"notes,omitempty"`
}

func duCommand() *cobra.Command {
	var asJSON, why bool
	var top uint
	command := &cobra.Command{
		Use:   "du PATH…",
		Short: "Show the logical, stored and shared size of a tree",
		Long: "Show the logical, stored and shared size and the codecs of each tree, and its largest children.\n" +
			"The stored size counts each block once. The shared size is the part of it that another file or a\n" +
			"snapshot also refers to. If there are deltas, BASES is the data outside the tree that they depend on.\n" +
			"With --why, also say why each tree is not smaller, and give the commands that help. That reads a sample of the data.",
		Example: "  gpufs du /mnt/x\n  gpufs du --top 3 /mnt/x/envs /mnt/x/data\n  gpufs du --why /mnt/x/data",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(c *cobra.Command, paths []string) error {
			return runDu(c.Context(), paths, int(min(top, 1<<30)), why, asJSON)
		},
	}
	jsonFlag(command, &asJSON)
	command.Flags().UintVar(&top, "top", 10, "show the `N` largest children")
	command.Flags().BoolVar(&why, "why", false, "say why each tree is not smaller, and what helps")
	return command
}

func runDu(ctx context.Context, paths []string, maxChildren int, why, asJSON bool) (err error) {
	bar := progressBar{label: "measuring", unit: "file"}
	var incomplete, denied bool
	scanner := du.Scanner{
		MaxChildren: maxChildren,
		Progress:    func(files int64) { bar.draw(files, 0) },
		Unreadable: func(err error) {
			incomplete = true
			denied = denied || errors.Is(err, fs.ErrPermission)
			notice.Tell(err.Error())
		},
	}
	var usages []treeUsage
	for _, path := range paths {
		var explained du.Explanation
		if why {
			explained, err = scanner.Explain(ctx, path)
		} else {
			explained.Usage, err = scanner.Measure(path)
		}
		bar.erase()
		if err != nil {
			return err
		}
		tree := treeUsageOf(explained.Usage)
		tree.Why, tree.Notes = causeResults(explained.Findings), explained.Notes
		usages = append(usages, tree)
	}
	if asJSON {
		err = printJSON(usages)
	} else {
		printUsages(usages)
		for _, tree := range usages {
			tree.printWhy()
		}
	}
	switch {
	case denied:
		return errors.New("the sizes leave out what could not be read; run this as a user who may read it all")
	case incomplete:
		return errors.New("the sizes leave out what could not be read, for the reasons above")
	}
	return err
}

func treeUsageOf(u du.Usage) treeUsage {
	tree := treeUsage{
		Path: u.Path, Files: u.Files, LogicalBytes: u.LogicalBytes, StoredBytes: u.StoredBytes, SharedBytes: u.SharedBytes,
		BaseBytes: u.BaseBytes, Ratio: ratioOf(u.LogicalBytes, u.StoredBytes), Codecs: u.Codecs,
	}
	for _, child := range u.Children {
		tree.Children = append(tree.Children, treeUsageOf(child))
	}
	return tree
}

// printUsages shows the column BASES only if some row has any.
func printUsages(usages []treeUsage) {
	hasBases := slices.ContainsFunc(usages, treeUsage.hasBases)
	printLine := func(logical, stored, shared, bases, ratio, codecs, path string) {
		if hasBases {
			shared = fmt.Sprintf("%10s %10s", shared, bases)
		}
		fmt.Printf("%10s %10s %10s %6s  %-22s %s\n", logical, stored, shared, ratio, codecs, path)
	}
	printLine("LOGICAL", "STORED", "SHARED", "BASES", "RATIO", "CODECS", "PATH")
	for _, tree := range usages {
		for i, u := range append([]treeUsage{tree}, tree.Children...) {
			printLine(human.Bytes(u.LogicalBytes), human.Bytes(u.StoredBytes), human.Bytes(u.SharedBytes), human.Bytes(u.BaseBytes),
				u.shortRatio(), u.codecShares(), strings.Repeat("  ", min(i, 1))+human.Escape(u.Path))
		}
	}
}

// shortRatio fits its column even for a file that equals its base.
func (u treeUsage) shortRatio() string {
	if u.Ratio >= 999 {
		return fmt.Sprintf("%.0f", u.Ratio)
	}
	return fmt.Sprintf("%.2f", u.Ratio)
}

func (u treeUsage) hasBases() bool {
	return u.BaseBytes > 0 || slices.ContainsFunc(u.Children, treeUsage.hasBases)
}

// codecShares lists the codecs, the most used first. If there are several, each has its percentage of the stored bytes.
func (u treeUsage) codecShares() string {
	names := slices.SortedFunc(maps.Keys(u.Codecs), func(a, b string) int {
		return cmp.Or(cmp.Compare(u.Codecs[b], u.Codecs[a]), cmp.Compare(a, b))
	})
	for i := 0; i < len(names) && len(names) > 1; i++ {
		names[i] += fmt.Sprintf(" %.0f%%", 100*float64(u.Codecs[names[i]])/float64(u.StoredBytes))
	}
	return cmp.Or(strings.Join(names, ", "), "-")
}
