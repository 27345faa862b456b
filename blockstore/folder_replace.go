package blockstore

import (
	"errors"

	"github.com/gpufs/gpufs/internal/sys/storefile"
)

// ReplaceFile atomically and durably replaces a small file that lies in the folder itself.
func (f *Folder) ReplaceFile(name string, content []byte) error {
	temporary := name + ".new"
	file, err := storefile.Create(f.lock, temporary)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		_ = storefile.Remove(f.lock, temporary) // the next attempt would replace it
		return err
	}
	if err := renameAt(f.lock, temporary, f.lock, name); err != nil {
		return err
	}
	return f.lock.Sync()
}
