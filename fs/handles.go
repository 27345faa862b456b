package fs

import (
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/volume"
)

// handle is one open of a file. Its fields do not change once it is in the table.
type handle struct {
	// file has no context. A handler uses it only for calls that must not be cancelled, and request.file for all others. It is nil
	// in a handle that has failed, which an adoption can bring about.
	file     *volume.File
	ino      volume.Ino
	flags    uint32 // the flags of open(2)
	writable bool
	direct   bool // its reads and writes bypass the page cache
	// mappable is set if the handle allows a writable shared mapping. The volume learns of writes to one only at writeback.
	mappable bool
	inode    *openInode
	slot     *kept.Slot[handleRecord]
}

func newHandle(file *volume.File, ino volume.Ino, flags uint32, direct bool) *handle {
	access := flags & syscall.O_ACCMODE
	return &handle{file: file, ino: ino, flags: flags, writable: access != syscall.O_RDONLY, mappable: access == syscall.O_RDWR, direct: direct}
}

// handleRecord is a handle in kept memory.
type handleRecord struct {
	number uint64
	ino    volume.Ino
	// request is the id of the request that opened it.
	request        uint64
	flags          uint32
	direct, failed bool
}

// openInode is the state that all handles of one file share.
type openInode struct {
	// These count the file's handles, in all and of each kind. handleTable.mu guards them. A failed handle is of no other kind.
	handles, writable, mappable, failed int
	slot                                *kept.Slot[inodeRecord]
	record                              *inodeRecord // in that slot
	// cpThread is the id of a cp that has opened the file (see workarounds.go).
	cpThread atomic.Uint32
	writes   writeOrder
}

// inodeRecord is the part of an openInode that is in kept memory. It is added before its first handle, and removed after its last.
type inodeRecord struct {
	ino volume.Ino
	// birth tells the file from another one with the same number.
	birth int64
	flags uint32
}

// These are the flags of an inodeRecord.
const (
	// mayHaveCachedPages is set once any handle may have put pages in the page cache.
	mayHaveCachedPages = 1 << iota
	// mayHaveChanged is set once a handle may have made or seen a change to the data that was not committed.
	mayHaveChanged
	// losingCapabilities is set from a REMOVEXATTR of the file's capabilities until the SETATTR that follows it.
	losingCapabilities
	// hadRefusedPages is set once the file's flags have refused a mapped page, and unreportedRefusal until a program has been
	// told so (see ioctl.go).
	hadRefusedPages
	unreportedRefusal
)

func (i *openInode) has(flag uint32) bool { return atomic.LoadUint32(&i.record.flags)&flag != 0 }

func (i *openInode) set(flag uint32) (wasSet bool) {
	return atomic.OrUint32(&i.record.flags, flag)&flag != 0
}

func (i *openInode) clear(flag uint32) (wasSet bool) {
	return atomic.AndUint32(&i.record.flags, ^flag)&flag != 0
}

// isMappable is called with handleTable.mu held.
func (i *openInode) isMappable() bool { return i.mappable > 0 }

// handleTable holds the open files of a mount.
type handleTable struct {
	// unused is set on an openless mount, where a file's inode number stands in for the number of a handle.
	unused bool
	kept   keptTables
	// failed counts the handles that have failed.
	failed atomic.Int64

	mu         sync.RWMutex // guards the fields below, and the counts in each openInode
	lastNumber *uint64
	handles    map[uint64]*handle
	inodes     map[volume.Ino]*openInode
	// inherited has the numbers of earlier daemons' handles, by the requests that opened them.
	inherited map[uint64]uint64
}

// keepIn comes before any other call.
func (t *handleTable) keepIn(tables keptTables, lastNumber *uint64) {
	t.kept, t.lastNumber = tables, lastNumber
	t.handles, t.inodes, t.inherited = map[uint64]*handle{}, map[volume.Ino]*openInode{}, map[uint64]uint64{}
}

// add returns the number by which the kernel will refer to the handle. a has the attributes of its file.
func (t *handleTable) add(h *handle, a volume.Attr, request uint64) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.inodes[h.ino] == nil {
		t.addInode(t.kept.inodes.Add(inodeRecord{ino: h.ino, birth: a.Birth.UnixNano()}))
	}
	number := atomic.AddUint64(t.lastNumber, 1)
	h.inode = t.inodes[h.ino]
	// Even a direct handle can be mapped, if it is readable.
	if h.flags&syscall.O_ACCMODE != syscall.O_WRONLY || !h.direct {
		h.inode.set(mayHaveCachedPages)
	}
	if h.writable || !a.Settled {
		h.inode.set(mayHaveChanged)
	}
	h.slot = t.kept.handles.Add(handleRecord{number: number, ino: h.ino, request: request, flags: h.flags, direct: h.direct})
	t.count(h, +1)
	t.handles[number] = h
	return number
}

