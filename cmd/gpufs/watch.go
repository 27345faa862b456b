package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// watch prints a line for each mount at each interval. It makes no commit, so it does not change what it shows.
type watch struct {
	interval time.Duration
	count    int // the number of intervals, or zero for no limit
	asJSON   bool
}

const (
	watchRow = "%-8s %11s %11s %6s %5s %7s %11s %11s %10s  %s\n"
	// rowsPerHeader is the number of rows after which the header is printed again.
	rowsPerHeader = 20
)

func watchStats(w watch, args []string) error {
	if len(args) == 0 {
		daemons, err := ownDaemons()
		if err == nil && len(daemons) == 0 {
			err = errors.New("you have no gpufs mounts to watch; run gpufs mount first")
		}
		return errors.Join(err, w.run(daemons))
	}
	t, err := target.Find(args[0])
	if err != nil {
		return err
	}
	if t.Daemon == nil {
		return fmt.Errorf("%s is not mounted, so there is nothing to watch; gpufs stats lists the mounts", t.Store)
	}
	return w.run([]*control.Daemon{t.Daemon})
}

// run returns after the last interval, or once no mount is left.
func (w watch) run(daemons []*control.Daemon) error {
	previous := map[*control.Daemon]stats{}
	for _, d := range daemons {
		previous[d] = statsOf(target.Stats{Status: d.Status})
	}
	ticks, lastTick, rows := time.Tick(w.interval), time.Now(), 0
	for n := 0; len(daemons) > 0 && (w.count == 0 || n < w.count); n++ {
		<-ticks
		elapsed := time.Since(lastTick)
		lastTick = lastTick.Add(elapsed)
		for _, d := range slices.Clone(daemons) {
			status, err := describeAcrossRestarts(d)
			if err != nil || status.State != api.Serving {
				human.Tell(os.Stderr, whyNotWatched(string(d.Status.Mountpoint), err))
				daemons = slices.DeleteFunc(daemons, func(other *control.Daemon) bool { return other == d })
				continue
			}
			now := statsOf(target.Stats{Status: status})
			if w.asJSON {
				err = printJSONLine(now)
			} else {
				if rows%rowsPerHeader == 0 {
					fmt.Printf(watchRow, "TIME", "WRITE/s", "READ/s", "RATIO", "GPU", "BUFFER", "MOVED/s", "FREED/s", "ON DISK", "MOUNT")
				}
				rows++
				err = printChange(previous[d], now, elapsed)
			}
			if err != nil {
				return err
			}
			previous[d] = now
		}
	}
	return nil
}

// describeAcrossRestarts waits for the next daemon if the mount is between two.
func describeAcrossRestarts(d *control.Daemon) (api.Status, error) {
	const maxGap = 10 * time.Second
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		status, err := d.Describe()
		if err == nil && status.State == api.Serving || control.IsNotResponding(err) || time.Since(start) > maxGap {
			return status, err
		}
		m, found, _ := mounttable.At(string(d.Status.Mountpoint)) // Without a mount table, no mount is found.
		if !found || m.Device != d.Status.Device || m.IsStale() {
			return status, err
		}
	}
}

// whyNotWatched explains why a daemon no longer gives figures. err is the error of the last request to it, if any.
func whyNotWatched(mountpoint string, err error) string {
	m, found, _ := mounttable.At(mountpoint) // Without a mount table, no mount is found.
	switch {
	case err != nil && !errors.Is(err, control.ErrNoDaemon):
		return fmt.Sprintf("%s is not watched any more: %v", mountpoint, err)
	case err != nil && found && m.IsStale():
		return (&control.DeadError{Mountpoint: mountpoint}).Error()
	}
	return mountpoint + " has been unmounted"
}

func printChange(before, now stats, elapsed time.Duration) error {
	if now.PID != before.PID {
		// A new daemon counts from zero.
		before = stats{}
	}
	rate := func(from, to int64) string { return human.Bytes(int64(float64(to-from) / elapsed.Seconds())) }
	blocks := func(b blockStats) int64 { return b.BlocksCompressed + b.BlocksDecompressed }
	onGPU, onCPU := blocks(now.GPU.blockStats)-blocks(before.GPU.blockStats), blocks(now.CPU)-blocks(before.CPU)
	share, mount := "-", now.Mountpoint
	if onGPU+onCPU > 0 {
		share = fmt.Sprintf("%d%%", 100*onGPU/(onGPU+onCPU))
	}
	if now.Failure != "" {
		mount += " (READ-ONLY)"
	}
	if now.Health.outage() != "" {
		mount += " (OUTAGE)"
	}
	if now.Health.isFull() {
		mount += " (FULL)"
	}
	if now.Loss != "" {
		mount += " (DATA LOST)"
	}
	_, err := fmt.Printf(watchRow, time.Now().Format(time.TimeOnly),
		rate(before.WrittenBytes, now.WrittenBytes), rate(before.ReadBytes, now.ReadBytes), fmt.Sprintf("%.2f", now.Ratio), share,
		fmt.Sprintf("%d%%", 100*now.Buffer.UsedBytes/max(now.Buffer.SizeBytes, 1)),
		rate(before.Cleaner.MovedBytes, now.Cleaner.MovedBytes), rate(before.Cleaner.RemovedBytes, now.Cleaner.RemovedBytes),
		human.Bytes(now.DiskBytes), human.Escape(mount))
	return err
}
