package vfs

import (
	"context"
	"errors"
	"math"
	"sync/atomic"

	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/txn"
)

// With kept memory, a mount can outlive the process that has the volume open. Closing the volume then frees no orphan, and the next
// process inherits the orphans, the recorded losses (loss.go) and the preallocations (allocate.go).
//
// It does not inherit the lookup counts. There may be millions, and no count could be exact after a crash, since a reply or a FORGET
// may have been lost in it. So an inode that existed before the volume was opened has no count at all. Once such an inode has no
// name, the kernel is asked whether it still has the inode: at first, and again after each FORGET and each close.

// keptVersion names the layout of this package's records in kept memory. Another release may read them.
const keptVersion = 1

// allInherited stands for the last inherited inode until Begin, since a replay may yet add inodes.
const allInherited = math.MaxUint64

// Mount is what the server of a mount needs of the file layer, beyond files and names. It takes inode numbers as the kernel has them.
type Mount struct {
	fs *FS
	// marker has a record for as long as the volume is mounted. It is nil without kept memory.
	marker    *kept.Table[uint64]
	isMounted atomic.Bool
	kernelHas atomic.Pointer[func(ino uint64) bool]
	// mustAsk is set if the kernel may have dropped inherited orphans unnoticed.
	mustAsk atomic.Bool
}

// Mount returns the same value each time.
func (fs *FS) Mount() *Mount { return &fs.mount }

// openKept finds out whether the volume is still mounted, and if so, takes over what the last process has left.
func (fs *FS) openKept(memory *kept.Memory) error {
	m := &fs.mount
	m.fs = fs
	var errs [3]error
	fs.losses.kept, errs[0] = kept.OpenTable[lossRecord](memory, kept.Losses, keptVersion)
	fs.allocations.kept, errs[1] = kept.OpenTable[allocatedRange](memory, kept.Allocations, keptVersion)
	if memory != nil {
		m.marker, errs[2] = kept.OpenTable[uint64](memory, kept.Mount, keptVersion)
	}
	if err := errors.Join(errs[:]...); err != nil || memory == nil {
		return err
	}
	for range m.marker.All() {
		m.isMounted.Store(true)
	}
	if !m.isMounted.Load() {
		fs.losses.kept.RemoveAll()
		fs.allocations.kept.RemoveAll()
		return nil
	}
	fs.nodes.lastInherited.Store(allInherited)
	fs.losses.restore()
	return nil
}

// Begin comes before the first request. kernelHas must answer true if it is in doubt.
func (m *Mount) Begin(kernelHas func(ino uint64) bool) {
	m.kernelHas.Store(&kernelHas)
	switch {
	case m.marker == nil:
	case !m.isMounted.Swap(true):
		m.fs.txn.Report("dropping the receipts of an earlier mount", m.fs.blocks.Memory.Kept.DropReceipts())
		m.marker.Add(0)
	case m.fs.nodes.lastInherited.CompareAndSwap(allInherited, m.fs.lastIno.Load()) && m.fs.txn.CheckWritable() == nil:
		m.fs.restoreAllocations()
	}
}

// End is for a volume that has been unmounted.
func (m *Mount) End() {
	if m.isMounted.Swap(false) {
		m.marker.RemoveAll()
	}
}

// Outlives reports whether the volume stays mounted when it is closed.
func (m *Mount) Outlives() bool { return m.isMounted.Load() }

// AwaitsAdoption reports whether the volume is still mounted from an earlier process, and Begin has not been called yet.
func (m *Mount) AwaitsAdoption() bool { return m.LastInherited() == allInherited }

// LastInherited returns the highest inode number that an earlier process may have given to the kernel, outside snapshots.
func (m *Mount) LastInherited() uint64 { return m.fs.nodes.lastInherited.Load() }

// ReclaimInherited starts to reclaim the inherited orphans that the kernel no longer has.
func (m *Mount) ReclaimInherited() {
	if wake := m.fs.options.LargeFileDeleted; wake != nil && m.LastInherited() > 0 && m.fs.txn.CheckWritable() == nil {
		m.mustAsk.Store(true)
		wake()
	}
}

// askIfDue does the work of ReclaimInherited.
func (m *Mount) askIfDue(ctx context.Context) {
	if !m.mustAsk.Swap(false) {
		return
	}
	for _, ino := range m.fs.nodes.inheritedOrphans() {
		if ctx.Err() != nil {
			m.mustAsk.Store(true)
			return
		}
		m.reclaimIfDropped(context.WithoutCancel(ctx), ino)
	}
}

// reclaimIfDropped reclaims an inherited inode, if it has no name, is not open, and has left the kernel's memory. Nothing can bring it
// back there, since it cannot be looked up.
func (m *Mount) reclaimIfDropped(ctx context.Context, ino Ino) {
	nodes, kernelHas := &m.fs.nodes, m.kernelHas.Load()
	if kernelHas != nil && nodes.isUnusedOrphan(ino) && !(*kernelHas)(uint64(ino)) && nodes.takeUnusedOrphan(ino) {
		m.fs.reportReclaim(m.fs.reclaimInode(ctx, ino))
	}
}

// Snapshots returns the root of each snapshot, by its name.
func (m *Mount) Snapshots() map[string]uint64 {
	roots := map[string]uint64{}
	for _, s := range m.fs.txn.State().Snapshots {
		roots[s.Name] = uint64(InoInSnapshot(s, txn.Root))
	}
	return roots
}

// RootNames returns the names in the root directory, as far as they can be read.
func (m *Mount) RootNames() (names []string) {
	m.fs.txn.Report("listing the root directory", m.fs.ReadDir(Root, 0, func(entry Entry, _ func() (Attr, error)) bool {
		names = append(names, entry.Name)
		return true
	}))
	return names
}
