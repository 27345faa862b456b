package toapi

import (
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/measure"
)

// ordinaryErrors are the answers that a healthy filesystem gives to what programs ask of it. EINTR goes only to a program
// that is being killed.
var ordinaryErrors = []syscall.Errno{
	unix.E2BIG, unix.EACCES, unix.EAGAIN, unix.EDQUOT, unix.EEXIST, unix.EFBIG, unix.EINTR, unix.EINVAL, unix.EISDIR, unix.ELOOP, unix.EMLINK,
	unix.ENAMETOOLONG, unix.ENODATA, unix.ENOENT, unix.ENOSYS, unix.ENOTDIR, unix.ENOTEMPTY, unix.ENOTTY, unix.ENXIO,
	unix.EOPNOTSUPP, unix.EPERM, unix.ERANGE, unix.EXDEV,
}

// Health gathers the counters of a volume, its mount and its store.
func Health(v private.Health, requests measure.RequestCounts, opened *store.Opened) *api.Health {
	h := &api.Health{
		LastCommitAge: v.LastCommitAge, UncommittedAge: v.UncommittedAge, Full: v.Full, IntentLog: v.IntentLog, Jobs: v.Jobs,
		LastBackup: v.LastBackup,
		ReadCache:  api.CacheCounts{Hits: v.CacheHits, Misses: v.CacheMisses},
		// Prometheus misses the first increase of a counter that it has never seen at zero.
		Errors: map[string]int64{"EIO": 0, "ENOSPC": 0, "EROFS": 0, "ESTALE": 0}, OrdinaryErrors: map[string]int64{"ENOENT": 0, "EDQUOT": 0},
		Latency: map[string]api.Histogram{
			"read": histogram(requests.Latency[measure.Read]), "write": histogram(requests.Latency[measure.Write]),
			"fsync": histogram(requests.Latency[measure.Fsync]),
		},
	}
	h.Healing = api.Healing{
		From: api.Text(v.Healing.From), Problem: ErrorText(v.Healing.Problem), FetchedBlocks: v.Healing.FetchedBlocks,
		HealedBlocks: v.Healing.HealedBlocks, HealedBytes: v.Healing.HealedBytes, Failures: v.Healing.Failures,
	}
	for number, count := range requests.Errors {
		errno := syscall.Errno(number)
		switch {
		case count == 0:
		case slices.Contains(ordinaryErrors, errno):
			h.OrdinaryErrors[unix.ErrnoName(errno)] = count
		default:
			h.Errors[unix.ErrnoName(errno)] = count
		}
	}
	if b, ok := opened.BucketHealth(); ok {
		h.Bucket = &api.BucketHealth{
			Outage: api.Text(b.Outage), Requests: map[string]api.BucketRequests{},
			LocalCache: api.CacheCounts{Hits: b.CacheHits, Misses: b.CacheMisses},
		}
		for name, r := range b.Requests {
			h.Bucket.Requests[name] = api.BucketRequests{Latency: histogram(r.Latency), Failures: r.Failures, Retries: r.Retries}
		}
	}
	return h
}

func histogram(d measure.Durations) api.Histogram {
	h := api.Histogram{Sum: d.Sum}
	for i, count := range d.Counts {
		h.Count += count
		if i < len(measure.Bounds) {
			h.Buckets = append(h.Buckets, api.HistogramBucket{Bound: measure.Bounds[i], Count: h.Count})
		}
	}
	return h
}
