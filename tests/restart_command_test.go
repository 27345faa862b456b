package tests

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// install replaces a program as a package manager does, with a new file.
func install(t testing.TB, from, to string) {
	execute(t, exec.Command("install", from, to+".new")).ok(t)
	require.NoError(t, os.Rename(to+".new", to))
}

// mountedFromCopy returns a mount that was started from a path that the test may change.
func mountedFromCopy(t *testing.T) (m *mount, program string) {
	m = unmounted(t)
	return m, m.startFromCopy()
}

func (m *mount) startFromCopy() (program string) {
	t := m.t
	program = tempDir(t) + "/gpufs"
	install(t, binary, program)
	command := m.command("mount", m.store, m.point, "-o", strings.Join(m.options, ","))
	command.Path, command.Args[0] = program, program
	execute(t, command).ok(t)
	t.Cleanup(m.unmount)
	return program
}

func TestRestartUpgradesBothProcesses(t *testing.T) {
	needRoot(t)
	m, program := mountedFromCopy(t)
	file, before := m.open("file", os.O_RDWR|os.O_CREATE), m.status()
	requireAppends(t, file, "old ")
	require.NoError(t, os.Remove(m.path("file")))
	for range 2 {
		install(t, binary, program)
		m.restart()
	}

	after := m.status()
	require.NotEqual(t, before.PID, after.PID)
	require.Equal(t, after.PID, m.stats().PID)
	require.Equal(t, before.SupervisorPID, after.SupervisorPID)
	require.Equal(t, api.Restarts{api.RestartRequested: 2}, after.Restarts)
	for _, pid := range []int{after.PID, after.SupervisorPID} {
		require.Equal(t, program+"\ngpufs\n", m.shell(fmt.Sprintf("readlink /proc/%d/exe; cat /proc/%[1]d/comm", pid)))
	}
	// A crash brings the same binary back, whatever is installed.
	require.NoError(t, os.Remove(program))
	m.crash(syscall.SIGKILL)
	requireAppends(t, file, "new")
	content := make([]byte, 7)
	_, err := file.ReadAt(content, 0)
	require.NoError(t, err)
	require.Equal(t, "old new", string(content))
}

func TestOldDaemonGoesOnIfTheNewBinaryCannotStart(t *testing.T) {
	m, program := mountedFromCopy(t)
	file, pid := m.open("file", os.O_RDWR|os.O_CREATE), m.daemonPID()
	requireRefused := func(options string, words ...string) {
		t.Helper()
		requireFailure(t, m.run("restart", m.point, "-o", options), words...)
		require.Equal(t, pid, m.daemonPID())
		requireAppends(t, file, "x")
	}
	busy, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { require.NoError(t, busy.Close()) }()
	requireRefused("metrics="+busy.Addr().String(), "cannot serve metrics", "goes on serving")
	requireRefused("engine=gpu,device=99", "engine=gpu needs a GPU")
	requireRefused("block_size=4K", "cannot change")
	requireRefused("dirsync", "dirsync cannot change")
	requireRefused("snapshot=s", "snapshot cannot change")
	require.Equal(t, 2, m.run("restart", m.point, "-o", "codex=lz4").status)

	require.NoError(t, os.Remove(program))
	requireRefused("", program, "has gone")
	require.NoError(t, os.WriteFile(program, []byte("#!/bin/sh\necho libfoo is missing >&2; exit 127\n"), 0o755))
	requireRefused("", "libfoo is missing", "status 127")
	require.NoError(t, os.WriteFile(program, []byte("half a download"), 0o755))
	requireRefused("", "exec format error")
	install(t, releasedBinary(t), program)
	requireRefused("", "too old")

	install(t, binary, program)
	require.NoError(t, os.Chmod(filepath.Dir(program), 0o777))
	requireRefused("", "another user can change "+filepath.Dir(program), "world-writable")
	require.NoError(t, os.Chmod(filepath.Dir(program), 0o755))
	if os.Geteuid() == 0 {
		require.NoError(t, os.Chown(program, nobody, nobody))
		requireRefused("", "another user can change "+program)
		require.NoError(t, os.Chown(program, 0, 0))
	}
	m.restart()
	require.Equal(t, api.Restarts{api.RestartRequested: 1}, m.status().Restarts)
}

