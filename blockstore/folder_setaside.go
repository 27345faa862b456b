package blockstore

import (
	"errors"
	"io/fs"
	"os"
)

// HasSetAside reports whether SetAsideFolder has anything in it. If not, a power cut brings nothing back there.
func (f *Folder) HasSetAside() (found bool, err error) {
	err = f.withSubfolder(SetAsideFolder, false, func(dir *os.File) error {
		names, err := dir.Readdirnames(-1)
		found = len(names) > 0
		return errors.Join(err, dir.Sync())
	})
	if errors.Is(err, fs.ErrNotExist) {
		return false, f.lock.Sync()
	}
	return found, err
}
