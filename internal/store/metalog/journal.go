package metalog

import (
	"errors"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/store"
)

// files has the methods of blockstore.Log that neither read nor write a part. Log passes on only these, so that nothing can
// reach an encrypted store in clear by mistake.
type files interface {
	Relist() error
	Files() []blockstore.Name
	Checkpoints() []uint64
	Usage() (journal, checkpoints int64)
	Padding() int64
	Witnessed() uint64
	AcceptLoss(last uint64) error
	Abandon(after uint64) error
	SyncTail() error
	Close() error
}

// Log is a store's newest checkpoint and its journal. Its methods are like those of blockstore.Log.
type Log struct {
	files
	framed *blockstore.Log
	keys   *crypt.Keyring // nil in a plain store
}

// Open lists the log's files.
func Open(backing *store.Store, space *blockstore.Space) (*Log, error) {
	framed, err := blockstore.OpenLog(backing.Disk, space, backing.Superblock.ID)
	return &Log{files: framed, framed: framed, keys: backing.Keys}, err
}

// Append makes the commit that follows a position durable. See blockstore.Log.AppendOrCheckpoint.
func (l *Log) Append(after Position, parts [][]byte, checkpoint func()) (Link, error) {
	if l.keys == nil {
		return after.followedBy(Mark{}), l.framed.AppendOrCheckpoint(after.Commit+1, parts, checkpoint)
	}
	m, err := newMessage(l.keys, forCommit, after.Commit+1, after.Mark)
	if err != nil {
		return Link{}, err
	}
	sealed := make([][]byte, len(parts))
	for i, part := range parts {
		sealed[i] = m.seal(part, i == len(parts)-1)
	}
	return after.followedBy(m.Salt), l.framed.AppendOrCheckpoint(m.commit, sealed, checkpoint)
}

// Fence appends an empty commit that keeps an earlier writer from using its number. A fence is never removed, so it is not
// sealed: it would outlive its key. One that is put in the place of a real commit has the wrong mark for the commit after it.
func (l *Log) Fence(after Position) (Link, error) {
	return after.followedBy(after.Mark), l.framed.Fence(after.Commit + 1)
}

// Apply takes a whole commit.
type Apply func(link Link, parts [][]byte) error

// Replay calls apply with each commit that follows a position, and returns the last commit that the journal holds.
func (l *Log) Replay(after Position, apply Apply) (last uint64, err error) {
	return l.framed.Replay(after.Commit, l.opener(after.Mark, true, apply))
}

// Follow is like Replay, for the commits that another machine has made since the log was listed.
func (l *Log) Follow(after Position, apply Apply) error {
	return l.framed.Follow(after.Commit, l.opener(after.Mark, true, apply))
}

// Scan is like Replay, for a caller that does not know the mark of the commit that it starts after. Fences that come before any
// other commit get zero marks.
func (l *Log) Scan(after uint64, apply Apply) (last uint64, err error) {
	return l.framed.Replay(after, l.opener(Mark{}, false, apply))
}

// opener returns a function that opens consecutive commits. It checks that each continues the one before.
func (l *Log) opener(mark Mark, markIsKnown bool, apply Apply) func(uint64, [][]byte) error {
	return func(commit uint64, parts [][]byte) (err error) {
		if l.keys == nil || len(parts) == 1 && len(parts[0]) == 0 {
			return apply(Link{Position{commit, mark}, mark}, parts)
		}
		m := expectMessage(l.keys, forCommit, commit)
		for i := range parts {
			parts[i], err = m.open(parts[i])
			if err != nil {
				return err
			}
		}
		if err := m.checkEnded(); err != nil {
			return err
		}
		if markIsKnown {
			if err := m.checkFollows(mark); err != nil {
				return err
			}
		}
		mark, markIsKnown = m.Salt, true
		return apply(Link{Position{commit, m.Salt}, m.Follows}, parts)
	}
}

// errFound ends a reading early.
var errFound = errors.New("found")

// MarkOf returns the mark that the log gives a commit. That is zero if the log no longer has the commit, or if it is damaged.
func (l *Log) MarkOf(commit uint64) (Mark, error) {
	for ; commit > 0; commit-- {
		// A fence has the mark of the commit before it.
		if mark, isFence, err := l.readMark(commit); !isFence {
			return mark, err
		}
	}
	return Mark{}, nil
}

func (l *Log) readMark(commit uint64) (mark Mark, isFence bool, err error) {
	if l.hasCheckpoint(commit) {
		m := expectMessage(l.keys, forCheckpoint, commit)
		err = m.openAll(l.checkpointParts(commit), func([]byte) error {
			mark = m.Follows
			return errFound
		})
	} else {
		_, err = l.Scan(commit-1, func(link Link, _ [][]byte) error {
			mark, isFence = link.Mark, link.Mark == Mark{}
			return errFound
		})
	}
	if errors.Is(err, errFound) || store.IsLost(err) {
		return mark, isFence, nil
	}
	return mark, false, err
}

// Trace reads the journal from one commit on, until it meets a later one. If that has the given mark, Trace returns the position
// of the first. It reports false if the journal ends before, or has another history.
func (l *Log) Trace(from uint64, to Position) (start Position, found bool, err error) {
	start.Commit = from
	onlyFences := true
	_, err = l.Scan(from, func(link Link, _ [][]byte) error {
		if onlyFences && link.Mark != (Mark{}) {
			start.Mark, onlyFences = link.Previous, false
		}
		if link.Commit < to.Commit {
			return nil
		}
		found = link.Position == to
		return errFound
	})
	if errors.Is(err, errFound) {
		err = nil
	}
	return start, found, err
}
