package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/volume"
)

// fsckResult is the output of --json. Its keys are never removed or renamed.
type fsckResult struct {
	Inodes      int64         `json:"inodes"`
	Blocks      int64         `json:"blocks"`
	StoredBytes int64         `json:"stored_bytes"`
	Repairs     []string      `json:"repairs"`
	Lost        []string      `json:"lost"`
	Problems    []string      `json:"problems"`
	SetAside    []string      `json:"set_aside"`
	Damaged     []damagedFile `json:"damaged_files"`
}

type damagedFile struct {
	Inode  uint64      `json:"inode"`
	Paths  []string    `json:"paths"`
	Ranges []byteRange `json:"ranges"`
	Cause  string      `json:"cause"`
}

type byteRange struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
}

func fsckCommand() *cobra.Command {
	var repair, asJSON bool
	command := &cobra.Command{
		Use:   "fsck TARGET",
		Short: "Check the index and every block, and name damaged files",
		Long: "Check the log, the index and every block, and name damaged files. The exit status is 0 if nothing is wrong.\n" +
			"TARGET is a path in a mount, or a store. A repair needs a store that is not mounted.",
		Example: "  gpufs fsck /mnt/x\n  gpufs fsck /data/store --repair",
		Args:    cobra.ExactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			t, err := findTarget(c, args[0])
			if err != nil {
				return err
			}
			var report api.CheckReport
			var repaired volume.Repaired
			bar := progressBar{label: "checking"}
			if repair {
				report, repaired, err = t.Repair(bar.update)
			} else {
				report, err = t.Check(c.Context(), bar.update)
			}
			bar.erase()
			if err != nil {
				return err
			}
			result := fsckResultOf(report, repaired)
			if asJSON {
				err = printJSON(result)
			} else {
				result.print()
			}
			return errors.Join(err, result.failure(t.Store), t.Loss())
		},
	}
	command.Flags().BoolVar(&repair, "repair", false, "rebuild a lost or damaged index or log")
	jsonFlag(command, &asJSON)
	return takesKey(command)
}

// fsckResultOf makes every list empty rather than nil, so that JSON has no null.
func fsckResultOf(report api.CheckReport, repaired volume.Repaired) fsckResult {
	return fsckResult{
		Inodes: report.Inodes, Blocks: report.Blocks, StoredBytes: report.StoredBytes,
		Repairs: append([]string{}, repaired.Done...), Lost: append([]string{}, repaired.Lost...),
		Problems: api.Strings(slices.Concat(report.LogProblems, report.IndexProblems)),
		SetAside: api.Strings(report.SetAside), Damaged: damagedFilesOf(report.Damaged),
	}
}

func damagedFilesOf(files []api.DamagedFile) []damagedFile {
	converted := []damagedFile{}
	for _, file := range files {
		damaged := damagedFile{Inode: file.Ino, Paths: api.Strings(file.Paths), Cause: string(file.Cause)}
		for _, lost := range file.Lost {
			damaged.Ranges = append(damaged.Ranges, byteRange{lost.Offset, lost.Length})
		}
		converted = append(converted, damaged)
	}
	return converted
}

func (r fsckResult) print() {
	printEach := func(label string, lines []string) {
		for _, line := range lines {
			fmt.Println(label, human.Escape(line))
		}
	}
	printEach("repaired:", r.Repairs)
	printEach("lost:", r.Lost)
	printEach("problem:", r.Problems)
	printEach("note:", r.SetAside)
	printDamagedFiles(r.Damaged)
	fmt.Printf("Checked %s, and %s (%s compressed).\n", human.Inodes(r.Inodes), human.Blocks(r.Blocks), human.Bytes(r.StoredBytes))
}

func printDamagedFiles(files []damagedFile) {
	for _, file := range files {
		var ranges []string
		for _, lost := range file.Ranges {
			ranges = append(ranges, fmt.Sprintf("%d-%d", lost.Offset, lost.Offset+lost.Length-1))
		}
		paths := file.Paths
		if len(paths) == 0 {
			paths = []string{fmt.Sprintf("deleted inode %d", file.Inode)}
		}
		for _, path := range paths {
			fmt.Printf("damaged: %s: bytes %s (%s)\n", human.Escape(path), strings.Join(ranges, ", "), human.Escape(file.Cause))
		}
	}
}

// failure returns an error that says what to do next, or nil if nothing is wrong.
func (r fsckResult) failure(location store.Location) error {
	switch {
	case slices.Contains(r.Problems, storeopen.KeyFileLost):
		return errors.New("the keys are now only in the mount's memory; do not unmount, but run gpufs scrub or gpufs restart " +
			"on the writable mount, which writes them again")
	case len(r.Problems) > 0 && len(r.Repairs) > 0:
		return errors.New("the repair left problems; copy out what can be read, and restore the rest from a backup")
	case len(r.Problems) > 0:
		return fmt.Errorf("the metadata has problems; with the store unmounted, run gpufs fsck --repair %s", location)
	case len(r.Lost) > 0:
		return fmt.Errorf("not everything could be recovered; the files that the repair discarded are under %s/ in the store",
			blockstore.SetAsideFolder)
	case len(r.Damaged) > 0:
		return fmt.Errorf("found %s; all bytes except those listed can be read; "+
			"heal them with gpufs scrub --from BACKUP, or else restore or delete what is damaged",
			human.Count(int64(len(r.Damaged)), "damaged file", "damaged files"))
	}
	return nil
}