func (t *handleTable) addInode(slot *kept.Slot[inodeRecord]) {
	t.inodes[slot.Record.ino] = &openInode{slot: slot, record: &slot.Record}
}

// restore fills the table from kept memory, before any request is served. reopen returns the file of a handle, or nil if the
// handle must fail. The result is the number of handles that have failed just now.
func (t *handleTable) restore(reopen func(*handle) *volume.File) (failed int) {
	for slot := range t.kept.inodes.All() {
		t.addInode(slot)
	}
	for slot := range t.kept.handles.All() {
		record := &slot.Record
		h := newHandle(nil, record.ino, record.flags, record.direct)
		h.inode, h.slot = t.inodes[h.ino], slot
		if !record.failed {
			h.file = reopen(h)
		}
		if h.file == nil && !record.failed {
			record.failed = true
			failed++
		}
		t.count(h, +1)
		t.handles[record.number], t.inherited[record.request] = h, record.number
	}
	for _, inode := range t.inodes {
		t.removeIfUnused(inode)
	}
	return failed
}

// openedBy returns the number of the handle that an earlier daemon has opened for a request, or zero.
func (t *handleTable) openedBy(request uint64) uint64 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.inherited[request]
}

// count adds a handle to the counts, or takes it out. The caller holds t.mu.
func (t *handleTable) count(h *handle, delta int) {
	i := h.inode
	i.handles += delta
	if h.file == nil {
		i.failed += delta
		t.failed.Add(int64(delta))
		return
	}
	if h.writable {
		i.writable += delta
	}
	if h.mappable {
		i.mappable += delta
	}
}

// errFailedHandle is the status of every request on a handle that has failed. ESTALE would make the kernel try again.
const errFailedHandle = fuse.EIO

// get returns nil for a handle that has failed.
func (t *handleTable) get(number uint64) *handle {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if h := t.handles[number]; h != nil && h.file != nil {
		return h
	}
	return nil
}

// hasFailed reports whether a file has a handle that has failed.
func (t *handleTable) hasFailed(ino volume.Ino) bool {
	if t.failed.Load() == 0 {
		return false
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.inodes[ino] != nil && t.inodes[ino].failed > 0
}

// noteChange is for a change to a file's data that needs no handle.
func (t *handleTable) noteChange(ino volume.Ino) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if inode := t.inodes[ino]; inode != nil {
		inode.set(mayHaveChanged)
	}
}

// inoOf returns the file of a handle, and whether that handle is open. No handle has the number zero.
func (t *handleTable) inoOf(number uint64) (ino volume.Ino, isOpen bool) {
	if t.unused {
		return volume.Ino(number), number != 0
	}
	if h := t.get(number); h != nil {
		return h.ino, true
	}
	return 0, false
}

// remove returns the file that the caller must close. It is nil if the handle has failed, or if an earlier daemon has removed it.
func (t *handleTable) remove(number uint64) *volume.File {
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.handles[number]
	if h == nil {
		return nil
	}
	delete(t.handles, number)
	delete(t.inherited, h.slot.Record.request)
	t.kept.handles.Remove(h.slot)
	t.count(h, -1)
	t.removeIfUnused(h.inode)
	return h.file
}

func (t *handleTable) removeIfUnused(inode *openInode) {
	if inode.handles == 0 {
		delete(t.inodes, inode.record.ino)
		t.kept.inodes.Remove(inode.slot)
	}
}

// openForWriting returns the shared state of a file that has a writable handle, and nil for any other file. The file may be closed at
// any time, so the caller must not use its record.
func (t *handleTable) openForWriting(ino volume.Ino) *openInode {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if inode := t.inodes[ino]; inode != nil && inode.writable > 0 {
		return inode
	}
	return nil
}

// swapLosingCapabilities sets or clears that flag of a file that is open for writing. It does nothing for any other file.
func (t *handleTable) swapLosingCapabilities(ino volume.Ino, losing bool) (wasLosing, isOpenForWriting bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	switch inode := t.inodes[ino]; {
	case inode == nil || inode.writable == 0:
		return false, false
	case losing:
		return inode.set(losingCapabilities), true
	default:
		return inode.clear(losingCapabilities), true
	}
}

// mayHaveDirtyPages reports whether the kernel may hold data of a file that the volume has not seen yet.
func (t *handleTable) mayHaveDirtyPages(ino volume.Ino) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.inodes[ino] != nil && t.inodes[ino].mappable > 0
}

// inodesWhere returns the open files that match. It calls matches with t.mu held.
func (t *handleTable) inodesWhere(matches func(*openInode) bool) (inodes []volume.Ino) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for ino, inode := range t.inodes {
		if matches(inode) {
			inodes = append(inodes, ino)
		}
	}
	return inodes
}

// cpThreadOf returns the cpThread of an open file, or 0.
func (t *handleTable) cpThreadOf(ino volume.Ino) uint32 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if inode := t.inodes[ino]; inode != nil {
		return inode.cpThread.Load()
	}
	return 0
}
