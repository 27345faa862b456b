package tests

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func TestMetricsPassPromtool(t *testing.T) {
	m := unmounted(t, "metrics=0", "engine=cpu")
	m.point = filepath.Join(m.point, "a\"b\\c\n\xff")
	require.NoError(t, os.Mkdir(m.point, 0o755))
	m.start().write("file", sample.Text.Make(1, 10*blockSize))
	url := m.stats().Metrics
	require.Regexp(t, `^http://127\.0\.0\.1:\d+/metrics$`, url)
	reply, err := http.Get(url)
	require.NoError(t, err)
	page, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	require.NoError(t, reply.Body.Close())
	require.Regexp(t, `\ngpufs_written_bytes_total\{mountpoint="[^\n]+"\} 655360\n`, string(page))
	require.Regexp(t, `\ngpufs_blocks_compressed_total\{engine="cpu",[^\n]+\} 10\n`, string(page))
	check := exec.Command("promtool", "check", "metrics")
	check.Stdin = bytes.NewReader(page)
	require.Equal(t, outcome{}, execute(t, check))

	second := unmounted(t, "metrics="+strings.Split(url, "/")[2])
	require.Contains(t, second.tryMount().stderr, "choose another address or port")
	require.NoDirExists(t, second.store)
	require.Empty(t, mounted(t).stats().Metrics)
}

func TestWatchShowsWhatHappensAndEndsWithTheMount(t *testing.T) {
	m := mounted(t, "engine=cpu")
	output, err := os.Create(filepath.Join(tempDir(t), "output"))
	require.NoError(t, err)
	watch := exec.Command(binary, "stats", m.point, "--watch", "--interval=0.05")
	watch.Stdout = output
	require.NoError(t, watch.Start())
	shows := func(column int, unit string) func() bool {
		return func() bool {
			text, _ := os.ReadFile(output.Name())
			for line := range strings.Lines(string(text)) {
				if fields := strings.Fields(line); len(fields) > column && strings.HasSuffix(fields[column], unit) {
					return true
				}
			}
			return false
		}
	}
	eventually(t, shows(1, "WRITE/s"))
	m.write("file", sample.Random.Make(1, 40<<20))
	eventually(t, shows(2, "MiB"))
	m.shell(`sync file; rm file; sync .`)
	eventually(t, shows(11, "iB"))

	lines := strings.Split(gpufs(t, "stats", m.point, "--json", "--count=2", "--interval=0.01").ok(t), "\n")
	require.Len(t, lines, 3)
	require.Contains(t, lines[1], `"written_bytes":41943040`)
	m.unmount()
	require.NoError(t, watch.Wait())
}

// The test provides the environment that systemd gives a service of Type=notify.
func TestServiceReportsReadinessAndLogsToTheJournal(t *testing.T) {
	m, dir := unmounted(t), tempDir(t)
	manager, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: dir + "/notify"})
	require.NoError(t, err)
	defer func() { require.NoError(t, manager.Close()) }()
	heard := func() string {
		message := make([]byte, 100)
		require.NoError(t, manager.SetDeadline(time.Now().Add(time.Minute)))
		length, err := manager.Read(message)
		require.NoError(t, err)
		return string(message[:length])
	}
	journal, err := os.Create(dir + "/journal")
	require.NoError(t, err)
	var stream unix.Stat_t
	require.NoError(t, unix.Stat(journal.Name(), &stream))
	service := exec.Command(binary, "mount", "--foreground", m.store, m.point)
	service.Stderr = journal
	service.Env = append(os.Environ(), "NOTIFY_SOCKET="+dir+"/notify", "INVOCATION_ID=1f",
		fmt.Sprintf("JOURNAL_STREAM=%d:%d", stream.Dev, stream.Ino))
	require.NoError(t, service.Start())

	require.Equal(t, "READY=1", heard())
	m.write("file", []byte("flushed"))
	require.Contains(t, m.stats().Log, "journalctl _SYSTEMD_INVOCATION_ID=1f")
	require.NoError(t, service.Process.Signal(syscall.SIGTERM))
	require.Equal(t, "STOPPING=1", heard())
	require.NoError(t, service.Wait())
	m.start().requireHas("file", []byte("flushed"))
	logged, err := os.ReadFile(journal.Name())
	require.NoError(t, err)
	require.Contains(t, string(logged), "<6>msg=mounted store=")
}

type finding struct{ Check, Status, Detail, Cure string }

func doctor(t *testing.T, command *exec.Cmd) (status int, byCheck map[string]finding) {
	result := execute(t, command)
	var findings []finding
	require.NoError(t, json.Unmarshal([]byte(result.stdout), &findings), result.stderr)
	byCheck = map[string]finding{}
	for _, f := range findings {
		require.True(t, f.Status != "problem" || f.Cure != "", f)
		if byCheck[f.Check].Status != "problem" {
			byCheck[f.Check] = f
		}
	}
	return result.status, byCheck
}

func TestDoctorNamesEachCure(t *testing.T) {
	needFolder(t)
	needRoot(t)
	_, found := doctor(t, exec.Command("unshare", "--mount", "bash", "-ec",
		`mount --bind /dev/null /dev/fuse; setpriv --bounding-set -sys_admin "$0" doctor --json`, binary))
	require.Contains(t, found["FUSE"].Cure, "--device /dev/fuse")
	require.Contains(t, found["permissions"].Cure, "--cap-add SYS_ADMIN")

	m := mounted(t)
	m.signal(m.stats().PID, syscall.SIGKILL)
	status, found := doctor(t, exec.Command(binary, "doctor", "--json"))
	m.mount()
	require.Equal(t, 1, status)
	require.Equal(t, "ok", found["FUSE"].Status)
	require.Equal(t, "run gpufs mount again", found["mount"].Cure)

	dir := tempDir(t)
	execute(t, exec.Command("g++", "-shared", "-fPIC", "-o", dir+"/libcuda.so.1", "testdata/failing_driver.cc")).ok(t)
	for fault, want := range map[string][2]string{
		"VERSION=11080": {"driver", "version 525"}, "INIT=803": {"driver", "reboot"}, "INIT=100": {"driver", "CUDA_VISIBLE_DEVICES"},
		"CAPABILITY=6": {"GPU 0", "a newer GPU"}, "CONTEXT=2": {"GPU 0", "gpu_memory="}, "CONTEXT=999": {"GPU 0", "Xid"},
	} {
		command := exec.Command(binary, "doctor", "--json")
		command.Env = append(os.Environ(), "LD_LIBRARY_PATH="+dir, fault)
		_, found := doctor(t, command)
		require.Contains(t, found[want[0]].Cure, want[1], fault)
	}
}

func TestDoctorTestsTheGPU(t *testing.T) {
	status, found := doctor(t, exec.Command(binary, "doctor", "--json"))
	if found["driver"].Status != "ok" && os.Getenv("GPUFS_REQUIRE_GPU") != "1" {
		t.Skip(found["driver"].Detail)
	}
	require.Zero(t, status)
	require.Regexp(t, `GiB free of`, found["GPU 0 memory"].Detail)
	require.Regexp(t, `zstd \d+x\d+`, found["GPU 0 occupancy"].Detail)
	require.Equal(t, "ok", found["GPU 0 self-test"].Status)
}
