package tests

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// meeting holds each request until the given number have arrived. It reports whether they did, which they cannot if each waits
// for the one before.
func meeting(count int64) (f fault, met func() bool) {
	var arrived atomic.Int64
	var gaveUp atomic.Bool
	all := make(chan struct{})
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if arrived.Add(1) == count {
			close(all)
		}
		select {
		case <-all:
		case <-time.After(20 * time.Second):
			gaveUp.Store(true)
		}
		server.ServeHTTP(w, r)
	}, func() bool { return arrived.Load() >= count && !gaveUp.Load() }
}

// downloadLog records the requests for segments.
type downloadLog struct {
	mu              sync.Mutex
	requests, bytes int
}

func (l *downloadLog) record(w http.ResponseWriter, r *http.Request, server http.Handler) {
	var first, last int
	if _, err := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last); err == nil && strings.Contains(r.URL.Path, "/segments/") {
		l.mu.Lock()
		l.requests, l.bytes = l.requests+1, l.bytes+last+1-first
		l.mu.Unlock()
	}
	server.ServeHTTP(w, r)
}

// downloadsOf returns the requests and bytes that a new machine downloads for some reads.
func (m *mount) downloadsOf(p *proxy, read func()) (requests, bytes int) {
	m.unmount()
	m.forgetLocalState()
	m.mount()
	var log downloadLog
	p.inject(log.record)
	read()
	m.remount()
	log.mu.Lock()
	defer log.mu.Unlock()
	return log.requests, log.bytes
}

func TestFsyncUploadsItsLastBatchOverSeveralConnections(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t), "codec=none")
	m.start()
	for size, connections := range map[int]int{3 << 20: 1, 12 << 20: 4} {
		name, data := fmt.Sprint(size), sample.Random.Make(1, size)
		// On a busy machine the writing can pause, and an earlier commit then takes a part of the file.
		for attempt := 1; ; attempt++ {
			together, met := meeting(int64(connections))
			var puts atomic.Int64
			p.inject(only(http.MethodPut, "/segments/", func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				puts.Add(1)
				together(w, r, server)
			}))
			require.NoError(t, writeDurably(m.path(name), data))
			if met() && int(puts.Load()) == connections {
				break
			}
			require.Less(t, attempt, 4, "%d bytes took %d requests", size, puts.Load())
		}
		m.remount()
		m.requireHas(name, data)
	}
}

func TestFsyncFailsIfOnePartOfItsLastBatchIsRefused(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t), "codec=none")
	m.mount()
	kept := sample.Random.Make(1, blockSize)
	require.NoError(t, writeDurably(m.path("kept"), kept))
	m.unmount()
	patient := m.options
	m.options = append(slices.Clone(patient), "timeout=2s")
	m.mount()
	var refused atomic.Pointer[string]
	p.inject(only(http.MethodPut, "/segments/", func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		refused.CompareAndSwap(nil, new(r.URL.Path))
		only(http.MethodPut, *refused.Load(), refuse(http.StatusServiceUnavailable, "SlowDown"))(w, r, server)
	}))
	require.Error(t, writeDurably(m.path("lost"), sample.Random.Make(2, 8<<20)))
	p.inject(nil)
	gpufs(t, "unmount", m.point)
	m.options = patient
	m.start().requireHas("kept", kept)
	require.NoFileExists(t, m.path("lost"))
}

func TestDownloadsOfALargeFileMatchWhatIsRead(t *testing.T) {
	const size = 128 << 20
	m, p := onBucket(t, newBucketStore(t), "codec=none")
	data := sample.Random.Make(1, 16<<20)
	before := m.start().commits()
	m.writeStreams(1, size/len(data), data)
	// A busy machine makes more commits, and each may split a batch.
	segments, commits := len(objectsOf(t, m.store, "segments/")), int(m.commits()-before)
	require.LessOrEqual(t, segments, size/len(data)+5*commits, "most batches must not be split")

	requests, bytes := m.downloadsOf(p, func() { m.readStreams(1, size/len(data), data) })
	stored := size
	if allEncrypted {
		const tagSize = 16
		stored += size / blockSize * tagSize
	}
	require.Equal(t, stored, bytes)
	require.LessOrEqual(t, requests, 3*segments+20)

	readAt := func(offset int64, length int) func() {
		return func() {
			file := m.open("0", os.O_RDONLY)
			_, err := io.ReadFull(io.NewSectionReader(file, offset, size), make([]byte, length))
			require.NoError(t, errors.Join(err, file.Close()))
		}
	}
	_, bytes = m.downloadsOf(p, readAt(0, 2<<20))
	require.LessOrEqual(t, bytes, size/2)

	requests, bytes = m.downloadsOf(p, readAt(100<<20+blockSize, 4096))
	require.Equal(t, 1, requests)
	require.LessOrEqual(t, bytes, 512<<10)
}

func TestFirstDownloadOfAStreamUsesSeveralConnections(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t), "codec=none", "io=direct")
	// One segment holds the whole file.
	data := sample.Random.Make(1, 7<<19)
	m.start().write("file", data)
	m.remount()
	together, met := meeting(3)
	p.inject(only(http.MethodGet, "/segments/", together))
	m.requireHas("file", data)
	require.True(t, met())
}
