package target

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/volume"
)

// Check verifies the log, the index and every block. It changes nothing.
func (t Target) Check(ctx context.Context, progress control.Progress) (report api.CheckReport, err error) {
	if t.Daemon != nil {
		report, _, err = Do(ctx, t.Daemon, api.Check, api.None{}, progress)
		return report, err
	}
	err = t.WithStore(false, func(o Offline) error {
		found, err := o.check(progress)
		report = toapi.CheckReport(found)
		return err
	})
	return report, err
}

func (o Offline) check(progress control.Progress) (volume.Report, error) {
	return storeopen.Check(o.Opened, func() (volume.Report, error) {
		return volume.Inspect(storeopen.ForVolume(o.Opened), o.Options, volume.Progress(progress))
	})
}

// Repair checks a store that is not mounted, and repairs its metadata. The report lists the problems that remain.
func (t Target) Repair(progress control.Progress) (report api.CheckReport, repaired volume.Repaired, err error) {
	if t.Daemon != nil {
		return report, repaired, fmt.Errorf("a mounted store cannot be repaired; unmount %s, and run this on %s", t.Mountpoint(), t.Store)
	}
	options := storeopen.CommandOptions(os.Stderr)
	// A repair reuses the numbers of the commits that it discards, so their objects must be deleted at once.
	options.NoGrace = true
	err = t.withStore(true, options, func(o Offline) (err error) {
		var remaining volume.Report
		remaining, repaired, err = o.repair(progress)
		report = toapi.CheckReport(remaining)
		return err
	})
	if blockstore.IsFull(err) {
		err = errors.New("the repair needs free space on the store's disk; " +
			"free some, if need be by mounting the store and deleting files, and run this again")
	}
	return report, repaired, err
}

func (o Offline) repair(progress control.Progress) (report volume.Report, repaired volume.Repaired, err error) {
	var done []string
	if !o.SuperblockIsWhole() {
		if err := o.MendSuperblock(); err != nil {
			return report, repaired, err
		}
		done = []string{SuperblockRepaired}
	}
	if o.KeyFileMended {
		done = append(done, "rewrote the damaged copy of the key file")
	}
	if report, err = o.check(progress); err != nil {
		return report, repaired, err
	}
	repaired, err = volume.Repair(storeopen.ForVolume(o.Opened), o.Options, report, o.SetAside)
	if err == nil && len(repaired.Done) > 0 {
		report, err = o.check(progress)
	}
	repaired.Done = append(done, repaired.Done...)
	return report, repaired, err
}
