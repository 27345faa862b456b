package blockstore

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
)

// Capped is a Disk that is full when the store has reached a maximum size.
//
// The reserve never grows past that size, so no more changes are accepted then. A write is refused only while there is a
// reserve that can be freed for it. So a store that is already above its maximum can still delete files, and shrink.
type Capped struct {
	Disk
	limit  int64
	others func() int64

	mu          sync.Mutex // guards the fields below
	sizes       map[Name]int64
	files, held int64 // the total of sizes, and what Reserve holds
	spares      int64 // the share of files that spare files take
}

var errMaxSize = fmt.Errorf("the store has reached its max_size: %w", syscall.ENOSPC)

// Cap limits a disk to a size. reserved is what Disk.Reserve holds now. others returns the size of the store's other
// files, such as the index.
func Cap(disk Disk, limit, reserved int64, others func() int64) (*Capped, error) {
	c := &Capped{Disk: disk, limit: limit, others: others, held: reserved, sizes: map[Name]int64{}}
	kinds := Kinds[:]
	if !disk.WriteOnce() {
		kinds = append(slices.Clone(kinds), spareSegment, spareLog)
	}
	for _, kind := range kinds {
		sizes, err := disk.List(kind, 0)
		if err != nil {
			return nil, err
		}
		for number, size := range sizes {
			c.resize(Name{kind, number}, size)
		}
	}
	return c, nil
}

// Limit returns the maximum size.
func (c *Capped) Limit() int64 { return c.limit }

func (c *Capped) resize(name Name, size int64) {
	growth := roundUpToBlocks(size) - c.sizes[name]
	c.files += growth
	if name.Kind == spareSegment || name.Kind == spareLog {
		c.spares += growth
	}
	c.sizes[name] = roundUpToBlocks(size)
	if size == 0 {
		delete(c.sizes, name)
	}
}

func (c *Capped) free() int64 { return c.limit - c.files - c.held - c.others() }

// Room returns by how many bytes the store's other files may grow now, and false if there is no limit.
func (c *Capped) Room() (bytes int64, limited bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return max(c.free(), 0), c.held+c.spares > 0
}

// Space implements Disk. The free space is negative if the store is above its maximum size.
func (c *Capped) Space() (total, free int64, err error) {
	total, free, err = c.Disk.Space()
	c.mu.Lock()
	defer c.mu.Unlock()
	return min(total, c.limit), min(free, c.free()), err
}

// Reserve implements Disk.
func (c *Capped) Reserve(bytes int64) (held int64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if bytes > c.held && bytes-c.held > c.free() {
		return c.held, errMaxSize
	}
	c.held, err = c.Disk.Reserve(bytes)
	return c.held, err
}

func (c *Capped) forget(name Name) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resize(name, 0)
}

// Remove implements Disk.
func (c *Capped) Remove(name Name) error {
	err := c.Disk.Remove(name)
	if err == nil {
		c.forget(name)
	}
	return err
}

// Create implements Disk.
func (c *Capped) Create(name Name) (File, error) {
	file, err := c.Disk.Create(name)
	if err != nil {
		return nil, err
	}
	c.forget(name)
	return cappedFile{file, c, name}, nil
}

func (c *Capped) grow(name Name, size int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if growth := roundUpToBlocks(size) - c.sizes[name]; growth > 0 {
		if c.held+c.spares > 0 && growth > c.free() {
			return errMaxSize
		}
		c.resize(name, size)
	}
	return nil
}

// Allocate implements Preallocator.
func (c *Capped) Allocate(name Name, size int64) error {
	disk, ok := c.Disk.(Preallocator)
	if !ok {
		return errors.ErrUnsupported
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if growth := roundUpToBlocks(size) - c.sizes[name]; growth > 0 && growth > c.free() {
		return errMaxSize
	}
	err := disk.Allocate(name, size)
	if err == nil {
		c.resize(name, size)
	}
	return err
}

// Rename implements Preallocator.
func (c *Capped) Rename(from, to Name) error {
	disk, ok := c.Disk.(Preallocator)
	if !ok {
		return errors.ErrUnsupported
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	err := disk.Rename(from, to)
	if err == nil {
		c.resize(to, c.sizes[from])
		c.resize(from, 0)
	}
	return err
}

// Reopen implements Preallocator.
func (c *Capped) Reopen(name Name) (File, error) {
	disk, ok := c.Disk.(Preallocator)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	file, err := disk.Reopen(name)
	if err != nil {
		return nil, err
	}
	return &cappedFile{file, c, name}, nil
}

type cappedFile struct {
	File
	disk *Capped
	name Name
}

func (f cappedFile) WriteAt(pieces [][]byte, offset int64) error {
	if err := f.disk.grow(f.name, offset+lengthOf(pieces)); err != nil {
		return err
	}
	return f.File.WriteAt(pieces, offset)
}
