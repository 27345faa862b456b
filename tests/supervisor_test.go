package tests

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// inForeground mounts with -f, and returns the supervisor. Its standard error may be read once it has exited.
func (m *mount) inForeground() (*exec.Cmd, *bytes.Buffer) {
	command, stderr := m.command("mount", "-f", m.store, m.point), new(bytes.Buffer)
	command.Stderr = stderr
	require.NoError(m.t, command.Start())
	m.t.Cleanup(func() { gpufs(m.t, "unmount", m.point) })
	eventually(m.t, func() bool { return strings.Contains(m.run("stats", m.point, "--json").stdout, `"supervisor_pid"`) })
	return command, stderr
}

func requireAppends(t testing.TB, file *os.File, text string) {
	t.Helper()
	_, err := file.WriteString(text)
	require.NoError(t, err)
}

func TestCrashIsSurvivedCountedAndLogged(t *testing.T) {
	m := mounted(t)
	file, supervisor := m.open("file", os.O_RDWR|os.O_CREATE), m.status().SupervisorPID
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSEGV} {
		requireAppends(t, file, "before ")
		m.crash(signal)
	}
	requireAppends(t, file, "after")
	require.NoError(t, file.Close())
	require.Equal(t, api.Restarts{api.RestartCrash: 2}, m.status().Restarts)
	require.Equal(t, supervisor, m.status().SupervisorPID)
	require.Equal(t, 2, strings.Count(m.logged(), "the last daemon has died"))
	m.twice(func() { m.requireHas("file", []byte("before before after")) })
}

func TestCrashLoopIsGivenUpLoudly(t *testing.T) {
	needFolder(t)
	m := mounted(t)
	require.NoError(t, writeDurably(m.path("file"), []byte("kept")))
	s := m.status()
	awaitSupervisor := watchExit(t, s.SupervisorPID)
	require.NoError(t, os.Rename(m.store+"/superblock", m.store+"/hidden"))
	require.NoError(t, syscall.Kill(s.PID, syscall.SIGKILL))
	// The call waits for a daemon, and fails when none will come.
	err := unix.Statfs(m.point, new(unix.Statfs_t))
	require.True(t, errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED), err)
	awaitSupervisor()
	log, err := os.ReadFile(string(s.Log))
	require.NoError(t, err)
	require.Regexp(t, `level=ERROR msg="giving up the mount .* keeps failing .*no gpufs store`, string(log))

	require.NoError(t, os.Rename(m.store+"/hidden", m.store+"/superblock"))
	m.mount()
	m.requireHas("file", []byte("kept"))
}

func TestMountAfterAKillWorksOnce(t *testing.T) {
	for name, c := range map[string]struct {
		staysOpen bool
		between   func(*mount)
	}{
		"at once":           {true, func(*mount) {}},
		"after recovery":    {true, func(m *mount) { m.daemonPID() }},
		"after lazy umount": {false, func(m *mount) { execute(m.t, exec.Command("fusermount3", "-uz", m.point)).ok(m.t) }},
		"after unmount":     {false, (*mount).unmount},
		"with another flag": {false, func(m *mount) { m.options = append(m.options, "dirsync") }},
	} {
		t.Run(name, func(t *testing.T) {
			m := mounted(t, "codec=deflate:7")
			file := m.open("file", os.O_RDWR|os.O_CREATE)
			requireAppends(t, file, "acknowledged")
			if !c.staysOpen {
				require.NoError(t, file.Close())
			}
			require.NoError(t, syscall.Kill(m.daemonPID(), syscall.SIGKILL))
			m.options = []string{"codec=lz4"}
			c.between(m)
			m.mount()
			m.write("new", []byte("writable"))
			m.requireHas("file", []byte("acknowledged"))
			s := m.status()
			require.Equal(t, "lz4 3", fmt.Sprint(s.Codec, " ", s.Level))
			requireFailure(t, m.tryMount(), "is in use")
			if c.staysOpen {
				requireAppends(t, file, " and still open")
			}
		})
	}
}

func TestMountAfterACrashNeverEndsAMountThatIsInUse(t *testing.T) {
	result := onMachine(t, withHelpers+`
		mkdir /mnt/bound; gpufs mount store /mnt/x; exec 3> /mnt/x/file
		kill -9 $(gpufs stats /mnt/x --json | sed -n 's/.*"pid": \(.*\),/\1/p')
		fails gpufs mount store /mnt/x -o dirsync 3>&-
		echo kept >&3; exec 3>&-; mount --bind /mnt/x /mnt/bound
		fails gpufs mount store /mnt/x -o dirsync
		gpufs unmount /mnt/x; fails gpufs mount store /mnt/x
		grep kept /mnt/bound/file; gpufs unmount /mnt/bound
	`)
	result.ok(t)
	require.Contains(t, result.stderr, "is busy, in use by bash")
	require.Contains(t, result.stderr, "also mounted at /mnt/bound")
	require.Contains(t, result.stderr, "still mounted at /mnt/bound")
}

func TestUnmountWhileNoDaemonIsAlive(t *testing.T) {
	for _, unmount := range [][]string{{"fusermount3", "-uz"}, {binary, "unmount"}} {
		m := mounted(t)
		m.write("file", []byte("acknowledged"))
		s := m.status()
		awaitSupervisor := watchExit(t, s.SupervisorPID)
		require.NoError(t, syscall.Kill(s.PID, syscall.SIGKILL))
		execute(t, exec.Command(unmount[0], unmount[1], m.point)).ok(t)
		awaitSupervisor()
		m.mount()
		m.requireHas("file", []byte("acknowledged"))
	}
}

