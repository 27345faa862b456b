package tests

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// metricsPage scrapes a mount's metrics, which makes no commit.
type metricsPage struct {
	t   testing.TB
	url string
}

func (m *mount) metricsPage() metricsPage { return metricsPage{m.t, m.stats().Metrics} }

func (p metricsPage) text() string {
	reply, err := http.Get(p.url)
	require.NoError(p.t, err)
	text, err := io.ReadAll(reply.Body)
	require.NoError(p.t, err)
	require.NoError(p.t, reply.Body.Close())
	return string(text)
}

var mountpointLabel = regexp.MustCompile(`\{mountpoint="[^"]*"\}|mountpoint="[^"]*",|,mountpoint="[^"]*"`)

// values returns the mount's series, without the label mountpoint.
func (p metricsPage) values() map[string]float64 {
	values := map[string]float64{}
	for line := range strings.Lines(mountpointLabel.ReplaceAllString(p.text(), "")) {
		if series, number, _ := strings.Cut(strings.TrimSpace(line), " "); strings.HasPrefix(series, "gpufs_") {
			value, err := strconv.ParseFloat(number, 64)
			require.NoError(p.t, err)
			values[series] = value
		}
	}
	return values
}

func (p metricsPage) get(series string) float64 {
	value, found := p.values()["gpufs_"+series]
	require.True(p.t, found, series)
	return value
}

func (p metricsPage) await(series string, want float64) {
	eventually(p.t, func() bool { return p.get(series) == want })
}

func countInFile(t testing.TB, path, text string) int {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return strings.Count(string(content), text)
}

func TestRequestsAreCountedAndAnIdleMountIsNotStuck(t *testing.T) {
	needFolder(t)
	m := mounted(t, "metrics=0", "io=direct", "engine=cpu")
	m.write("stored", sample.Text.Make(1, 3*blockSize))
	m.remount()
	page := m.metricsPage()
	file := m.open("file", os.O_RDWR|os.O_CREATE)
	const syncs = 12
	for range syncs {
		_, err := file.Write(sample.Random.Make(1, 1000))
		require.NoError(t, err)
		require.NoError(t, file.Sync())
	}
	require.EqualValues(t, 1, page.get("intent_log_in_use"))
	require.NoError(t, file.Close())
	require.ErrorIs(t, syscall.Removexattr(m.path("file"), "user.missing"), syscall.ENODATA)
	m.stats()
	for range 2 {
		require.NoError(t, readAt(m.path("stored"), blockSize+10))
	}

	values := page.values()
	for series, want := range map[string]float64{
		`request_duration_seconds_count{operation="write"}`: syncs, `request_duration_seconds_count{operation="fsync"}`: syncs,
		`request_duration_seconds_count{operation="read"}`: 2, `request_duration_seconds_bucket{operation="read",le="300"}`: 2,
		`errors_total{errno="EIO"}`: 0, `restarts_total{cause="crash"}`: 0, "full": 0,
	} {
		series = "gpufs_" + series
		require.Contains(t, values, series)
		require.Equal(t, want, values[series], series)
	}
	require.Positive(t, values[`gpufs_ordinary_errors_total{errno="ENODATA"}`])
	require.NotContains(t, values, `gpufs_errors_total{errno="ENODATA"}`)
	require.NotContains(t, values, "gpufs_s3_outage")
	require.Positive(t, values["gpufs_read_cache_hits_total"])
	eventually(t, func() bool {
		return page.get("last_commit_age_seconds") > 1 && page.get("uncommitted_age_seconds") == 0
	})
	require.Regexp(t, `(?m)^fsyncs +12 requests, half within .+, 99% within`, m.run("stats", m.point).ok(t))
	require.Regexp(t, `"fsync": \{\s+"count": 12,`, m.run("stats", m.point, "--json").ok(t))
	require.NotContains(t, m.run("stats", m.point).ok(t), "ENODATA")
}

// readAt reads one byte of a file.
func readAt(path string, offset int64) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	_, err = file.ReadAt(make([]byte, 1), offset)
	return err
}

func TestAFullDiskIsLoggedOnceAtItsStartAndItsEnd(t *testing.T) {
	t.Parallel()
	m := mountedOnSmallDisk(t, "64m", "metrics=0", "engine=cpu")
	page, log := m.metricsPage(), m.stats().Log
	neighbour := filepath.Join(filepath.Dir(m.store), "neighbour")
	require.NoError(t, os.WriteFile(neighbour, make([]byte, 40<<20), 0o600))
	data := sample.Random.Make(1, 32<<20)
	for range 3 {
		require.ErrorIs(t, os.WriteFile(m.path("large"), data, 0o600), syscall.ENOSPC)
		require.EqualValues(t, 1, page.get("full"))
	}
	require.GreaterOrEqual(t, page.get(`errors_total{errno="ENOSPC"}`), 3.0)
	require.Regexp(t, `(?m)^FULL .*\n(.*\n)*errors +\d+ ENOSPC`, m.run("stats", m.point).ok(t))

	// The mount is idle when the room comes back.
	require.NoError(t, os.Remove(neighbour))
	page.await("full", 0)
	eventually(t, func() bool { return countInFile(t, log, "has room again") == 1 })
	require.Equal(t, 1, countInFile(t, log, "refused with ENOSPC"))
}

