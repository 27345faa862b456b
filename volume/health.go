package volume

import "time"

// Health is what shows whether a volume keeps up with its work.
type Health struct {
	// LastCommitAge is the time since the last commit, or since Open. UncommittedAge is the age of the oldest change that is
	// not committed, or zero.
	LastCommitAge, UncommittedAge time.Duration
	// Full is set from the first change that is refused for lack of space, until there has been room for a few seconds.
	// It is also set whenever a writable volume has no free space.
	Full bool
	// IntentLog is set while a small fsync needs no commit.
	IntentLog bool
	// CacheHits and CacheMisses count the blocks that reads have found in the read cache, and those that they had to load.
	CacheHits, CacheMisses int64
	// Jobs counts the running jobs of each kind.
	Jobs map[string]int64
}

// Health never waits for a commit or for the store.
func (v *Volume) Health() Health {
	h := Health{Full: v.txn.Claims.RefusesChanges(), IntentLog: v.txn.UsesIntentLog(), Jobs: v.scheduler.Running()}
	h.LastCommitAge, h.UncommittedAge = v.txn.Ages()
	h.CacheHits, h.CacheMisses = v.txn.Blocks.CacheCounts()
	return h
}
