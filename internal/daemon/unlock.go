package daemon

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/store"
)

// Only the first daemon of a mount sees the user's secret. It leaves a pass (crypt.Keyring.KeepPass) in a file in memory, which the
// supervisor holds. So a restart reads no key file, runs no command and asks nobody, and works after the mount's slot is removed.

const keyFileMended = "the key file was damaged or missing, and has been written again"

// readNewSecret reads the secret for a store that is about to be created, if that is to be encrypted.
func (d *daemon) readNewSecret() (err error) {
	key := d.config.key()
	switch {
	case key.Required:
		d.config.secret, err = key.ReadNew(string(d.config.Store))
	case key.IsNamed():
		err = fmt.Errorf("%s is no gpufs store; check the path, or add the option encrypt to make an encrypted store there", d.config.Store)
	}
	if errors.Is(err, keysource.ErrNoKey) {
		return fmt.Errorf("the option encrypt needs a key, but %w, or mount in a terminal", err)
	}
	return err
}

func (d *daemon) forgetSecret() {
	clear(d.config.secret)
	d.config.secret = nil
}

// keepPass starts to keep the pass of an encrypted store up to date.
func (d *daemon) keepPass(file *os.File) (err error) {
	if d.store.Keys == nil {
		return nil
	}
	if file == nil {
		if file, err = memoryFile(passFile); err != nil {
			return err
		}
	}
	if d.store.KeyFileMended {
		d.log.Warn(keyFileMended)
	}
	d.pass = file
	// The death of the process can cut a write short only between two pages.
	return d.store.Keys.KeepPass(func(pass []byte) error {
		_, err := file.WriteAt(pass, 0)
		return err
	})
}

// resume unlocks a store with the pass that the last daemon has left.
func (d *daemon) resume(opened *store.Opened) error {
	file := d.link.Files[passFile]
	if file == nil {
		if opened.IsEncrypted() {
			return fmt.Errorf("store %s has been replaced by an encrypted one; unmount and mount again", d.config.Store)
		}
		return nil
	}
	if !opened.IsEncrypted() {
		return &storeopen.NotEncryptedError{Store: d.config.Store}
	}
	pass, err := contentOf(file)
	defer clear(pass)
	if err != nil {
		return err
	}
	return opened.Resume(pass)
}

// checkPass lets a restart fail while the old daemon, which has the keys, is still serving.
func (d *daemon) checkPass() error {
	if d.link.Files[passFile] == nil {
		return nil
	}
	return store.Glimpse(d.config.Store, d.bucketOptions(), d.resume)
}

// unlockAgain is for a daemon that takes over a mount, once the last daemon has stopped.
func (d *daemon) unlockAgain() error {
	err := d.resume(d.store)
	if err == nil && !d.config.Options.ReadOnly() {
		err = d.store.OwnKeys()
	}
	if err != nil {
		return err
	}
	return d.keepPass(d.take(passFile))
}

// mendKeyFile writes the key file again if it has been damaged or deleted, since this daemon may have the last copy of the keys.
// It fails only if the file is lost for good.
func (d *daemon) mendKeyFile() error {
	if d.store.Keys == nil || d.config.Options.ReadOnly() {
		return nil
	}
	lost, err := d.keyFileIsLost()
	mended := false
	// A bucket's key file that is sound may be that of a writer who has taken over.
	if err == nil && (lost || !d.config.Store.IsBucket()) {
		mended, err = d.store.Keys.Mend()
	}
	switch {
	case err != nil && lost:
		return fmt.Errorf("the store's file %s is lost, and could not be written again (%w); put back a saved copy of it, "+
			"or use a backup of the store", store.KeyFile, err)
	case err != nil:
		d.log.Warn("cannot check the key file", "error", err)
	case mended:
		d.log.Warn(keyFileMended)
	}
	return nil
}

// keyFileIsLost waits only briefly for a bucket, since an idle mount must be able to end during an outage.
func (d *daemon) keyFileIsLost() (bool, error) {
	keys := d.store.Keys
	if !d.config.Store.IsBucket() {
		return keys.IsLost()
	}
	var lost bool
	done := make(chan error, 1)
	go func() {
		var err error
		lost, err = keys.IsLost()
		done <- err
	}()
	select {
	case err := <-done:
		return lost, err
	case <-time.After(3 * time.Second):
		return false, errors.New("the bucket does not answer")
	}
}

// checkKeyOptions refuses options that say that a plain mount is encrypted, or that name a new key file which is not there.
func (d *daemon) checkKeyOptions(wanted *mountopt.Options) error {
	if wanted.Key.ExpectsEncryption() && d.store.Keys == nil {
		return api.Errorf(api.CodeBadRequest, "%v", &storeopen.NotEncryptedError{Store: d.config.Store})
	}
	// The present file may have been deleted on purpose.
	if file := wanted.Key.File; file != "" && file != d.config.Options.Key.File {
		if _, err := os.Stat(file); errors.Is(err, os.ErrNotExist) {
			return api.Errorf(api.CodeBadRequest, "option key_file: %s does not exist; check the path", file)
		}
	}
	return nil
}
