// Package treecopy copies trees with all the metadata that cp -a keeps: within a mount (Clone), back from a snapshot
// (Restore), into a mount (Import), and out of a volume (Export). It works with the caller's own permissions, and leaves
// out what is mounted inside a tree.
//
// Each copy has one goroutine that walks the source and creates directories, and a fixed number of workers that copy the
// other files (fanOut). A file with several names goes to one worker with all of them (linkGroups). Directories get their
// attributes last, children first, because their modes and times would not survive the creation of their contents.
//
// No path inside a tree is ever resolved through a symbolic link (tree). Import and Export each have one mutex, for the state
// that their workers share.
package treecopy

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/cli/fileflags"
	"github.com/gpufs/gpufs/volume"
)

const (
	workers = 8
	// chunkBytes is the max size of a request that Linux sends to a FUSE daemon.
	chunkBytes = 1 << 20
)

// Counts may be read while a copy runs.
type Counts struct {
	// Files counts the copied names of files of any type, including directories. Bytes is the length of the copied data.
	Files, Bytes atomic.Int64
	// Partial counts the copies that lack an owner or an extended attribute, because the caller may not set it or the
	// destination cannot store it.
	Partial atomic.Int64
	// WithoutDeltas counts those of them that lack only delta=auto, because their store lacks a feature. NoDeltas then has the cure.
	WithoutDeltas atomic.Int64
	NoDeltas      atomic.Pointer[error]
}

// tree reaches the files under a directory without following any symbolic link. So a user who changes the tree meanwhile
// cannot lead a copy out of it, and no path is too long. Names are relative to the top, which is ".". A tree whose top is nil
// is empty.
type tree struct {
	top *os.File
	// pinned has the inode numbers of some directories. Passing through or opening such a name fails if it leads elsewhere.
	pinned map[string]uint64
}

// openPart opens the last element of a name in its directory.
func (t tree) openPart(dir int, name string, flags int) (int, error) {
	fd, err := unix.Openat(dir, name[strings.LastIndexByte(name, '/')+1:], flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return -1, err
	}
	if err := t.checkPin(name, fd); err != nil {
		_ = unix.Close(fd) // Nothing was written through it.
		return -1, err
	}
	return fd, nil
}

func openTree(path string) (tree, error) {
	top, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	return tree{top: top}, err
}

func (t tree) path(name string) string { return path.Join(t.top.Name(), name) }

// at calls use with a descriptor of the name's parent directory, and with the name's last element. It wraps any error with the
// operation and the path.
func (t tree) at(operation, name string, use func(dir int, base string) error) error {
	if t.top == nil {
		return pathError(operation, name, unix.ENOENT)
	}
	top := descriptor(t.top)
	dir, rest := top, name
	for {
		part, after, deeper := strings.Cut(rest, "/")
		next, err := -1, error(unix.EINVAL)
		if part != ".." && deeper {
			next, err = t.openPart(dir, name[:len(name)-len(after)-1], unix.O_PATH|unix.O_DIRECTORY)
		} else if part != ".." {
			err = use(dir, part)
		}
		if dir != top {
			_ = unix.Close(dir) // Nothing was written through it.
		}
		dir, rest = next, after
		if err != nil || !deeper {
			return pathError(operation, t.path(name), err)
		}
	}
}

// open creates files with mode 0600, so that they are private until they get their own mode.
func (t tree) open(name string, flags int) (file *os.File, err error) {
	err = t.at("open", name, func(dir int, _ string) error {
		fd, err := t.openPart(dir, name, flags)
		if err == nil {
			file = os.NewFile(uintptr(fd), t.path(name))
		}
		return err
	})
	return file, err
}

// withHandle calls use with an O_PATH descriptor, through which the attributes of any type of file can be read and set.
func (t tree) withHandle(name string, use func(*os.File) error) error {
	file, err := t.open(name, unix.O_PATH)
	if err != nil {
		return err
	}
	defer closeQuietly(file)
	return use(file)
}

func (t tree) stat(name string) (stat unix.Stat_t, err error) {
	err = t.at("read", name, func(dir int, base string) error { return unix.Fstatat(dir, base, &stat, unix.AT_SYMLINK_NOFOLLOW) })
	return stat, err
}

