package blockstore

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	superblockFile = "superblock"
	reserveFile    = "reserve"
	// SetAsideFolder is where a repair puts the files that it cannot use.
	SetAsideFolder = "set-aside"
)

// Errors of OpenFolder.
var (
	ErrInUse   = errors.New("in use")
	ErrNoStore = errors.New("no gpufs store")
)

// Folder is a store in a local directory, and its Disk. It holds the store's lock until it is closed.
type Folder struct {
	Path       string
	Superblock Superblock

	lock *os.File
	// superblockWhole is false if one of the two copies is damaged.
	superblockWhole bool
}

// IsVacant reports whether CreateFolder would make a store at the path.
func IsVacant(path string) bool {
	entries, err := os.ReadDir(path)
	// A store may have a disk to itself, or its creation may have been cut short.
	entries = slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		return e.Name() == "lost+found" || e.Name() == superblockFile+".new"
	})
	return errors.Is(err, fs.ErrNotExist) || err == nil && len(entries) == 0
}

// CreateFolder makes a store in a missing or empty directory, and opens it.
func CreateFolder(path string, blockSize int) (*Folder, error) {
	superblock, err := NewSuperblock(blockSize)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("cannot create the store: %w; name a folder that you can write to", err)
	}
	f, err := lockFolder(path, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	if !IsVacant(path) {
		return nil, errors.Join(fmt.Errorf("%s is not empty; name an empty folder", path), f.Close())
	}
	f.Superblock = superblock
	if err = f.lock.Chmod(0o700); err == nil {
		err = errors.Join(f.MendSuperblock(), syncDirectory(filepath.Dir(path)))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot create the store: %w", err), f.Close())
	}
	return f, nil
}

// OpenFolder opens a store and changes nothing in it. Any number of readers may have it open, or one writer.
func OpenFolder(path string, writable bool) (*Folder, error) {
	how := unix.LOCK_SH
	if writable {
		how = unix.LOCK_EX
	}
	return openFolder(path, how)
}

// PeekFolder opens a store without its lock, for a reader whose writer keeps the segments for it.
func PeekFolder(path string) (*Folder, error) { return openFolder(path, unix.LOCK_UN) }

func openFolder(path string, how int) (*Folder, error) {
	f, err := lockFolder(path, how)
	if err != nil {
		return nil, err
	}
	if err := f.readSuperblock(); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func lockFolder(path string, how int) (*Folder, error) {
	lock, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR):
		return nil, fmt.Errorf("%s is %w, nor a folder; check the path", path, ErrNoStore)
	case err != nil:
		return nil, fmt.Errorf("cannot open the store: %w; run this as its owner", err)
	}
	if err := unix.Flock(int(lock.Fd()), how|unix.LOCK_NB); err != nil {
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = ErrInUse
		}
		return nil, errors.Join(fmt.Errorf("store %s is %w", path, err), lock.Close())
	}
	return &Folder{Path: path, lock: lock}, nil
}

func (f *Folder) readSuperblock() error {
	file, err := os.Open(filepath.Join(f.Path, superblockFile))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("folder %s is %w; name a store, or an empty folder to make one in", f.Path, ErrNoStore)
	} else if err != nil {
		return err
	}
	raw, err := io.ReadAll(io.LimitReader(file, 2*superblockCopySize))
	if err = errors.Join(err, file.Close()); err == nil {
		f.Superblock, f.superblockWhole, err = DecodeSuperblock(raw)
	}
	if err != nil {
		return fmt.Errorf("cannot open store %s: %w", f.Path, err)
	}
	return nil
}

// SuperblockIsWhole reports whether both copies of the superblock are sound.
func (f *Folder) SuperblockIsWhole() bool { return f.superblockWhole }

// MendSuperblock writes both copies of the superblock.
func (f *Folder) MendSuperblock() error {
	path := filepath.Join(f.Path, superblockFile)
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(f.Superblock.Encode())
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(path+".new", path); err != nil {
		return err
	}
	f.superblockWhole = true
	return f.lock.Sync()
}

// Close lets go of the store.
func (f *Folder) Close() error { return f.lock.Close() }

func (f *Folder) path(name Name) string { return filepath.Join(f.Path, name.String()) }

