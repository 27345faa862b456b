package main

import (
	"fmt"

	"github.com/gpufs/gpufs/internal/cli/storecopy"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/text/human"
)

// dryCopyResult is the output of --dry-run --json. Its keys are never removed or renamed.
type dryCopyResult struct {
	DryRun       bool  `json:"dry_run"`
	BlocksCopied int64 `json:"blocks_copied"`
	BytesCopied  int64 `json:"bytes_copied"`

	InodesAdded   int64 `json:"inodes_added"`
	BytesAdded    int64 `json:"bytes_added"`
	InodesChanged int64 `json:"inodes_changed"`
	InodesRemoved int64 `json:"inodes_removed"`
	BytesRemoved  int64 `json:"bytes_removed"`

	PathsAdded       []string `json:"paths_added"`
	PathsRemoved     []string `json:"paths_removed"`
	PathsLeftOut     int64    `json:"paths_left_out"`
	SnapshotsRemoved []string `json:"snapshots_removed"`
	keepingResult
}

func reportDryCopy(c storecopy.Report, asJSON bool) error {
	changes := c.Changes
	if asJSON {
		return printJSON(dryCopyResult{
			DryRun: true, BlocksCopied: c.Blocks, BytesCopied: c.StoredBytes,
			InodesAdded: changes.AddedInodes, BytesAdded: changes.AddedBytes, InodesChanged: changes.ChangedInodes,
			InodesRemoved: c.RemovedInodes, BytesRemoved: c.RemovedBytes,
			PathsAdded: neverNull(changes.Added.Listed), PathsRemoved: neverNull(changes.Removed.Listed),
			PathsLeftOut: changes.Added.More + changes.Removed.More, SnapshotsRemoved: neverNull(c.RemovedSnapshots),
			keepingResult: keepingResultOf(c),
		})
	}
	printCopyPaths("+", changes.Added)
	printCopyPaths("-", changes.Removed)
	fmt.Printf("Would copy %s (%s).\n", human.Blocks(c.Blocks), human.Bytes(c.StoredBytes))
	if changes.AddedInodes > 0 {
		fmt.Printf("Would add %s (%s).\n", human.Inodes(changes.AddedInodes), human.Bytes(changes.AddedBytes))
	}
	if changes.ChangedInodes > 0 {
		fmt.Printf("Would change %s.\n", human.Count(changes.ChangedInodes, "file", "files"))
	}
	if c.RemovedInodes > 0 {
		fmt.Printf("Would remove %s (%s) that the source no longer has.\n", human.Inodes(c.RemovedInodes), human.Bytes(c.RemovedBytes))
	}
	printNames("Would add %s", "snapshot", "snapshots", c.Keeping.AddedSnapshots)
	printNames("Would remove %s that the source no longer has", "snapshot", "snapshots", c.RemovedSnapshots)
	printNames("Would add %s", "kept copy", "kept copies", c.Keeping.Added)
	printNames("Would remove %s past the limit", "kept copy", "kept copies", c.Keeping.Expired)
	printKeeping(c, "would have")
	return nil
}

func printCopyPaths(sign string, paths private.CopyPaths) {
	for _, path := range paths.Listed {
		fmt.Println(sign, human.Escape(path))
	}
	if paths.More > 0 {
		fmt.Printf("%s and %s\n", sign, human.Count(paths.More, "more path", "more paths"))
	}
}
