package treecopy

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// item is a file of any type, and where its copy goes.
type item struct {
	from, to string
	stat     unix.Stat_t
}

type copier struct {
	counts *Counts
	// Directories get their attributes, and further names their links, when all else is done.
	directories []item
	links       [][2]string
	firstNames  map[uint64]string
}

// Clone makes a copy under a name that does not exist. It moves data with copy_file_range, so within a mount the copy
// shares its source's blocks. After an error part of the copy may be there.
func Clone(ctx context.Context, from, to string, counts *Counts) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	c := copier{counts: counts, firstNames: map[uint64]string{}}
	var err error
	fanOut(ctx, func(send func(item)) { err = c.walk(ctx, from, to, send) }, func(files func(func(item) bool)) {
		for file := range files {
			if err := c.copyFile(ctx, file); err != nil {
				fail(err)
			}
		}
	})

	err = cmp.Or(context.Cause(ctx), err)
	for i := 0; i < len(c.links) && err == nil; i++ {
		err = os.Link(c.links[i][0], c.links[i][1])
	}
	for _, directory := range slices.Backward(c.directories) {
		if err == nil {
			err = c.copyAttributes(directory)
		}
	}
	return err
}

func (c *copier) walk(ctx context.Context, from, to string, send func(item)) error {
	var device uint64
	return filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		file := item{from: path, to: to + path[len(from):]}
		if err = cmp.Or(err, context.Cause(ctx), failed("read", path, unix.Lstat(path, &file.stat))); err != nil {
			return err
		}
		device = cmp.Or(device, file.stat.Dev)
		c.counts.Files.Add(1)
		switch first, linked := c.firstNames[file.stat.Ino]; {
		case entry.IsDir():
			c.directories = append(c.directories, file)
			if err := os.Mkdir(file.to, 0o700); err != nil || file.stat.Dev == device {
				return err
			}
			return filepath.SkipDir
		case linked:
			c.links = append(c.links, [2]string{first, file.to})
		default:
			if file.stat.Nlink > 1 {
				c.firstNames[file.stat.Ino] = file.to
			}
			send(file)
		}
		return nil
	})
}

func (c *copier) copyFile(ctx context.Context, file item) (err error) {
	switch kind := file.stat.Mode & unix.S_IFMT; kind {
	case unix.S_IFREG:
		err = c.copyData(ctx, file)
	case unix.S_IFLNK:
		var target string
		if target, err = os.Readlink(file.from); err == nil {
			err = os.Symlink(target, file.to)
		}
	default:
		err = failed("copy", file.from, unix.Mknod(file.to, kind|0o600, int(file.stat.Rdev)))
	}
	if err != nil {
		return err
	}
	return c.copyAttributes(file)
}

func (c *copier) copyData(ctx context.Context, file item) (err error) {
	source, err := unix.Open(file.from, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return failed("open", file.from, err)
	}
	defer func() { err = errors.Join(err, unix.Close(source)) }()
	target, err := unix.Open(file.to, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return failed("create", file.to, err)
	}
	defer func() { err = errors.Join(err, unix.Close(target)) }()

	// Holes within a step stay holes in a mount. Only larger ones are worth a call to skip.
	const step = 1 << 30
	for at := int64(0); at < file.stat.Size && err == nil; {
		var length int
		if file.stat.Size > step {
			at, err = unix.Seek(source, at, unix.SEEK_DATA)
		}
		if err == nil {
			length, err = unix.CopyFileRange(source, new(at), target, new(at), int(min(step, file.stat.Size-at)), 0)
		}
		if errors.Is(err, unix.ENXIO) || err == nil && length == 0 {
			return failed("copy", file.from, unix.Ftruncate(target, file.stat.Size))
		}
		at += int64(length)
		c.counts.Bytes.Add(int64(length))
		err = cmp.Or(failed("copy", file.from, err), context.Cause(ctx))
	}
	return err
}

func (c *copier) copyAttributes(file item) error {
	source, err := os.OpenFile(file.from, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer discard(source)
	target, err := os.OpenFile(file.to, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer discard(target)
	a, _, err := readAttributes(source)
	if err != nil {
		return err
	}
	return c.counts.applyAndCount(a, target)
}

// Remove deletes a copy, whatever modes its directories have been given.
func Remove(path string) error {
	// RemoveAll reports whatever this could not open up.
	_ = filepath.WalkDir(path, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(path, 0o700)
		}
		return nil
	})
	return os.RemoveAll(path)
}
