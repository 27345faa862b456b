// Package storeopen holds the steps of opening a store that the daemon and the offline commands share: waiting for another
// process to release the store, describing the store to package volume, and showing the warnings of recovery to the user.
// It lies above package store because it talks to other daemons and knows package volume. It holds no shared state.
package storeopen

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/bucket"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/volume"
)

// CommandOptions returns the bucket options of an offline command. A command keeps no cache and no log, and adopts the grace
// period of the previous writer. It tells the user why it waits.
func CommandOptions(user io.Writer) bucket.Options {
	options := bucket.DefaultOptions()
	options.CacheDir = store.DefaultCacheDir()
	options.Waiting = func(why string) { human.Tell(user, why) }
	options.Log = slog.New(slog.DiscardHandler)
	options.KeepGrace = true
	return options
}

// Open is store.Open for a store that another process on this machine may have open. It waits for a daemon that has been
// unmounted and is still writing, however long that takes. It waits briefly for a process that is starting or exiting.
func Open(location store.Location, writable bool, options bucket.Options) (*store.Opened, error) {
	if !writable && location.AllowsReadersBesideWriter() {
		return store.Open(location, false, options)
	}
	const briefWait = 3 * time.Second
	// explainAt is when the user is told of a wait for a daemon that is not serving. It is zero afterwards.
	explainAt := time.Now().Add(briefWait)
	for deadline := time.Now().Add(briefWait); ; time.Sleep(20 * time.Millisecond) {
		// Trying a folder's lock costs nothing. Trying a bucket would wait for its lease, so the daemon is asked first.
		if !location.IsBucket() {
			if opened, err := store.Open(location, writable, options); !errors.Is(err, store.ErrInUse) {
				return opened, err
			}
		}
		holder, err := control.ForStore(location)
		expired := time.Now().After(deadline)
		switch {
		case err == nil && holder.Status.State != api.Serving:
			deadline = time.Now().Add(briefWait)
			if !explainAt.IsZero() && time.Now().After(explainAt) && options.Waiting != nil {
				options.Waiting(waitingFor(holder, location))
				explainAt = time.Time{}
			}
		case err == nil && (expired || holder.IsMountedHere()):
			return nil, inUseBy(holder, location)
		case err != nil && location.IsBucket():
			return store.Open(location, true, options)
		case control.IsNotResponding(err):
			return nil, fmt.Errorf("store %s is in use, and %w", location, err)
		case expired:
			return nil, fmt.Errorf("store %s is in use by another process; unmount it, or wait for its gpufs command to end", location)
		}
	}
}

func waitingFor(holder *control.Daemon, location store.Location) string {
	who := "its daemon"
	if holder.Status.PID != 0 {
		who += fmt.Sprintf(" (pid %d)", holder.Status.PID)
	}
	if holder.Status.State == api.Finishing {
		return fmt.Sprintf("still waiting for store %s, because %s has been unmounted and is storing the last changes", location, who)
	}
	return fmt.Sprintf("still waiting for store %s, because %s is restoring a snapshot", location, who)
}

func inUseBy(holder *control.Daemon, location store.Location) error {
	if holder.IsMountedHere() {
		return fmt.Errorf("store %s is in use by pid %d; unmount %s first", location, holder.Status.PID, holder.Status.Mountpoint)
	}
	return fmt.Errorf("store %s is in use by pid %d, since %s", location, holder.Status.PID, holder.WhyStillRunning())
}

// ForVolume describes an open store to package volume. The description includes the present size of the reserve, so the
// caller must get a new one each time it opens the volume.
func ForVolume(opened *store.Opened) volume.Store {
	described := volume.Store{Disk: opened.Disk, Superblock: opened.Superblock, TookOver: opened.TookOver}
	if folder, ok := opened.Folder(); ok {
		described = volume.StoreIn(folder)
	}
	if opened.PrivateIndexPath != "" {
		// The reserve, if the store has one, belongs to the process that has the store's own index.
		described.IndexPath, described.PrivateIndex, described.Reserved = opened.PrivateIndexPath, true, 0
	}
	private.SetKeys(&described, opened.Keys)
	return described
}

// ForVolumeWithCap is ForVolume with a cap on the store's size. A cap of zero means none, until the volume is given one.
func ForVolumeWithCap(opened *store.Opened, maxBytes int64) (volume.Store, error) {
	described := ForVolume(opened)
	otherBytes := func() int64 { return 0 }
	if folder, ok := opened.Folder(); ok {
		otherBytes = folder.OtherBytes
	}
	err := described.Limit(cmp.Or(maxBytes, math.MaxInt64), otherBytes)
	return described, err
}

// ForWriter is ForVolume with the cap that is stored with the store.
func ForWriter(opened *store.Opened) (volume.Store, error) {
	maxBytes, err := opened.StoredMaxSize()
	if err != nil {
		return volume.Store{}, err
	}
	return ForVolumeWithCap(opened, maxBytes)
}

// KeyFileLost is a problem that Check can find only in a mounted store.
const KeyFileLost = "the key file is missing, or both of its copies are damaged"

// Check runs a check of a volume, and adds what only the store can check. It first drops the local cache, so that the check
// reads the store itself.
func Check(opened *store.Opened, checkVolume func() (volume.Report, error)) (volume.Report, error) {
	opened.DropCache()
	report, err := checkVolume()
	if !opened.SuperblockIsWhole() {
		report.LogProblems = append(report.LogProblems, "one copy of the superblock is damaged")
	}
	if opened.Keys != nil && err == nil {
		var whole bool
		if whole, err = opened.Keys.IsWhole(); err == nil && !whole {
			problem := "a copy of the key file is damaged or out of date"
			var lost bool
			if lost, err = opened.Keys.IsLost(); lost {
				problem = KeyFileLost
			}
			report.LogProblems = append(report.LogProblems, problem)
		}
	}
	return report, err
}