func TestSignalToEitherProcessUnmounts(t *testing.T) {
	for name, pids := range map[string]func(api.Status) []int{
		"daemon":     func(s api.Status) []int { return []int{s.PID} },
		"supervisor": func(s api.Status) []int { return []int{s.SupervisorPID} },
		"both":       func(s api.Status) []int { return []int{s.SupervisorPID, s.PID} },
	} {
		t.Run(name, func(t *testing.T) {
			m := unmounted(t)
			supervisor, stderr := m.inForeground()
			m.restart()
			m.write("file", []byte("kept"))
			for _, pid := range pids(m.status()) {
				_ = syscall.Kill(pid, syscall.SIGTERM) // The daemon may have gone after the first signal.
			}
			require.NoError(t, supervisor.Wait(), stderr)
			require.Contains(t, stderr.String(), "msg=unmounted")
			require.NoFileExists(t, m.path("file"))
			m.start().requireHas("file", []byte("kept"))
		})
	}
}

func TestDeathOfTheSupervisor(t *testing.T) {
	t.Run("in the foreground, the mount ends cleanly", func(t *testing.T) {
		m := unmounted(t)
		supervisor, _ := m.inForeground()
		m.write("file", []byte("kept"))
		require.NoError(t, supervisor.Process.Kill())
		require.Error(t, supervisor.Wait())
		m.start().requireHas("file", []byte("kept"))
	})
	t.Run("in the background, the daemon goes on", func(t *testing.T) {
		m := mounted(t)
		supervisor := m.status().SupervisorPID
		awaitExit := watchExit(t, supervisor)
		require.NoError(t, syscall.Kill(supervisor, syscall.SIGKILL))
		awaitExit()
		m.write("file", []byte("kept"))
		requireFailure(t, m.run("restart", m.point), "supervisor has died")
		require.Contains(t, m.run("doctor").stdout, m.point+" has lost its supervisor")
		m.mount()
		m.restart()
		m.requireHas("file", []byte("kept"))
	})
}

// A supervisor that polled one of the descriptors would be woken by every request.
func TestSupervisorSleepsThroughRequests(t *testing.T) {
	needRoot(t)
	m := mounted(t, "metrics=0")
	m.restart()
	switches := func() (total int) {
		script := fmt.Sprintf(`awk '/^voluntary_ctxt/ {n += $2} END {print n}' /proc/%d/task/*/status`, m.status().SupervisorPID)
		_, err := fmt.Sscan(m.shell(script), &total)
		require.NoError(t, err)
		return total
	}
	const requests = 500
	before := switches()
	for range requests {
		require.NoError(t, unix.Statfs(m.point, new(unix.Statfs_t)))
		time.Sleep(100 * time.Microsecond)
	}
	require.Less(t, switches()-before, requests/2)
}

func TestRestoredMountStillRestartsAndSurvives(t *testing.T) {
	m := mounted(t)
	m.write("file", []byte("then"))
	m.snapshot("create", "s")
	m.restart()
	m.write("file", []byte("now"))
	m.snapshot("restore", "s")
	m.write("other", []byte("acknowledged"))
	m.crash(syscall.SIGKILL)
	m.restart()
	m.requireHas("file", []byte("then"))
	m.requireHas("other", []byte("acknowledged"))
}

// The daemon's notification waits for a page that a stalled read has locked, so SIGKILL does not end its thread.
func TestDaemonThatLingersInANotificationIsReplaced(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t), "io=cached")
	data := sample.Random.Make(1, blockSize)
	m.start().write("file", data)
	m.unmount()
	m.forgetLocalState()
	m.mount()
	file, pid := m.open("file", os.O_RDWR), m.daemonPID()
	stall, arrived, release := holdBack()
	defer release()
	p.inject(only(http.MethodGet, "/segments/", stall))
	read := make(chan error, 1)
	got := make([]byte, len(data))
	go func() {
		_, err := file.ReadAt(got, 0)
		read <- err
	}()
	<-arrived
	compact := m.command("compact", m.point)
	require.NoError(t, compact.Start())
	eventually(t, func() bool {
		threads := execute(t, exec.Command("ps", "-Lo", "state=,comm=", "-p", fmt.Sprint(pid))).ok(t)
		return strings.Contains(threads, "D gpufs-notify")
	})

	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	require.NotEqual(t, pid, m.daemonPID())
	require.NotEmpty(t, processStat(pid)[0], "the old daemon still lingers")
	release()
	require.NoError(t, <-read)
	require.Equal(t, data, got)
	require.Error(t, compact.Wait())
	eventually(t, func() bool { return processStat(pid)[0] == "" })
}

func TestMistypedStoreAfterACrashLeavesTheMountToItsUsers(t *testing.T) {
	m, typo := mounted(t), tempDir(t)+"/typo"
	m.crash(syscall.SIGKILL)
	requireFailure(t, m.run("mount", typo, m.point, "-o", "create=no"), "is in use")
	file := m.open("file", os.O_RDWR|os.O_CREATE)
	requireFailure(t, m.run("mount", typo, m.point), "is busy")
	requireAppends(t, file, "still served")
	require.NoError(t, file.Close())
	m.run("mount", typo, m.point).ok(t)
	require.NoFileExists(t, m.path("file"))
	m.remount()
	m.requireHas("file", []byte("still served"))
}
