package tests

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func (m *mount) logged() string {
	log, err := os.ReadFile(m.stats().Log)
	require.NoError(m.t, err)
	return string(log)
}

func TestNewStoreIsAnnouncedOrRefused(t *testing.T) {
	m := unmounted(t, "create=no")
	result := m.tryMount()
	require.Equal(t, 1, result.status)
	require.Contains(t, result.stderr, "leave out create=no")
	require.NoDirExists(t, m.store)

	m.options = []string{"create=no,create=yes"}
	require.Contains(t, m.tryMount().stderr, "created a new, empty store at "+m.store)
	require.Contains(t, m.logged(), "created a new, empty store")
	m.unmount()
	m.options = []string{"create=no,nosuid,nodev"}
	require.Equal(t, outcome{}, m.tryMount())
	m.unmount()
}

func TestWarningsOfTheStartReachTheUser(t *testing.T) {
	needFolder(t)
	m := mounted(t)
	m.unmount()
	require.NoError(t, os.Remove(filepath.Join(m.store, "index.db")))
	require.Contains(t, m.tryMount().stderr, "gpufs: warning: rebuilding the index")
	require.Contains(t, m.logged(), "rebuilding the index")
}

func TestRootIsWarnedOfSetuidFilesInABucket(t *testing.T) {
	needRoot(t)
	m, _ := onBucket(t, newBucketStore(t))
	for _, option := range []string{"rw", "ro,nosuid", "nosuid,nodev"} {
		m.options = []string{option}
		result := m.tryMount()
		m.unmount()
		require.Equal(t, option != "nosuid,nodev", strings.Contains(result.stderr, "mount with nosuid,nodev"), option)
	}
}

func TestLogFollowsNoLinkAndBelongsToTheOwner(t *testing.T) {
	needRoot(t)
	needFolder(t)
	m, victim := mounted(t), filepath.Join(tempDir(t), "victim")
	m.unmount()
	log := filepath.Join(m.store, "gpufs.log")
	require.NoError(t, os.Remove(log))
	execute(t, exec.Command("chown", "-R", "65534:65534", m.store)).ok(t)
	m.mount()
	m.unmount()
	require.Equal(t, "65534\n", execute(t, exec.Command("stat", "-c", "%u", log)).ok(t))

	require.NoError(t, os.Remove(log))
	require.NoError(t, os.Symlink(victim, log))
	require.Contains(t, m.tryMount().stderr, "the log cannot be kept in the store")
	require.NoFileExists(t, victim)
}

func TestSignalEndsADaemonThatIsStillStarting(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t))
	m.start().write("file", []byte("kept"))
	m.unmount()
	for signal, args := range map[syscall.Signal][]string{syscall.SIGTERM: {"mount", "-f"}, syscall.SIGINT: {"mount"}} {
		// The bucket never answers, so the first connection closes only when the daemon has exited.
		asked, gone := make(chan struct{}), make(chan struct{})
		var first sync.Once
		p.inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			first.Do(func() {
				close(asked)
				stayMute(w, r, server)
				close(gone)
			})
			cutAtOnce(w, r, server)
		})
		command := m.command(append(args, m.store, m.point)...)
		var stderr bytes.Buffer
		command.Stderr = &stderr
		require.NoError(t, command.Start())
		<-asked
		require.NoError(t, command.Process.Signal(signal))
		require.Error(t, command.Wait())
		require.Contains(t, stderr.String(), "nothing is mounted")
		<-gone
	}
	p.inject(nil)
	m.mount()
	m.requireHas("file", []byte("kept"))
}

// The Go runtime treats a SIGSEGV from another process as a crash.
func TestCrashIsNotTakenForWrongUsage(t *testing.T) {
	m, directory := unmounted(t), tempDir(t)
	daemon := exec.Command("bash", "-c", `ulimit -c hard; unset GOTRACEBACK; exec "$0" mount -f "$1" "$2"`, binary, m.store, m.point)
	var stderr bytes.Buffer
	daemon.Env, daemon.Dir, daemon.Stderr = m.command().Env, directory, &stderr
	require.NoError(t, daemon.Start())
	eventually(t, func() bool { return strings.Contains(m.run("stats", m.point).stdout, "pid") })
	m.crash(syscall.SIGSEGV)
	awaitUnmount := watchExit(t, m.daemonPID())
	require.NoError(t, daemon.Process.Signal(syscall.SIGSEGV))
	require.Error(t, daemon.Wait())
	awaitUnmount()
	m.start()

	status := daemon.ProcessState.Sys().(syscall.WaitStatus)
	require.Equal(t, syscall.SIGABRT, status.Signal())
	require.False(t, status.CoreDump())
	require.Contains(t, stderr.String(), "daemon.(*daemon).serve")

	m.crash(syscall.SIGSEGV)
	require.Contains(t, m.logged(), "daemon.(*daemon).serve")
}

func TestCrashOfAReadOnlyMountReachesSyslog(t *testing.T) {
	needRoot(t)
	needFolder(t)
	m, socket := mounted(t), filepath.Join(tempDir(t), "log")
	m.unmount()
	syslog, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: socket})
	require.NoError(t, err)
	defer func() { require.NoError(t, syslog.Close()) }()
	script := exec.Command("unshare", "--mount", "bash", "-euc", `
		mount -t tmpfs none /dev; mknod /dev/null c 1 3; mknod /dev/fuse c 10 229; ln -s "$3" /dev/log
		"$0" mount "$1" "$2" -o ro; kill -SEGV $("$0" stats "$2" --json | sed -n 's/.*"pid": \(.*\),/\1/p')
		until "$0" stats "$2" | grep -q restarts; do sleep 0.02; done
		"$0" unmount "$2"`,
		binary, m.store, m.point, socket)
	require.NoError(t, script.Start())

	require.NoError(t, syslog.SetDeadline(time.Now().Add(20*time.Second)))
	for line := make([]byte, 4096); !bytes.Contains(line, []byte("daemon.(*daemon).serve")); {
		_, err := syslog.Read(line)
		require.NoError(t, err)
	}
	go func() { _, _ = io.Copy(io.Discard, syslog) }()
	require.NoError(t, syslog.SetDeadline(time.Time{}))
	require.NoError(t, script.Wait())
}

func TestMountUnderALimitOnFileSizes(t *testing.T) {
	needFolder(t)
	m := unmounted(t)
	mountUnder := func(limit string) outcome {
		return execute(t, exec.Command("bash", "-ec", "ulimit "+limit+`; "$0" mount "$1" "$2" -o engine=cpu`, binary, m.store, m.point))
	}
	requireFailure(t, mountUnder("-f 102400"), "the hard limit on file sizes is 100 MiB; lift")
	mountUnder("-S -f 102400").ok(t)
	t.Cleanup(m.unmount)
	m.write("file", []byte("kept"))
	m.crash(syscall.SIGKILL)
	m.run("restart", m.point, "-o", "memory=2G").ok(t)
	m.requireHas("file", []byte("kept"))
	require.Regexp(t, `Max file size +104857600 `, m.shell(fmt.Sprintf("cat /proc/%d/limits", m.daemonPID())))
}