func TestRestartOfAReleasedDaemon(t *testing.T) {
	m := mountedByRelease(t)
	requireFailure(t, m.run("restart", m.point), "too old to restart", "unmount and mount again")
	m.write("file", nil)
}

func TestRestartChangesOptions(t *testing.T) {
	m, data := mounted(t, "codec=none", "max_size=64M"), sample.Text.Make(1, 1<<20)
	file := m.open("file", os.O_RDWR|os.O_CREATE)
	m.restart("codec=zstd:5", "memory=128M", "io=direct", "engine=cpu", "atime=on", "metrics=0")
	requireAppends(t, file, string(data))
	s := m.stats()
	require.Less(t, s.Stored, s.Logical/2)
	require.Contains(t, scrape(t, s.Metrics), "gpufs_logical_bytes")

	size := func() int64 {
		var stat unix.Statfs_t
		require.NoError(t, unix.Statfs(m.point, &stat))
		return int64(stat.Bavail) * stat.Frsize
	}
	require.Less(t, size(), int64(64<<20))
	m.restart("max_size=none")
	require.Greater(t, size(), int64(64<<20))
	require.Equal(t, 5, m.status().Level, "the other options stay")
	m.crash(syscall.SIGKILL)
	require.Equal(t, s.Metrics, m.status().Metrics)
	scrape(t, s.Metrics)

	// The same port moves to another address.
	port := strings.TrimSuffix(s.Metrics[strings.LastIndex(s.Metrics, ":")+1:], "/metrics")
	m.restart("metrics=off")
	m.restart("metrics=" + port)
	m.restart("metrics=localhost:" + port)
	scrape(t, s.Metrics)
	m.requireHas("file", data)
}

func TestRestartBetweenReadOnlyAndWritable(t *testing.T) {
	needRoot(t)
	m := mounted(t)
	m.write("file", []byte("kept"))
	writer := m.open("file", os.O_RDWR)
	requireFailure(t, m.run("restart", m.point, "-o", "ro"), "is busy")
	require.NoError(t, writer.Close())
	m.restart("ro")
	m.restart()
	require.ErrorIs(t, os.Remove(m.path("file")), syscall.EROFS)
	m.restart("rw")
	m.write("second", nil)

	m.unmount()
	m.options = []string{"ro", "io=direct"}
	m.mount()
	m.restart()
	m.crash(syscall.SIGKILL)
	if !inBuckets {
		// The new daemon fails only after the old one has gone, so the old binary must come back.
		other := unmounted(t, "ro")
		other.store = m.store
		other.start()
		requireFailure(t, m.run("restart", m.point, "-o", "rw"), "could not take over", "by another reader")
		require.ErrorIs(t, os.Remove(m.path("file")), syscall.EROFS)
		m.requireHas("file", []byte("kept"))
		other.unmount()
	}
	m.restart("rw")
	m.write("third", []byte("written"))
	require.Equal(t, m.daemonPID(), statsOf(t, m.store).PID)
	m.crash(syscall.SIGKILL)
	m.twice(func() { m.requireHas("third", []byte("written")) })
}

func TestRemountChangesOptions(t *testing.T) {
	onMachine(t, withHelpers+`
		mount -t gpufs store /mnt/x; exec 3> /mnt/x/file
		mount -o remount,codec=lz4,noexec /mnt/x
		echo still open >&3; exec 3>&-
		gpufs stats /mnt/x --json | grep '"codec": "lz4"'; findmnt /mnt/x | grep noexec
		fails mount -o remount,engine=gpu,device=99,exec /mnt/x
		findmnt /mnt/x | grep noexec
		umount /mnt/x
		fails pgrep -x gpufs -r R,S,D
	`).ok(t)
}

