package storeopen

import (
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/bucket"
)

// NotEncryptedError is the error for a plain store of which the user expects encryption.
type NotEncryptedError struct{ Store store.Location }

func (e *NotEncryptedError) Error() string {
	return fmt.Sprintf("store %s is not encrypted; if it never was, give no key, or make an encrypted copy with "+
		"gpufs copy STORE NEW_STORE --to-key-file FILE", e.Store)
}

// Unlock sets the keys of an encrypted store. It reads the source only for such a store, and changes nothing.
func Unlock(opened *store.Opened, key keysource.Source) error {
	if !opened.IsEncrypted() {
		if key.ExpectsEncryption() {
			return &NotEncryptedError{opened.Location}
		}
		return nil
	}
	secret, err := key.Read(string(opened.Location))
	if errors.Is(err, keysource.ErrNoKey) {
		return fmt.Errorf("store %s is encrypted, and %w", opened.Location, err)
	} else if err != nil {
		return err
	}
	if err = opened.Unlock(secret); errors.Is(err, crypt.ErrWrongKey) {
		return fmt.Errorf("%w; name one of the store's keys with %s", err, key.HowToName())
	}
	return err
}

// CheckKey returns the error of Unlock for a store that may be in use.
func CheckKey(location store.Location, options bucket.Options, key keysource.Source) error {
	return store.Glimpse(location, options, func(o *store.Opened) error { return Unlock(o, key) })
}

// OpenUnlocked is Open followed by Unlock. A wrong key is refused before a bucket's lease is touched. If key.Required is set, a
// writer completes a store whose creation was cut short before it had a key file.
func OpenUnlocked(location store.Location, writable bool, options bucket.Options, key keysource.Source) (*store.Opened, error) {
	key = key.Remembering()
	mayComplete := func(err error) bool { return writable && key.Required && errors.Is(err, crypt.ErrMissing) }
	var early *crypt.Keyring
	opened, err := Open(location, writable, store.BeforeLease(location, options, func(o *store.Opened) error {
		if err := Unlock(o, key); !mayComplete(err) {
			early = o.Keys
			return err
		}
		return nil
	}))
	if err != nil {
		return nil, err
	}
	opened.Keys = early
	if early == nil {
		err = Unlock(opened, key)
	}
	if mayComplete(err) {
		secret, _ := key.Read(string(location)) // It is remembered.
		err = opened.CreateKeys(secret)
	}
	if err == nil && writable {
		err = opened.OwnKeys()
	}
	if err != nil {
		return nil, errors.Join(err, opened.Close())
	}
	return opened, nil
}
