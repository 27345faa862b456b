package vfs

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
)

// Limits. All but MaxLinks are those of Linux itself.
const (
	MaxNameLength = 255
	MaxFileSize   = 1<<63 - 1
	MaxLinks      = 1<<31 - 1
	// MaxXattrBytes limits one value, and also one file's list of names.
	MaxXattrBytes = 64 << 10

	maxTargetLength = 4095
)

// Options configure an FS.
type Options struct {
	// Setting is the compression for files that have no policy of their own.
	Setting codec.Setting
	// Snapshot names a snapshot that a read-only volume shows in place of the live tree.
	Snapshot string
	// LargeFileDeleted is called when ReclaimDeleted has work to do. It must not block.
	LargeFileDeleted func()
	// FilesPending is called when Pending has new work. It must not block.
	FilesPending func()
	// EraseStep and ReclaimStep are the blocks that one commit frees of a range, and of a deleted file. Zero means
	// txn's MaxBlockWork.
	EraseStep, ReclaimStep int64
	// CountStep is the inodes that one commit counts for a store that has got quotas. LabelStep is those that one change labels.
	// Zero means the usual number.
	CountStep, LabelStep int
	// ForgetsLate says that Forget may come a little after the Remove that causes it, as it does from the kernel.
	ForgetsLate bool
}

// FS is the file layer of one open volume. It is safe for concurrent use.
type FS struct {
	options   Options
	txn       *txn.Manager
	blocks    *blocks.Store
	blockSize int64

	// top has the records of the tree under Root. That is the live tree, unless the volume shows a snapshot.
	top records
	// restoring is the snapshot that a read-only volume shows while a restore is unfinished, or zero.
	restoring atomic.Uint64

	// The package comment describes these locks.
	moving wait.Mutex
	names  nameLocks

	nodes       nodeTable
	dirty       *dirtySet // the current epoch's; guarded by txn's gate
	writeback   *writeback
	reclaim     reclaimQueue
	mount       Mount
	losses      losses
	allocations allocations
	crowded     crowdedFiles
	pending     Pending
	quotas      quotas
	departures  departures
	// replayedOrphans has the inodes that a replay has made orphans (true), or that are no longer orphans after it.
	replayedOrphans map[Ino]bool
	// storedWrites counts the goroutines of WriteStored that may outlive their callers.
	storedWrites sync.WaitGroup

	lastIno       atomic.Uint64
	copying       atomic.Int64  // the number of writers that are copying into buffers now
	policyVersion atomic.Uint64 // see cachedPolicy
	policyFailed  atomic.Bool   // whether an error in finding a policy has been logged
	shareCount    atomic.Uint64 // see ShareCount

	bytesWritten, bytesRead atomic.Int64
	onResize, onRemote      atomic.Pointer[func(Ino)]
}

// New returns the file layer over a transaction layer. For a writable volume, the caller must then attach it to that
// layer as its txn.Files.
func New(m *txn.Manager, options Options) (*FS, error) {
	usualStep := m.MaxBlockWork()
	options.EraseStep = cmp.Or(options.EraseStep, usualStep)
	options.ReclaimStep = cmp.Or(options.ReclaimStep, usualStep)
	usualCount := int(usualStep / 4)
	options.CountStep = cmp.Or(options.CountStep, usualCount)
	options.LabelStep = cmp.Or(options.LabelStep, labelsPerStep)
	fs := &FS{options: options, txn: m, blocks: m.Blocks, blockSize: m.Store.BlockSize(), top: records{Reader: m.Index.Reader}}
	state := m.State()
	fs.dirty = &dirtySet{fs: fs}
	fs.writeback = newWriteback(m)
	fs.nodes.init(fs.loadNode, m.Blocks.Memory.Budget, m.Follows())
	fs.lastIno.Store(uint64(state.LastIno))
	if last := Ino(m.Redo.LastInode()); last.InIndex() > state.LastIno && !last.InSnapshot() {
		// The kernel may still know files that were lost in a crash.
		fs.lastIno.Store(uint64(last))
	}
	fs.pending.fs, fs.pending.open = fs, map[Ino]bool{}
	if err := fs.openKept(m.Blocks.Memory.Kept); err != nil {
		return nil, err
	}
	if !m.ReadOnly() {
		if err := fs.openQuotas(); err != nil {
			return nil, err
		}
		// The files are still usable, and fsck can repair the record.
		m.Report("reading the pending work of delta=auto and dedup=auto", fs.pending.load())
		return fs, nil
	}

	fs.restoring.Store(state.Restoring)
	fs.top.Reader = m.Index.Durable().Showing(&fs.restoring)
	if options.Snapshot != "" {
		s, err := state.Snapshots.Find(options.Snapshot)
		if err != nil {
			return nil, err
		}
		fs.top = fs.recordsOfSnapshot(s)
	}
	if state.LastIno == 0 {
		// No writer has committed a root directory yet. This one stays pinned, since the index cannot supply it.
		fs.nodes.add(Root, fs.top, txn.NewRoot())
	}
	return fs, nil
}

// Close waits for the batches that are being written back. It commits nothing.
func (fs *FS) Close() {
	fs.storedWrites.Wait()
	fs.writeback.waitUntilIdle()
}

// Activity is what the file layer has done since it was opened, and how full its write buffers are now.
type Activity struct {
	BytesWritten, BytesRead, BytesLost int64
	// BufferedBytes is the part of BufferBytes that holds dirty blocks.
	BufferedBytes, BufferBytes int64
}

// Activity never waits for a commit.
func (fs *FS) Activity() Activity {
	capacity := int64(len(fs.blocks.Memory.WriteBuffers))
	return Activity{
		BytesWritten: fs.bytesWritten.Load(), BytesRead: fs.bytesRead.Load(), BytesLost: fs.losses.bytes.Load(),
		BufferedBytes: capacity - int64(fs.writeback.freeBuffers())*fs.blockSize, BufferBytes: capacity,
	}
}

// blocksIn returns how many blocks cover a size.
func blocksIn(size, blockSize int64) int64 { return size/blockSize + min(size%blockSize, 1) }
