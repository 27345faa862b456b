package store

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/store/bucket"
)

// KeyFile is the name of the file beside the superblock that holds an encrypted store's slots.
const KeyFile = "keys"

func (o *Opened) keyStorage() crypt.Storage {
	if o.bucket != nil {
		return bucketKeys{o.bucket}
	}
	return folderKeys{o.folder}
}

type bucketKeys struct{ *bucket.Bucket }

func (b bucketKeys) ReadKeyFile() ([]byte, error) { return b.ReadSetting(KeyFile) }

func (b bucketKeys) WriteKeyFile(content []byte) error {
	if err := b.SwapSetting(KeyFile, content); err != nil {
		return fmt.Errorf("cannot write the key file: %w; it is safe to try again", err)
	}
	return nil
}

type folderKeys struct{ *blockstore.Folder }

func (f folderKeys) ReadKeyFile() ([]byte, error) {
	file, err := f.OpenFile(KeyFile, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // It was only read.
	// Each copy is read by itself, so that a bad sector in one does not hide the other.
	var content []byte
	var failures []error
	for offset := int64(0); offset < crypt.FileSize; offset += crypt.CopySize {
		one := make([]byte, crypt.CopySize)
		if _, err := file.ReadAt(one, offset); err != nil && !errors.Is(err, io.EOF) {
			failures = append(failures, err)
		}
		content = append(content, one...)
	}
	if len(failures) == 2 {
		return nil, failures[0]
	}
	return content, nil
}

func (f folderKeys) WriteKeyFile(content []byte) error {
	err := f.ReplaceFile(KeyFile, content)
	if blockstore.IsFull(err) && f.overwrite(content) == nil {
		// The replacement may have failed after its rename.
		err = f.Lock().Sync()
	}
	if err != nil {
		return fmt.Errorf("cannot write the key file: %w; check that the store can be written, and that its disk has room", err)
	}
	return nil
}

// flush makes the key file durable as it reads now.
func (f folderKeys) flush() error {
	file, err := f.OpenFile(KeyFile, os.O_RDONLY)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close(), f.Lock().Sync())
}

// overwrite needs no free space. The copy that readers use is written last, so one copy is sound at every moment.
func (f folderKeys) overwrite(content []byte) (err error) {
	old, err := f.ReadKeyFile()
	if err != nil {
		return err
	}
	file, err := f.OpenFile(KeyFile, os.O_WRONLY)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return err
	}
	if stat.Nlink > 1 {
		return errors.New("a copy of the store shares the key file")
	}
	offsets := []int64{0, crypt.CopySize}
	if crypt.FirstCopyIsSound(old) {
		slices.Reverse(offsets)
	}
	for _, offset := range offsets {
		if _, err := file.WriteAt(content[offset:][:crypt.CopySize], offset); err != nil {
			return err
		}
		if err := file.Sync(); err != nil {
			return err
		}
	}
	return nil
}
