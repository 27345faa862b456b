package redo

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/kept"
)

// Each uncommitted epoch has its records in a region. There are at most two such epochs, and recovery merges them into a third region.
const regionCount = 3

// headerBytes is a multiple of every page size.
const headerBytes = 64 << 10

// header starts the log's file.
type header struct {
	// These three keep their places and meanings in all versions. Recovery ignores the rest if format is formatClosed.
	format  atomic.Uint64
	store   blockstore.ID
	lastIno atomic.Uint64

	bufferBytes, regionBytes int64
	position                 atomic.Uint64 // a packed position
	// appending is the last commit that was about to enter the journal, and appendingSum its checksum. fencing is the same for a fence.
	appending, fencing atomic.Uint64
	appendingSum       atomic.Uint32
	// lossLength is not zero once changes are known to be lost. loss then says why.
	lossLength atomic.Uint32
	loss       [2048]byte

	tails [regionCount]struct {
		_    [64]byte      // gives each its own cache line
		word atomic.Uint64 // a packed tail
	}
	// marks has Config.MarkOf of the last two durable commits, by their parity. Only an encrypted store uses it.
	marks [2]atomic.Uint64
}

const (
	// formatClosed lasts until the first record, so a daemon that dies before it has changed anything can be followed by any other.
	formatClosed = 0x676673_636c6f7365
	// formatOpen must change with the layout of the header or of a record.
	formatOpen = 0x676673_7265646f04
)

// position says which commit is the last durable one, and which regions have the changes since.
type position struct {
	durable uint64
	// frozen is noRegion unless a commit is running.
	frozen, current int
}

const noRegion = regionCount

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// pack leaves 48 bits for the commit, and fills the lowest 12 with a check.
func (p position) pack() uint64 {
	fields := p.durable<<4 | uint64(p.frozen)<<2 | uint64(p.current)
	return fields<<12 | (fields+1)%4093
}

func unpackPosition(word uint64) (p position, valid bool) {
	p = position{durable: word >> 16, frozen: int(word >> 14 & 3), current: int(word >> 12 & 3)}
	return p, p.pack() == word && p.current != noRegion && p.current != p.frozen
}

// unused returns the lowest region that has no changes. Only recovery gets the third, so its pages are rarely touched.
func (p position) unused() int {
	region := 0
	for region == p.frozen || region == p.current {
		region++
	}
	return region
}

// tail is the length of a region's records, and their checksum.
type tail struct{ length, sum uint32 }

// emptyTail is not zero, so that memory which was wiped does not look like an empty region.
var emptyTail = tail{sum: 1}

func (t tail) pack() uint64       { return uint64(t.length)<<32 | uint64(t.sum) }
func unpackTail(word uint64) tail { return tail{uint32(word >> 32), uint32(word)} }

// Config describes the volume that a log belongs to.
type Config struct {
	Memory *kept.Memory
	Store  blockstore.Superblock
	// Buffers are the write buffers, which lie in the same kept memory.
	Buffers []byte
	// EpochBytes is the size of an epoch's records at which the caller starts its commit. At twice that, it makes changes wait.
	EpochBytes int64
	// MarkOf tells a commit from others with its number. It is asked only about the store's last two. It is nil in a plain store.
	MarkOf func(commit uint64) uint64
}

// Log is a volume's redo log. A nil *Log stands for a volume that keeps none. Such a log, and one that has a Loss, records nothing.
type Log struct {
	config  Config
	mapping []byte
	header  *header
	regions [regionCount]Region

	position position
	// crashed says that Inspect has found a log that was not closed.
	crashed bool
	loss    error

	unmapping sync.Mutex // guards mapping against Spoil and faultInAhead
}

// Open maps the log, and changes nothing in it. Inspect and Resume must follow.
func Open(config Config) (*Log, error) {
	// A region must hold two merged epochs, and the changes that are under way when an epoch reaches its limit.
	const slack, maxRegionBytes = 64 << 20, 2 << 30
	regionBytes := int(min(8*config.EpochBytes+slack, maxRegionBytes))
	mapping, err := config.Memory.Map(kept.Redo, 0, headerBytes+regionCount*regionBytes)
	if err != nil {
		return nil, err
	}
	l := &Log{config: config, mapping: mapping, header: (*header)(unsafe.Pointer(&mapping[0]))}
	for i := range l.regions {
		r := &l.regions[i]
		r.log, r.bytes, r.published = l, mapping[headerBytes+i*regionBytes:][:regionBytes], &l.header.tails[i].word
	}
	return l, nil
}

func (l *Log) isActive() bool { return l != nil && l.loss == nil && l.mapping != nil }

func (l *Log) moveTo(p position) {
	if l.config.MarkOf != nil {
		l.header.marks[p.durable%2].Store(l.config.MarkOf(p.durable))
	}
	l.position = p
	l.header.position.Store(p.pack())
}

// Current returns the region of the current epoch, or nil.
func (l *Log) Current() *Region {
	if !l.isActive() {
		return nil
	}
	return &l.regions[l.position.current]
}

// EndEpoch gives the next epoch an empty region. The commit before must have ended, and no change may be running.
func (l *Log) EndEpoch() {
	if !l.isActive() {
		return
	}
	next := l.position.unused()
	l.regions[next].reset()
	l.moveTo(position{durable: l.position.durable, frozen: l.position.current, current: next})
}