func TestPackageUpgradeRestartsItsMountsAndNeverFails(t *testing.T) {
	result := onMachine(t, `
		mkdir /mnt/x /mnt/other /mnt/old; install "$BINARY" /usr/bin/gpufs
		gpufs mount store /mnt/x; "$BINARY" mount other /mnt/other; `+releasedBinary(t)+` mount old /mnt/old
		exec 3> /mnt/x/file
		install "$BINARY" /usr/bin/gpufs
		sh "$CHECKOUT/packaging/postinst" configure 1.0 2>&1
		# After a removal, dpkg names no earlier version.
		sh "$CHECKOUT/packaging/postinst" configure "" 2>&1 | grep -F "restarted /mnt/x" > /dev/null
		echo still open >&3; exec 3>&-
		pkill gpufs; while pgrep -x gpufs -r R,S,D > /dev/null; do sleep 0.02; done
		fails mountpoint -q /mnt/x
		gpufs mount store /mnt/x; grep -q 'still open' /mnt/x/file; gpufs unmount /mnt/x
	`).ok(t)
	require.Contains(t, result, "restarted /mnt/x")
	require.Contains(t, result, "/mnt/old is too old")
	require.NotContains(t, result, "/mnt/other")
}

func TestOnlyTheOwnerAndRootMayRestart(t *testing.T) {
	result := onMachine(t, withHelpers+`
		gpufs mount store /mnt/x; fails as_nobody gpufs restart /mnt/x
		unshare --mount gpufs restart /mnt/x; fails unshare --mount gpufs restart /mnt/x -o metrics=0
		gpufs unmount /mnt/x

		as_nobody mkdir mine; as_nobody gpufs mount store mine
		pid() { as_nobody gpufs stats mine --json | sed -n 's/.*"pid": \(.*\),/\1/p'; }
		install "$BINARY" /usr/local/bin/gpufs
		as_nobody bash -ec 'exec 3> mine/file; echo one >&3; gpufs restart mine -o codec=lz4; echo two >&3'
		fails as_nobody gpufs restart mine -o ro
		gpufs restart home/mine -o codec=deflate
		kill -9 $(pid)
		test "$(as_nobody cat mine/file | wc -l)" = 2
		test "$(awk '/^Uid/ {print $2}' /proc/$(pid)/status)" = 65534
		kill -9 $(pid); as_nobody gpufs mount store mine; as_nobody touch mine/new
		as_nobody gpufs unmount mine
	`)
	result.ok(t)
	require.Contains(t, result.stderr, "belongs to another user")
	require.Contains(t, result.stderr, "only root")
	require.Contains(t, result.stderr, "own mount namespace")
}

