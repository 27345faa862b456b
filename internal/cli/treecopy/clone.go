package treecopy

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/sys/dirwalk"
)

// Clone copies a file or tree within a mount. It moves the data with copy_file_range, so the copy shares its source's blocks.
type Clone struct {
	From, To string
	Counts

	from, to root
	// directories lists those that were created, parents first. They get their attributes after their contents are complete.
	directories []string
}

// root is the top of a tree. It may be a file of any type, so it is reached as a name in its parent directory.
type root struct {
	tree
	base string
}

func openRoot(top string) (root, error) {
	parent, err := os.OpenFile(path.Dir(top), unix.O_PATH|unix.O_DIRECTORY, 0)
	return root{tree{parent, map[string]uint64{}}, path.Base(top)}, err
}

// name converts a path that is relative to the top into a name for the methods of tree.
func (r root) name(relative string) string { return path.Join(r.base, relative) }

// Run builds the copy under a temporary name, so that a failure leaves nothing behind.
func (c *Clone) Run(ctx context.Context) (err error) {
	target.CommitMountOf(c.From)
	temporary := path.Join(path.Dir(c.To), ".gpufs-clone-"+rand.Text())
	c.from, err = openRoot(c.From)
	if err != nil {
		return err
	}
	defer closeQuietly(c.from.top)
	c.to, err = openRoot(temporary)
	if err != nil {
		return err
	}
	defer closeQuietly(c.to.top)

	err = c.build(ctx)
	if err == nil {
		err = unix.Renameat2(unix.AT_FDCWD, temporary, unix.AT_FDCWD, c.To, unix.RENAME_NOREPLACE)
	}
	if err == nil {
		return nil
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		failure.Path = strings.Replace(failure.Path, temporary, c.To, 1)
	}
	return errors.Join(err, c.to.removeBuilt(c.to.base))
}

func (c *Clone) build(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	produce := func(send func([]string)) {
		if err := c.walk(ctx, send); err != nil {
			fail(err)
		}
	}
	fanOut(ctx, produce, func(files func(func([]string) bool)) {
		for names := range files {
			if err := c.copyFile(ctx, names[0], names); err != nil {
				fail(err)
			}
		}
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	for _, directory := range slices.Backward(c.directories) {
		err := c.withOriginal(directory, func(_ *os.File, a attributes, _ int64) error { return c.finishByName([]string{directory}, a) })
		if err != nil {
			return err
		}
	}
	return nil
}

// walk creates the directories, and sends the names of each other file. The names are relative to the top.
func (c *Clone) walk(ctx context.Context, send func(names []string)) error {
	files := newLinkGroups(func(_ struct{}, names []string) { send(names) })
	defer files.flush()
	var topDevice uint64
	return dirwalk.Walk(procPath(c.from.top)+"/"+c.from.base, func(entry *dirwalk.Entry, err error) error {
		name, stat := entry.Path(), &entry.Stat
		switch {
		case err != nil:
			return pathError("read", c.from.path(c.from.name(name)), err)
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case entry.Depth == 0:
			topDevice = stat.Dev
		}
		c.Files.Add(1)
		if !entry.IsDir() {
			files.add(fileID{stat.Dev, stat.Ino}, linksOf(stat), name, struct{}{})
			return nil
		}
		c.directories = append(c.directories, name)
		err = c.to.at("create", c.to.name(name), func(dir int, base string) error { return unix.Mkdirat(dir, base, 0o700) })
		if err == nil && entry.Depth == 0 {
			// No worker has a file yet. The directories inside need no pins, since the top is private until they are complete.
			err = c.to.pinNew(c.to.base)
		}
		if err == nil && stat.Dev != topDevice {
			return fs.SkipDir
		}
		return err
	})
}

// withOriginal calls use with a handle of a source file, and with its attributes and size. A copy's data and owner must come
// from the same handle. Otherwise a user who swaps the file meanwhile would be given another user's data.
func (c *Clone) withOriginal(name string, use func(handle *os.File, a attributes, size int64) error) error {
	return c.from.withHandle(c.from.name(name), func(handle *os.File) error {
		a, stat, err := readAttributes(handle)
		if err != nil {
			return err
		}
		return use(handle, a, stat.Size)
	})
}

// copyFile copies a file of any type but a directory, and gives the copy the names.
func (c *Clone) copyFile(ctx context.Context, original string, names []string) error {
	return c.withOriginal(original, func(handle *os.File, a attributes, size int64) (err error) {
		if a.fileType() != unix.S_IFREG {
			if err := c.to.makeSpecial(c.to.name(names[0]), a); err != nil {
				return err
			}
			return c.finishByName(names, a)
		}
		source, err := reopen(handle, unix.O_RDONLY)
		if err != nil {
			return err
		}
		defer closeQuietly(source)
		copied, err := c.to.open(c.to.name(names[0]), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, copied.Close()) }()
		if err := c.copyData(ctx, descriptor(source), descriptor(copied), size); err != nil {
			return pathError("copy", source.Name(), err)
		}
		return c.finish(copied, names, a)
	})
}

// finish gives a copy the rest of its names, and its attributes.
func (c *Clone) finish(copied *os.File, names []string, a attributes) error {
	for _, name := range names[1:] {
		if err := c.to.link(copied, c.to.name(name)); err != nil {
			return err
		}
	}
	return c.applyAndCount(a, copied)
}

// finishByName is finish for a directory or a special file, which has no open descriptor. It refuses a file of another type that
// has taken the name meanwhile, because that could contain anybody's data.
func (c *Clone) finishByName(names []string, a attributes) error {
	return c.to.withHandle(c.to.name(names[0]), func(copied *os.File) error {
		var stat unix.Stat_t
		if err := unix.Fstat(descriptor(copied), &stat); err != nil {
			return pathError("read", copied.Name(), err)
		}
		if stat.Mode&unix.S_IFMT != a.fileType() {
			return pathError("copy", copied.Name(), errReplaced)
		}
		return c.finish(copied, names, a)
	})
}

func (c *Clone) copyData(ctx context.Context, source, destination int, size int64) (err error) {
	// Within a mount, copy_file_range keeps holes. Only a hole that is larger than one call is worth a seek to skip.
	const maxBytesPerCall = 1 << 30
	for offset := int64(0); offset < size; {
		var length int
		if size > maxBytesPerCall {
			offset, err = unix.Seek(source, offset, unix.SEEK_DATA)
		}
		if err == nil {
			length, err = unix.CopyFileRange(source, new(offset), destination, new(offset), int(min(maxBytesPerCall, size-offset)), 0)
		}
		switch {
		case errors.Is(err, unix.ENXIO), err == nil && length == 0:
			// The rest of the file is a hole, or the file has shrunk.
			return unix.Ftruncate(destination, size)
		case err != nil:
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		}
		offset += int64(length)
		c.Bytes.Add(int64(length))
	}
	return nil
}
