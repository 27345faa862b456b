package blockstore

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Lock returns the open directory that has the store's lock. It stays the Folder's. The store remains locked while any process
// has a duplicate of it.
func (f *Folder) Lock() *os.File { return f.lock }

// ReopenFolder is OpenFolder for a process that has inherited the result of Lock, and so needs no moment in which the store
// is unlocked. It takes the file over. The earlier process must have stopped using the store.
func ReopenFolder(path string, lock *os.File, writable bool) (*Folder, error) {
	// The names of the folder's files start with that of the open directory, so it must be the path.
	fd, err := unix.FcntlInt(lock.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err := errors.Join(err, lock.Close()); err != nil {
		return nil, err
	}
	lock = os.NewFile(uintptr(fd), path)
	f, how := &Folder{Path: path, lock: lock}, unix.LOCK_SH
	if writable {
		how = unix.LOCK_EX
	}
	if err := f.CheckSameAs(lock); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	// This does nothing if the lock is of that kind already.
	err = unix.Flock(fd, how|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("store %s is %w by another reader; unmount that first", path, ErrInUse)
	}
	if err == nil {
		err = f.readSuperblock(writable)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// CheckSameAs returns an error unless the folder's path leads to the directory of a lock.
func (f *Folder) CheckSameAs(lock *os.File) error {
	locked, err := lock.Stat()
	if named, namedErr := os.Stat(f.Path); err != nil || namedErr != nil || !os.SameFile(locked, named) {
		return fmt.Errorf("store %s has been moved or replaced; put it back", f.Path)
	}
	return nil
}
