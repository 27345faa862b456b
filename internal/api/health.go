package api

import (
	"maps"
	"time"
)

// RestartCause says why a mount got a new daemon.
type RestartCause string

// The causes. They are labels of a metric, so they never change.
const (
	// RestartRequested is gpufs restart, or anything that runs it.
	RestartRequested RestartCause = "requested"
	// RestartCrash is a daemon that was killed, or that panicked.
	RestartCrash RestartCause = "crash"
	// RestartGPU is a daemon whose CUDA context had become unusable.
	RestartGPU RestartCause = "gpu"
)

// Restarts counts the new daemons of a mount by their cause. A cause that has not occurred may be missing.
type Restarts map[RestartCause]int64

// WithAllCauses returns a copy that also has the causes that have not occurred.
func (r Restarts) WithAllCauses() Restarts {
	all := Restarts{RestartRequested: 0, RestartCrash: 0, RestartGPU: 0}
	maps.Copy(all, r)
	return all
}

// Health is what shows whether a mount is in trouble. Its counters start with the daemon.
type Health struct {
	// LastCommitAge grows on an idle mount. UncommittedAge is the age of the oldest change that is not committed, or zero.
	LastCommitAge  time.Duration `json:"last_commit_age_nanoseconds"`
	UncommittedAge time.Duration `json:"uncommitted_age_nanoseconds"`
	// Full is set from the first change that is refused for lack of space, until there has been room for a few seconds.
	Full bool `json:"full"`
	// IntentLog is set while a small fsync needs no commit.
	IntentLog bool `json:"intent_log"`
	// Errors and OrdinaryErrors count replies by the name of their errno. Ordinary ones, such as ENOENT, are part of normal work.
	Errors         map[string]int64 `json:"errors"`
	OrdinaryErrors map[string]int64 `json:"ordinary_errors"`
	// Latency has the keys read, write and fsync.
	Latency   map[string]Histogram `json:"latency"`
	ReadCache CacheCounts          `json:"read_cache"`
	// Jobs counts the running jobs of each kind.
	Jobs map[string]int64 `json:"jobs"`
	// LastBackup is when the last good gpufs copy of the mount began. It is left out if there has been none.
	LastBackup time.Time `json:"last_backup,omitzero"`
	Healing    Healing   `json:"healing"`
	// Bucket is nil for a folder.
	Bucket *BucketHealth `json:"bucket,omitempty"`
}

// BucketHealth describes the requests to a bucket.
type BucketHealth struct {
	// Outage says how the present outage began, or is empty.
	Outage     Text                      `json:"outage"`
	Requests   map[string]BucketRequests `json:"requests"`
	LocalCache CacheCounts               `json:"local_cache"`
}

// BucketRequests counts the requests of one kind. A retry is a request of its own.
type BucketRequests struct {
	Latency  Histogram `json:"latency"`
	Failures int64     `json:"failures"`
	Retries  int64     `json:"retries"`
}

// CacheCounts counts the lookups in a cache.
type CacheCounts struct {
	Hits   int64 `json:"hits"`
	Misses int64 `json:"misses"`
}

// Histogram counts durations.
type Histogram struct {
	Count int64         `json:"count"`
	Sum   time.Duration `json:"sum_nanoseconds"`
	// Buckets are in ascending order, and cumulative.
	Buckets []HistogramBucket `json:"buckets"`
}

// HistogramBucket counts the durations up to a bound.
type HistogramBucket struct {
	Bound time.Duration `json:"max_nanoseconds"`
	Count int64         `json:"count"`
}
