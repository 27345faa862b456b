package daemon

import (
	"errors"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/keyslots"
	"github.com/gpufs/gpufs/internal/private"
)

// errKeysFromOutside refuses root in a container, who could otherwise give itself a key that outlasts its access to the mount.
var errKeysFromOutside = errors.New("keys can be changed only from the daemon's own mount namespace; run this where the store was mounted")

func (d *daemon) listKeys(c volumeCall, _ api.None) (api.KeyList, error) {
	list, err := keyslots.List(d.store)
	if err == nil && c.volume.Follows() {
		// A follower keeps the older keys in its memory after a rotation has ended.
		list.NeedsRotation = d.store.Keys.SlotWasRemoved() || private.VolumeOf(c.volume).KeyStatus().Rotating
	}
	return list, err
}

func (d *daemon) addKey(c volumeCall, args api.AddKeyArgs) (api.KeyChange, error) {
	if !c.SharesView {
		return api.KeyChange{}, errKeysFromOutside
	}
	change, err := keyslots.Add(d.store, args)
	if err == nil {
		d.log.Info("a key has been added", "slot", change.Slot.Number, "uid", c.Caller.UID)
	}
	return change, err
}

func (d *daemon) removeKey(c volumeCall, args api.RemoveKeyArgs) (api.KeyChange, error) {
	if !c.SharesView {
		return api.KeyChange{}, errKeysFromOutside
	}
	change, err := keyslots.Remove(d.store, args)
	if err == nil {
		d.log.Info("a key has been removed", "slot", change.Slot.Number, "uid", c.Caller.UID)
	}
	return change, err
}
