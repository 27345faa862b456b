package store

import (
	"errors"
	"fmt"
	"os"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/store/bucket"
)

// A store passes from one daemon of a mount to the next without a moment in which another process could open it. A folder's lock
// belongs to a descriptor, which the supervisor holds. A bucket's lease names the mount (bucket.Succession).

// Lock returns the descriptor that keeps a folder locked, or nil for a bucket. It stays the store's.
func (o *Opened) Lock() *os.File {
	if o.folder == nil {
		return nil
	}
	return o.folder.Lock()
}

// Reopen is Open for the next daemon of a mount. It takes over the result of Lock.
func Reopen(location Location, lock *os.File, writable bool, options bucket.Options) (*Opened, error) {
	if location.IsBucket() {
		return Open(location, writable, options)
	}
	folder, err := blockstore.ReopenFolder(string(location), lock, writable)
	if err != nil {
		return nil, err
	}
	return fromFolder(location, folder, writable), nil
}

// HandOver is Close for a daemon that another one will follow. It leaves a bucket's lease with the mount.
func (o *Opened) HandOver() error {
	if o.bucket != nil {
		o.bucket.KeepLease()
	}
	return o.Close()
}

// CheckOpenable returns an error if Reopen would fail in this binary. It changes nothing in the store, which may be in use.
// The lock stays the caller's.
func CheckOpenable(location Location, lock *os.File, writable bool, options bucket.Options) (blockSize int, err error) {
	var superblock blockstore.Superblock
	if location.IsBucket() {
		superblock, err = peekBucket(location, options)
	} else {
		superblock, err = peekFolder(location, lock)
	}
	if err != nil {
		return 0, err
	}
	if err := features.Set(superblock.Features).CheckKnown(); err != nil && writable {
		return 0, fmt.Errorf("cannot open store %s: %w", location, err)
	}
	return superblock.BlockSize, nil
}

func peekBucket(location Location, options bucket.Options) (blockstore.Superblock, error) {
	parsed, err := bucket.Parse(string(location))
	if err != nil {
		return blockstore.Superblock{}, err
	}
	return bucket.Peek(parsed, options)
}

func peekFolder(location Location, lock *os.File) (blockstore.Superblock, error) {
	folder, err := blockstore.PeekFolder(string(location))
	if err != nil {
		return blockstore.Superblock{}, err
	}
	return folder.Superblock, errors.Join(folder.CheckSameAs(lock), folder.Close())
}

// IsOutage reports whether an error from opening a store means that its bucket cannot be reached at present.
func IsOutage(err error) bool { return bucket.IsOutage(err) }
