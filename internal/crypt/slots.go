package crypt

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// Slot describes one of the secrets that unlock a store.
type Slot struct {
	// Number is never given out twice. Name may be empty.
	Number uint32
	Name   string
	Added  time.Time
}

func (s *slot) describe() Slot {
	return Slot{Number: s.Number, Name: string(bytes.TrimRight(s.Name[:], "\x00")), Added: time.Unix(s.Added, 0)}
}

// Slots lists the slots in the order of their numbers.
func (k *Keyring) Slots() (list []Slot) {
	for _, s := range k.state.Load().slots {
		list = append(list, s.describe())
	}
	return list
}

// UnlockedBy returns the number of the slot whose secret was given. That slot may have been removed since.
func (k *Keyring) UnlockedBy() uint32 { return k.unlockedBy }

// SlotWasRemoved reports whether a slot has been removed since the current master key was made. Its holder may know that key.
func (k *Keyring) SlotWasRemoved() bool { return k.state.Load().hasRemoved }

// CheckSlotName refuses a name that could not be listed, or be told from a slot's number.
func CheckSlotName(name string) error {
	switch {
	case len(name) > maxNameBytes:
		return fmt.Errorf("the name of a slot has at most %d bytes; choose a shorter one", maxNameBytes)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
		return fmt.Errorf("the name %q has unprintable characters; choose another", name)
	case name != "" && strings.Trim(name, "0123456789") == "":
		return fmt.Errorf("the name %s looks like the number of a slot; put a letter in it", name)
	}
	return nil
}

// AddSlot lets one more secret unlock the store.
func (k *Keyring) AddSlot(c Candidate, name string) (added Slot, err error) {
	if err := CheckSlotName(name); err != nil {
		return added, err
	}
	err = k.change(func(s *state) error {
		if len(s.slots) == MaxSlots {
			return fmt.Errorf("a store has at most %d keys; remove one first", MaxSlots)
		}
		if s.find(name) >= 0 {
			return fmt.Errorf("a slot is named %q already; choose another name", name)
		}
		s.lastSlot++
		next := slot{c.Lock, sealedSlot{Number: s.lastSlot, Added: time.Now().Unix(), Public: c.Public}}
		copy(next.Name[:], name)
		s.slots, added = append(s.slots, next), next.describe()
		return nil
	})
	return added, err
}

// find returns the position of the slot with a name or a number, or -1.
func (s *state) find(which string) int {
	return slices.IndexFunc(s.slots, func(one slot) bool {
		return which != "" && (one.describe().Name == which || strconv.FormatUint(uint64(one.Number), 10) == which)
	})
}

// RemoveSlot removes the slot with a name or a number, unless it is the last.
func (k *Keyring) RemoveSlot(which string) (removed Slot, err error) {
	err = k.change(func(s *state) error {
		i := s.find(which)
		if i < 0 {
			return fmt.Errorf("there is no slot %q; gpufs key list shows them", which)
		}
		if len(s.slots) == 1 {
			return errors.New("the last key cannot be removed, since nothing could open the store; add another first")
		}
		removed = s.slots[i].describe()
		s.slots, s.hasRemoved = slices.Delete(s.slots, i, i+1), true
		return nil
	})
	return removed, err
}
