package txn

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/store/intentlog"
	"github.com/gpufs/gpufs/internal/store/metalog"
)

// A commit compresses blocks and flushes twice, which is slow for a database or a log file that syncs after each small write.
// While an epoch has no changes but such writes, SyncWrites therefore only appends their bytes to the intent log. The epoch goes
// on, and is committed as usual later. After a crash, recovery makes that commit from the intent log (replay.go).
//
// The intent log has either all of an epoch's changes up to some moment, or none. So a crash still leaves the whole volume as it
// was at one moment.

const (
	// smallCommitsToOpen is how many commits in a row the intent log could have saved before it is opened. Most mounts never need it.
	smallCommitsToOpen = 4
	// An intent log covers blocks of at most this many times its size. That bounds the epoch's commit, and recovery.
	blockBytesPerLogByte = 4
	// recordsInLog sets the size of the largest record. More data is not worth writing twice.
	recordsInLog = 8
)

// intentLog is the Manager's part of the state. The commit lock guards it, but isOpen can be read without.
type intentLog struct {
	file         *intentlog.Log
	isOpen       atomic.Bool
	smallCommits int
	// failed is set after an error that another try would probably meet again.
	failed bool
	// replaced has the logs of an earlier daemon, whose writes the redo log has brought back.
	replaced []blockstore.Name
}

// intents are an epoch's writes, as the intent log needs them.
type intents struct {
	// needsCommit is set before the epoch gets any change that the intent log cannot hold.
	needsCommit atomic.Bool

	mu sync.Mutex // guards the fields down to blocks
	// incomplete is set if a small write was not kept, since the log was not open or covers no more blocks.
	incomplete bool
	// bytes counts all data that was written, and durableBytes the part of it that the log has.
	bytes, durableBytes int
	unlogged            []byte // the next record
	blocks              map[blockOfFile]struct{}

	// sealer is nil until the first record is appended. The commit lock guards it.
	sealer *metalog.Intents
}

type blockOfFile struct {
	ino    index.Ino
	number int64
}

func (m *Manager) intentLogSize() int { return cmp.Or(m.options.IntentLogSize, intentlog.MaxSize) }

// intentBlockBytes is the most that the blocks under the intent log can take.
func (m *Manager) intentBlockBytes() int64 { return int64(m.intentLogSize()) * blockBytesPerLogByte }

// RequireCommit says that the epoch gets a change which the intent log cannot hold.
func (e *Epoch) RequireCommit() {
	// Most changes only read the flag, so that cores do not compete for it.
	if !e.intents.needsCommit.Load() {
		e.intents.needsCommit.Store(true)
	}
}

