package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/cli/storecopy"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// copyResult is the output of --json. Its keys are never removed or renamed.
type copyResult struct {
	BlocksCopied  int64 `json:"blocks_copied"`
	BytesCopied   int64 `json:"bytes_copied"`
	BlocksDamaged int64 `json:"blocks_damaged"`
	Inodes        int64 `json:"inodes"`
	Snapshots     int   `json:"snapshots"`
	StoredBytes   int64 `json:"stored_bytes"`

	BlocksKept       int64    `json:"blocks_kept"`
	BlocksMended     int64    `json:"blocks_mended"`
	BlocksVerified   int64    `json:"blocks_verified"`
	Repairs          []string `json:"repairs"`
	InodesRemoved    int64    `json:"inodes_removed"`
	BytesRemoved     int64    `json:"bytes_removed"`
	SnapshotsRemoved []string `json:"snapshots_removed"`

	keepingResult
	KeptBlocksLost int64 `json:"blocks_lost_in_kept_copies"`
}

// keepingResult is the part of the output of --json that a dry run has too.
type keepingResult struct {
	SnapshotsAdded []string `json:"snapshots_added"`
	Keep           int      `json:"keep"`
	Copies         []string `json:"copies"`
	CopiesAdded    []string `json:"copies_added"`
	CopiesRemoved  []string `json:"copies_removed"`
}

func keepingResultOf(c storecopy.Report) keepingResult {
	k := c.Keeping
	return keepingResult{neverNull(k.AddedSnapshots), k.Keep, neverNull(k.Copies), neverNull(k.Added), neverNull(k.Expired)}
}

func neverNull(list []string) []string { return append([]string{}, list...) }

func copyCommand() *cobra.Command {
	var asJSON, verify, dryRun, decrypt bool
	var toKey *keysource.Source
	var keep string
	command := &cobra.Command{
		Use:   "copy SRC DST",
		Short: "Copy one store to another, incrementally",
		Long: "Make the store DST equal to SRC, including its snapshots. Only the blocks that DST lacks are copied, and they\n" +
			"are not recompressed. Each store is a folder or s3://bucket/prefix. SRC may be mounted, and may be named by its\n" +
			"mountpoint. DST must be missing, empty, or an earlier copy that has not been changed since.\n\n" +
			"DST changes in one step at the end. What was deleted from SRC is deleted from DST too. If a copy is cut short,\n" +
			"the next run resumes it. Each run also checks that no part of DST is missing, and repairs it.\n\n" +
			"With --keep N, DST also keeps the last N copies as snapshots named copy-TIME, whatever SRC deletes. A run that\n" +
			"finds no file changed adds none. DST remembers N, so later runs need no flag.\n\n" +
			"With --to-key-file, DST is encrypted with that key. Otherwise the copy of an encrypted SRC has the key of SRC,\n" +
			"unless you add --decrypt. A mount's own key_file= or key_command= stands in for --key-file.",
		Example: "  gpufs copy /mnt/x s3://backups/node7 --keep 30\n  gpufs copy s3://backups/node7 /data/store",
		Args:    cobra.ExactArgs(2),
		RunE: func(c *cobra.Command, args []string) error {
			limit, err := parseKeep(keep, c.Flags().Changed("keep"))
			if err != nil {
				return err
			}
			if decrypt && toKey.IsNamed() {
				return usage.Errorf("--decrypt makes a copy that has no key; leave out either that or --to-key-file")
			}
			job, err := storecopy.New(args[0], args[1])
			if err != nil {
				return err
			}
			job.Verify, job.Keep, job.DryRun = verify, limit, dryRun
			job.From.Key, job.ToKey, job.Decrypt = keyOf(c), *toKey, decrypt
			return runCopy(c.Context(), job, asJSON)
		},
	}
	command.Flags().StringVar(&keep, "keep", "", "keep the last `N` copies in DST from now on; 0 removes them all")
	command.Flags().BoolVar(&dryRun, "dry-run", false, "say what would be added and removed, and change nothing")
	command.Flags().BoolVar(&verify, "verify", false, "read every block of DST, and copy the damaged ones again")
	command.Flags().BoolVar(&decrypt, "decrypt", false, "copy an encrypted SRC to a DST that is not encrypted")
	toKey = keyFlag(command, "to-key-file")
	jsonFlag(command, &asJSON)
	return takesKey(command)
}

// parseKeep returns nil unless the flag was given.
func parseKeep(text string, isGiven bool) (*int, error) {
	if !isGiven {
		return nil, nil
	}
	keep, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || keep < 0 || keep > private.MaxKeptCopies {
		return nil, usage.Errorf("--keep %q is not a number of copies; give one from 0 to %d, as in --keep 30", text, private.MaxKeptCopies)
	}
	return &keep, nil
}

