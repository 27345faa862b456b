package storeopen

import (
	"cmp"
	"errors"
	"io"
	"time"

	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/bucket"
)

// backupTimeout replaces the option timeout for a backup in a bucket. A program is waiting, and would get EIO without the backup.
const backupTimeout = 15 * time.Second

// BackupConfig names a store to heal from.
type BackupConfig struct {
	// Name is an absolute path or a URL. It is resolved each time that the backup is opened.
	Name string
	// Key is the backup's own, and then a plain backup is refused. If it names nothing, an encrypted backup is tried with Fallback.
	Key, Fallback keysource.Source
	// CacheDir may be empty.
	CacheDir string
}

// Backup describes a backup to a volume. It opens nothing yet.
func (c BackupConfig) Backup() *private.Backup {
	return &private.Backup{Name: c.Name, Identify: c.identify, Open: func() (*store.Store, func() error, error) {
		opened, err := c.open()
		if err != nil {
			return nil, nil, err
		}
		described := ForVolume(opened)
		return private.StoreOf(&described), opened.Close, nil
	}}
}

func (c BackupConfig) identify() (id [16]byte, err error) {
	location, err := store.Resolve(c.Name)
	if err != nil {
		return id, err
	}
	err = store.Glimpse(location, c.bucketOptions(), func(opened *store.Opened) error {
		id = opened.Superblock.ID
		return nil
	})
	return id, err
}

// open takes no lock, so that gpufs copy can update the backup meanwhile.
func (c BackupConfig) open() (opened *store.Opened, err error) {
	location, err := store.Resolve(c.Name)
	if err != nil {
		return nil, err
	}
	if location.IsBucket() {
		opened, err = store.Open(location, false, c.bucketOptions())
	} else {
		opened, err = store.OpenBesideWriter(location, "")
	}
	if err != nil {
		return nil, err
	}
	if err := Unlock(opened, c.keyFor(opened)); err != nil {
		return nil, errors.Join(err, opened.Close())
	}
	return opened, nil
}

// Check returns an error unless the backup is a store that its key unlocks. It reads neither the log nor any block.
func (c BackupConfig) Check() error {
	_, err := c.Secret()
	return err
}

// Secret is like Check, and also returns the secret that has unlocked the backup. That is nil for a plain one.
func (c BackupConfig) Secret() (secret []byte, err error) {
	location, err := store.Resolve(c.Name)
	if err != nil {
		return nil, err
	}
	err = store.Glimpse(location, c.bucketOptions(), func(opened *store.Opened) error {
		key := c.keyFor(opened).Remembering()
		if err := Unlock(opened, key); err != nil || !opened.IsEncrypted() {
			return err
		}
		secret, err = key.Read(c.Name)
		return err
	})
	return secret, err
}

func (c BackupConfig) keyFor(opened *store.Opened) keysource.Source {
	if c.Key.ExpectsEncryption() || !opened.IsEncrypted() {
		return c.Key
	}
	fallback := c.Fallback
	fallback.Hint = c.Key.Hint
	return fallback
}

func (c BackupConfig) bucketOptions() bucket.Options {
	options := CommandOptions(io.Discard)
	options.Timeout, options.CacheDir = backupTimeout, cmp.Or(c.CacheDir, options.CacheDir)
	return options
}
