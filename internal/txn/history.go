package txn

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/store/intentlog"
	"github.com/gpufs/gpufs/internal/store/metalog"
)

// In an encrypted store, each commit has a mark that the next one authenticates (package metalog). This file ties the index to
// that chain. Before the index takes any change of a commit, it gets the commit's link as its stamp. So the stamp names the
// index's last commit or the one after, and gives the mark of the last commit either way. Only an index file that a crash has
// interrupted can have a stamp that is further ahead, and recovery then asks the journal.

func (d *Metadata) isEncrypted() bool { return d.backing.Keys != nil }

// stampIndex comes before the index or the redo log takes a commit, which must be durable.
func (d *Metadata) stampIndex(link metalog.Link) {
	if d.isEncrypted() {
		d.Index.SetStamp(link.Stamp())
	}
}

// Position returns the index's last commit with its mark. The caller must keep the index from taking another meanwhile.
func (d *Metadata) Position() metalog.Position {
	position, _ := metalog.ParseStamp(d.Index.Stamp()).At(d.LastCommit())
	return position
}

// shortMarkOf ties the redo log to the chain. Nobody without the key can choose a mark, so half of one is enough.
func (d *Metadata) shortMarkOf(commit uint64) uint64 {
	position, _ := metalog.ParseStamp(d.Index.Stamp()).At(commit)
	return binary.LittleEndian.Uint64(position.Mark[:])
}

// replayCommit applies a commit that has been read from the log. If the index refuses it, it stays at its position.
func (d *Metadata) replayCommit(link metalog.Link, parts ...[]byte) error {
	before := d.Index.Stamp()
	// The stamp of an interrupted index file stays until the replay has passed it.
	if link.Commit >= metalog.ParseStamp(before).Commit {
		d.stampIndex(link)
	}
	err := d.Index.Replay(link.Commit, parts...)
	if err != nil {
		d.Index.SetStamp(before)
	}
	return err
}

// errOtherHistory is like the error for a journal that lacks commits, since a later checkpoint can still bring the index up to date.
var errOtherHistory = fmt.Errorf("the index file or the log is %w: they are not of one history", blockstore.ErrDamaged)

// locateIndex returns the position of an index that has just been opened or built. It first makes sure that the journal has any
// later commits of which the file has a part.
func (d *Metadata) locateIndex() (metalog.Position, error) {
	commit, stamp := d.LastCommit(), metalog.ParseStamp(d.Index.Stamp())
	switch {
	case !d.isEncrypted() || stamp.Commit == commit:
		return d.Position(), nil
	case stamp.Commit < commit:
		return metalog.Position{}, errOtherHistory
	}
	position, found, err := d.Log.Trace(commit, stamp.Position)
	if err == nil && !found {
		err = errOtherHistory
	}
	return position, err
}

// logHasOtherHistory reports whether the log has another commit under the number of the index's last. Replaying any later commit
// would show that, so this is for an index that the journal had nothing to add to.
func (d *Metadata) logHasOtherHistory() (bool, error) {
	position := d.Position()
	if position.Mark == (metalog.Mark{}) {
		return false, nil
	}
	mark, err := d.Log.MarkOf(position.Commit)
	return mark != metalog.Mark{} && mark != position.Mark, err
}

// checkSameHistory compares a position of the log with the index, if the index still knows that commit's mark.
func (d *Metadata) checkSameHistory(logged metalog.Position) error {
	if own, known := metalog.ParseStamp(d.Index.Stamp()).At(logged.Commit); known && own != logged {
		return fmt.Errorf("the log is %w: its commit %d is not the one that the index has", blockstore.ErrDamaged, logged.Commit)
	}
	return nil
}

// ResealLog replaces the journal, the checkpoint and the intent log, so that none is under an older master key than the one that
// was current at the call. It does not erase the bytes that spare files keep of them.
func (m *Manager) ResealLog(ctx context.Context) error {
	if err := m.CloseIntentLog(ctx); err != nil {
		return err
	}
	// A checkpoint keeps a journal file that has got a later commit meanwhile, but ends the appends to it. The next one removes it.
	for range 2 {
		if err := m.Commit(ctx, nil); err != nil {
			return err
		}
		if err := m.Checkpoint(ctx); err != nil {
			return err
		}
	}
	// After a power cut, a removed file that came back would need a key that is gone by then.
	return m.syncNames(blockstore.Journal, blockstore.Checkpoint, intentlog.Kind)
}