func (t tree) list(name string) ([]string, error) {
	dir, err := t.open(name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer closeQuietly(dir)
	return dir.Readdirnames(0)
}

func (t tree) remove(name string, flags int) error {
	return t.at("remove", name, func(dir int, base string) error { return unix.Unlinkat(dir, base, flags) })
}

// rename takes the flags of renameat2.
func (t tree) rename(from, to string, flags uint) error {
	var failure error
	err := t.at("rename", from, func(fromDir int, fromBase string) error {
		failure = t.at("create", to, func(toDir int, toBase string) error { return unix.Renameat2(fromDir, fromBase, toDir, toBase, flags) })
		return nil
	})
	return errors.Join(err, failure)
}

// checkFlags returns the error that an operation on a name would meet, if the file "holder" has a forbidding flag.
func (t tree) checkFlags(operation, name, holder string, forbidding volume.Flags) error {
	var refusal error
	// If the holder cannot be opened, the operation itself meets that error.
	_ = t.withHandle(holder, func(file *os.File) error {
		refusal = pathError(operation, t.path(name), fileflags.Check(file, forbidding))
		return nil
	})
	return refusal
}

// link gives an open file a name. It also works for a file that has none yet.
func (t tree) link(file *os.File, name string) error {
	return t.at("create", name, func(dir int, base string) error {
		return unix.Linkat(unix.AT_FDCWD, procPath(file), dir, base, unix.AT_SYMLINK_FOLLOW)
	})
}

// makeDirectory creates a directory unless it exists, and reports whether it did.
func (t tree) makeDirectory(name string) (made bool, err error) {
	err = t.at("create", name, func(dir int, base string) error { return unix.Mkdirat(dir, base, 0o700) })
	if err == nil {
		return true, nil
	}
	if stat, statErr := t.stat(name); statErr == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		return false, nil
	}
	return false, err
}

func (t tree) chmodDirectory(name string, mode uint32) error {
	dir, err := t.open(name, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer closeQuietly(dir)
	return pathError("change the mode of", dir.Name(), unix.Chmod(procPath(dir), mode&^unix.S_IFMT))
}

// makeSpecial makes a file that is neither regular nor a directory.
func (t tree) makeSpecial(name string, a attributes) error {
	return t.at("create", name, func(dir int, base string) error {
		if a.fileType() == unix.S_IFLNK {
			return unix.Symlinkat(a.target, dir, base)
		}
		return unix.Mknodat(dir, base, a.fileType()|0o600, int(a.device))
	})
}

func linksOf(stat *unix.Stat_t) uint64 { return uint64(stat.Nlink) } //nolint:unconvert // It has 32 bits on arm64.

func descriptor(file *os.File) int { return int(file.Fd()) }

// procPath returns a path that leads to the open file itself, even if that is a symbolic link.
func procPath(file *os.File) string { return procPathOf(descriptor(file)) }

func procPathOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func reopen(file *os.File, flags int) (*os.File, error) {
	fd, err := unix.Open(procPath(file), flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, pathError("open", file.Name(), err)
	}
	return os.NewFile(uintptr(fd), file.Name()), nil
}

// closeQuietly closes a file that was only read, or that is flushed by other means. The file may be nil.
func closeQuietly(file *os.File) { _ = file.Close() }

// pathError returns nil if err is nil.
func pathError(operation, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: operation, Path: path, Err: err}
}

func isAny(err error, errnos ...unix.Errno) bool {
	for _, errno := range errnos {
		if errors.Is(err, errno) {
			return true
		}
	}
	return false
}

// fanOut passes the items that produce sends to the workers, and waits until all have finished. Once the context has ended,
// the remaining items are dropped.
func fanOut[T any](ctx context.Context, produce func(send func(T)), work func(items func(yield func(T) bool))) {
	queue := make(chan T, 256)
	var working sync.WaitGroup
	for range workers {
		working.Go(func() {
			work(func(yield func(T) bool) {
				for item := range queue {
					if ctx.Err() == nil && !yield(item) {
						return
					}
				}
			})
		})
	}
	produce(func(item T) { queue <- item })
	close(queue)
	working.Wait()
}