func TestCommandsWaitThroughRestartsAndTheStoreStaysLocked(t *testing.T) {
	needFolder(t)
	m := mounted(t)
	var done atomic.Bool
	var clients sync.WaitGroup
	repeat := func(work func()) {
		clients.Go(func() {
			for !done.Load() && !t.Failed() {
				work()
			}
		})
	}
	for _, args := range [][]string{{"stats", m.point}, {"snapshot", "list", m.point}, {"restart", m.point}} {
		repeat(func() {
			output, err := m.command(args...).CombinedOutput()
			assert.NoError(t, err, "%s: %s", args, output)
		})
	}
	folder, err := os.Open(m.store)
	require.NoError(t, err)
	repeat(func() { assert.ErrorIs(t, unix.Flock(int(folder.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK) })
	defer func() {
		done.Store(true)
		clients.Wait()
		require.NoError(t, folder.Close())
	}()
	for range 5 {
		m.restart()
	}
}

// Each of these commands waits in the control socket, and reaches a daemon in the very moment that it begins to accept any.
func TestRestartsThatWaitForTheNextDaemonEnd(t *testing.T) {
	m := mounted(t)
	m.write("file", []byte("kept"))
	for range rounds(3, 100) {
		require.NoError(t, syscall.Kill(m.daemonPID(), syscall.SIGKILL))
		var clients sync.WaitGroup
		for range 3 {
			clients.Go(func() {
				restart := m.command("restart", m.point)
				defer time.AfterFunc(time.Minute, func() { _ = restart.Process.Kill() }).Stop()
				output, err := restart.CombinedOutput()
				assert.NoError(t, err, "%s", output)
			})
		}
		clients.Wait()
		require.False(t, t.Failed())
	}
	m.requireHas("file", []byte("kept"))
}

// A client that could still connect to the old socket would be cut off once the supervisor lets go of that.
func TestTheSocketFromBeforeARestoreRefusesClientsAtOnce(t *testing.T) {
	m := mounted(t)
	m.snapshot("create", "s")
	table, err := os.ReadFile("/proc/net/unix")
	require.NoError(t, err)
	old := regexp.MustCompile(fmt.Sprintf(`@gpufs/\S+/at=%.6x/\S+`, sha256.Sum256([]byte(m.point)))).FindString(string(table))
	require.NotEmpty(t, old)
	supervisor := m.status().SupervisorPID
	require.NoError(t, syscall.Kill(supervisor, syscall.SIGSTOP))
	defer func() { require.NoError(t, syscall.Kill(supervisor, syscall.SIGCONT)) }()
	m.snapshot("restore", "s")

	_, err = net.Dial("unix", old)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestUnmountDuringARestart(t *testing.T) {
	m := mounted(t)
	for round := range rounds(6, 100) {
		m.write("file", fmt.Append(nil, round))
		awaitSupervisor := watchExit(t, m.status().SupervisorPID)
		restart := m.command("restart", m.point)
		require.NoError(t, restart.Start())
		for range round % 6 * 5 {
			m.status()
		}
		// The restart's own look at the mountpoint can make it busy for a moment.
		eventually(t, func() bool {
			result := m.run("unmount", m.point)
			require.True(t, result == outcome{} || strings.Contains(result.stderr, "is busy"), result)
			return result.status == 0
		})
		_ = restart.Wait() // It fails if it came too late.
		awaitSupervisor()
		m.mount()
		m.requireHas("file", fmt.Append(nil, round))
	}
}

func TestLeasePassesOnWithoutAGapOrAWait(t *testing.T) {
	// A daemon that waited for this lease would refuse to start.
	m, p := onBucket(t, newBucketStore(t), "lease=1h")
	file := m.start().open("file", os.O_RDWR|os.O_CREATE)
	var released atomic.Bool
	p.inject(only(http.MethodPut, "/leases/", func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		body, _ := io.ReadAll(r.Body)
		released.CompareAndSwap(false, bytes.Contains(body, []byte(`"released":true`)))
		r.Body = io.NopCloser(bytes.NewReader(body))
		server.ServeHTTP(w, r)
	}))
	requireAppends(t, file, "one ")
	requireFailure(t, m.run("restart", m.point, "-o", "cache_dir="+m.path("cache")), "within the mount")
	m.restart("cache_size=32M", "cache_dir="+tempDir(t))
	requireAppends(t, file, "two ")
	m.crash(syscall.SIGKILL)
	requireAppends(t, file, "three")
	require.NoError(t, file.Close())
	require.False(t, released.Load())
	m.remount()
	require.True(t, released.Load())
	m.requireHas("file", []byte("one two three"))
}

func TestOutageRefusesARestartAndDelaysARecovery(t *testing.T) {
	// With a short timeout the supervisor tries again, and with a long one the daemon itself does.
	m, p := onBucket(t, newBucketStore(t), fmt.Sprint("timeout=", rounds(1, 300)))
	m.start().write("file", []byte("acknowledged"))
	pid := m.daemonPID()
	var refused atomic.Int64
	p.inject(only(http.MethodGet, "/superblock", func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		refused.Add(1)
		refuse(http.StatusServiceUnavailable, "SlowDown")(w, r, server)
	}))
	requireFailure(t, m.run("restart", m.point), "503", "goes on serving")
	require.Equal(t, pid, m.daemonPID())

	perAttempt := refused.Swap(0)
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	eventually(t, func() bool { return refused.Load() > perAttempt })
	p.inject(nil)
	require.Equal(t, api.Restarts{api.RestartCrash: 1}, m.status().Restarts)
	m.twice(func() { m.requireHas("file", []byte("acknowledged")) })
}

func TestCopyAcrossARestartIsRightOrSaysSo(t *testing.T) {
	backup, p := onBucket(t, newBucketStore(t))
	m, data := mounted(t, "codec=none"), sample.Random.Make(0, 112<<20)
	// This is more than the copy reads ahead, so it still needs some of it when its first upload stalls.
	require.NoError(t, writeDurably(m.path("file"), data))
	stall, arrived, release := holdBack()
	defer release()
	p.inject(only(http.MethodPut, "/segments/", stall))
	var output strings.Builder
	copying := backup.command("copy", m.point, backup.store)
	copying.Stderr = &output
	require.NoError(t, copying.Start())
	<-arrived
	m.restart()
	require.NoError(t, os.Remove(m.path("file")))
	m.write("other", []byte("new"))
	m.run("compact", m.point).ok(t)
	release()

	err := copying.Wait()
	t.Log("the copy has ended with:", err, output.String())
	if err == nil {
		backup.start().requireHas("file", data)
		return
	}
	require.Contains(t, output.String(), "has restarted")
	require.NotContains(t, output.String(), "damaged")
	backup.run("copy", m.point, backup.store).ok(t)
	backup.start().requireHas("other", []byte("new"))
}

func TestSupervisorOutlivesAnOldDaemonThatDiesDuringThePause(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t))
	program := m.startFromCopy()
	m.write("file", []byte("kept"))
	before := m.status()
	install(t, binary, program)
	// The new daemon reads the cap after the old one has released the mount.
	stall, arrived, release := holdBack()
	defer release()
	p.inject(only(http.MethodGet, "/max_size", stall))
	restart := m.command("restart", m.point)
	require.NoError(t, restart.Start())
	<-arrived
	require.NoError(t, syscall.Kill(before.PID, syscall.SIGKILL))
	require.Error(t, restart.Wait())
	p.inject(nil)
	release()

	eventually(t, func() bool { return !strings.HasSuffix(executableOf(before.SupervisorPID), "(deleted)") })
	m.restart()
	require.Equal(t, before.SupervisorPID, m.status().SupervisorPID)
	m.requireHas("file", []byte("kept"))
}

