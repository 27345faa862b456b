package tests

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/workload"
)

// workloadArgument makes the test binary run the workload that its next argument describes.
const workloadArgument = "-workload"

// stallLimit only keeps a broken test from hanging. It is the time in which a workload must make a step, and the test a move.
const stallLimit = 3 * time.Minute

func runWorkload(description string) error {
	var config workload.Config
	if err := json.Unmarshal([]byte(description), &config); err != nil {
		return err
	}
	return workload.Run(config)
}

// workloads runs the processes of package workload on one mount, and ends the mount if anything hangs.
type workloads struct {
	t          testing.TB
	m          *mount
	seed       uint64
	supervisor int
	log        string
	running    []*workloadProcess
	// lastMove is the time of the latest note.
	lastMove atomic.Int64
	// notes has what the test has done, for the report of a failure.
	notes []string
}

type workloadProcess struct {
	name    string
	config  workload.Config
	command *exec.Cmd
	input   io.WriteCloser
	steps   atomic.Int64
	// lastStep is the time of the latest step, or the time at which a pause ended.
	lastStep time.Time
	isPaused bool
	seen     int64
	// released is closed when the process has closed its files. exited is closed after problem has been set.
	released, exited chan struct{}
	problem          error
}

func newWorkloads(m *mount, seed uint64) *workloads {
	w := &workloads{t: m.t, m: m, seed: seed, supervisor: m.status().SupervisorPID, log: m.stats().Log}
	w.note("seed %d", seed)
	var watchdog sync.WaitGroup
	ended := make(chan struct{})
	watchdog.Go(func() { w.watch(ended) })
	w.t.Cleanup(func() {
		close(ended)
		watchdog.Wait()
		if w.t.Failed() {
			w.report()
			w.abort()
		}
	})
	return w
}

func (w *workloads) note(format string, args ...any) {
	w.lastMove.Store(time.Now().UnixNano())
	w.notes = append(w.notes, time.Now().Format("15:04:05.000 ")+fmt.Sprintf(format, args...))
}

// watch frees the test if it is stuck in the mount, or in a command.
func (w *workloads) watch(ended <-chan struct{}) {
	for time.Since(time.Unix(0, w.lastMove.Load())) < stallLimit {
		select {
		case <-ended:
			return
		case <-time.After(time.Second):
		}
	}
	w.t.Errorf("the test has been stuck for %v", stallLimit)
	w.logStacks()
	w.abort()
}

// logStacks crashes the daemons, and shows the stacks that they leave in the daemon log.
func (w *workloads) logStacks() {
	before, _ := os.ReadFile(w.log)
	daemons := w.daemons()
	for _, pid := range daemons {
		_ = syscall.Kill(pid, syscall.SIGABRT) // It may have exited.
	}
	time.Sleep(2 * time.Second)
	after, err := os.ReadFile(w.log)
	w.t.Logf("the stacks of the daemons %v (%v):\n%s", daemons, err, bytes.TrimPrefix(after, before))
}

