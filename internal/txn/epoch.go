package txn

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/redo"
)

const (
	// commitInterval leaves one of the five seconds that the manual promises for a commit that is still running.
	commitInterval = 4 * time.Second
	// commitTick is how often an epoch with changes checks whether it is due.
	commitTick = 250 * time.Millisecond
	// NoticeableBytes is a change in size that df should show within two seconds. Maintenance takes one of them, so an
	// epoch that has freed this much is committed at its second tick, and one that has written this much at its first
	// tick without a write.
	NoticeableBytes = 1 << 20
)

// The weight of a change is roughly the bytes of memory that it holds until its commit.
const (
	InodeWeight = 2 << 10
	BlockWeight = 256
)

// ErrRetry is for the function that Update calls. It says that the function has changed nothing, because it first needs
// something that it must not wait for inside Update. The caller gets that, and calls Update again.
var ErrRetry = errors.New("the change must be tried again")

// Epoch gathers the changes that one commit makes durable. Its methods are for the function that Update calls.
type Epoch struct {
	// Redo takes the records of the epoch's changes. It is nil if the volume has no redo log.
	Redo *redo.Region

	manager *Manager
	number  uint64 // also that of its commit
	batch   *index.Batch
	// done is closed when its commit has ended. previousDone belongs to the epoch before, and may be nil.
	done, previousDone chan struct{}

	weight       atomic.Int64
	writtenBytes atomic.Int64
	freedBytes   atomic.Int64 // before compression, roughly
	blockWork    atomic.Int64 // see AddBlockWork
	claimedBytes atomic.Int64 // held until the index file has the epoch's records
	bases        heldBases
	intents      intents

	mu              sync.Mutex // guards all below
	timer           *time.Timer
	urgent, stopped bool
	ticks           int
	writtenAtTick   int64
}

func (m *Manager) newEpoch(number uint64, previousDone chan struct{}) *Epoch {
	return &Epoch{
		manager: m, number: number, batch: m.Index.NewBatch(number, number+m.state.Lead),
		done: make(chan struct{}), previousDone: previousDone, Redo: m.Redo.Current(),
	}
}

// MaxBlockWork is about how many existing blocks one commit should release or add up. That many take a few
// milliseconds, or a fraction of one request to a remote store. Longer work must be divided between commits.
func (m *Manager) MaxBlockWork() int64 {
	if m.Store.Remote {
		return 128 << 10
	}
	return 16 << 10
}

// Update runs one change, all of it in one epoch. It first claims disk space for the change's records. A change that
// frees space claims none, and is then accepted on a full disk.
//
// No commit can start while apply runs, so apply must not wait for the store. Once apply has succeeded, the end of the
// context is no longer an error.
func (m *Manager) Update(ctx context.Context, claim int64, apply func(*Epoch) error) error {
	return m.UpdateData(ctx, claim, func(e *Epoch) error {
		e.RequireCommit()
		return apply(e)
	})
}

// UpdateData is like Update, for a change that the intent log can hold. apply must pass all that it changes to NoteWrite,
// or call RequireCommit.
func (m *Manager) UpdateData(ctx context.Context, claim int64, apply func(*Epoch) error) error {
	if err := m.Claims.Records(ctx, claim); err != nil {
		return err
	}
	m.gate.RLock()
	e := m.epoch
	var err error = errno.ReadOnly
	if !m.refusing {
		err = apply(e)
	}
	// An epoch without weight is never committed, so it would keep the claim for good.
	if errors.Is(err, ErrRetry) || e.weight.Load() == 0 {
		m.Claims.ReleaseRecords(claim)
	} else {
		e.KeepClaim(claim)
	}
	weight, work, logged := e.weight.Load(), e.blockWork.Load(), e.Redo.Size()
	m.gate.RUnlock()

	maxWeight, maxWork, maxLogged := int64(m.Blocks.Memory.Budget/32), m.MaxBlockWork(), m.redoBytes()
	switch {
	case weight > 2*maxWeight || work > 2*maxWork || logged > 2*maxLogged:
		// Changes are outrunning commits, so this caller waits. The next Sync reports any failure. The timer is for a
		// caller that gives up.
		e.schedule(false)
		_ = m.syncThrough(ctx, e.number, e.done)
		m.WaitForIndexFile(ctx)
	case weight > 0:
		e.schedule(weight > maxWeight || work > maxWork || logged > maxLogged || claim == 0 && e.threatensReserve())
	}
	return err
}

