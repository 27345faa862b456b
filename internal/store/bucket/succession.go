package bucket

import (
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/blockstore"
)

// Succession lets the daemons of one mount pass the lease on. A lease names its mount, whose next daemon replaces it at once.
// Any other writer waits as usual, because the lease is never released in between. The zero value is for a lone process.
type Succession struct {
	// Mount is a random word that identifies the mount.
	Mount string
	// SupervisorPID is a process that lives as long as the mount, so that the lease is not free while no daemon runs.
	SupervisorPID int
	// Continues is set if an earlier daemon of the mount had the lease. Opening then fails if another writer has had it since,
	// because the kernel's caches and the open files would no longer match the store.
	Continues bool
}

// owns reports whether a daemon of this mount wrote the lease.
func (s Succession) owns(h holder) bool { return s.Mount != "" && h.Mount == s.Mount }

// readOwn is readHighest for a daemon that continues its mount's lease.
func (l *lease) readOwn() (leaseObject, error) {
	found, err := l.readHighest()
	if err == nil && found.exists() && !l.succession.owns(found.holder) {
		err = fmt.Errorf("store %v is %w by pid %d on %s, which has taken it over", l.Location, blockstore.ErrOtherWriter, found.PID, found.Host)
	}
	return found, err
}

// KeepLease makes Close leave the lease to the mount's next daemon.
func (b *Bucket) KeepLease() {
	if b.lease != nil {
		b.lease.staysWithMount.Store(true)
	}
}

// Peek reads the superblock, and checks the cache's folder. It takes no lease.
func Peek(l Location, options Options) (superblock blockstore.Superblock, err error) {
	err = Glimpse(l, options, func(b *Bucket) error {
		superblock = b.Superblock
		return checkCacheDir(options.CacheDir)
	})
	return superblock, err
}

// Glimpse calls use with a bucket in which only Superblock and ReadSetting work. It writes nothing.
func Glimpse(l Location, options Options, use func(*Bucket) error) error {
	b, err := connect(l, options)
	if err != nil {
		return err
	}
	defer b.interrupt()
	if err := b.readSuperblock(); err != nil {
		return err
	}
	return use(b)
}

// IsOutage reports whether an error is that of a request that may succeed later.
func IsOutage(err error) bool {
	failure, ok := errors.AsType[*requestError](err)
	return ok && failure.isTransient()
}
