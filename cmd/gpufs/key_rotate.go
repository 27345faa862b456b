package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/interrupt"
	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/text/human"
)

func keyRotateCommand() *cobra.Command {
	return takesKey(&cobra.Command{
		Use:   "rotate STORE",
		Short: "Replace the master key, and seal everything anew",
		Long: "Replace the master key, and seal everything anew. STORE is a store or its mountpoint, and a mount stays usable meanwhile.\n" +
			"Every slot keeps its passphrase. The command ends when the old master key opens nothing that the store holds, so you must\n" +
			"first empty its set-aside/. A rotation that is interrupted resumes by itself whenever the store is mounted.",
		Example: "  gpufs key rotate /mnt/x\n  gpufs key rotate /data/store --key-file /etc/gpufs/key",
		Args:    cobra.ExactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			t, err := findTarget(c, args[0])
			if err == nil {
				err = t.CheckKey()
			}
			if err != nil {
				return err
			}
			ctx, stop := interrupt.Context(c.Context())
			defer stop()
			display := rotationDisplay{bar: progressBar{label: "Sealing"}}
			key, err := t.RotateKey(ctx, target.RotationWatcher{
				Resumed:  func() { notice.Tell("an earlier rotation is unfinished, so this finishes that one") },
				Progress: display.show,
			})
			display.bar.erase()
			if err != nil {
				return err
			}
			fmt.Printf("The master key is now generation %d. The old one opens nothing in the store.\n", key.Generation)
			return nil
		},
	})
}

// rotationDisplay draws the progress of a rotation, and says once what it waits for if that lasts.
type rotationDisplay struct {
	bar           progressBar
	waiting, told api.Text
	since         time.Time
}

func (d *rotationDisplay) show(key api.MasterKey) {
	if key.Waiting != d.waiting {
		d.waiting, d.since = key.Waiting, time.Now()
	}
	if d.waiting != "" && d.waiting != d.told && time.Since(d.since) >= notice.Delay {
		d.told = d.waiting
		d.bar.erase()
		notice.Waiting(string(d.waiting))
	}
	d.bar.draw(key.DoneBytes, key.TotalBytes)
}

// masterKeyStats is the part of gpufs stats about the master key.
type masterKeyStats struct {
	Generation uint32    `json:"generation"`
	Rotated    time.Time `json:"rotated,omitzero"`
	Rotating   bool      `json:"rotating"`
	DoneBytes  int64     `json:"done_bytes"`
	TotalBytes int64     `json:"total_bytes"`
	Waiting    string    `json:"waiting"`
	Problem    string    `json:"problem"`
}

func masterKeyStatsOf(k *api.MasterKey) *masterKeyStats {
	if k == nil {
		return nil
	}
	return &masterKeyStats{k.Generation, k.Rotated, k.Rotating, k.DoneBytes, k.TotalBytes, string(k.Waiting), string(k.Problem)}
}

// printRows prints the rows of gpufs stats. A plain store has none.
func (k *masterKeyStats) printRows() {
	if k == nil {
		return
	}
	text := fmt.Sprintf("generation %d", k.Generation)
	if !k.Rotated.IsZero() {
		text += "; rotated at " + k.Rotated.Local().Format(time.DateTime)
	}
	if k.Rotating {
		text += fmt.Sprintf("; the rotation is unfinished, with %s of %s sealed anew", human.Bytes(k.DoneBytes), human.Bytes(k.TotalBytes))
	}
	if k.Waiting != "" {
		text += "; it waits for " + k.Waiting
	}
	printRow("master key", text)
	if k.Problem != "" {
		printRow("ROTATION", "failing: "+k.Problem)
	}
}
