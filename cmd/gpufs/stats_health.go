package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/text/human"
)

// healthStats is a part of the output of stats --json.
type healthStats struct {
	LastCommitAgeSeconds  float64                 `json:"last_commit_age_seconds"`
	UncommittedAgeSeconds float64                 `json:"uncommitted_age_seconds"`
	Full                  bool                    `json:"full"`
	IntentLog             bool                    `json:"intent_log"`
	Errors                map[string]int64        `json:"errors"`
	OrdinaryErrors        map[string]int64        `json:"ordinary_errors"`
	Latency               map[string]latencyStats `json:"latency"`
	ReadCache             cacheStats              `json:"read_cache"`
	Jobs                  map[string]int64        `json:"jobs"`
	LastBackup            time.Time               `json:"last_backup,omitempty"`
	Healing               healingStats            `json:"healing"`
	Bucket                *bucketStats            `json:"bucket,omitempty"`
}

type bucketStats struct {
	Outage     string                        `json:"outage"`
	Requests   map[string]bucketRequestStats `json:"requests"`
	LocalCache cacheStats                    `json:"local_cache"`
}

type bucketRequestStats struct {
	Latency  latencyStats `json:"latency"`
	Failures int64        `json:"failures"`
	Retries  int64        `json:"retries"`
}

type cacheStats struct {
	Hits   int64 `json:"hits"`
	Misses int64 `json:"misses"`
}

type latencyStats struct {
	Count      int64           `json:"count"`
	SumSeconds float64         `json:"sum_seconds"`
	Buckets    []latencyBucket `json:"buckets"`
}

type latencyBucket struct {
	MaxSeconds float64 `json:"max_seconds"`
	Count      int64   `json:"count"`
}

func healthOf(h *api.Health) *healthStats {
	if h == nil {
		return nil
	}
	out := &healthStats{
		LastCommitAgeSeconds: h.LastCommitAge.Seconds(), UncommittedAgeSeconds: h.UncommittedAge.Seconds(), Full: h.Full,
		IntentLog: h.IntentLog, Errors: h.Errors, OrdinaryErrors: h.OrdinaryErrors, Latency: map[string]latencyStats{},
		ReadCache: cacheStats(h.ReadCache), Jobs: h.Jobs, LastBackup: h.LastBackup, Healing: healingOf(h.Healing),
	}
	for operation, latency := range h.Latency {
		out.Latency[operation] = latencyOf(latency)
	}
	if b := h.Bucket; b != nil {
		out.Bucket = &bucketStats{string(b.Outage), map[string]bucketRequestStats{}, cacheStats(b.LocalCache)}
		for operation, r := range b.Requests {
			out.Bucket.Requests[operation] = bucketRequestStats{latencyOf(r.Latency), r.Failures, r.Retries}
		}
	}
	return out
}

func latencyOf(h api.Histogram) latencyStats {
	out := latencyStats{Count: h.Count, SumSeconds: h.Sum.Seconds()}
	for _, b := range h.Buckets {
		out.Buckets = append(out.Buckets, latencyBucket{b.Bound.Seconds(), b.Count})
	}
	return out
}

func (h *healthStats) isFull() bool { return h != nil && h.Full }

func (h *healthStats) outage() string {
	if h == nil || h.Bucket == nil {
		return ""
	}
	return h.Bucket.Outage
}

func (h *healthStats) print() {
	commits := fmt.Sprintf("the last was %v ago", durationOf(h.LastCommitAgeSeconds).Round(time.Second))
	if h.UncommittedAgeSeconds > 0 {
		commits += fmt.Sprintf("; a change has waited for %v", durationOf(h.UncommittedAgeSeconds).Round(time.Second))
	} else {
		commits += "; no change is waiting"
	}
	if h.IntentLog {
		commits += "; small fsyncs use the intent log"
	}
	printRow("commits", commits)
	if !h.LastBackup.IsZero() {
		printRow("backup", "the last good one began at "+h.LastBackup.Local().Format(time.DateTime))
	}
	h.Healing.print()
	printCounts("errors", h.Errors)
	printCounts("running", h.Jobs)
	for _, operation := range []string{"read", "write", "fsync"} {
		if latency := h.Latency[operation]; latency.Count > 0 {
			printRow(operation+"s", latency.String())
		}
	}
	h.ReadCache.print("read cache")
	if h.Bucket == nil {
		return
	}
	h.Bucket.LocalCache.print("local cache")
	for _, operation := range slices.Sorted(maps.Keys(h.Bucket.Requests)) {
		if r := h.Bucket.Requests[operation]; r.Latency.Count > 0 {
			printRow("S3 "+operation, fmt.Sprintf("%v; %d failed, %s", r.Latency, r.Failures, human.Count(r.Retries, "retry", "retries")))
		}
	}
}

// printCounts prints a row such as "3 EIO, 1 ENOSPC", unless all counts are zero.
func printCounts[Key ~string](label string, counts map[Key]int64) {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(counts)) {
		if counts[key] > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", counts[key], key))
		}
	}
	if len(parts) > 0 {
		printRow(label, strings.Join(parts, ", "))
	}
}

func (c cacheStats) print(label string) {
	if lookups := c.Hits + c.Misses; lookups > 0 {
		printRow(label, fmt.Sprintf("%.1f%% hits in %s", 100*float64(c.Hits)/float64(lookups), human.Count(lookups, "lookup", "lookups")))
	}
}

func (l latencyStats) String() string {
	return fmt.Sprintf("%s, half %s, 99%% %s", human.Count(l.Count, "request", "requests"), l.percentile(50), l.percentile(99))
}

// percentile gives the bound of the bucket that has a percentile, as in "within 250µs".
func (l latencyStats) percentile(percent int64) string {
	var bound time.Duration
	for _, b := range l.Buckets {
		bound = durationOf(b.MaxSeconds)
		if 100*b.Count >= percent*l.Count {
			return fmt.Sprint("within ", bound)
		}
	}
	return fmt.Sprint("not within ", bound)
}

func durationOf(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second)).Round(time.Microsecond)
}
