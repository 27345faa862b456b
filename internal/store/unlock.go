package store

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/store/bucket"
)

// IsEncrypted reports whether the store needs a key.
func (o *Opened) IsEncrypted() bool {
	return features.Set(o.Superblock.Features).Has(features.Encryption)
}

func (o *Opened) identity() crypt.Store {
	return crypt.Store{ID: o.Superblock.ID, BlockSize: uint32(o.Superblock.BlockSize)}
}

// Unlock sets Keys. It changes nothing in the store.
func (o *Opened) Unlock(secret []byte) (err error) {
	o.Keys, err = crypt.Unlock(o.identity(), o.keyStorage(), secret)
	return o.explainLocked(err)
}

// Resume is Unlock with what the last daemon of a mount has kept; see crypt.Keyring.KeepPass.
func (o *Opened) Resume(pass []byte) (err error) {
	o.Keys, err = crypt.Resume(o.identity(), o.keyStorage(), pass)
	return o.explainLocked(err)
}

func (o *Opened) explainLocked(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, crypt.ErrMissing), errors.Is(err, crypt.ErrDamaged), errors.Is(err, crypt.ErrOtherStore):
		return fmt.Errorf("cannot unlock store %s: %w; put back a saved copy of its file %s, or use a backup of the store", o.Location, err, KeyFile)
	}
	return fmt.Errorf("cannot unlock store %s: %w", o.Location, err)
}

// OwnKeys is for a writer that has unlocked the store. It picks up the last writer's changes to the key file, and mends that file.
func (o *Opened) OwnKeys() error {
	if o.Keys == nil {
		return nil
	}
	if err := o.Keys.BecomeWriter(); err != nil {
		return o.explainLocked(err)
	}
	o.KeyFileMended, _ = o.Keys.Mend() // One copy is enough to go on, and fsck reports the other.
	if o.folder == nil {
		return nil
	}
	// The last writer may have died before it flushed a new master key. A power cut must not take that key from the data that
	// this writer seals under it.
	if err := (folderKeys{o.folder}).flush(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("cannot flush the key file of store %s: %w; check its disk, or mount it read-only", o.Location, err)
	}
	return nil
}

// CreateKeys completes the creation of an encrypted store, and sets Keys. It refuses a store that holds anything, with crypt.ErrMissing.
func (o *Opened) CreateKeys(secret []byte) (err error) {
	for _, kind := range blockstore.Kinds {
		files, err := o.Disk.List(kind, 0)
		if err != nil {
			return err
		}
		if len(files) > 0 {
			return o.explainLocked(crypt.ErrMissing)
		}
	}
	o.Keys, err = crypt.Create(o.identity(), o.keyStorage(), secret)
	return err
}

// CreateWithKey is like Create. The store is encrypted unless the secret is nil.
func CreateWithKey(location Location, blockSize int, enabled features.Set, options bucket.Options, secret []byte) (*Opened, error) {
	if secret == nil {
		return Create(location, blockSize, enabled.Without(features.Of(features.Encryption)), options)
	}
	opened, err := Create(location, blockSize, enabled.Union(features.Of(features.Encryption)), options)
	if err != nil {
		return nil, err
	}
	if err := opened.CreateKeys(secret); err != nil {
		opened.UndoCreate()
		return nil, errors.Join(err, opened.Close())
	}
	return opened, nil
}

// A glimpse is an Opened that has read only the superblock, and holds no lock and no lease. It can be unlocked, and nothing more.
func glimpseOf(location Location, b *bucket.Bucket) *Opened {
	return &Opened{Location: location, Superblock: b.Superblock, bucket: b}
}

// Glimpse calls use with a store that can only be unlocked. It changes nothing in the store, which may be in use.
func Glimpse(location Location, options bucket.Options, use func(*Opened) error) error {
	if location.IsBucket() {
		parsed, err := bucket.Parse(string(location))
		if err != nil {
			return err
		}
		return bucket.Glimpse(parsed, options, func(b *bucket.Bucket) error { return use(glimpseOf(location, b)) })
	}
	if location.IsVacantFolder() {
		return fmt.Errorf("%s is %w; check the path", location, ErrVacant)
	}
	folder, err := blockstore.PeekFolder(string(location))
	if err != nil {
		return err
	}
	return errors.Join(use(fromFolder(location, folder, false)), folder.Close())
}

// BeforeLease returns options with which a writer of a bucket first calls admit, as Glimpse would. If that fails, Open has neither
// waited for the lease nor written anything. Keys that admit unlocks stay usable with the open store.
func BeforeLease(location Location, options bucket.Options, admit func(*Opened) error) bucket.Options {
	options.Admit = func(b *bucket.Bucket) error { return admit(glimpseOf(location, b)) }
	return options
}
