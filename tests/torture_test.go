package tests

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/workload"
)

// These tests restart and kill a mount's daemon at random moments, under workloads that must notice nothing.

// needTimeInABucket skips a test of all workloads at once in the quick pass with buckets, where it would take minutes.
func needTimeInABucket(t *testing.T) {
	if !thorough {
		needFolder(t)
	}
}

func TestWorkloadsOutliveRestartsAndKills(t *testing.T) {
	needTimeInABucket(t)
	x := newTorture(t, mounted(t))
	x.startAllWorkloads()
	x.run(rounds(4, 200), func() {})
}

func TestWorkloadsOutliveRestartsAndKillsBesideJobs(t *testing.T) {
	needTimeInABucket(t)
	m := mounted(t, "memory=32M")
	m.run("set", m.point, "dedup=auto").ok(t)
	x := newTorture(t, m)
	x.startAllWorkloads()
	snapshots := 0
	x.run(rounds(2, 50), func() {
		switch x.random.IntN(4) {
		case 0:
			m.run("compact", m.point).ok(t)
		case 1, 2:
			m.run("snapshot", "create", m.point, fmt.Sprint(snapshots)).ok(t)
			snapshots++
			if snapshots > 2 {
				m.run("snapshot", "delete", m.point, fmt.Sprint(snapshots-3)).ok(t)
			}
		}
	})
}

func TestWritersOutliveRestartsAndKillsOnAFullDisk(t *testing.T) {
	x := newTorture(t, mountedOnSmallDisk(t, "64m"))
	for range 3 {
		x.start(workload.Config{Kind: workload.Stream})
	}
	x.run(rounds(2, 50), func() {})
}

// A workload that has the daemon to itself is far faster, and the daemon then reads its requests in another way.
func TestLoneWorkloadsOutliveRestartsAndKills(t *testing.T) {
	for _, kind := range []workload.Kind{workload.Names, workload.Model} {
		t.Run(string(kind), func(t *testing.T) {
			x := newTorture(t, mounted(t))
			x.longestCalm = 200 * time.Millisecond
			x.start(workload.Config{Kind: kind})
			x.run(rounds(2, 200), func() {})
		})
	}
}

// torture disturbs a mount while workloads use it.
type torture struct {
	*workloads
	random *rand.Rand
	// longestCalm is the longest time between two disturbances.
	longestCalm time.Duration
}

// newTorture takes its seed from GPUFS_SEED. The seed fixes the calls of each workload and the order of the disturbances, but
// not where the two meet.
func newTorture(t testing.TB, m *mount) *torture {
	seed := uint64(1)
	if text := os.Getenv("GPUFS_SEED"); text != "" {
		var err error
		seed, err = strconv.ParseUint(text, 10, 64)
		require.NoError(t, err, "GPUFS_SEED must be a number")
	}
	return &torture{newWorkloads(m, seed), rand.New(rand.NewPCG(seed, 1)), time.Duration(rounds(400, 2000)) * time.Millisecond}
}

func (x *torture) startAllWorkloads() {
	x.start(workload.Config{Kind: workload.Names})
	x.start(workload.Config{Kind: workload.Stream, FileSize: int64(rounds(64, 1024)) << 20})
	for _, syncs := range []bool{false, true} {
		x.start(workload.Config{Kind: workload.Model, Syncs: syncs})
		x.start(workload.Config{Kind: workload.SQLite, Syncs: syncs})
	}
	if program := os.Getenv("GPUFS_FSX"); program != "" {
		x.start(workload.Config{Kind: workload.Fsx, Program: program, Syncs: true})
	}
	if program := os.Getenv("GPUFS_FSSTRESS"); program != "" {
		x.start(workload.Config{Kind: workload.Fsstress, Program: program, Syncs: true, Reference: mounted(x.t).point})
	}
}

