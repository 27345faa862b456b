package index

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"sync/atomic"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/sys/storefile"
)

// boltFile is the index file. It has one bbolt bucket, in which a layout keeps the records.
type boltFile struct {
	db     *bbolt.DB
	file   *os.File // the descriptor that bbolt uses
	layout layout
	room   *Room
	// mapped is the size of bbolt's first mapping.
	mapped int
	// references counts the index, while this is its file, and each view of the file.
	references atomic.Int32
}

// catchFaults turns bbolt's panics, and its memory faults on a damaged file, into ErrDamaged.
func catchFaults(work func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v", ErrDamaged, cause)
		}
	}()
	return work()
}

// openBolt maps far more than the file's size, since bbolt makes readers and the writer wait for each other when it maps
// the file again. If address space is limited, as batch schedulers often have it, the mapping takes a small share of it.
func openBolt(place File, readOnly bool) (*boltFile, error) {
	const maxMapping, minMapping = 64 << 30, 16 << 20
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_AS, &limit) // a mapping that is too large fails below
	for mapped := int(min(limit.Cur/16, maxMapping)); ; mapped /= 4 {
		f, err := openMapped(place, readOnly, mapped)
		if !errors.Is(err, unix.ENOMEM) {
			return f, err
		}
		if mapped < minMapping {
			return nil, fmt.Errorf("cannot map the index %s: %w; raise ulimit -v, or mount with a smaller memory=", place.Path, err)
		}
	}
}

func openMapped(place File, readOnly bool, mapped int) (*boltFile, error) {
	f := &boltFile{mapped: mapped}
	err := catchFaults(func() (err error) {
		f.db, err = bbolt.Open(place.Path, 0o600, &bbolt.Options{
			ReadOnly: readOnly, PreLoadFreelist: true, Timeout: time.Second, InitialMmapSize: mapped, FreelistType: bbolt.FreelistMapType,
			OpenFile: func(name string, flag int, _ os.FileMode) (_ *os.File, err error) {
				f.file, err = storefile.OpenPath(name, flag)
				return f.file, err
			},
		})
		return err
	})
	if err != nil {
		if f.file != nil {
			// bbolt has closed it already, unless it panicked.
			_ = f.file.Close()
		}
		return nil, err
	}
	f.db.AllocSize = 256 << 10
	f.layout = newLayout(f.db, place.Keys)
	f.references.Store(1)
	return f, nil
}

// unlock ignores errors, since a lock that stays only makes another process wait.
func (f *boltFile) unlock() { _ = syscall.Flock(int(f.file.Fd()), syscall.LOCK_UN) }

// createBolt makes an empty index file in place of any file at the path.
func createBolt(place File) (*boltFile, error) {
	if err := os.Remove(place.Path); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	f, err := openBolt(place, false)
	if err != nil {
		return nil, err
	}
	err = f.db.Update(func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucket(f.layout.bucketName())
		if err != nil {
			return err
		}
		return f.layout.create(bucket, trailer(place.ID, 0, ""))
	})
	if err != nil {
		return nil, errors.Join(err, f.release())
	}
	return f, nil
}

// release drops one reference, and closes the file if that was the last.
func (f *boltFile) release() error {
	if f.references.Add(-1) > 0 {
		return nil
	}
	return f.close()
}

func (f *boltFile) close() error { return f.layout.exclusively(f.db.Close) }

// trailer is the file's last record. It gives every other record a successor, and holds the store's id, the last commit
// that the file has in full, and the stamp.
func trailer(id [16]byte, commit uint64, stamp string) change {
	return change{lastKey, append(encoder(id[:]).uint(commit), stamp...)}
}

func (f *boltFile) readTrailer(id [16]byte) (commit uint64, stamp string, err error) {
	found, _, err := f.layout.page(lastKey, lastKey.next(), 1)
	if err != nil {
		return 0, "", err
	}
	d := decoder{rest: found[0].value}
	d.require(string(d.take(16)) == string(id[:]))
	commit = d.uint()
	if d.malformed {
		return 0, "", fmt.Errorf("%w: it belongs to another store", ErrDamaged)
	}
	return commit, string(d.rest), nil
}

// write applies changes, sorted by key, in one transaction. Unless mayRemap is set, it fails as on a full disk when the
// file would outgrow its mapping.
func (f *boltFile) write(changes []change, mayRemap bool) error {
	if err := f.limitGrowth(mayRemap); err != nil {
		return err
	}
	err := f.layout.exclusively(func() error { return f.commit(changes) })
	if errors.Is(err, bolterrors.ErrMaxSizeReached) {
		return fmt.Errorf("the index cannot grow: %w", unix.ENOSPC)
	}
	return err
}

func (f *boltFile) commit(changes []change) error {
	tx, err := f.db.Begin(true)
	if err != nil {
		return err
	}
	err = catchFaults(func() error {
		if err := f.layout.apply(tx.Bucket(f.layout.bucketName()), changes); err != nil {
			return err
		}
		return tx.Commit()
	})
	if err != nil {
		// Commit may have closed the transaction already.
		_ = catchFaults(tx.Rollback)
	}
	return err
}

func (f *boltFile) limitGrowth(mayRemap bool) error {
	info, err := f.file.Stat()
	if err != nil {
		return err
	}
	maxSize := math.MaxInt
	if !mayRemap {
		// bbolt maps the file again as soon as its pages reach the end of the mapping.
		maxSize = max(f.mapped, int(info.Size())) - 1
	}
	if f.room != nil {
		if room, limited := (*f.room)(); limited {
			maxSize = min(maxSize, int(info.Size()+room))
		}
	}
	f.db.MaxSize = maxSize
	return nil
}

// usage returns how many bytes of the file hold records, and how many have ever been used.
func (f *boltFile) usage() (live, used int64) {
	_ = f.db.View(func(tx *bbolt.Tx) error { // fails only once the file is closed
		used = tx.Size()
		return nil
	})
	return used - int64(f.db.Stats().FreeAlloc), used
}
