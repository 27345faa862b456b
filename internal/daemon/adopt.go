package daemon

import (
	"errors"
	"os"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
)

// This file is the start of a daemon that takes over a live mount. It must not touch the mountpoint, since nothing answers
// there until it has finished.

// replaceableFor is how long after a crash gpufs mount may take the mount over.
const replaceableFor = 10 * time.Minute

// takeOver is start for such a daemon. A signal stays in the channel, and causes an unmount afterwards.
func (d *daemon) takeOver(signals <-chan os.Signal) error {
	go growDescriptorTable()
	if err := d.prepare(); err != nil {
		if d.store != nil {
			_ = d.store.Close() // This only releases a lease that was never used.
		}
		return err
	}
	if err := d.reopenStore(signals); err != nil {
		return err
	}
	d.openLog()
	if err := d.adoptMount(); err != nil {
		d.log.Error("cannot take the mount over", "error", err)
		_ = d.store.HandOver() // The supervisor starts another daemon, which needs the lease.
		return err
	}
	d.checkBackupInBackground()
	switch {
	case d.link.Cause == api.RestartCrash:
		d.becomeReplaceable()
		d.log.Error("the last daemon has died, and this one takes over", "last", d.link.Reason)
	case !d.link.Standby:
		d.log.Error("a restart has failed, and the old binary takes over again", "error", d.link.Reason)
	}
	return nil
}

func (d *daemon) becomeReplaceable() { d.replaceableUntil.Store(new(time.Now().Add(replaceableFor))) }

// promotesFollower reports whether this daemon is a writer that takes over from a follower.
func (d *daemon) promotesFollower() bool {
	return !d.config.Options.ReadOnly() && !d.inherited.WasWriter && d.config.Store.AllowsReadersBesideWriter()
}

// prepare does all that needs neither the store nor the mount. For a restart, the old daemon is still serving meanwhile, and
// prepare returns once it has stopped.
func (d *daemon) prepare() error {
	if !d.link.Standby {
		return d.acquireResources()
	}
	writable := !d.config.Options.ReadOnly()
	blockSize, err := store.CheckOpenable(d.config.Store, d.link.Files[lockFile], writable, d.bucketOptions())
	if err == nil {
		err = d.checkBlockSize(blockSize)
	}
	if err == nil {
		err = d.checkPass()
	}
	if err == nil {
		err = d.acquireResources()
	}
	if err == nil && d.promotesFollower() {
		// Taking the lease can fail or take long, and a follower does not stand in its way.
		d.store, err = store.Open(d.config.Store, true, d.bucketOptions())
	}
	if err != nil {
		return err
	}
	return d.link.Prepared()
}

// reopenStore waits out an outage for as long as a running daemon would, unless a signal comes. A restart does not wait
// itself, since the daemon that follows its failure does.
func (d *daemon) reopenStore(signals <-chan os.Signal) (err error) {
	for deadline := time.Now().Add(d.config.Options.Bucket.Timeout); d.store == nil; time.Sleep(time.Second) {
		d.store, err = store.Reopen(d.config.Store, d.take(lockFile), !d.config.Options.ReadOnly(), d.bucketOptions())
		if !store.IsOutage(err) || d.link.Standby || len(signals) > 0 || time.Now().After(deadline) {
			break
		}
	}
	return err
}

func (d *daemon) adoptMount() (err error) {
	d.mount = mounttable.Mount{Point: d.config.Mountpoint, Source: string(d.config.Store), Device: d.inherited.Device, Flags: d.inherited.Flags}
	if err := d.unlockAgain(); err != nil {
		return err
	}
	if err := d.bindPostponedMetrics(); err != nil {
		return err
	}
	if err := d.openVolume(nil); err != nil {
		return err
	}
	d.server, err = private.Adopt(d.volume, d.takeDevices(), d.serverOptions(d.currentFlags()))
	if err != nil {
		return errors.Join(err, d.volume.Close())
	}
	d.server.SetSelfService(d.config.Options.SelfService)
	private.VolumeOf(d.volume).PauseAutoWhile(d.isMountedReadOnly)
	d.startScrubs()
	return nil
}
