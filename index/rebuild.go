package index

import (
	"errors"
	"os"
)

func buildFile(place File, commit uint64, stamp string, room *Room, export func(func([]byte) error) error) (*boltFile, error) {
	temporary := place
	temporary.Path += ".new"
	// After a success no file has this name, and after a failure it may never have been made.
	defer func() { _ = os.Remove(temporary.Path) }()
	file, err := createBolt(temporary)
	if err != nil {
		return nil, err
	}
	// Only the last transaction is flushed, since the file counts for nothing until it is renamed.
	file.db.NoSync, file.room = true, room
	err = readCheckpoint(export, func(changes []change) error { return file.write(changes, true) })
	file.db.NoSync = false
	if err == nil {
		err = file.write([]change{trailer(place.ID, commit, stamp)}, true)
	}
	if err == nil {
		// The rename needs no flush: whichever file a crash leaves is a sound index of some commit, or is rebuilt.
		err = os.Rename(temporary.Path, place.Path)
	}
	if err != nil {
		return nil, errors.Join(err, file.release())
	}
	return file, nil
}

// Compact copies the records to a new file, since bbolt never shrinks one. Only one Flush or Compact may run at a time. It
// does nothing while a view is open, because the view would keep the old file on the disk too.
func (x *Index) Compact() error {
	if x.views.Load() > 0 {
		return nil
	}
	return x.replaceFile()
}

// Reseal copies the records to a new file, unless the file is plain or is sealed under the current master key already. Changing
// the file in place would leave the old ciphertext in its free pages. If Reseal fails, the old file stays in use. It counts as a Compact,
// but also works while a view is open, which then keeps the old file without a name.
func (x *Index) Reseal() error {
	x.fileMu.RLock()
	file := x.file
	x.fileMu.RUnlock()
	if file == nil {
		return nil
	}
	sealed, ok := file.layout.(*sealedLayout)
	if !ok || sealed.cipher.generation == sealed.keys.Generation() {
		return nil
	}
	return x.replaceFile()
}

// createFileIfMissing is for an index that Unwritten returned.
func (x *Index) createFileIfMissing() error {
	x.fileMu.RLock()
	exists := x.file != nil
	x.fileMu.RUnlock()
	if exists {
		return nil
	}
	return x.replaceFile()
}

// replaceFile writes all committed records to a new file, and switches to it.
func (x *Index) replaceFile() error {
	view, err := x.View()
	if err != nil {
		return err
	}
	file, err := buildFile(x.place, view.Commit, view.Stamp, x.room, view.Export)
	closeErr := view.Close()
	if err != nil {
		return errors.Join(err, closeErr)
	}
	if x.sharesFile {
		file.unlock()
	}
	x.fileMu.Lock()
	old := x.file
	x.file = file
	x.fileMu.Unlock()
	x.markFlushed(view.Commit, view.Stamp)
	if old == nil {
		return nil
	}
	// Closing frees the old file's disk space, which can be slow, so it happens outside the lock. If a view was opened
	// meanwhile, that view closes the file.
	return old.release()
}
