package target

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// These timeouts keep stats and doctor responsive while a store is stalled. The client enforces them, by disconnecting, so
// they also hold for an older daemon.
const (
	// statsTimeout is the max wait for a commit, and again for a scan of the index.
	statsTimeout = 10 * time.Second
	// scanTimeoutWhenStalled replaces statsTimeout for the scan if the commit has timed out.
	scanTimeoutWhenStalled = time.Second
)

// Stats is what gpufs stats shows. For a store that is not mounted, the status has only Store, Usage, MaxSize, Key, Schedule and Scrub.
type Stats struct {
	api.Status
	// Contents is nil if the index could not be scanned in time.
	Contents *api.Contents
	// CommitTimedOut is set if the sizes are those of the last commit, and may leave out recent changes.
	CommitTimedOut bool
}

// Stats commits first, so that the sizes include what was just written.
func (t Target) Stats(ctx context.Context) (stats Stats, err error) {
	if t.Daemon != nil {
		return mountStats(ctx, t.Daemon)
	}
	err = t.WithStore(false, func(o Offline) error {
		// If the cap or the index is damaged, the totals are still worth showing.
		stats.MaxSize.Stored, _ = o.StoredMaxSize()
		return o.WithVolume(func(v *volume.Volume) error {
			usage, err := v.Usage()
			stats.Store, stats.Usage = api.Text(t.Store), toapi.Usage(usage)
			stats.Key = toapi.MasterKey(private.VolumeOf(v).KeyStatus())
			stats.Schedule = offlineSchedule(v)
			stats.Scrub = toapi.ScrubStatus(private.VolumeOf(v).ScrubStatus())
			if stats.MaxSize.Stored > 0 {
				stats.Usage.FreeBytes = min(usage.FreeBytes, max(stats.MaxSize.Stored-usage.DiskBytes, 0))
			}
			if contents, err := private.VolumeOf(v).Contents(private.Contents{}); err == nil {
				stats.Contents = new(toapi.Contents(contents))
			}
			return err
		})
	})
	return stats, err
}

// StatsOfAll returns the Stats of each daemon that answers, and the errors of the others. It asks them in parallel, so that
// stalled stores cost only one timeout.
func StatsOfAll(ctx context.Context, daemons []*control.Daemon) (all []Stats, err error) {
	results, errs := make([]Stats, len(daemons)), make([]error, len(daemons))
	var asking sync.WaitGroup
	for i, daemon := range daemons {
		asking.Go(func() { results[i], errs[i] = mountStats(ctx, daemon) })
	}
	asking.Wait()
	for i, stats := range results {
		if errs[i] == nil {
			all = append(all, stats)
		}
	}
	return all, errors.Join(errs...)
}

func mountStats(ctx context.Context, daemon *control.Daemon) (stats Stats, err error) {
	stats.Status, stats.CommitTimedOut, err = TryCommit(ctx, daemon)
	if err != nil {
		return stats, err
	}
	timeout := statsTimeout
	if stats.CommitTimedOut {
		timeout = scanTimeoutWhenStalled
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// After a timeout the daemon finishes its scan for the next command. An older daemon cannot scan at all.
	if contents, _, err := control.Do(ctx, daemon, api.Measure, api.None{}, nil); err == nil {
		stats.Contents = &contents
	}
	return stats, nil
}

// TryCommit asks a daemon to commit, and returns its status. If the commit fails or times out, the status is that of the
// last commit; a failure shows in the status itself. It returns an error only if the daemon does not answer.
func TryCommit(ctx context.Context, daemon *control.Daemon) (status api.Status, timedOut bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, statsTimeout)
	defer cancel()
	go whenStalled(ctx, daemon, writes, cancel)
	_, status, err = control.Do(ctx, daemon, api.Sync, api.SyncArgs{}, nil)
	timedOut = err != nil && ctx.Err() != nil
	if timedOut {
		status, err = daemon.Describe()
	}
	switch {
	case control.IsNotResponding(err):
		return status, timedOut, err
	case status.State != api.Serving:
		// The daemon has been unmounted since it was found.
		return daemon.Status, timedOut, nil
	}
	return status, timedOut, nil
}
