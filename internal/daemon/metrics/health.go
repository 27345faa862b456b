package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpufs/gpufs/internal/api"
)

func (p *page) addRestarts(restarts api.Restarts) {
	for cause, count := range restarts.WithAllCauses() {
		p.add(prometheus.CounterValue, "restarts_total", "New daemons since the mount was made.", float64(count), prometheus.Labels{"cause": string(cause)})
	}
}

func (p *page) addHealth(h *api.Health) {
	p.add(prometheus.GaugeValue, "last_commit_age_seconds", "Time since the last commit. It grows on an idle mount.", h.LastCommitAge.Seconds(), nil)
	p.add(prometheus.GaugeValue, "uncommitted_age_seconds", "Age of the oldest change that is not committed, or 0.", h.UncommittedAge.Seconds(), nil)
	p.flag("full", "1 while no space is free, and from a change that is refused for lack of space until there is room again.", h.Full)
	p.flag("intent_log_in_use", "1 while a small fsync can use the intent log, and needs no commit.", h.IntentLog)
	p.byLabel(prometheus.CounterValue, "errors_total", "Requests that failed, apart from ordinary errors.", "errno", h.Errors)
	p.byLabel(prometheus.CounterValue, "ordinary_errors_total", "Requests that got an ordinary error, such as ENOENT.", "errno", h.OrdinaryErrors)
	for operation, latency := range h.Latency {
		p.histogram("request_duration_seconds", "Time that the daemon took for a request.", latency, prometheus.Labels{"operation": operation})
	}
	p.counter("read_cache_hits_total", "Blocks that reads found in the read cache.", h.ReadCache.Hits)
	p.counter("read_cache_misses_total", "Blocks that reads had to load.", h.ReadCache.Misses)
	p.byLabel(prometheus.GaugeValue, "running_jobs", "Jobs that are running.", "kind", h.Jobs)
	var lastBackup int64
	if !h.LastBackup.IsZero() {
		lastBackup = h.LastBackup.Unix()
	}
	p.gauge("last_backup_timestamp_seconds", "Unix time at which the last good gpufs copy of the mount began, or 0 if there has been none.", lastBackup)
	p.addHealing(h.Healing)
	if h.Bucket != nil {
		p.addBucket(h.Bucket)
	}
}

func (p *page) addHealing(h api.Healing) {
	p.flag("heal_backup_failing", "1 if the backup of heal_from could not be used the last time it was needed.", h.Problem != "")
	p.counter("heal_fetched_blocks_total", "Damaged blocks that a backup has supplied.", h.FetchedBlocks)
	p.counter("heal_stored_blocks_total", "Blocks from a backup that were stored again.", h.HealedBlocks)
	p.counter("heal_stored_bytes_total", "Uncompressed bytes of the blocks from a backup that were stored again.", h.HealedBytes)
	p.counter("heal_failures_total", "Times that a backup could not supply a damaged block.", h.Failures)
}

func (p *page) addBucket(b *api.BucketHealth) {
	p.flag("s3_outage", "1 while requests to the bucket keep failing or get no answer.", b.Outage != "")
	p.counter("local_cache_hits_total", "Pieces of objects that reads found in the local cache.", b.LocalCache.Hits)
	p.counter("local_cache_misses_total", "Pieces of objects whose download reads had to wait for.", b.LocalCache.Misses)
	for operation, r := range b.Requests {
		labels := prometheus.Labels{"operation": operation}
		p.add(prometheus.CounterValue, "s3_requests_total", "Requests to the bucket that have ended, including retries.", float64(r.Latency.Count), labels)
		p.add(prometheus.CounterValue, "s3_failures_total", "Requests to the bucket that failed.", float64(r.Failures), labels)
		p.add(prometheus.CounterValue, "s3_retries_total", "Requests to the bucket that repeated a failed one.", float64(r.Retries), labels)
		p.histogram("s3_request_duration_seconds", "Time that a request to the bucket took, including its data.", r.Latency, labels)
	}
}
