package storecopy

import (
	"errors"
	"fmt"
	"os"

	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/bucket"
)

// An encrypted source is never copied to a plain store unless the user says so, even if that store exists: somebody may have put
// it in the backup's place. Each store has a master key of its own, also when one secret unlocks both.

// checkWritersKey keeps a wrong key from creating a destination, which is opened before a mounted source.
func (c *Copy) checkWritersKey(enabled features.Set) error {
	if !enabled.Has(features.Encryption) && !c.From.Key.IsNamed() {
		return nil
	}
	c.From.Key.Required = true
	return storeopen.CheckKey(c.From.Store, storeopen.CommandOptions(os.Stderr), c.From.Key)
}

// destinationKey returns the source of the destination's key. A new destination is encrypted if that expects encryption.
func (c *Copy) destinationKey(sourceIsEncrypted bool) keysource.Source {
	key := c.ToKey
	if !c.Decrypt {
		if key.File == "" {
			key.File = keysource.CredentialFile(keysource.TargetCredential)
		}
		if !key.IsNamed() && sourceIsEncrypted {
			key = c.From.Key
		}
		key.Required = key.IsNamed() || sourceIsEncrypted
	}
	key.Prompt, key.Hint = true, "--to-key-file FILE"
	return key
}

// openDestination fails with store.ErrVacant if the destination has to be created.
func (c *Copy) openDestination(key keysource.Source, options bucket.Options) (*store.Opened, error) {
	if c.Decrypt {
		err := store.Glimpse(c.To, options, func(o *store.Opened) error {
			if o.IsEncrypted() {
				return fmt.Errorf("store %s is encrypted, and stays so; leave out --decrypt, or copy to a new folder or prefix", c.To)
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	opened, err := storeopen.OpenUnlocked(c.To, !c.DryRun, options, key)
	if errors.As(err, new(*storeopen.NotEncryptedError)) {
		cure := "add --decrypt if it is meant to hold the files in clear"
		if c.ToKey.IsNamed() {
			cure = "give no key for it"
		}
		return nil, fmt.Errorf("nothing was copied, because store %s is not encrypted; copy to a new folder or prefix, or %s", c.To, cure)
	}
	return opened, err
}

func (c *Copy) createDestination(blockSize int, enabled features.Set, key keysource.Source, options bucket.Options) (_ *store.Opened, err error) {
	var secret []byte
	if key.Required {
		if secret, err = key.ReadNew(string(c.To)); err != nil {
			return nil, err
		}
	}
	return store.CreateWithKey(c.To, blockSize, enabled, options, secret)
}
