package daemon

import (
	"cmp"
	"errors"
	"math"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/volume"
)

// storedCap is the daemon's copy of the cap that is stored with the store.
type storedCap struct {
	// changing keeps the store and the volume in step. The status reads bytes without it.
	changing sync.Mutex
	bytes    atomic.Int64
	// isKnown is set once a daemon of this mount has read the cap. Only cappedStore uses it.
	isKnown bool
}

func (d *daemon) maxSize() api.MaxSize {
	return api.MaxSize{Stored: d.storedCap.bytes.Load(), Option: int64(d.config.Options.MaxSize)}
}

// MaxSizeWarning returns an empty string unless the option max_size= is above the stored cap.
func MaxSizeWarning(caps api.MaxSize) string {
	if caps.Option <= caps.InEffect() {
		return ""
	}
	return "the option max_size= has no effect, because the store has a lower cap; raise that with gpufs set MOUNTPOINT max_size=SIZE"
}

// cappedStore describes the store to package volume, with the cap that is in effect.
func (d *daemon) cappedStore() (volume.Store, error) {
	if !d.config.Options.ReadOnly() {
		switch stored, err := d.store.StoredMaxSize(); {
		case err == nil:
			d.storedCap.bytes.Store(stored)
			d.storedCap.isKnown = true
		case d.storedCap.isKnown:
			// Failing would end a live mount.
			d.log.Warn("the last known max_size stays in effect", "error", err)
		default:
			return volume.Store{}, err
		}
	}
	caps := d.maxSize()
	if warning := MaxSizeWarning(caps); warning != "" {
		d.log.Warn(warning)
	}
	return storeopen.ForVolumeWithCap(d.store, caps.InEffect())
}

func (d *daemon) setMaxSize(c volumeCall, args api.MaxSizeArgs) (api.None, error) {
	if args.Bytes == nil || *args.Bytes != 0 && *args.Bytes < store.MinMaxSize {
		return api.None{}, api.Errorf(api.CodeBadRequest, `the arguments must have "bytes", which is 0 or at least %d`, store.MinMaxSize)
	}
	d.storedCap.changing.Lock()
	defer d.storedCap.changing.Unlock()
	if err := d.store.StoreMaxSize(*args.Bytes); err != nil {
		return api.None{}, err
	}
	d.storedCap.bytes.Store(*args.Bytes)
	d.log.Info("the stored max_size has changed", "bytes", *args.Bytes)
	return api.None{}, errors.Join(private.VolumeOf(c.volume).SetLimit(cmp.Or(d.maxSize().InEffect(), math.MaxInt64)), d.bequeath())
}