// sumOfCommit returns the checksum by which recovery tells this volume's commit from another writer's.
func sumOfCommit(parts [][]byte) uint32 {
	sum := uint32(len(parts))
	for _, part := range parts {
		sum = crc32.Update(sum, castagnoli, part)
	}
	return sum
}

// BeforeAppend comes before the commit of the epoch that has ended enters the journal.
func (l *Log) BeforeAppend(commit uint64, parts [][]byte) {
	if l.isActive() {
		l.header.appendingSum.Store(sumOfCommit(parts))
		l.header.appending.Store(commit)
	}
}

// Committed drops the records of that epoch. It must come before anything relies on the commit.
func (l *Log) Committed(commit uint64) {
	if l.isActive() {
		l.moveTo(position{durable: commit, frozen: noRegion, current: l.position.current})
	}
}

// NoteInode records that an inode number has been given out. It is safe for concurrent use.
func (l *Log) NoteInode(ino uint64) {
	if l == nil {
		return
	}
	for last := l.header.lastIno.Load(); last < ino && !l.header.lastIno.CompareAndSwap(last, ino); {
		last = l.header.lastIno.Load()
	}
}

// LastInode returns the highest inode number that has been given out with this memory, even if its file was lost.
func (l *Log) LastInode() uint64 {
	if l == nil {
		return 0
	}
	return l.header.lastIno.Load()
}

// Spoil makes the next recovery refuse the log, for the given reason, unless it has one already. It may be called at any time.
func (l *Log) Spoil(cause error) {
	if l == nil {
		return
	}
	l.unmapping.Lock()
	defer l.unmapping.Unlock()
	if l.mapping != nil && l.header.lossLength.Load() == 0 {
		l.header.lossLength.Store(uint32(copy(l.header.loss[:], cmp.Or(cause.Error(), "?"))))
	}
}

// Empty is for a volume that is closing, and has no change that is both uncommitted and unreported.
func (l *Log) Empty() error {
	if l == nil {
		return nil
	}
	l.header.format.Store(formatClosed)
	if err := l.config.Memory.Clear(kept.Redo, headerBytes); err != nil {
		return fmt.Errorf("cannot free the memory of the redo log: %w", err)
	}
	return nil
}

// Unmap ends the use of the log, and leaves its contents as they are.
func (l *Log) Unmap() {
	if l == nil {
		return
	}
	l.unmapping.Lock()
	defer l.unmapping.Unlock()
	if l.mapping != nil {
		kept.Unmap(l.mapping)
		l.mapping = nil
	}
}

// Region has the records of one epoch. It is safe for concurrent use. A nil *Region records nothing.
type Region struct {
	log       *Log
	bytes     []byte
	published *atomic.Uint64

	mu sync.Mutex // guards the fields below, and orders the records
	// tail is the value of published.
	tail tail
	// hasGap says that the region ends in a Gap.
	hasGap bool
	// faultedIn is how many bytes faultInAhead has asked for.
	faultedIn int
	_         [64]byte
}

// faultInAhead has the pages of the next records mapped in the background. A page fault in shared memory takes longer than the
// records that fill the page. The caller holds r.mu.
func (r *Region) faultInAhead() {
	const step = 256 << 10
	if int(r.tail.length)+step/2 < r.faultedIn || r.faultedIn == len(r.bytes) {
		return
	}
	next := r.bytes[r.faultedIn:min(r.faultedIn+step, len(r.bytes))]
	r.faultedIn += len(next)
	go func() {
		r.log.unmapping.Lock()
		defer r.log.unmapping.Unlock()
		if r.log.mapping != nil {
			_ = unix.Madvise(next, unix.MADV_POPULATE_WRITE) // it is only a hint, which Linux takes from 5.14 on
		}
	}()
}

func (r *Region) reset() {
	r.tail, r.hasGap = emptyTail, false
	r.published.Store(r.tail.pack())
}

// Size returns the number of bytes that the records take.
func (r *Region) Size() int64 {
	if r == nil {
		return 0
	}
	return int64(unpackTail(r.published.Load()).length)
}

// Publish appends a record as a whole, and empties it.
func (r *Region) Publish(record *Record) {
	const roomForGap = 256
	if r == nil || record.IsEmpty() {
		return
	}
	r.mu.Lock()
	if int(r.tail.length)+len(record.bytes) > len(r.bytes)-roomForGap {
		record.Reset()
		record.Gap("the changes outgrew the memory for their records")
	}
	if r.tail.length == 0 {
		r.log.header.format.Store(formatOpen)
	}
	if !r.hasGap {
		r.hasGap = record.hasGap
		copy(r.bytes[r.tail.length:], record.bytes)
		r.tail = tail{r.tail.length + uint32(len(record.bytes)), crc32.Update(r.tail.sum, castagnoli, record.bytes)}
		r.published.Store(r.tail.pack())
		r.faultInAhead()
	}
	r.mu.Unlock()
	record.Reset()
}

// PublishWithReceipt is like Publish, for the change that completes a request. ino is the request's result.
func (r *Region) PublishWithReceipt(record *Record, request *kept.Request, ino uint64) {
	if r.log.config.Memory.DraftReceipt(request, ino) {
		record.begin(Request).uint(request.ID)
	} else {
		record.Gap("too many requests were in progress")
	}
	r.Publish(record)
	request.ConfirmReceipt()
}
