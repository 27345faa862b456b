package index

// ChangedSince reports whether a program has changed any file since the snapshot of a commit. r must see committed changes only.
// keepGoing is called for each record, and its error ends the search.
//
// Every change that a program makes sets the change time of an inode, and a new or a deleted file changes its directory. So
// only the snapshot's inodes that have since moved to the history need a look. Reads, recompression, deduplication and deltas
// rewrite inodes too, but leave that time alone.
func (r Reader) ChangedSince(commit uint64, keepGoing func() error) (changed bool, err error) {
	replaced := Lifetimes{LastBirth: commit, FirstDeath: commit + 1, LastDeath: Alive}
	err = r.HistoryOf([]Lifetimes{replaced}, func(v Version) error {
		if err := keepGoing(); err != nil || v.key.table() != tableInodes {
			return err
		}
		ino, _, err := v.key.splitInode()
		if err != nil {
			return err
		}
		old, err := v.Inode()
		if err := r.skipUnknown(err); err != nil {
			return err
		}
		live, found, err := r.Inode(ino)
		if err != nil || found && live.Ctime.Equal(old.Ctime) {
			return err
		}
		changed = true
		return ErrStop
	})
	return changed, err
}