// abort ends the mount's connection and its processes, which fails every call that waits for them.
func (w *workloads) abort() {
	// All this may fail, because the mount may have ended already.
	if daemons := w.daemons(); len(daemons) > 0 {
		_ = syscall.Kill(w.supervisor, syscall.SIGKILL)
		for _, pid := range daemons {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
	_ = unix.Unmount(w.m.point, unix.MNT_FORCE|unix.MNT_DETACH)
}

func (w *workloads) report() {
	w.t.Logf("%s, and the latest moves:\n%s", w.notes[0], strings.Join(w.notes[max(len(w.notes)-20, 1):], "\n"))
	log, err := os.ReadFile(w.log)
	var lines []string
	for line := range strings.Lines(string(log)) {
		// Each abort leaves thousands of lines of stacks, which have no date.
		if strings.HasPrefix(line, "20") || strings.HasPrefix(line, "time=") || strings.HasPrefix(line, "panic") || strings.HasPrefix(line, "fatal") {
			lines = append(lines, line)
		}
	}
	w.t.Logf("the end of the daemon log (%v):\n%s", err, strings.Join(lines[max(len(lines)-40, 0):], ""))
}

// daemons returns the supervisor's living children. It does not ask the mount, so it also finds a daemon that is still starting.
func (w *workloads) daemons() (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if stat := processStat(pid); stat[1] == strconv.Itoa(w.supervisor) && stat[0] != "Z" {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// start runs a workload in a new directory of the mount.
func (w *workloads) start(config workload.Config) {
	name := fmt.Sprint(config.Kind, len(w.running))
	config.Dir, config.Seed = w.m.path(name), w.seed<<8+uint64(len(w.running))
	if config.Reference == "" {
		config.Reference = tempDir(w.t)
	}
	config.Reference = filepath.Join(config.Reference, name)
	require.NoError(w.t, os.Mkdir(config.Dir, 0o755))
	require.NoError(w.t, os.Mkdir(config.Reference, 0o755))
	description, err := json.Marshal(config)
	require.NoError(w.t, err)

	p := &workloadProcess{
		name: name, config: config, command: exec.Command("/proc/self/exe", workloadArgument, string(description)),
		lastStep: time.Now(), released: make(chan struct{}), exited: make(chan struct{}),
	}
	var stderr bytes.Buffer
	p.command.Stderr, p.command.SysProcAttr = &stderr, &syscall.SysProcAttr{Setpgid: true}
	p.input, err = p.command.StdinPipe()
	require.NoError(w.t, err)
	output, err := p.command.StdoutPipe()
	require.NoError(w.t, err)
	require.NoError(w.t, p.command.Start())
	go func() {
		p.follow(bufio.NewReader(output))
		if err := p.command.Wait(); err != nil {
			p.problem = fmt.Errorf("%s: %w: %s", name, err, stderr.String())
		}
		close(p.exited)
	}()
	w.running = append(w.running, p)
	w.t.Cleanup(func() {
		if !isClosed(p.exited) {
			// The test has failed. The process may be waiting for the daemon, where no signal reaches it.
			_ = syscall.Kill(-p.command.Process.Pid, syscall.SIGKILL)
			w.abort()
			<-p.exited
		}
	})
}

func (p *workloadProcess) follow(output io.ByteReader) {
	for {
		switch event, err := output.ReadByte(); {
		case err != nil:
			return
		case event == workload.Stepped:
			p.steps.Add(1)
		case event == workload.Released:
			close(p.released)
		}
	}
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

// pauseSyncing stops or continues the workloads that call fsync.
func (w *workloads) pauseSyncing(pause bool) {
	for _, p := range w.running {
		if p.config.Syncs && p.isPaused != pause {
			signal := map[bool]syscall.Signal{true: syscall.SIGSTOP, false: syscall.SIGCONT}[pause]
			// If the process has exited, requireHealthy says why.
			_ = p.command.Process.Signal(signal)
			p.isPaused, p.lastStep = pause, time.Now()
		}
	}
}

func (w *workloads) steps() map[string]int64 {
	steps := map[string]int64{}
	for _, p := range w.running {
		steps[p.name] = p.steps.Load()
	}
	return steps
}

// requireHealthy fails the test if a workload has failed or hangs.
func (w *workloads) requireHealthy() {
	for _, p := range w.running {
		if isClosed(p.exited) {
			w.t.Fatalf("a workload has ended: %v", p.problem)
		}
		if steps := p.steps.Load(); steps > p.seen || p.isPaused {
			p.seen, p.lastStep = steps, time.Now()
		}
		require.Less(w.t, time.Since(p.lastStep), stallLimit, "%s hangs", p.name)
	}
}

// awaitProgress waits until each workload has finished another step.
func (w *workloads) awaitProgress() {
	before := w.steps()
	for _, p := range w.running {
		for ; p.steps.Load() == before[p.name]; time.Sleep(10 * time.Millisecond) {
			w.requireHealthy()
		}
		w.note("%s has made a step", p.name)
	}
}

// awaitAnyProgress waits until some workload has finished another step.
func (w *workloads) awaitAnyProgress() {
	for before := w.steps(); maps.Equal(before, w.steps()); time.Sleep(time.Millisecond) {
		w.requireHealthy()
	}
}

// release has the workloads stop, verify their files and close them.
func (w *workloads) release() {
	w.note("stopping the workloads")
	for _, p := range w.running {
		// If the process has exited, the loop below says why.
		_, _ = p.input.Write([]byte{0})
	}
	for _, p := range w.running {
		select {
		case <-p.released:
		case <-p.exited:
			w.t.Fatalf("a workload has ended: %v", p.problem)
		}
	}
}

// finish has the workloads verify their files once more, and exit.
func (w *workloads) finish() {
	w.note("the last verification")
	for _, p := range w.running {
		require.NoError(w.t, p.input.Close())
	}
	for _, p := range w.running {
		<-p.exited
		require.NoError(w.t, p.problem)
	}
}