// run makes count restarts and count kills, which must be an even number, and calls between before each. It then has the
// workloads verify their files before and after a remount, and checks the store.
func (x *torture) run(count int, between func()) {
	x.awaitProgress()
	for round := range count / 2 {
		// A sync commits everybody's changes. Only while nobody syncs does a kill find many that are uncommitted.
		x.pauseSyncing(round%3 == 1)
		// Five aborts without a restart would count as a daemon that keeps crashing.
		disturbances := []func(){x.restart, x.restart, x.kill, x.kill}
		x.random.Shuffle(len(disturbances), func(i, j int) { disturbances[i], disturbances[j] = disturbances[j], disturbances[i] })
		for _, disturb := range disturbances {
			between()
			x.forgetNames()
			// On a slow machine, the disturbances would otherwise leave no time for any work.
			x.awaitAnyProgress()
			x.sleepUpTo(x.longestCalm)
			disturb()
			x.requireHealthy()
		}
	}
	x.pauseSyncing(false)
	x.awaitProgress()
	x.t.Logf("new daemons: %v; steps: %v", x.m.status().Restarts, x.steps())
	x.release()
	x.m.run("fsck", x.m.point).ok(x.t)
	x.m.remount()
	x.finish()
}

// sleepUpTo favours short times.
func (x *torture) sleepUpTo(limit time.Duration) {
	time.Sleep(time.Duration(float64(limit) * x.random.Float64() * x.random.Float64()))
}

// forgetNames makes the kernel drop the mount's unused names and inodes, so that they are looked up in the daemon again. A
// remount that changes nothing does that, and leaves other filesystems' caches alone.
func (x *torture) forgetNames() {
	if os.Geteuid() != 0 || x.random.IntN(2) == 0 {
		return
	}
	context, err := unix.Fspick(unix.AT_FDCWD, x.m.point, unix.FSPICK_CLOEXEC)
	require.NoError(x.t, err)
	require.NoError(x.t, unix.FsconfigReconfigure(context))
	require.NoError(x.t, unix.Close(context))
}

func (x *torture) restart() {
	old := x.m.daemonPID()
	options := []string{"", "", ioModes[x.random.IntN(len(ioModes))], fmt.Sprintf("memory=%dM", 32<<x.random.IntN(5))}
	option := options[x.random.IntN(len(options))]
	x.note("restart of %d with %q", old, option)
	x.m.restart(option)
	require.NotEqual(x.t, old, x.m.daemonPID())
}

// kill kills the daemon, sometimes in the middle of a restart. It then often kills the daemons that are recovering.
func (x *torture) kill() {
	victim := x.m.daemonPID()
	if x.random.IntN(8) == 0 {
		x.note("restart of %d, to be interrupted", victim)
		restart := x.m.command("restart", x.m.point)
		require.NoError(x.t, restart.Start())
		// The restart may fail, but the mount must go on.
		defer func() { _ = restart.Wait() }()
		x.sleepUpTo(500 * time.Millisecond)
		daemons := x.awaitDaemons()
		victim = daemons[x.random.IntN(len(daemons))]
	}
	signal := []syscall.Signal{syscall.SIGKILL, syscall.SIGKILL, syscall.SIGABRT}[x.random.IntN(3)]
	x.signal(victim, signal)
	for again := 0; again < 3 && x.random.IntN(3) == 0; again++ {
		victim = x.awaitDaemons()[0]
		x.sleepUpTo(300 * time.Millisecond)
		x.signal(victim, syscall.SIGKILL)
	}
}

// signal sends a fatal signal, and waits until the daemon has died. One that a restart has replaced may have exited already.
func (x *torture) signal(pid int, signal syscall.Signal) {
	x.note("%s to %d", unix.SignalName(signal), pid)
	if err := syscall.Kill(pid, signal); err != nil {
		require.ErrorIs(x.t, err, syscall.ESRCH)
	}
	eventually(x.t, func() bool { return !slices.Contains(x.daemons(), pid) })
}

func (x *torture) awaitDaemons() (daemons []int) {
	eventually(x.t, func() bool {
		daemons = x.daemons()
		return len(daemons) > 0
	})
	return daemons
}
