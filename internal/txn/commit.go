package txn

import (
	"context"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/sys/wait"
)

// Files is the file layer, as a commit sees it.
type Files interface {
	// Freeze sets aside the changes of an epoch that has just ended. No Update runs meanwhile, so it must be quick.
	Freeze() FrozenFiles
	// HasOrphans reports whether any file is still in use but has no name.
	HasOrphans() bool
	// WakeWriters is called when the volume has failed, so that nobody goes on waiting for buffers.
	WakeWriters()
}

// FrozenFiles are the changes that one epoch made to files.
type FrozenFiles interface {
	// LastIno returns the highest inode number that had been given out when the epoch ended.
	LastIno() index.Ino
	// WriteBack waits until all dirty blocks are in segments, and returns the edits in order of inode. If that fails,
	// it calls Fail.
	WriteBack() []FileEdit
	// Finish follows a durable commit. It gets the same edits, with the new sizes in their inodes.
	Finish([]FileEdit)
}

// Sync returns once all changes made before the call are durable. If the context ends first, a commit that has begun
// goes on.
func (m *Manager) Sync(ctx context.Context) error {
	m.gate.RLock()
	e := m.epoch
	isEmpty := e.weight.Load() == 0
	m.gate.RUnlock()
	if isEmpty {
		return m.syncThrough(ctx, e.number-1, e.previousDone)
	}
	return m.syncThrough(ctx, e.number, e.done)
}

// IsIdle reports whether the current epoch has no changes.
func (m *Manager) IsIdle() bool {
	m.gate.RLock()
	defer m.gate.RUnlock()
	return m.epoch.weight.Load() == 0
}

// RefuseChanges makes all further calls of Update fail. Jobs can still commit.
func (m *Manager) RefuseChanges() {
	m.gate.Lock()
	defer m.gate.Unlock()
	m.refusing = true
}

// syncThrough returns once an epoch is durable. It commits the epoch itself unless another caller does so first.
func (m *Manager) syncThrough(ctx context.Context, number uint64, done <-chan struct{}) error {
	if m.durableEpoch.Load() >= number {
		return m.Failure()
	}
	locked, err := m.committing.LockUnless(ctx, done)
	if err != nil {
		return err
	}
	if !locked {
		return m.Failure()
	}
	commit := func() error {
		defer m.committing.Unlock()
		if m.durableEpoch.Load() < number {
			_ = m.commitLocked(nil) // the only error is Failure
		}
		return m.Failure()
	}
	if !m.Store.Remote {
		// Committing in the caller's goroutine saves a thread switch, which is much of a small fsync's time.
		return commit()
	}
	// A remote store can stall, and the caller must be able to stop waiting.
	return wait.InBackground(ctx, &m.remoteCommits, commit)
}

// Commit commits the current epoch, even if it is empty, together with the changes that edit makes. The context can end
// the wait for the commit's turn. Once edit has been called, Commit returns the outcome.
//
// Every fsync waits for edit, so its work must be bounded. An error from it fails the volume. It may be nil.
func (m *Manager) Commit(ctx context.Context, edit func(*Edit) error) error {
	if err := m.committing.Lock(ctx); err != nil {
		return err
	}
	defer m.committing.Unlock()
	return m.commitLocked(edit)
}

// CommitMoves gives each block the place of the payload at the same position, which has been appended and is still pinned.
func (m *Manager) CommitMoves(ctx context.Context, refs []blocks.Ref, appended []blocks.Payload) error {
	return m.Commit(ctx, func(e *Edit) error {
		for i, ref := range refs {
			if err := e.MoveBlock(ref.ID, blocks.PlaceOf(ref.Block), appended[i].Block); err != nil {
				return err
			}
		}
		return nil
	})
}

// commitLocked takes the steps that the package comment lists.
func (m *Manager) commitLocked(edit func(*Edit) error) error {
	if err := m.Failure(); err != nil {
		return err
	}
	start := time.Now()
	e, frozen := m.endEpoch()
	defer close(e.done)
	m.ages.noteChange(e)

	var files []FileEdit
	if frozen != nil {
		m.state.LastIno = frozen.LastIno()
		files = frozen.WriteBack()
	}
	if err := m.Failure(); err != nil {
		return err
	}
	if err := m.Blocks.Sync(); err != nil {
		return m.Fail(err)
	}
	if err := m.applyEdits(e, files, edit); err != nil {
		return m.Fail(err)
	}
	parts := e.batch.Parts()
	m.Redo.BeforeAppend(e.number, parts)
	link, err := m.Log.Append(m.Position(), parts, m.recycleLog)
	if err != nil {
		return m.Fail(err)
	}

	m.stampIndex(link)
	m.Redo.Committed(e.number)
	m.removeReplacedIntentLogs()
	m.Index.Committed(e.batch)
	m.Claims.unflushed.Add(e.claimedBytes.Load())
	if frozen != nil {
		frozen.Finish(files)
	}
	m.publish()
	m.commitCount.Add(1)
	m.ages.noteCommit(e)
	m.pacing.learn(e.writtenBytes.Load(), time.Since(start))
	m.hasCommitted = true
	m.durableEpoch.Store(e.number)
	if m.hooks.AfterCommit != nil {
		m.hooks.AfterCommit()
	}
	return nil
}

func (m *Manager) endEpoch() (*Epoch, FrozenFiles) {
	m.gate.Lock()
	defer m.gate.Unlock()
	e := m.epoch
	e.stopTimer()
	m.Redo.EndEpoch()
	m.epoch = m.newEpoch(e.number+1, e.done)
	if m.hooks.Files == nil {
		return e, nil
	}
	return e, m.hooks.Files.Freeze()
}

// recycleLog is for a commit that has no room left for the journal. A checkpoint lets the log reuse its older files.
func (m *Manager) recycleLog() {
	if m.LastCommit() > 0 {
		m.Report("writing a checkpoint on a full disk", m.Checkpoint(context.Background()))
	}
}
