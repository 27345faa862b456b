package volume

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

const testBlock = blockstore.MinBlockSize

const (
	errExists       = Errno(syscall.EEXIST)
	errInvalid      = Errno(syscall.EINVAL)
	errIsDirectory  = Errno(syscall.EISDIR)
	errNameTooLong  = Errno(syscall.ENAMETOOLONG)
	errNoAttribute  = Errno(syscall.ENODATA)
	errNoEntry      = Errno(syscall.ENOENT)
	errNoMoreData   = Errno(syscall.ENXIO)
	errNoSpace      = Errno(syscall.ENOSPC)
	errNotDirectory = Errno(syscall.ENOTDIR)
	errNotEmpty     = Errno(syscall.ENOTEMPTY)
	errReadOnly     = Errno(syscall.EROFS)
	errStale        = Errno(syscall.ESTALE)
	errTooBig       = Errno(syscall.EFBIG)
	errValueTooBig  = Errno(syscall.E2BIG)
)

// background is the context of calls that a test never cancels.
var background = context.Background()

// thoroughTests turns the quick samples that CI runs into the full runs.
var thoroughTests = os.Getenv("GPUFS_THOROUGH") == "1"

// tester is a *testing.T or a *rapid.T.
type tester interface {
	require.TestingT
	Cleanup(func())
}

// rig is a volume on a disk in memory, with a real index file. Nothing happens in the background.
type rig struct {
	*Volume
	t       tester
	disk    *memdisk.Disk
	store   Store
	options Options
}

func newRig(t tester, disk *memdisk.Disk) *rig {
	// bbolt flushes twice for each transaction, which is free in memory.
	dir, err := os.MkdirTemp("/dev/shm", "gpufs-test")
	if err != nil {
		dir, err = os.MkdirTemp("", "gpufs-test")
	}
	require.NoError(t, err)
	memory, err := NewMemory(MinMemory)
	require.NoError(t, err)
	r := &rig{
		t: t, disk: disk,
		store: Store{
			Disk: disk, IndexPath: filepath.Join(dir, "index.db"),
			Superblock: blockstore.Superblock{ID: blockstore.ID{1}, BlockSize: testBlock},
		},
		options: Options{
			Engine: codec.CPU{}, Setting: codec.Setting{Codec: codec.LZ4, Level: codec.DefaultLevel},
			Memory: memory, Log: slog.New(slog.DiscardHandler), manual: true,
		},
	}
	t.Cleanup(func() {
		r.kill()
		memory.Free()
		require.NoError(t, os.RemoveAll(dir))
	})
	return r
}

// sharedKeys unlocks every encrypted disk whose rig has no keys of its own. No test may rotate it.
var sharedKeys = crypt.InMemory()

// asEncrypted makes a new disk that of an encrypted store.
func asEncrypted(t tester, disk *memdisk.Disk) *memdisk.Disk {
	require.NoError(t, disk.WriteFeatures(blockstore.Features(features.Of(features.Encryption, features.Retention))))
	return disk
}

func openRig(t tester) *rig {
	r := newRig(t, memdisk.New(64<<20))
	r.open()
	return r
}

func (r *rig) tryOpen() (err error) {
	if !r.store.PrivateIndex || !r.options.ReadOnly {
		r.store.Reserved, _ = r.disk.Reserve(r.store.Reserved)
	}
	r.store.Superblock.Features = blockstore.Features(r.disk.Features())
	if r.store.keys == nil && r.disk.Features().Has(features.Encryption) {
		r.store.keys = sharedKeys
	}
	r.Volume, err = Open(r.store, r.options)
	return err
}

func (r *rig) open() { require.NoError(r.t, r.tryOpen()) }

func (r *rig) close() {
	v := r.Volume
	r.Volume = nil
	require.NoError(r.t, v.Close())
	r.store.Reserved = v.txn.Claims.ReserveFileSize()
}

func (r *rig) remount() {
	r.close()
	r.open()
}

// kill stops the volume as the end of its process would.
func (r *rig) kill() {
	if v := r.Volume; v != nil {
		r.Volume = nil
		v.Abandon(errKilled)
		require.NoError(r.t, v.closeLayers())
	}
}

