package tests

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// pause stops a process with SIGSTOP until resume is called.
func pause(t *testing.T, pid int) (resume func()) {
	require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	return func() { require.NoError(t, syscall.Kill(pid, syscall.SIGCONT)) }
}

// runUnlessHung runs a command, and fails the test if it is still running after a minute.
func (m *mount) runUnlessHung(args ...string) outcome {
	var stdout, stderr strings.Builder
	command := m.command(args...)
	command.Stdout, command.Stderr = &stdout, &stderr
	require.NoError(m.t, command.Start())
	watchdog := time.AfterFunc(time.Minute, func() { _ = command.Process.Kill() })
	_ = command.Wait() // The outcome has the exit status.
	require.True(m.t, watchdog.Stop(), "%v hangs", args)
	return outcome{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func scrape(t *testing.T, url string) string {
	reply, err := (&http.Client{Timeout: time.Minute}).Get(url)
	require.NoError(t, err)
	page, err := io.ReadAll(reply.Body)
	require.NoError(t, errors.Join(err, reply.Body.Close()))
	return string(page)
}

// holdBack makes requests wait until release is called. It closes arrived when the first one comes.
func holdBack() (f fault, arrived <-chan struct{}, release func()) {
	first, released := make(chan struct{}), make(chan struct{})
	arrive := sync.OnceFunc(func() { close(first) })
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		arrive()
		<-released
		server.ServeHTTP(w, r)
	}, first, sync.OnceFunc(func() { close(released) })
}

func TestStatsMetricsAndDoctorAnswerWhileTheStoreIsStalled(t *testing.T) {
	// The lease must outlast the stall.
	m, p := onBucket(t, newBucketStore(t), "metrics=0", "lease=10m")
	m.start().write("old", sample.Text.Make(1, 1<<20))
	url := m.stats().Metrics
	stall, _, release := holdBack()
	defer release()
	p.inject(stall)
	m.write("new", sample.Text.Make(2, 1<<20))

	var s struct {
		Logical  int64 `json:"logical_bytes"`
		TimedOut bool  `json:"commit_timed_out"`
	}
	require.NoError(t, json.Unmarshal([]byte(m.runUnlessHung("stats", m.point, "--json").ok(t)), &s))
	require.EqualValues(t, 1<<20, s.Logical)
	require.True(t, s.TimedOut)
	require.Contains(t, m.runUnlessHung("stats").ok(t), "those of the last commit")
	require.Regexp(t, `note +mount +`+m.point+` .*as of its last commit`, m.runUnlessHung("doctor").stdout)
	require.Regexp(t, `\ngpufs_logical_bytes\{.*\} 1\.048576e\+06\n`, scrape(t, url))

	release()
	require.NoError(t, writeDurably(m.path("empty"), nil))
	require.NoError(t, json.Unmarshal([]byte(m.run("stats", m.point, "--json").ok(t)), &s))
	require.EqualValues(t, 2<<20, s.Logical)
	require.False(t, s.TimedOut)
}

func TestCommandsNameADaemonThatIsStopped(t *testing.T) {
	needFolder(t)
	m := mounted(t)
	pid := m.stats().PID
	// A change makes the kernel drop the root's attributes, so that even a stat of the mountpoint needs the daemon.
	m.shell(`mkdir dir`)
	resume := sync.OnceFunc(pause(t, pid))
	defer resume()
	for _, line := range [][]string{
		{"stats", m.point}, {"stats", m.path("dir/never-looked-up")}, {"stats", m.store}, {"unmount", m.point}, {"doctor"},
		{"mount", m.store, tempDir(t)},
	} {
		result := m.runUnlessHung(line...)
		require.Equal(t, 1, result.status, line)
		require.Contains(t, result.stdout+result.stderr, fmt.Sprintf("(pid %d) does not answer", pid), line)
		require.Contains(t, result.stdout+result.stderr, fmt.Sprintf("kill -CONT %d", pid), line)
	}
	require.Contains(t, m.runUnlessHung("stats").stderr, fmt.Sprintf("(pid %d) does not answer", pid))
	resume()
	require.DirExists(t, m.path("dir"))
}

// A restore is refused while any other command uses the volume, so its success shows that the hold has ended.
func TestCommandEndsWhenItsClientIsKilled(t *testing.T) {
	backup, p := onBucket(t, newBucketStore(t))
	m := mounted(t)
	m.write("file", sample.Random.Make(1, 1<<20))
	m.snapshot("create", "s")
	stall, arrived, release := holdBack()
	defer release()
	p.inject(only(http.MethodPut, "/segments/", stall))
	copying := backup.command("copy", m.point, backup.store)
	require.NoError(t, copying.Start())
	<-arrived
	requireFailure(t, m.run("snapshot", "restore", m.point, "s"), "another gpufs command", fmt.Sprintf("copy (pid %d)", copying.Process.Pid))
	require.NoError(t, copying.Process.Kill())
	require.Error(t, copying.Wait())
	eventually(t, func() bool { return m.run("snapshot", "restore", m.point, "s").status == 0 })
}

func TestPausedCopyHoldsOnlyWhatItStillNeeds(t *testing.T) {
	const checkpointBytes, maxBytes = 16 << 20, 256 << 20
	backup, p := onBucket(t, newBucketStore(t))
	m := mounted(t, fmt.Sprint("max_size=", maxBytes), "codec=none", "metrics=0")
	// This is more than the copy reads ahead, so it still needs some of it when its first upload stalls.
	first := sample.Random.Make(0, 112<<20)
	require.NoError(t, writeDurably(m.path("checkpoint0"), first))
	held := func() int64 {
		var s struct {
			Held int64 `json:"held_bytes"`
		}
		require.NoError(t, json.Unmarshal([]byte(m.run("stats", m.point, "--json").ok(t)), &s))
		return s.Held
	}

	stall, arrived, release := holdBack()
	defer release()
	p.inject(only(http.MethodPut, "/segments/", stall))
	var output strings.Builder
	copying := backup.command("copy", m.point, backup.store)
	copying.Stdout, copying.Stderr = &output, &output
	require.NoError(t, copying.Start())
	defer func() { _ = copying.Process.Kill() }() // It has exited unless the test failed.
	<-arrived

	// The job writes twice the store's cap, and keeps only its newest checkpoint.
	data := sample.Random.Make(1, checkpointBytes)
	for n := 1; n <= 2*maxBytes/checkpointBytes; n++ {
		require.NoError(t, writeDurably(m.path(fmt.Sprint("checkpoint", n)), data), "checkpoint %d", n)
		require.NoError(t, os.Remove(m.path(fmt.Sprint("checkpoint", n-1))))
	}
	require.Positive(t, held())
	// The first checkpoint leaves a few segments open, which the second one then fills.
	require.LessOrEqual(t, held(), int64(len(first)+checkpointBytes))
	require.Regexp(t, `\nheld +[\d.]+ MiB of dead space`, m.run("stats", m.point).ok(t))
	require.Regexp(t, `\ngpufs_held_bytes\{.*\} [1-9]`, scrape(t, m.stats().Metrics))

	release()
	require.NoError(t, copying.Wait(), output.String())
	eventually(t, func() bool { return held() == 0 })
	backup.start().requireHas("checkpoint0", first)
	require.Equal(t, "checkpoint0\n", backup.shell(`ls`))
}
