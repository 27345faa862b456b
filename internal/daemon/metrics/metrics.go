// Package metrics serves a daemon's status and its quotas to Prometheus. The names and labels of
// metrics are never removed or changed.
package metrics

import (
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpufs/gpufs/internal/api"
)

// Serve answers on /metrics until the listener is closed. The labels are added to every metric of the mount.
func Serve(listener net.Listener, labels map[string]string, status func() (api.Status, error), quotas func() (Quotas, error), log *slog.Logger) error {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	prometheus.WrapRegistererWith(labels, registry).MustRegister(collector(status), &quotaCollector{list: quotas})
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	routes.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	server := &http.Server{
		Handler: routes, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	return server.Serve(listener)
}

// collector gets one status for each scrape. That makes no commit, and never waits for the store.
type collector func() (api.Status, error)

// Describe sends nothing, because the series depend on the store and on the errors that have occurred.
func (c collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	// A daemon that is finishing or restoring has no figures.
	if status, err := c(); err == nil && status.State == api.Serving {
		for _, m := range metricsOf(status) {
			out <- m
		}
	}
}

func metricsOf(s api.Status) (p page) {
	byEngine := func(name, help string, onGPU, onCPU int64) {
		p.byLabel(prometheus.CounterValue, name, help, "engine", map[string]int64{"gpu": onGPU, "cpu": onCPU})
	}
	u, a, e := s.Usage, s.Activity, s.Engine

	p.flag("failed", "1 if the mount has turned read-only because its store cannot be written, or if a follower has stopped following.", s.Failure != "")
	p.gauge("inodes", "Number of files and directories.", u.Inodes)
	p.gauge("snapshots", "Number of snapshots.", int64(u.Snapshots))
	p.addMasterKey(s.Key)
	p.addSchedule(s.Schedule)
	if s.Scrub != nil {
		p.addScrub(s.Scrub)
	}
	p.gauge("logical_bytes", "Size of the files' data before compression, without holes.", u.LogicalBytes)
	p.gauge("stored_bytes", "Size of the data of the files and the snapshots, after compression.", u.StoredBytes)
	p.gauge("disk_bytes", "Total space that the store occupies.", u.DiskBytes)
	p.gauge("free_bytes", "Space left on the backing disk, or under the cap.", u.FreeBytes)
	p.gauge("max_size_bytes", "Cap on the size of the store, or 0 if there is none.", s.MaxSize.InEffect())
	p.gauge("held_bytes", "Dead space that cannot be freed yet because a running copy still needs its segments.", u.HeldBytes)

	p.counter("written_bytes_total", "Bytes written to files.", a.BytesWritten)
	p.counter("read_bytes_total", "Bytes read from files, not counting hits in the kernel's page cache.", a.BytesRead)
	p.counter("lost_bytes_total", "Bytes written through shared mappings that could not be stored.", a.BytesLost)
	p.counter("commits_total", "Number of commits.", a.Commits)
	p.gauge("write_buffer_used_bytes", "Size of the written blocks that are waiting to be stored.", a.BufferedBytes)
	p.gauge("write_buffer_size_bytes", "Capacity of the write buffer.", a.BufferBytes)
	p.counter("cleaner_moved_bytes_total", "Live bytes that the cleaner has copied.", a.BytesMoved)
	p.counter("cleaner_removed_bytes_total", "Bytes of the segments that the cleaner has removed.", a.BytesRemoved)
	p.gauge("pending_files", "About how many files delta=auto and dedup=auto have yet to look at.", a.PendingFiles)

	byEngine("blocks_compressed_total", "Blocks compressed.", e.GPU.Compressed, e.CPU.Compressed)
	byEngine("blocks_decompressed_total", "Blocks decompressed.", e.GPU.Decompressed, e.CPU.Decompressed)
	p.flag("gpu_in_use", "1 if the mount has a GPU that works.", e.OnGPU)
	p.gauge("gpu_memory_bytes", "GPU memory in use, not counting the driver's context.", e.Device.DeviceBytes)
	p.counter("gpu_batches_total", "Batches processed on the GPU.", e.Device.Batches)
	p.counter("gpu_fallbacks_total", "Batches that failed on the GPU and were redone on the CPU.", e.Fallbacks)
	p.counter("gpu_sent_bytes_total", "Bytes copied to the GPU.", e.Device.BytesToDevice)
	p.counter("gpu_received_bytes_total", "Bytes copied from the GPU.", e.Device.BytesFromDevice)
	p.add(prometheus.CounterValue, "gpu_kernel_seconds_total", "Time spent in GPU kernels, summed over batches.", e.Device.KernelTime.Seconds(), nil)

	p.addRestarts(s.Restarts)
	if s.Health != nil {
		p.addHealth(s.Health)
	}
	return p
}