func TestOldDaemonGoesOnIfTheSupervisorDiesDuringARestart(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t))
	before := m.start().status()
	// The old daemon commits once the new one is prepared.
	stall, arrived, release := holdBack()
	defer release()
	p.inject(only(http.MethodPut, "/journal/", stall))
	m.write("file", []byte("kept"))
	restart := m.startCommand(t, "restart", m.point)
	<-arrived
	require.NoError(t, syscall.Kill(before.SupervisorPID, syscall.SIGKILL))
	eventually(t, func() bool { return m.status().SupervisorPID == 0 })
	p.inject(nil)
	release()

	require.Error(t, restart.Wait())
	restart.awaitMessage("supervisor has died")
	require.Equal(t, before.PID, m.daemonPID())
	m.write("later", []byte("too"))
	m.remount()
	m.requireHas("file", []byte("kept"))
	m.requireHas("later", []byte("too"))
}

func TestSignalWhileTheSupervisorReplacesItselfUnmounts(t *testing.T) {
	needRoot(t)
	needFolder(t)
	m, program := mountedFromCopy(t)
	m.write("file", []byte("kept"))
	supervisor := m.status().SupervisorPID
	install(t, binary, program)
	restart := m.command("restart", m.point)
	require.NoError(t, restart.Start())
	// The loop does not sleep, so that the signal usually comes before the new binary can handle it.
	for deadline := time.Now().Add(time.Minute); executableOf(supervisor) != program; {
		require.True(t, time.Now().Before(deadline), "the supervisor has not replaced itself")
	}
	require.NoError(t, syscall.Kill(supervisor, syscall.SIGTERM))
	_ = restart.Wait() // It fails unless the signal came late.
	eventually(t, func() bool {
		log, _ := os.ReadFile(m.store + "/gpufs.log")
		return strings.Contains(string(log), "msg=unmounted")
	})
	require.NoFileExists(t, m.path("file"))
	m.mount()
	m.requireHas("file", []byte("kept"))
}

