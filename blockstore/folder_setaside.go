package blockstore

import (
	"errors"
	"io/fs"
	"os"

	"github.com/gpufs/gpufs/internal/sys/storefile"
)

// RemoveSetAside durably removes the files in SetAsideFolder, and returns their number.
func (f *Folder) RemoveSetAside() (removed int, err error) {
	err = f.withSubfolder(SetAsideFolder, false, func(dir *os.File) error {
		entries, err := dir.ReadDir(-1)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if entry.IsDir() {
				continue
			}
			if err := storefile.Remove(dir, entry.Name()); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			removed++
		}
		return dir.Sync()
	})
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	return removed, err
}
