// Package treecopy copies a tree as cp -a does, in parallel, with the caller's own permissions. It moves data with
// copy_file_range, so within a mount the copy shares its source's blocks.
package treecopy

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const workers = 8

// Counts may be read while a copy runs.
type Counts struct {
	Files, Bytes atomic.Int64
}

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

// Copy makes a copy under a name that does not exist. It leaves out what is mounted inside the tree. After an error
// part of the copy may be there.
func Copy(ctx context.Context, from, to string, counts *Counts) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	c := copier{counts: counts, firstNames: map[uint64]string{}}
	queue := make(chan item, 256)
	var working sync.WaitGroup
	for range workers {
		working.Go(func() {
			for file := range queue {
				if ctx.Err() != nil {
					continue
				}
				if err := c.copyFile(ctx, file); err != nil {
					fail(err)
				}
			}
		})
	}
	err := c.walk(ctx, from, to, queue)
	close(queue)
	working.Wait()

	err = cmp.Or(context.Cause(ctx), err)
	for i := 0; i < len(c.links) && err == nil; i++ {
		err = os.Link(c.links[i][0], c.links[i][1])
	}
	for _, directory := range slices.Backward(c.directories) {
		if err == nil {
			err = copyAttributes(directory)
		}
	}
	return err
}

func (c *copier) walk(ctx context.Context, from, to string, queue chan<- item) error {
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
			queue <- file
		}
		return nil
	})
}

func failed(doing, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: doing, Path: path, Err: err}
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
	return copyAttributes(file)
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

// copyAttributes passes over an owner or a privileged attribute that the caller may not set.
func copyAttributes(file item) error {
	s, mode := &file.stat, file.stat.Mode&^unix.S_IFMT
	if err := unix.Lchown(file.to, int(s.Uid), int(s.Gid)); errors.Is(err, unix.EPERM) {
		// The group alone may be allowed.
		_ = unix.Lchown(file.to, -1, int(s.Gid))
		mode &^= unix.S_ISUID | unix.S_ISGID
	} else if err != nil {
		return failed("change the owner of", file.to, err)
	}
	if err := copyXattrs(file); err != nil {
		return err
	}
	if s.Mode&unix.S_IFMT != unix.S_IFLNK {
		if err := unix.Chmod(file.to, mode); err != nil {
			return failed("change the mode of", file.to, err)
		}
	}
	times := []unix.Timespec{s.Atim, s.Mtim}
	return failed("set the times of", file.to, unix.UtimesNanoAt(unix.AT_FDCWD, file.to, times, unix.AT_SYMLINK_NOFOLLOW))
}

func copyXattrs(file item) error {
	names, err := sized(func(room []byte) (int, error) { return unix.Llistxattr(file.from, room) })
	if err != nil {
		return failed("list the attributes of", file.from, err)
	}
	// An ACL can take away the permission to set the others, and "user." sorts after "system.".
	sorted := strings.FieldsFunc(string(names), func(r rune) bool { return r == 0 })
	slices.Sort(sorted)
	for _, name := range slices.Backward(sorted) {
		value, err := sized(func(room []byte) (int, error) { return unix.Lgetxattr(file.from, name, room) })
		if err == nil {
			err = unix.Lsetxattr(file.to, name, value, 0)
		}
		if err != nil && !errors.Is(err, unix.EPERM) {
			return failed("copy attribute "+name+" of", file.from, err)
		}
	}
	return nil
}

// sized asks for a value's size, and then for the value.
func sized(get func(room []byte) (int, error)) ([]byte, error) {
	size, err := get(nil)
	if err != nil || size == 0 {
		return nil, err
	}
	value := make([]byte, size)
	size, err = get(value)
	return value[:max(size, 0)], err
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
