// Package keyslots carries out the commands on a store's slots, for the daemon and for a command that has opened the store itself.
// The store must have been unlocked. The package holds no state.
package keyslots

import (
	"fmt"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/store"
)

// RequireEncrypted returns an error for a plain store.
func RequireEncrypted(opened *store.Opened) error {
	if opened.IsEncrypted() {
		return nil
	}
	return fmt.Errorf("store %s is not encrypted, so it has no keys; make an encrypted copy with gpufs copy STORE NEW_STORE --to-key-file FILE",
		opened.Location)
}

func describe(keys *crypt.Keyring, s crypt.Slot) api.KeySlot {
	return api.KeySlot{Number: s.Number, Name: s.Name, Added: s.Added, InUse: s.Number == keys.UnlockedBy()}
}

// List describes the slots.
func List(opened *store.Opened) (list api.KeyList, err error) {
	if err := RequireEncrypted(opened); err != nil {
		return list, err
	}
	keys := opened.Keys
	// A follower's writer may have changed the slots.
	if err := keys.Refresh(); err != nil {
		return list, err
	}
	list = api.KeyList{Generation: uint32(keys.Current()), NeedsRotation: keys.SlotWasRemoved() || len(keys.Generations()) > 1}
	for _, s := range keys.Slots() {
		list.Slots = append(list.Slots, describe(keys, s))
	}
	return list, nil
}

// Add adds a slot.
func Add(opened *store.Opened, args api.AddKeyArgs) (api.KeyChange, error) {
	candidate, err := crypt.DecodeCandidate(args.Slot)
	if err != nil {
		return api.KeyChange{}, api.Errorf(api.CodeBadRequest, "%v", err)
	}
	return change(opened, func() (crypt.Slot, error) { return opened.Keys.AddSlot(candidate, args.Name) })
}

// Remove removes a slot, unless it is the last.
func Remove(opened *store.Opened, args api.RemoveKeyArgs) (api.KeyChange, error) {
	return change(opened, func() (crypt.Slot, error) { return opened.Keys.RemoveSlot(args.Slot) })
}

func change(opened *store.Opened, apply func() (crypt.Slot, error)) (api.KeyChange, error) {
	if err := RequireEncrypted(opened); err != nil {
		return api.KeyChange{}, err
	}
	slot, err := apply()
	if err != nil {
		return api.KeyChange{}, err
	}
	return api.KeyChange{Slot: describe(opened.Keys, slot), Slots: len(opened.Keys.Slots())}, nil
}
