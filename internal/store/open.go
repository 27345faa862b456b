package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/store/bucket"
	"github.com/gpufs/gpufs/internal/sys/storefile"
)

// ErrVacant is the error of Open for a location in which Create would make a store. It is also a blockstore.ErrNoStore.
var ErrVacant = bucket.ErrVacant

// ErrInUse is the error of Open for a folder that another process has locked.
var ErrInUse = blockstore.ErrInUse

// CheckBlockSize returns an error unless Create accepts the block size.
func CheckBlockSize(bytes int) error { return blockstore.CheckBlockSize(bytes) }

// Backend is what a folder and a bucket both provide.
type Backend interface {
	// SuperblockIsWhole reports whether both copies of the superblock are intact.
	SuperblockIsWhole() bool
	// MendSuperblock rewrites both copies of the superblock.
	MendSuperblock() error
	// SetAside preserves a file's bytes under blockstore.SetAsideFolder.
	SetAside(blockstore.Name) error
	// Close releases the folder's lock or the bucket's lease.
	Close() error
}

// Opened is an open store. Its fields and methods cover the differences between a folder and a bucket, so that callers need
// not ask which of the two they have.
type Opened struct {
	Backend
	Location   Location
	Disk       blockstore.Disk
	Superblock blockstore.Superblock
	// Keys is set once an encrypted store has been unlocked.
	Keys *crypt.Keyring
	// KeyFileMended is set if OwnKeys had to write the key file again.
	KeyFileMended bool
	// PrivateIndexPath is where this process keeps an index of its own. It is empty if the store's own index is used.
	PrivateIndexPath string
	// TookOver is set if the previous writer may still be running.
	TookOver bool
	// AllowsLocalFiles is set if OpenLocalFile may create files. Nothing may be written to a folder that is open read-only.
	AllowsLocalFiles bool

	// Exactly one of these two is set.
	folder *blockstore.Folder
	bucket *bucket.Bucket
	// madeDirectory is set if Create made the folder's directory too.
	madeDirectory bool
}

// Open opens an existing store. It does not wait for a folder's lock. The options apply only to a bucket.
func Open(location Location, writable bool, options bucket.Options) (*Opened, error) {
	if location.IsBucket() {
		return openBucket(location, func(l bucket.Location) (*bucket.Bucket, error) { return bucket.Open(l, writable, options) })
	}
	if location.IsVacantFolder() {
		return nil, fmt.Errorf("%s is %w; check the path", location, ErrVacant)
	}
	folder, err := blockstore.OpenFolder(string(location), writable)
	if err != nil {
		return nil, err
	}
	return fromFolder(location, folder, writable), nil
}

// Create makes a store with the given format features in a vacant location, and opens it for writing.
func Create(location Location, blockSize int, enabled features.Set, options bucket.Options) (*Opened, error) {
	superblock, err := blockstore.NewSuperblock(blockSize)
	if err != nil {
		return nil, err
	}
	superblock.Features = blockstore.Features(enabled)
	if location.IsBucket() {
		return openBucket(location, func(l bucket.Location) (*bucket.Bucket, error) { return bucket.Create(l, superblock, options) })
	}
	_, statErr := os.Stat(string(location))
	folder, err := blockstore.CreateFolderWith(string(location), superblock)
	if err != nil {
		return nil, err
	}
	opened := fromFolder(location, folder, true)
	opened.madeDirectory = statErr != nil
	return opened, nil
}

// OpenBesideWriter opens a folder read-only without taking its lock. The caller must have asked the writer to keep the
// segments. The writer has the store's index file open, so the caller names a path for a private index.
func OpenBesideWriter(location Location, indexPath string) (*Opened, error) {
	folder, err := blockstore.PeekFolder(string(location))
	if err != nil {
		return nil, err
	}
	opened := fromFolder(location, folder, false)
	opened.PrivateIndexPath = indexPath
	return opened, nil
}

func fromFolder(location Location, f *blockstore.Folder, writable bool) *Opened {
	return &Opened{Backend: f, Location: location, Disk: f, Superblock: f.Superblock, AllowsLocalFiles: writable, folder: f}
}

func openBucket(location Location, open func(bucket.Location) (*bucket.Bucket, error)) (*Opened, error) {
	parsed, err := bucket.Parse(string(location))
	if err != nil {
		return nil, err
	}
	b, err := open(parsed)
	if err != nil {
		return nil, err
	}
	return &Opened{
		Backend: b, Location: location, Disk: b, Superblock: b.Superblock, bucket: b,
		PrivateIndexPath: filepath.Join(b.Local, bucket.IndexFile), TookOver: b.TookOver(), AllowsLocalFiles: true,
	}, nil
}

// Folder returns the store's folder, if it is in one.
func (o *Opened) Folder() (folder *blockstore.Folder, ok bool) { return o.folder, o.folder != nil }

// TakenOver returns a channel that is closed when another writer takes the store over. Where that cannot happen, the
// channel is nil and so never ready.
func (o *Opened) TakenOver() <-chan struct{} {
	if o.bucket == nil {
		return nil
	}
	return o.bucket.Lost()
}

// AbortRequests makes all present and future requests to a bucket fail, so that nothing waits for the end of an outage.
// It does nothing to a folder.
func (o *Opened) AbortRequests() {
	if o.bucket != nil {
		o.bucket.Interrupt()
	}
}

// DropCache makes later reads come from the store itself, and not from a local cache.
func (o *Opened) DropCache() {
	if o.bucket != nil {
		o.bucket.DropCache()
	}
}

// OpenLocalFile opens a file in the store's folder, or in a bucket's folder on this machine. It follows no symbolic link.
func (o *Opened) OpenLocalFile(name string, flag int) (*os.File, error) {
	if o.bucket != nil {
		return storefile.OpenPath(filepath.Join(o.bucket.Local, name), flag)
	}
	return o.folder.OpenFile(name, flag)
}

// UndoCreate removes a folder store that this process has just created and never used. It leaves a bucket as it is. It
// reports no errors, because what remains is at worst a valid, empty store. The caller must still call Close.
func (o *Opened) UndoCreate() {
	if o.folder == nil {
		return
	}
	root, err := os.OpenRoot(o.folder.Path)
	if err != nil {
		return
	}
	defer func() { _ = root.Close() }()
	// The owner of the parent directory may have replaced the folder with a link to another one.
	if !o.hasSuperblockIn(root) {
		return
	}
	entries, _ := fs.ReadDir(root.FS(), ".")
	for _, entry := range entries {
		if entry.Name() != "lost+found" {
			_ = root.RemoveAll(entry.Name())
		}
	}
	if o.madeDirectory {
		_ = syscall.Rmdir(o.folder.Path)
	}
}

// hasSuperblockIn reports whether the directory contains this very store's superblock file.
func (o *Opened) hasSuperblockIn(directory *os.Root) bool {
	found, err := directory.Stat("superblock")
	if err != nil {
		return false
	}
	file, err := o.folder.OpenFile("superblock", os.O_RDONLY)
	if err != nil {
		return false
	}
	own, err := file.Stat()
	return errors.Join(err, file.Close()) == nil && os.SameFile(found, own)
}
