package index

import (
	"encoding/binary"
	"errors"
	"fmt"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"golang.org/x/sys/unix"
)

// bbolt trusts the headers of its pages, and two kinds of damage to them end the process in a way that recover cannot catch. A
// branch page that leads back to itself overflows the stack. And when bbolt replaces a page, it frees as many overflow pages
// as the header says, and a damaged header can say billions. So every page is checked before the file is first searched.

// The layout of a branch page, from bbolt's internal/common/page.go.
const (
	pageHeaderSize    = 16
	branchElementSize = 16
	branchChildOffset = 8
)

var errNoBucket = fmt.Errorf("%w: its records cannot be found", ErrDamaged)

// pageSet has a bit for each page of the file.
type pageSet []uint64

func (s pageSet) has(id uint64) bool { return s[id/64]>>(id%64)&1 != 0 }
func (s pageSet) add(id uint64)      { s[id/64] |= 1 << (id % 64) }

// checkPages makes sure that the pages form a tree: none has two parents, and the roots have none.
func (f *boltFile) checkPages(tx *bbolt.Tx) error {
	// bbolt turns the kernel's read-ahead off, so this asks for it. Linux reads little for one call, hence the small steps.
	const step, readAhead = 128 << 10, 8 << 20
	pageSize, advised := int64(f.db.Info().PageSize), int64(0)
	pages := uint64(tx.Size() / pageSize)
	if info, err := f.file.Stat(); err != nil {
		return err
	} else if info.Size() < tx.Size() {
		return fmt.Errorf("%w: its file is cut short", ErrDamaged)
	}
	inUse, children := make(pageSet, pages/64+1), make(pageSet, pages/64+1)
	addChild := func(id uint64) error {
		if id >= pages || children.has(id) {
			return fmt.Errorf("%w: page %d is beyond the file, or is in the tree twice", ErrDamaged, id)
		}
		children.add(id)
		return nil
	}

	for id := uint64(2); id < pages; id++ {
		for ; advised < min(int64(id)*pageSize+readAhead, tx.Size()); advised += step {
			_ = unix.Fadvise(int(f.file.Fd()), advised, step, unix.FADV_WILLNEED) // only a hint
		}
		page, err := tx.Page(int(id))
		if err != nil {
			return err
		} else if page.Type == "free" {
			continue
		}
		if page.Type == "branch" || page.Type == "leaf" {
			inUse.add(id)
		}
		if page.Type == "branch" {
			if err := f.eachChild(int64(id)*pageSize, page.Count, addChild); err != nil {
				return err
			}
		}
		id += uint64(page.OverflowCount)
		if id >= pages {
			return fmt.Errorf("%w: page %d reaches beyond the file", ErrDamaged, page.ID)
		}
	}

	if err := addChild(uint64(tx.Cursor().Bucket().Root())); err != nil {
		return err
	}
	if err := allInUse(children, inUse); err != nil {
		return err
	}
	// The tree of buckets can now be searched.
	bucket := tx.Bucket(f.layout.bucketName())
	if bucket == nil || bucket.Root() == 0 && bucket.Stats().BranchPageN > 0 {
		return errNoBucket
	} else if bucket.Root() == 0 {
		// The records are few enough to lie inside the bucket's own entry.
		return nil
	}
	if err := addChild(uint64(bucket.Root())); err != nil {
		return err
	}
	return allInUse(children, inUse)
}

func allInUse(children, inUse pageSet) error {
	for i := range children {
		if children[i]&^inUse[i] != 0 {
			return fmt.Errorf("%w: the tree has a page near %d that is not in use", ErrDamaged, i*64)
		}
	}
	return nil
}

func (f *boltFile) eachChild(offset int64, count int, each func(id uint64) error) error {
	elements := make([]byte, count*branchElementSize)
	if _, err := f.file.ReadAt(elements, offset+pageHeaderSize); err != nil {
		return asDamage(err)
	}
	for at := branchChildOffset; at < len(elements); at += branchElementSize {
		if err := each(binary.NativeEndian.Uint64(elements[at:])); err != nil {
			return err
		}
	}
	return nil
}

func (f *boltFile) check() error {
	return f.db.View(func(tx *bbolt.Tx) error { return catchFaults(func() error { return f.checkPages(tx) }) })
}

// CheckFile checks the pages of a read-only file, which finds damage that reading the records would not. Open does the
// same. CheckFile does nothing for a file that is being written, so it never delays a Flush or a Compact.
func (x *Index) CheckFile() error {
	x.fileMu.RLock()
	defer x.fileMu.RUnlock()
	if x.file == nil || !x.file.db.IsReadOnly() {
		return nil
	}
	return x.file.check()
}

// asDamage marks an error from reading the file as damage, unless it says nothing about the file's bytes. That is so if
// the system refused a call, or if another process has the file locked.
func asDamage(err error) error {
	errno, refused := errors.AsType[unix.Errno](err)
	if err == nil || errors.Is(err, ErrDamaged) || refused && errno != unix.EIO || errors.Is(err, bolterrors.ErrTimeout) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrDamaged, err)
}