// executableOf returns an empty string if the process has gone, or if this user may not look.
func executableOf(pid int) string {
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	return path
}

func TestChangesBehindTheMountDoNotEndIt(t *testing.T) {
	needFolder(t)
	m := mounted(t)
	m.setCap("64M")
	m.run("snapshot", "create", m.point, "s").ok(t)
	require.NoError(t, os.WriteFile(m.store+"/max_size", []byte("10G\n"), 0o600))
	m.crash(syscall.SIGKILL)
	m.restart()
	m.run("snapshot", "restore", m.point, "s").ok(t)
	require.EqualValues(t, 64, m.sizeInDF())
	require.Contains(t, m.logged(), "the last known max_size stays")

	require.NoError(t, os.Rename(m.store, m.store+".moved"))
	execute(t, exec.Command("cp", "-a", m.store+".moved", m.store)).ok(t)
	requireFailure(t, m.run("restart", m.point), "moved or replaced", "goes on serving")
	require.NoError(t, os.RemoveAll(m.store))
	require.NoError(t, os.Rename(m.store+".moved", m.store))
	m.write("file", nil)
}

func TestSnapshotMountStaysReadOnly(t *testing.T) {
	m := mounted(t)
	m.write("file", nil)
	m.run("snapshot", "create", m.point, "s").ok(t)
	m.unmount()
	m.options = []string{"snapshot=s"}
	m.mount()
	m.restart("rw")
	var stat unix.Statfs_t
	require.NoError(t, unix.Statfs(m.point, &stat))
	require.NotZero(t, stat.Flags&unix.ST_RDONLY)
}

func TestRestartOfAllLeavesAFailedMountAlone(t *testing.T) {
	result := onMachine(t, `
		install "$BINARY" /usr/local/bin/gpufs; mkdir /mnt/x; gpufs mount store /mnt/x
		pid=$(gpufs stats /mnt/x --json | sed -n 's/.*"pid": \(.*\),/\1/p')
		echo stored > /mnt/x/file; sync /mnt/x/file
		# With this limit, the daemon's next write to the store fails.
		prlimit --pid $pid --fsize=1
		head -c 1M /dev/urandom > /mnt/x/other || true; fails sync /mnt/x/other
		fails gpufs restart --all
		kill -0 $pid; grep -q stored /mnt/x/file
		gpufs unmount /mnt/x || true
	`)
	result.ok(t)
	require.Contains(t, result.stderr, "restarts only if you name it")
}

func TestInterruptedRestartEndsAHungBinary(t *testing.T) {
	m, program := mountedFromCopy(t)
	require.NoError(t, os.Remove(program))
	require.NoError(t, os.WriteFile(program, []byte("#!/bin/sh\ntouch "+program+".started; exec sleep 1000\n"), 0o755))
	restart := m.command("restart", m.point)
	require.NoError(t, restart.Start())
	eventually(t, func() bool {
		_, err := os.Stat(program + ".started")
		return err == nil
	})
	require.NoError(t, restart.Process.Kill())
	require.Error(t, restart.Wait())
	eventually(t, func() bool { return strings.Contains(m.logged(), "the restart was interrupted") })
	install(t, binary, program)
	m.restart()
}

func TestRestartThroughABindMountChangesNoFlag(t *testing.T) {
	result := onMachine(t, `
		install "$BINARY" /usr/local/bin/gpufs; mkdir /mnt/x /mnt/bound
		gpufs mount store /mnt/x; mount --bind /mnt/x /mnt/bound
		fails gpufs restart /mnt/bound -o noexec
		fails grep ' /mnt/x .*noexec' /proc/mounts
		gpufs restart /mnt/bound -o codec=lz4
		umount /mnt/bound; gpufs unmount /mnt/x
	`)
	result.ok(t)
	require.Contains(t, result.stderr, "flags of its own")
}
