package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/schedule"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/usage"
)

// scheduleStats describes the schedule in the output of --json, also in that of stats. Its keys are never removed or renamed.
type scheduleStats struct {
	Hourly         int       `json:"hourly"`
	Daily          int       `json:"daily"`
	Weekly         int       `json:"weekly"`
	MinFreeBytes   int64     `json:"min_free_bytes"`
	MinFreePercent int64     `json:"min_free_percent"`
	Last           time.Time `json:"last,omitzero"`
	Paused         string    `json:"paused"`
	Problem        string    `json:"problem"`
}

// scheduleResult is the output of --json after a change.
type scheduleResult struct {
	scheduleStats
	Created string `json:"created"`
	deleteResult
}

func scheduleStatsOf(s api.Schedule) scheduleStats {
	return scheduleStats{s.Hourly, s.Daily, s.Weekly, s.MinFreeBytes, s.MinFreePercent, s.Last, string(s.Paused), string(s.Problem)}
}

func (s scheduleStats) rules() schedule.Schedule {
	return schedule.Schedule{Hourly: s.Hourly, Daily: s.Daily, Weekly: s.Weekly, MinFreeBytes: s.MinFreeBytes, MinFreePercent: s.MinFreePercent}
}

// printRows prints the rows of gpufs stats.
func (s scheduleStats) printRows() {
	if s.rules().IsOn() {
		text := s.rules().String()
		if !s.Last.IsZero() {
			text += "; last snapshot at " + s.Last.Local().Format(time.DateTime)
		}
		if s.Paused != "" {
			text += "; paused, because " + s.Paused
		}
		printRow("schedule", text)
	}
	if s.Problem != "" {
		printRow("SCHEDULE", "failing: "+s.Problem)
	}
}

func (s scheduleStats) print() {
	fmt.Printf("The schedule is %v.\n", s.rules())
	if s.Paused != "" {
		fmt.Printf("It is paused, because %s.\n", human.Escape(s.Paused))
	}
	if s.Problem != "" {
		fmt.Printf("It is failing, and is tried again every minute: %s.\n", human.Escape(s.Problem))
	}
}

func snapshotScheduleCommand() *cobra.Command {
	var asJSON, dryRun bool
	command := &cobra.Command{
		Use:   "schedule MOUNTPOINT [hourly=N] [daily=N] [weekly=N] [min_free=SIZE] | off",
		Short: "Show or change the snapshots that the daemon takes and deletes by itself",
		Long: "Show or change the snapshots that the daemon takes and deletes by itself. The schedule is stored with the store.\n\n" +
			"The daemon takes a snapshot at the start of each hour, day or week, whichever is the shortest that has a count,\n" +
			"unless no file has changed. It keeps the last snapshot of each of the latest N hours, days and weeks that have one.\n" +
			"With min_free, such as 100G or 10%, it also deletes the oldest while less than that is free.\n" +
			"It never deletes a snapshot that was made by hand.\n\n" +
			"Keys that you leave out keep their values, and 0 removes one. off ends the schedule, and keeps its snapshots.",
		Example: "  gpufs snapshot schedule /mnt/x hourly=24 daily=7 weekly=4\n  gpufs snapshot schedule /mnt/x min_free=10%\n" +
			"  gpufs snapshot schedule /mnt/x\n  gpufs snapshot schedule /mnt/x off",
		Args: cobra.MinimumNArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			change := strings.Join(args[1:], " ")
			if err := schedule.CheckChange(change); err != nil {
				return usage.Mark(err)
			}
			t, err := findTarget(c, args[0])
			if err != nil {
				return err
			}
			if len(args) == 1 {
				return showSchedule(t, asJSON)
			}
			return changeSchedule(c.Context(), t, api.ScheduleArgs{Change: change, DryRun: dryRun}, asJSON)
		},
	}
	jsonFlag(command, &asJSON)
	dryRunFlag(command, &dryRun)
	return takesKey(command)
}

func showSchedule(t target.Target, asJSON bool) error {
	found, err := t.Schedule()
	if err != nil {
		return err
	}
	s := scheduleStatsOf(found)
	if asJSON {
		return printJSON(s)
	}
	s.print()
	if !s.Last.IsZero() {
		fmt.Printf("The last scheduled snapshot was taken at %s.\n", s.Last.Local().Format(time.DateTime))
	}
	return nil
}

func changeSchedule(ctx context.Context, t target.Target, args api.ScheduleArgs, asJSON bool) error {
	if err := checkMayDelete(t, args.DryRun); err != nil {
		return err
	}
	outcome, _, err := target.Do(ctx, t.Daemon, api.SetSchedule, args, nil)
	if err != nil {
		return err
	}
	result := scheduleResult{scheduleStatsOf(outcome.Schedule), string(outcome.Created), deleteResultOf(outcome.Deleted, args.DryRun)}
	if asJSON {
		return printJSON(result)
	}
	created := "Created"
	if args.DryRun {
		created = "Would create"
		fmt.Printf("The schedule would be %v.\n", result.rules())
	} else {
		result.scheduleStats.print()
	}
	if result.Created != "" {
		fmt.Printf("%s %s.\n", created, human.Escape(result.Created))
	}
	if len(result.Names) > 0 {
		result.deleteResult.print()
	}
	if !result.rules().IsOn() && !result.Last.IsZero() {
		fmt.Println("Its snapshots stay; gpufs snapshot prune with --kind scheduled deletes them.")
	}
	return nil
}
