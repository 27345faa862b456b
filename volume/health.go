package volume

import "github.com/gpufs/gpufs/internal/private"

func (v privateVolume) Health() private.Health {
	h := private.Health{Full: v.txn.Claims.RefusesChanges(), IntentLog: v.txn.UsesIntentLog(), Jobs: v.scheduler.Running()}
	h.LastCommitAge, h.UncommittedAge = v.txn.Ages()
	h.CacheHits, h.CacheMisses = v.txn.Blocks.CacheCounts()
	h.LastBackup = v.lastBackup.Time(v.txn)
	h.Healing = v.healer.Status()
	return h
}