var errKilled = syscall.EINTR

func noProgress(int64, int64) error { return nil }

func (r *rig) check() Report {
	report, err := r.Check(noProgress)
	require.NoError(r.t, err)
	return report
}

func (r *rig) requireClean() {
	report := r.check()
	require.True(r.t, report.Clean(), "%+v", report)
	require.NoError(r.t, checkLedger(r.Volume))
}

// withFile opens a file in the root, and makes it if it is missing.
func (r *rig) withFile(name string, use func(*File) error) error {
	attr, err := r.Lookup(Root, name)
	if err != nil {
		attr, err = r.Create(Root, name, NewFile{Mode: syscall.S_IFREG | 0o644})
	}
	if err != nil {
		return err
	}
	defer r.Forget(attr.Ino, 1)
	file, err := r.OpenFile(attr.Ino)
	if err != nil {
		return err
	}
	defer file.Close()
	return use(file)
}

func (r *rig) write(name string, offset int64, data []byte) error {
	return r.withFile(name, func(f *File) error { return f.WriteAt(data, offset) })
}

func (r *rig) read(name string, offset int64, length int) (data []byte, err error) {
	data = make([]byte, length)
	err = r.withFile(name, func(f *File) (err error) {
		length, err = f.ReadAt(data, offset)
		return err
	})
	return data[:length], err
}

func (r *rig) put(name string, data []byte) {
	require.NoError(r.t, r.write(name, 0, data))
	require.NoError(r.t, r.Sync())
}

func (r *rig) requireHas(name string, want []byte) {
	got, err := r.read(name, 0, len(want)+1)
	require.NoError(r.t, err)
	require.True(r.t, string(want) == string(got), "%s has other bytes", name)
}

func (r *rig) numbers(kind blockstore.Kind) []uint64 {
	sizes, err := r.disk.List(kind, 0)
	require.NoError(r.t, err)
	return slices.Sorted(maps.Keys(sizes))
}

func (r *rig) flip(kind blockstore.Kind, number uint64, at int) {
	r.disk.Edit(blockstore.Name{Kind: kind, Number: number}, func(data []byte) []byte {
		data[(at+len(data))%len(data)] ^= 0x10
		return data
	})
}

// The next methods do by hand what happens in the background of a mount.

func (r *rig) maintain(effort txn.Effort) error        { return r.cleaner.Maintain(background, effort) }
func (r *rig) checkpoint() error                       { return r.txn.Checkpoint(background) }
func (r *rig) commit(edit func(*txn.Edit) error) error { return r.txn.Commit(background, edit) }

func (r *rig) resume() error {
	reclaimErr := r.files.ReclaimDeleted(background)
	resumeErr := r.resumeJobs(background)
	if err := r.files.FinishQuotaWork(background); !errors.Is(err, errno.NoSpace) {
		resumeErr = errors.Join(resumeErr, err)
	}
	if err := r.stranded.Run(background); !errors.Is(err, errno.NoSpace) {
		return errors.Join(reclaimErr, resumeErr, err)
	}
	return errors.Join(reclaimErr, resumeErr)
}

func (r *rig) snapshotList() txn.Snapshots { return r.txn.State().Snapshots }

// inSnapshot returns the number under which a snapshot shows an inode.
func inSnapshot(s *txn.Snapshot, ino Ino) Ino { return Ino(vfs.InoInSnapshot(s, index.Ino(ino))) }

// spoilIndex changes records behind the back of the transaction layer, as a bug would.
func (r *rig) spoilIndex(spoil func(*index.Batch, *index.BlockTable)) {
	batch := r.txn.Index.NewBatch(r.txn.LastCommit(), r.txn.LastCommit()+1)
	table := batch.BlockTable()
	spoil(batch, table)
	table.Save()
	r.txn.Index.Committed(batch)
}

func (r *rig) addReferences(table *index.BlockTable, id index.BlockID, count int) {
	b, err := table.Get(id)
	require.NoError(r.t, err)
	b.References += uint64(count)
	require.NoError(r.t, table.Set(id, b))
}