func runCopy(ctx context.Context, job *storecopy.Copy, asJSON bool) error {
	bar, began := progressBar{label: "copying"}, time.Now()
	job.Progress = bar.update
	report, err := job.Run(ctx)
	bar.erase()
	switch {
	case err != nil:
		return err
	case job.DryRun:
		return reportDryCopy(report, asJSON)
	}
	err = errors.Join(reportCopy(report, job.From.Store, asJSON), job.From.Loss())
	if lost := report.LostKeptBlocks; lost > 0 {
		err = errors.Join(err, fmt.Errorf("%s missing or damaged in the kept copies, and the source cannot repair that; "+
			"gpufs fsck %s names the files, and you can delete their copies with gpufs snapshot delete", human.Count(lost, "block is", "blocks are"), job.To))
	}
	if err != nil {
		return err
	}
	if err := job.RecordBackup(ctx, began); err != nil {
		human.Tell(os.Stderr, fmt.Sprint("warning: the copy is complete, but the source's metrics do not show it: ", err))
	}
	return nil
}

// reportCopy prints the report, and returns an error if the source has damage.
func reportCopy(c storecopy.Report, source store.Location, asJSON bool) (err error) {
	if asJSON {
		err = printJSON(copyResult{
			BlocksCopied: c.Blocks, BytesCopied: c.StoredBytes, BlocksDamaged: c.DamagedBlocks,
			Inodes: c.Usage.Inodes, Snapshots: c.Usage.Snapshots, StoredBytes: c.Usage.StoredBytes,
			BlocksKept: c.KeptBlocks, BlocksMended: c.MendedBlocks, BlocksVerified: c.VerifiedBlocks, Repairs: neverNull(c.Mended),
			InodesRemoved: c.RemovedInodes, BytesRemoved: c.RemovedBytes, SnapshotsRemoved: neverNull(c.RemovedSnapshots),
			keepingResult: keepingResultOf(c), KeptBlocksLost: c.LostKeptBlocks,
		})
	} else {
		printCopy(c)
	}
	if c.SourceProblem != nil {
		err = errors.Join(err, fmt.Errorf("the source, and so the copy, may lack the newest changes: %w; run gpufs fsck %s", c.SourceProblem, source))
	}
	if c.DamagedBlocks == 0 {
		return err
	}
	outcome := "and so in the copy"
	if c.KeptBlocks == c.DamagedBlocks {
		outcome = "but the copy is whole, since it keeps what it had"
	} else if c.KeptBlocks > 0 {
		outcome = fmt.Sprintf("and the copy has an intact version of only %d", c.KeptBlocks)
	}
	return fmt.Errorf("%s damaged in the source, %s; gpufs fsck %s names the files", human.Count(c.DamagedBlocks, "block is", "blocks are"), outcome, source)
}

func printCopy(c storecopy.Report) {
	fmt.Printf("Copied %s (%s).\n", human.Blocks(c.Blocks), human.Bytes(c.StoredBytes))
	if c.MendedBlocks > 0 {
		fmt.Printf("Repaired %s that the copy had lost.\n", human.Blocks(c.MendedBlocks))
	}
	for _, repair := range c.Mended {
		fmt.Println("repaired:", human.Escape(repair))
	}
	if c.VerifiedBlocks > 0 {
		fmt.Printf("Read and verified %s in the copy.\n", human.Blocks(c.VerifiedBlocks))
	}
	if c.RemovedInodes > 0 {
		fmt.Printf("Removed %s (%s) that the source no longer has.\n", human.Inodes(c.RemovedInodes), human.Bytes(c.RemovedBytes))
	}
	printNames("Removed %s that the source no longer has", "snapshot", "snapshots", c.RemovedSnapshots)
	printNames("Added %s", "kept copy", "kept copies", c.Keeping.Added)
	printNames("Removed %s past the limit", "kept copy", "kept copies", c.Keeping.Expired)
	printKeeping(c, "has")
	fmt.Printf("The copy has %s and %s, whose data takes %s.\n",
		human.Inodes(c.Usage.Inodes), human.Count(int64(c.Usage.Snapshots), "snapshot", "snapshots"), human.Bytes(c.Usage.StoredBytes))
}

// printNames prints a sentence with a count in it, followed by the names, unless there are none.
func printNames(format, one, many string, names []string) {
	if len(names) > 0 {
		fmt.Printf(format+": %s.\n", human.Count(int64(len(names)), one, many), human.Escape(strings.Join(names, ", ")))
	}
}

func printKeeping(c storecopy.Report, verb string) {
	k := c.Keeping
	if len(k.Copies) == 0 {
		return
	}
	if len(k.Added) == 0 {
		fmt.Printf("No file has changed since the kept copy %s.\n", k.Copies[len(k.Copies)-1])
	}
	fmt.Printf("The target %s %d of up to %s; the oldest is %s.\n", verb, len(k.Copies), human.Count(int64(k.Keep), "kept copy", "kept copies"), k.Copies[0])
}
