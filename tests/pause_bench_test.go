package tests

import (
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/workload"
)

// BenchmarkPause reports the pause that a program sees when the daemon is restarted or killed. The cases named "nothing" show
// the waits that the load alone causes. Run it with -benchtime 10x.
func BenchmarkPause(b *testing.B) {
	for _, load := range []string{"idle", "loaded"} {
		for _, c := range []struct {
			name    string
			disturb func(*mount)
		}{
			{"nothing", func(*mount) { time.Sleep(time.Second) }},
			{"restart", func(m *mount) { m.restart() }},
			{"kill", func(m *mount) { m.crash(syscall.SIGKILL) }},
		} {
			b.Run(load+"/"+c.name, func(b *testing.B) { measurePauses(b, load == "loaded", c.disturb) })
		}
	}
}

func measurePauses(b *testing.B, isLoaded bool, disturb func(*mount)) {
	m := mounted(b)
	w := newWorkloads(m, 1)
	if isLoaded {
		// Nothing syncs, so up to five seconds of changes are uncommitted.
		w.start(workload.Config{Kind: workload.Names})
		for range 4 {
			w.start(workload.Config{Kind: workload.Stream, FileSize: 2 << 30})
		}
	}
	var pauses []time.Duration
	for b.Loop() {
		w.awaitProgress()
		// The rounds meet different moments of the commit interval.
		time.Sleep(time.Duration(1+len(pauses)%5) * 950 * time.Millisecond)
		pauses = append(pauses, longestWait(m, func() { disturb(m) }))
	}
	w.release()
	w.finish()
	slices.Sort(pauses)
	b.ReportMetric(pauses[len(pauses)/2].Seconds()*1000, "median-ms")
	b.ReportMetric(pauses[len(pauses)-1].Seconds()*1000, "max-ms")
	b.ReportMetric(0, "ns/op")
}

// longestWait writes and stats a file every millisecond while work runs, and returns the longest time that this took.
func longestWait(m *mount, work func()) (longest time.Duration) {
	file := m.open("probe", os.O_WRONLY|os.O_CREATE)
	var isDone atomic.Bool
	result := make(chan error, 1)
	go func() {
		var err error
		for ; err == nil && !isDone.Load(); time.Sleep(time.Millisecond) {
			longest = max(longest, timed(func() {
				_, err = file.WriteAt([]byte("probe"), 0)
				err = errors.Join(err, unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_SIZE, new(unix.Statx_t)))
			}))
		}
		result <- errors.Join(err, file.Close())
	}()
	work()
	isDone.Store(true)
	require.NoError(m.t, <-result)
	return longest
}