// Create implements Disk.
func (f *Folder) Create(name Name) (File, error) {
	create := func() (*os.File, error) { return os.OpenFile(f.path(name), os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600) }
	file, err := create()
	if errors.Is(err, fs.ErrNotExist) {
		if err = os.Mkdir(filepath.Dir(f.path(name)), 0o700); err == nil || errors.Is(err, fs.ErrExist) {
			err = f.lock.Sync()
		}
		if err == nil {
			file, err = create()
		}
	}
	if err != nil {
		return nil, err
	}
	return localFile{file}, nil
}

// Open implements Disk.
func (f *Folder) Open(name Name) (File, error) {
	file, err := os.Open(f.path(name))
	if err != nil {
		return nil, err
	}
	return localFile{file}, nil
}

// Remove implements Disk.
func (f *Folder) Remove(name Name) error { return os.Remove(f.path(name)) }

// SetAside links a file into SetAsideFolder, so that its bytes outlive its removal.
func (f *Folder) SetAside(name Name) error {
	folder := filepath.Join(f.Path, SetAsideFolder)
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	for attempt := 0; ; attempt++ {
		err := os.Link(f.path(name), filepath.Join(folder, fmt.Sprintf("%s-%016x.%d", name.Kind, name.Number, attempt)))
		if !errors.Is(err, fs.ErrExist) {
			return errors.Join(err, syncDirectory(folder), f.lock.Sync())
		}
	}
}

// List implements Disk.
func (f *Folder) List(kind Kind, after uint64) (map[uint64]int64, error) {
	entries, err := os.ReadDir(filepath.Join(f.Path, string(kind)))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	sizes := make(map[uint64]int64, len(entries))
	for _, entry := range entries {
		name, ours := ParseName(string(kind) + "/" + entry.Name())
		if !ours || name.Number <= after {
			continue
		}
		// A reader that has no lock can see a file go.
		if info, err := entry.Info(); err == nil {
			sizes[name.Number] = info.Size()
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return sizes, nil
}

// WriteOnce implements Disk.
func (f *Folder) WriteOnce() bool { return false }

// SyncNames implements Disk.
func (f *Folder) SyncNames(kind Kind) error {
	return syncDirectory(filepath.Join(f.Path, string(kind)))
}

func syncDirectory(path string) error {
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}

// Space implements Disk.
func (f *Folder) Space() (total, free int64, err error) {
	var stat unix.Statfs_t
	if err := unix.Fstatfs(int(f.lock.Fd()), &stat); err != nil {
		return 0, 0, &fs.PathError{Op: "statfs", Path: f.Path, Err: err}
	}
	return int64(stat.Blocks) * stat.Frsize, int64(stat.Bavail) * stat.Frsize, nil
}

// Reserved returns how much space is held back.
func (f *Folder) Reserved() int64 {
	info, err := os.Stat(filepath.Join(f.Path, reserveFile))
	if err != nil {
		return 0
	}
	return info.Size()
}

// OtherBytes returns the size of the files that lie in the folder itself, but for the reserve.
func (f *Folder) OtherBytes() (bytes int64) {
	// Files come and go meanwhile.
	entries, _ := os.ReadDir(f.Path)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && entry.Name() != reserveFile {
			bytes += wholeBlocks(info.Size())
		}
	}
	return bytes
}

// Reserve implements Disk.
func (f *Folder) Reserve(size int64) (int64, error) {
	held := f.Reserved()
	file, err := os.OpenFile(filepath.Join(f.Path, reserveFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return held, err
	}
	if size <= held {
		err = file.Truncate(size)
	} else if err = f.allocate(file, held, size); err != nil {
		// A failed fallocate may keep what it got.
		err = errors.Join(err, file.Truncate(held))
	}
	if err == nil {
		held = size
	}
	return held, errors.Join(err, file.Close())
}

func (f *Folder) allocate(file *os.File, from, to int64) error {
	err := retryInterrupted(func() error { return unix.Fallocate(int(file.Fd()), 0, from, to-from) })
	if !errors.Is(err, unix.EOPNOTSUPP) {
		return err
	}
	// Nothing can be held on such a filesystem, so the most that can be done is to see that the room is there.
	_, free, err := f.Space()
	if err == nil && free < to {
		return unix.ENOSPC
	}
	return errors.Join(err, file.Truncate(to))
}
