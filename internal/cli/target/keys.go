package target

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/daemon/keyslots"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/store"
)

// StoreKey returns the source of the key with which this process opens the store. A daemon never gives its keys out. But unless the
// user has named a key, the key_file= or key_command= of their own mount serves.
func (t Target) StoreKey() keysource.Source {
	key := t.Key
	key.Prompt = true
	if key.IsNamed() || t.Daemon == nil {
		return key
	}
	// The daemon has accepted its options, but this binary may not know them all.
	options, _ := mountopt.Parse(slices.DeleteFunc(mountopt.Split(api.Strings(t.Daemon.Status.Options)), mountopt.IsUnknown))
	key.Required = key.Required || options.Key.ExpectsEncryption()
	// Another user's daemon, or one in a container, must not choose what this process reads or runs.
	if !options.Key.IsNamed() || !t.Daemon.IsOwn() {
		return key
	}
	if file := options.Key.File; file != "" && !canBeReadAgain(file) {
		key.Hint = fmt.Sprintf("%s (the mount's key_file=%s is missing, or cannot be read again)", key.HowToName(), file)
		return key
	}
	key.File, key.Command = options.Key.File, options.Key.Command
	return key
}

// canBeReadAgain is false for a file that has been removed, for a pipe, and for a path that names a descriptor.
func canBeReadAgain(path string) bool {
	info, err := os.Stat(path)
	isDescriptor := path == "/dev/stdin" || strings.HasPrefix(path, "/dev/fd/") || strings.HasPrefix(path, "/proc/")
	return err == nil && info.Mode().IsRegular() && !isDescriptor
}

// CheckKey returns an error if the user has named a key that does not unlock a mounted store. Any other store is checked as it opens.
func (t Target) CheckKey() error {
	if t.Daemon == nil || !t.Key.IsNamed() {
		return nil
	}
	return storeopen.CheckKey(t.Store, storeopen.CommandOptions(os.Stderr), t.Key)
}

// glimpse calls use with an encrypted store that is still locked, and that may be in use.
func (t Target) glimpse(use func(*store.Opened) error) error {
	return t.explainNoStore(store.Glimpse(t.Store, storeopen.CommandOptions(os.Stderr), func(o *store.Opened) error {
		if err := keyslots.RequireEncrypted(o); err != nil {
			return err
		}
		return use(o)
	}))
}

// ListKeys describes the store's slots.
func (t Target) ListKeys(ctx context.Context) (list api.KeyList, err error) {
	if t.Daemon != nil && !t.Key.IsNamed() {
		list, _, err = Do(ctx, t.Daemon, api.ListKeys, api.None{}, nil)
		return list, err
	}
	err = t.glimpse(func(o *store.Opened) error {
		if err := storeopen.Unlock(o, t.StoreKey()); err != nil {
			return err
		}
		list, err = keyslots.List(o)
		return err
	})
	return list, err
}

// AddKey adds a slot for a new key. On a mount, it needs none of the present keys.
func (t Target) AddKey(ctx context.Context, newKey keysource.Source, name string) (change api.KeyChange, err error) {
	t.Key = t.Key.Remembering()
	args := api.AddKeyArgs{Name: name}
	err = t.glimpse(func(o *store.Opened) error {
		if t.Daemon == nil || t.Key.IsNamed() {
			if err := storeopen.Unlock(o, t.StoreKey()); err != nil {
				return err
			}
		}
		args.Slot, err = t.newSlot(ctx, o, newKey)
		return err
	})
	if err != nil {
		return change, err
	}
	return changeKeys(ctx, t, api.AddKey, args, keyslots.Add)
}

// newSlot refuses a key that the store has, since removing one of two equal slots would not lock that key out.
func (t Target) newSlot(ctx context.Context, o *store.Opened, newKey keysource.Source) ([]byte, error) {
	secret, err := newKey.ReadAdded(string(o.Location))
	if err != nil {
		return nil, fmt.Errorf("cannot get the new key: %w", err)
	}
	defer clear(secret)
	switch err := o.Unlock(secret); {
	case err == nil:
		if err := t.refuseSecondSlot(ctx, o.Keys.UnlockedBy()); err != nil {
			return nil, err
		}
	case errors.Is(err, crypt.ErrWrongKey), errors.Is(err, crypt.ErrMissing), errors.Is(err, crypt.ErrDamaged):
		// A daemon can write a lost key file again.
	default:
		return nil, err
	}
	candidate, err := crypt.NewCandidate(secret)
	return candidate.Encode(), err
}

// refuseSecondSlot returns nil only if the mount does not know a slot of the key file. A write that seemed to fail has then left it
// there, and the daemon's next write will drop it.
func (t Target) refuseSecondSlot(ctx context.Context, number uint32) error {
	if t.Daemon != nil {
		list, _, err := Do(ctx, t.Daemon, api.ListKeys, api.None{}, nil)
		if err != nil || !slices.ContainsFunc(list.Slots, func(s api.KeySlot) bool { return s.Number == number }) {
			return err
		}
	}
	return fmt.Errorf("the store has that key already, in slot %d", number)
}

// RemoveKey removes the slot with a number or a name. If that is empty, it removes the slot of the key that the user gives.
func (t Target) RemoveKey(ctx context.Context, slot string) (change api.KeyChange, err error) {
	t.Key = t.Key.Remembering()
	t.Key.Prompt = true
	err = t.glimpse(func(o *store.Opened) error {
		if slot != "" && t.Daemon != nil && !t.Key.IsNamed() {
			return nil
		}
		if slot == "" && !t.Key.IsNamed() && !t.Key.WouldPrompt() {
			// Neither the mount's key nor a credential is removed by default.
			return errors.New("say which key to remove, with --key-file FILE or --slot NUMBER")
		}
		if err := storeopen.Unlock(o, t.Key); err != nil || slot != "" {
			return err
		}
		slot = strconv.FormatUint(uint64(o.Keys.UnlockedBy()), 10)
		return nil
	})
	if err != nil {
		return change, err
	}
	return changeKeys(ctx, t, api.RemoveKey, api.RemoveKeyArgs{Slot: slot}, keyslots.Remove)
}

// changeKeys has the daemon make a change, or else makes it here.
func changeKeys[Args any](ctx context.Context, t Target, command api.Command[Args, api.KeyChange], args Args,
	apply func(*store.Opened, Args) (api.KeyChange, error),
) (change api.KeyChange, err error) {
	if t.Daemon == nil {
		err = t.WithStore(true, func(o Offline) error {
			change, err = apply(o.Opened, args)
			return err
		})
		return change, err
	}
	if err := t.CheckWritable(); err != nil {
		return change, err
	}
	change, _, err = Do(ctx, t.Daemon, command, args, nil)
	return change, err
}
