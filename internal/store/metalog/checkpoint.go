package metalog

import "slices"

func (l *Log) hasCheckpoint(commit uint64) bool { return slices.Contains(l.Checkpoints(), commit) }

func (l *Log) checkpointParts(commit uint64) Parts {
	return func(each func([]byte) error) error { return l.framed.ReadCheckpoint(commit, each) }
}

// ReadCheckpoint calls each with the parts of a checkpoint, and returns its position. It can fail after some calls.
func (l *Log) ReadCheckpoint(commit uint64, each func(part []byte) error) (Position, error) {
	if l.keys == nil {
		return Position{Commit: commit}, l.framed.ReadCheckpoint(commit, each)
	}
	m := expectMessage(l.keys, forCheckpoint, commit)
	err := m.openAll(l.checkpointParts(commit), each)
	return Position{commit, m.Follows}, err
}

// WriteCheckpoint stores all records as they are at a position, and removes the files that this replaces. A checkpoint that the
// log already has for that commit is kept only if it opens, and is of the same history.
func (l *Log) WriteCheckpoint(at Position, export Parts) error {
	if l.keys == nil {
		return l.framed.WriteCheckpoint(at.Commit, export)
	}
	// On a full disk the export runs twice, and each run needs a key of its own.
	sealed := func(each func([]byte) error) error {
		m, err := newMessage(l.keys, forCheckpoint, at.Commit, at.Mark)
		if err != nil {
			return err
		}
		return m.sealAll(export)(each)
	}
	return l.framed.WriteCheckedCheckpoint(at.Commit, sealed, func() error {
		m := expectMessage(l.keys, forCheckpoint, at.Commit)
		return m.openAll(l.checkpointParts(at.Commit), func([]byte) error { return m.checkFollows(at.Mark) })
	})
}
