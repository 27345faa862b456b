package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// scrubResult is the output of --json. Its keys are never removed or renamed.
type scrubResult struct {
	Began         time.Time     `json:"began"`
	Ended         time.Time     `json:"ended"`
	Resumed       bool          `json:"resumed"`
	Blocks        int64         `json:"blocks"`
	StoredBytes   int64         `json:"stored_bytes"`
	HealedBlocks  int64         `json:"healed_blocks"`
	DamagedBlocks int64         `json:"damaged_blocks"`
	NotHealed     string        `json:"not_healed"`
	Damaged       []damagedFile `json:"damaged_files"`
	BackupProblem string        `json:"backup_problem"`
}

func scrubCommand() *cobra.Command {
	var asJSON bool
	var from string
	var fromKey *keysource.Source
	command := &cobra.Command{
		Use:   "scrub TARGET",
		Short: "Read every stored block, heal damage, and name what stays damaged",
		Long: "Read every stored block from the disk or the bucket, heal what is damaged, and name the files that stay damaged.\n" +
			"TARGET is a path in a mount, or a store. The scrub slows down while the mount is in use. If it is interrupted, the\n" +
			"next one continues it. The exit status is 0 if no damage is left.",
		Example: "  gpufs scrub /mnt/x\n  gpufs scrub /mnt/x --from s3://backups/node7",
		Args:    cobra.ExactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			if !c.Flags().Changed("from") && fromKey.IsNamed() {
				return usage.Errorf("--from-key-file is the key of a backup; name that with --from STORE")
			}
			t, err := findTarget(c, args[0])
			if err != nil {
				return err
			}
			bar := progressBar{label: "scrubbing"}
			var report api.ScrubReport
			if c.Flags().Changed("from") {
				report, err = t.ScrubFrom(c.Context(), from, *fromKey, bar.update)
			} else {
				report, err = t.Scrub(c.Context(), bar.update)
			}
			bar.erase()
			if err != nil {
				return err
			}
			result := scrubResultOf(report)
			if asJSON {
				err = printJSON(result)
			} else {
				result.print()
			}
			return errors.Join(err, result.failure(), t.Loss())
		},
	}
	command.Flags().StringVar(&from, "from", "", "heal from this backup `store`, instead of the mount's heal_from")
	fromKey = keyFlag(command, "from-key-file")
	jsonFlag(command, &asJSON)
	return takesKey(command)
}

func scrubResultOf(report api.ScrubReport) scrubResult {
	s := report.Summary
	return scrubResult{
		Began: s.Began, Ended: s.Ended, Resumed: report.Resumed, Blocks: s.Blocks, StoredBytes: s.StoredBytes,
		HealedBlocks: s.HealedBlocks, DamagedBlocks: s.DamagedBlocks, NotHealed: s.NotHealed, Damaged: damagedFilesOf(report.Damaged),
		BackupProblem: string(report.BackupProblem),
	}
}

func (r scrubResult) print() {
	if r.Resumed {
		fmt.Printf("Continued the scrub that began at %s.\n", r.Began.Local().Format(time.DateTime))
	}
	printDamagedFiles(r.Damaged)
	fmt.Printf("Read %s (%s compressed): %s.\n", human.Blocks(r.Blocks), human.Bytes(r.StoredBytes), scrubFindings(r.HealedBlocks, r.DamagedBlocks))
	if r.BackupProblem != "" {
		fmt.Printf("warning: check heal_from= and heal_key_file=, since %s\n", human.Escape(r.BackupProblem))
	}
}

func scrubFindings(healed, damaged int64) string {
	if healed+damaged == 0 {
		return "no damage"
	}
	return fmt.Sprintf("%d healed, %d still damaged", healed, damaged)
}

// failure returns an error that says what to do next, or nil if no damage is left.
func (r scrubResult) failure() error {
	if r.DamagedBlocks == 0 {
		return nil
	}
	err := fmt.Errorf("found %s; all bytes except those listed can be read; heal, restore or delete what is damaged",
		human.Count(int64(len(r.Damaged)), "damaged file", "damaged files"))
	if r.NotHealed == "" {
		return err
	}
	return errors.Join(err, errors.New("not healed: "+r.NotHealed))
}