// NoteWrite records a write that UpdateData has made. The caller holds the lock that orders the writes to that file.
func (e *Epoch) NoteWrite(w intentlog.Write) {
	m, in := e.manager, &e.intents
	if in.needsCommit.Load() {
		return
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.bytes += len(w.Data)
	if max(in.bytes-in.durableBytes, len(in.unlogged)) > m.intentLogSize()/recordsInLog {
		e.RequireCommit()
		return
	}
	if in.incomplete || !m.intentLog.isOpen.Load() {
		in.incomplete = true
		return
	}
	if in.blocks == nil {
		in.blocks = map[blockOfFile]struct{}{}
	}
	blockSize := m.Store.BlockSize()
	for number := w.Offset / blockSize; number <= (w.Offset+int64(len(w.Data))-1)/blockSize; number++ {
		in.blocks[blockOfFile{w.Ino, number}] = struct{}{}
	}
	in.incomplete = int64(len(in.blocks))*blockSize > m.intentBlockBytes()
	in.unlogged = w.AppendTo(in.unlogged)
}

// SyncWrites is like Sync, but may leave the changes in the intent log, and not commit them. It is for a caller that needs
// them to survive a crash, and does not need to find them in the index.
func (m *Manager) SyncWrites(ctx context.Context) error {
	m.gate.RLock()
	e := m.epoch
	m.gate.RUnlock()
	if m.Store.Remote || e.weight.Load() == 0 || !m.Features().Has(features.IntentLog) {
		return m.Sync(ctx)
	}
	e.intents.mu.Lock()
	wanted := e.intents.bytes
	e.intents.mu.Unlock()

	locked, err := m.committing.LockUnless(ctx, e.done)
	if err != nil {
		return err
	}
	if !locked {
		return m.Failure()
	}
	defer m.committing.Unlock()
	// With the commit lock, an epoch that is not durable is the current one, and the commit before it is durable.
	if m.Failure() != nil || m.durableEpoch.Load() >= e.number || m.logIntents(e, wanted) {
		return m.Failure()
	}
	if err := m.commitLocked(nil); err != nil {
		return err
	}
	m.considerIntentLog(e)
	return nil
}

// logIntents makes the epoch's changes durable up to the given count of bytes, and reports whether it could.
func (m *Manager) logIntents(e *Epoch, wanted int) bool {
	in, log := &e.intents, &m.intentLog
	in.mu.Lock()
	// A write in the record may depend on another kind of change, but then the flag was set before the write was noted.
	possible := log.file != nil && !in.incomplete && !in.needsCommit.Load()
	if !possible || in.durableBytes >= wanted {
		in.mu.Unlock()
		return possible
	}
	record, bytes := in.unlogged, in.bytes
	in.unlogged = nil
	in.mu.Unlock()

	if in.sealer == nil {
		in.sealer = m.Log.Intents(m.Position())
	}
	record, err := in.sealer.Seal(record)
	if err == nil {
		err = log.file.Append(e.number, record)
	}
	if err != nil && !errors.Is(err, intentlog.ErrFull) {
		// The commit writes the same data from memory to other files, so it does not rely on the flush that has failed.
		m.ReportUnlessFull("writing the intent log, without which fsync is slower,", err)
		log.failed = true
	}
	if err != nil {
		return false
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.durableBytes = bytes
	return true
}

// considerIntentLog follows a commit that SyncWrites had to make. It opens the intent log if that would have saved the last few.
func (m *Manager) considerIntentLog(committed *Epoch) {
	log := &m.intentLog
	log.smallCommits++
	if committed.intents.needsCommit.Load() {
		log.smallCommits = 0
	}
	switch {
	case log.failed:
		m.removeIntentLog()
	case log.file == nil && log.smallCommits >= smallCommitsToOpen:
		log.smallCommits = 0
		m.openIntentLog()
	}
}

// openIntentLog does nothing if the disk is nearly full, where the space is worth more than the speed.
func (m *Manager) openIntentLog() {
	// A crash in the middle of a commit leaves the claims for its blocks used up, and recovery needs that room again.
	claim := m.intentBlockBytes()
	if usage, err := m.Usage(); err != nil || usage.FreeBytes < 2*claim || !m.space.ClaimPayloads(claim) {
		return
	}
	file, err := intentlog.Create(m.Store.Disk, m.Store.Superblock.ID, m.intentLogSize())
	if err != nil {
		m.space.ReleasePayloads(claim)
		m.ReportUnlessFull("creating the intent log, without which fsync is slower,", err)
		m.intentLog.failed = !blockstore.IsFull(err)
		return
	}
	m.intentLog.file = file
	m.intentLog.isOpen.Store(true)
}

// removeIntentLog must directly follow a commit, under the same hold of the commit lock.
func (m *Manager) removeIntentLog() {
	log := &m.intentLog
	if log.file == nil {
		return
	}
	log.isOpen.Store(false)
	m.Report("removing the intent log", log.file.Remove())
	m.space.ReleasePayloads(m.intentBlockBytes())
	log.file, log.smallCommits = nil, 0
}

// CloseIntentLog gives back the disk space that the intent log holds. It commits first if the log is open.
func (m *Manager) CloseIntentLog(ctx context.Context) error {
	if !m.intentLog.isOpen.Load() {
		return nil
	}
	if err := m.committing.Lock(ctx); err != nil {
		return err
	}
	defer m.committing.Unlock()
	if err := m.commitLocked(nil); err != nil {
		return err
	}
	m.removeIntentLog()
	return nil
}