func TestAnOutageIsLoggedOnceAtItsStartAndItsEnd(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"hanging", "refusing segments"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			m, p := onBucket(t, newBucketStore(t), "metrics=0", "lease=1")
			page, log := m.start().metricsPage(), m.stats().Log
			over := make(chan struct{})
			// The lease is renewed all the time, so with only segments refused, failures alternate with successes.
			trouble := only(http.MethodPut, "segments", refuse(http.StatusServiceUnavailable, "SlowDown"))
			if kind == "hanging" {
				trouble = func(w http.ResponseWriter, r *http.Request, server http.Handler) {
					select {
					case <-over:
						server.ServeHTTP(w, r)
					case <-t.Context().Done():
					}
				}
			}
			p.inject(trouble)
			synced := make(chan error, 1)
			go func() { synced <- writeDurably(m.path("file"), sample.Text.Make(1, 100000)) }()
			page.await("s3_outage", 1)
			eventually(t, func() bool { return page.get("uncommitted_age_seconds") > 9 })
			require.Zero(t, page.get("failed"))
			require.Contains(t, m.run("stats", m.point, "--count=1", "--interval=0.01").ok(t), "(OUTAGE)")
			require.Regexp(t, `(?m)^OUTAGE .*(gets no answer|503 SlowDown)`, m.run("stats", m.point).ok(t))

			p.inject(nil)
			close(over)
			require.NoError(t, <-synced)
			page.await("s3_outage", 0)
			page.await("uncommitted_age_seconds", 0)
			eventually(t, func() bool { return countInFile(t, log, "outage of the bucket has ended") == 1 })
			require.Equal(t, 1, countInFile(t, log, "outage of the bucket has begun"))
			require.LessOrEqual(t, countInFile(t, log, "repeating a request"), 1)
		})
	}
}

func TestBucketRequestsCacheHitsAndJobsAreCounted(t *testing.T) {
	t.Parallel()
	m, p := onBucket(t, newBucketStore(t), "metrics=0", "io=direct")
	m.start().write("file", sample.Random.Make(1, 3*blockSize))
	m.unmount()
	m.forgetLocalState()
	m.mount()
	page := m.metricsPage()
	misses := page.get("local_cache_misses_total")
	var refusals atomic.Int64
	p.inject(only(http.MethodGet, "segments", func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if refusals.Add(1) <= 2 {
			refuse(http.StatusServiceUnavailable, "SlowDown")(w, r, server)
		} else {
			server.ServeHTTP(w, r)
		}
	}))
	require.NoError(t, readAt(m.path("file"), 2*blockSize+5))
	require.EqualValues(t, 2, page.get(`s3_failures_total{operation="get"}`))
	require.EqualValues(t, 2, page.get(`s3_retries_total{operation="get"}`))
	require.Greater(t, page.get("local_cache_misses_total"), misses)
	require.EqualValues(t, 1, page.get("read_cache_misses_total"))
	require.Zero(t, page.get("s3_outage"))

	// Another block of the same granule comes from the local cache.
	m.remount()
	page = m.metricsPage()
	hits := page.get("local_cache_hits_total")
	require.NoError(t, readAt(m.path("file"), blockSize+5))
	require.Greater(t, page.get("local_cache_hits_total"), hits)

	resume := make(chan struct{})
	p.inject(only(http.MethodGet, "segments", func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		select {
		case <-resume:
			server.ServeHTTP(w, r)
		case <-t.Context().Done():
		}
	}))
	check := m.command("fsck", m.point)
	require.NoError(t, check.Start())
	page.await(`running_jobs{kind="fsck"}`, 1)
	close(resume)
	require.NoError(t, check.Wait())
	page.await(`running_jobs{kind="fsck"}`, 0)
}

func TestRestartsAreCountedAndWatchingGoesOn(t *testing.T) {
	m := mounted(t, "metrics=0", "engine=cpu")
	m.setCap("64M")
	output, err := os.Create(filepath.Join(tempDir(t), "output"))
	require.NoError(t, err)
	watch := m.command("stats", m.point, "--watch", "--json", "--interval=0.01")
	watch.Stdout = output
	require.NoError(t, watch.Start())
	awaitLine := func(text string) { eventually(t, func() bool { return countInFile(t, output.Name(), text) > 0 }) }
	awaitLine(`"requested":0`)
	m.restart()
	awaitLine(`"requested":1`)
	m.crash(syscall.SIGKILL)
	awaitLine(`"crash":1`)

	m.write("file", []byte("data"))
	page := m.metricsPage()
	require.EqualValues(t, 1, page.get(`restarts_total{cause="requested"}`))
	require.EqualValues(t, 1, page.get(`restarts_total{cause="crash"}`))
	require.EqualValues(t, 1, page.get(`request_duration_seconds_count{operation="write"}`))
	require.EqualValues(t, 64<<20, page.get("max_size_bytes"))
	require.Regexp(t, `(?m)^restarts +1 crash, 1 requested$`, m.run("stats", m.point).ok(t))
	m.unmount()
	require.NoError(t, watch.Wait())
}
