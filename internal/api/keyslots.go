package api

import "time"

// The commands on the slots of an encrypted store. No secret and no master key is ever sent.
var (
	ListKeys  = Command[None, KeyList]{Name: "list-keys", Repeatable: true}
	AddKey    = Command[AddKeyArgs, KeyChange]{Name: "add-key", ChangesVolume: true}
	RemoveKey = Command[RemoveKeyArgs, KeyChange]{Name: "remove-key", ChangesVolume: true}
)

// AddKeyArgs are the arguments of AddKey.
type AddKeyArgs struct {
	// Slot is a key pair that the client has locked with the new secret.
	Slot []byte `json:"slot,omitempty"`
	Name string `json:"name,omitempty"`
}

// RemoveKeyArgs are the arguments of RemoveKey.
type RemoveKeyArgs struct {
	// Slot is a slot's number or name.
	Slot string `json:"slot,omitempty"`
}

// KeySlot describes one of the keys that unlock a store.
type KeySlot struct {
	Number uint32    `json:"number"`
	Name   string    `json:"name"`
	Added  time.Time `json:"added"`
	// InUse is set if the store was unlocked with this key.
	InUse bool `json:"in_use"`
}

// KeyList is the result of ListKeys.
type KeyList struct {
	Slots []KeySlot `json:"slots"`
	// Generation is that of the current master key.
	Generation uint32 `json:"generation"`
	// NeedsRotation is set if a key that could open the current master key has been removed, or if a rotation is unfinished.
	NeedsRotation bool `json:"needs_rotation"`
}

// KeyChange has the slot that was added or removed, and the number of slots afterwards.
type KeyChange struct {
	Slot  KeySlot `json:"slot"`
	Slots int     `json:"slots"`
}
