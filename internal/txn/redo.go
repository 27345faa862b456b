package txn

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/internal/redo"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/metalog"
)

// A volume whose memory is kept has a redo log (package redo), in which each uncommitted epoch has a region. After a crash of the
// daemon, the file layer replays that log into the first epoch, which is then committed like any other.
//
// The redo log has everything that the intent log has, so it takes that log's place in recovery. The intent log stays until the
// commit, in case the power fails first.

// maxRedoBytes bounds the time that a replay takes, however large the memory budget is.
const maxRedoBytes = 16 << 20

// redoBytes is the size of an epoch's records at which it is committed early.
func (m *Manager) redoBytes() int64 {
	const minRedoBytes = 4 << 20
	return min(max(int64(m.options.Blocks.Memory.Budget/32), minRedoBytes), maxRedoBytes)
}

// inspectRedo opens the redo log, once the index has the last commit.
func (m *Manager) inspectRedo() (err error) {
	memory := m.options.Blocks.Memory
	if memory.Kept == nil || !m.options.UseRedoLog {
		return nil
	}
	m.Index.ShareFile()
	config := redo.Config{Memory: memory.Kept, Store: m.Store.Superblock, Buffers: memory.WriteBuffers, EpochBytes: m.redoBytes()}
	if m.isEncrypted() {
		config.MarkOf = m.shortMarkOf
	}
	m.Redo, err = redo.Open(config)
	if err != nil {
		return err
	}
	return m.Redo.Inspect(m.LastCommit(), func() (last [][]byte, err error) {
		_, err = m.Log.Scan(m.LastCommit()-1, func(link metalog.Link, parts [][]byte) error {
			if link.Commit == m.LastCommit() {
				last = parts
			}
			return nil
		})
		if store.IsLost(err) {
			return nil, nil
		}
		return last, err
	})
}

// resumeRedo follows the fence. A reader keeps the log only if it has a loss to report.
func (m *Manager) resumeRedo() error {
	if !m.options.ReadOnly || m.Redo.Crashed() {
		if err := m.Redo.Resume(m.LastCommit()); err != nil {
			return err
		}
	}
	if !m.options.ReadOnly || m.Redo.Loss() != nil {
		return nil
	}
	if m.Redo.Crashed() && m.NeedsReplay() {
		m.Redo.Refuse(errors.New("the volume was opened again with ro"))
		return nil
	}
	err := m.Redo.Empty()
	m.Redo.Unmap()
	m.Redo = nil
	return err
}

// NeedsReplay reports, just after Open, whether a daemon has crashed with uncommitted changes. Replay must then come before any
// change or commit.
func (m *Manager) NeedsReplay() bool { return m.Redo.Current().Size() > 0 }

// Replayed is the disk space that the changes of a replay had claimed, for their records and for the blocks in write buffers.
type Replayed struct {
	RecordBytes, PayloadBytes int64
}

// Replay lets a function put the changes of the redo log into the first epoch. The function must pin the segments that they need,
// and must write nothing. The caller then starts their writeback, and calls FinishReplay.
func (m *Manager) Replay(apply func(*Epoch) (Replayed, error)) error {
	e := m.epoch
	e.RequireCommit()
	e.AddWeight(InodeWeight)
	claims, err := apply(e)
	if err != nil {
		return err
	}
	// The changes were accepted, and the reserve still has their room, so they are not refused now.
	m.space.Reclaim(claims.PayloadBytes, claims.RecordBytes)
	e.KeepClaim(claims.RecordBytes)
	m.Claims.UpdateReserve()
	if !m.Store.Remote && !m.space.ClaimPayloads(0) {
		// The crash has left a part of that room in segments that nothing needs.
		return m.removeUnusedSegments()
	}
	return nil
}

func (m *Manager) removeUnusedSegments() error {
	for number := range m.Blocks.SegmentSizes() {
		if m.state.segments[number].LiveBytes > 0 {
			continue
		}
		sealed, err := m.Blocks.SealSegment(number)
		if sealed && err == nil {
			err = m.Blocks.RemoveSegment(context.Background(), number)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// FinishReplay does what Open has left for after the replay, and starts the commit of the replayed changes.
func (m *Manager) FinishReplay() error {
	e := m.epoch
	m.logger.Info("replayed the changes that were not committed before the crash", "log_bytes", e.Redo.Size())
	if err := m.finishOpening(); err != nil {
		return err
	}
	e.schedule(true)
	return nil
}

// removeReplacedIntentLogs follows a commit. An intent log that stays does no harm, since its entries name an earlier commit.
func (m *Manager) removeReplacedIntentLogs() {
	for _, name := range m.intentLog.replaced {
		m.Report("removing the intent log", m.Store.Disk.Remove(name))
	}
	m.intentLog.replaced = nil
}

// FailIfChangesAreLost makes the volume read-only if its redo log cannot be replayed. Programs have seen the lost changes, so no
// further change may build on the state without them.
func (m *Manager) FailIfChangesAreLost() {
	if loss := m.Redo.Loss(); loss != nil {
		m.failWith(fmt.Errorf("the changes since the last commit were lost when the daemon ended, because they cannot be replayed: %w; "+
			"check the programs that were writing, and then run gpufs restart", loss))
	}
}