// threatensReserve reports whether the disk is full, and the records of deletions could soon outgrow the reserve.
func (e *Epoch) threatensReserve() bool {
	_, unclaimed := e.manager.space.Usage()
	return unclaimed < 0 && e.weight.Load() > 1024*InodeWeight
}

// AddWeight counts memory that the caller holds until the commit. An epoch without weight is not committed.
func (e *Epoch) AddWeight(bytes int64) { e.weight.Add(bytes) }

// AddFreed counts file data that the commit will free.
func (e *Epoch) AddFreed(bytes int64) { e.freedBytes.Add(bytes) }

// AddBlockWork counts existing blocks that the commit will have to visit, to release them or to add up their sizes.
func (e *Epoch) AddBlockWork(count int64) { e.blockWork.Add(count) }

// BlockWork returns that count so far.
func (e *Epoch) BlockWork() int64 { return e.blockWork.Load() }

// KeepClaim hands a claim for records to the epoch, which releases it once the index file has those records.
func (e *Epoch) KeepClaim(bytes int64) { e.claimedBytes.Add(bytes) }

// SetEntry adds or replaces a directory entry. Like the next three methods, it is visible in the index at once, and is added
// to the change's redo record. That record may be nil only if a replay would make the edit without it.
func (e *Epoch) SetEntry(record *redo.Record, dir index.Ino, entry index.Entry) {
	record.SetEntry(dir, entry)
	e.batch.SetEntry(dir, entry)
	e.AddWeight(InodeWeight / 2)
}

// DeleteEntry removes a directory entry.
func (e *Epoch) DeleteEntry(record *redo.Record, dir index.Ino, entry index.Entry) {
	record.DeleteEntry(dir, entry)
	e.batch.DeleteEntry(dir, entry)
	e.AddWeight(InodeWeight / 2)
}

// SetXattr adds or replaces an extended attribute.
func (e *Epoch) SetXattr(record *redo.Record, ino index.Ino, name string, value []byte) {
	record.SetXattr(ino, name, value)
	e.batch.SetXattr(ino, name, value)
	e.AddWeight(int64(2*len(value) + InodeWeight/4))
}

// DeleteXattr removes an extended attribute.
func (e *Epoch) DeleteXattr(record *redo.Record, ino index.Ino, name string) {
	record.DeleteXattr(ino, name)
	if m := e.manager; len(m.State().Snapshots) > 0 {
		// The commit moves the old value to the history table. If the value cannot be read, the commit fails.
		value, _, _ := m.Index.Xattr(ino, name)
		e.AddWeight(int64(2 * len(value)))
	}
	e.batch.DeleteXattr(ino, name)
}

// schedule starts the timer that commits the epoch. An urgent epoch is committed at once.
func (e *Epoch) schedule(urgent bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.manager.options.Manual || e.urgent || e.stopped {
		return
	}
	if e.timer == nil {
		e.manager.ages.noteChange(e)
		e.timer = time.AfterFunc(commitTick, e.tick)
	}
	if urgent {
		e.urgent = true
		e.timer.Reset(0)
	}
}

// tick commits the epoch if it is due, and otherwise waits for the next tick.
func (e *Epoch) tick() {
	e.mu.Lock()
	written := e.writtenBytes.Load()
	quiet := written == e.writtenAtTick
	e.writtenAtTick = written
	e.ticks++
	due := e.urgent || e.ticks >= int(commitInterval/commitTick) ||
		written >= NoticeableBytes && quiet || e.freedBytes.Load() >= NoticeableBytes && e.ticks >= 2
	stopped := e.stopped
	if !due && !stopped {
		e.timer.Reset(commitTick)
	}
	e.mu.Unlock()
	if due && !stopped {
		// A failure is logged, and the next Sync reports it.
		_ = e.manager.syncThrough(context.Background(), e.number, e.done)
	}
}

func (e *Epoch) stopTimer() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stopped = true
	if e.timer != nil {
		e.timer.Stop()
	}
}
