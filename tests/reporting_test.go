package tests

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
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

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cli/treecopy"
	"github.com/gpufs/gpufs/internal/store/bucket"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/volume"
)

// overfillMapping writes size bytes through a shared mapping, which is more than fits if max_size is no larger. The
// pages reach the daemon when the caller calls release.
func (m *mount) overfillMapping(size int) (release func()) {
	file := m.open("mapped", os.O_RDWR|os.O_CREATE)
	require.NoError(m.t, file.Truncate(int64(size)))
	memory, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(m.t, err)
	copy(memory, sample.Random.Make(1, size))
	return func() {
		require.NoError(m.t, unix.Munmap(memory))
		_ = file.Close() // it reports the loss too
	}
}

func requireLossReported(t *testing.T, result outcome, report string) {
	t.Helper()
	require.Equal(t, 1, result.status, result)
	require.Contains(t, result.stderr, `shared mapping of "mapped" are lost`)
	require.Contains(t, result.stdout, report)
}

func TestEveryCommandThatFlushesReportsALoss(t *testing.T) {
	needRoot(t)
	m, outside := mounted(t, "max_size=32M,metrics=0"), tempDir(t)
	m.snapshot("create", "empty")
	m.write("ballast", sample.Random.Make(2, 12<<20))
	m.shell(`mkdir -m 777 open; echo text > open/small`)
	m.overfillMapping(32 << 20)()
	require.NoError(t, os.Remove(m.path("ballast")))

	var s struct {
		Loss      string
		LostBytes int64 `json:"lost_bytes"`
	}
	require.NoError(t, json.Unmarshal([]byte(m.run("stats", m.point, "--json").ok(t)), &s))
	require.Contains(t, s.Loss, "mapped")
	require.Greater(t, s.LostBytes, int64(8<<20))
	require.Contains(t, m.run("stats", m.point).ok(t), "DATA LOST")
	require.Contains(t, m.run("stats", m.point, "--count=1", "--interval=0.01").ok(t), "DATA LOST")
	require.Regexp(t, `problem +mount +in `+m.point, m.run("doctor").stdout)
	reply, err := http.Get(m.stats().Metrics)
	require.NoError(t, err)
	page, err := io.ReadAll(reply.Body)
	require.NoError(t, errors.Join(err, reply.Body.Close()))
	require.Regexp(t, `\ngpufs_lost_bytes_total\{.*\} [1-9]`, string(page))

	requireLossReported(t, m.run("compact", m.point), "The store took")
	requireLossReported(t, m.run("snapshot", "create", m.point), "Created")
	requireLossReported(t, m.run("dedup", m.point), "Shared")
	requireLossReported(t, m.run("recompress", m.point), "Rewrote")
	requireLossReported(t, m.run("fsck", m.point, "--json"), "inodes")
	requireLossReported(t, m.run("clone", m.path("open/small"), m.path("clone")), "Cloned")
	requireLossReported(t, m.run("import", outside, m.path("imported")), "Copied")
	requireLossReported(t, m.remountWith("noexec"), "")
	requireLossReported(t, m.run("unmount", m.bind("open")), "")
	outsider := m.shellAsNobody(binary + " clone open/small open/theirs")
	require.Equal(t, 1, outsider.status)
	require.Contains(t, outsider.stderr, "have its owner run gpufs stats")

	requireLossReported(t, m.run("snapshot", "restore", m.point, "empty"), "Restored")
	require.Empty(t, m.shell(`ls`))
}

func TestEveryWayToUnmountReportsALoss(t *testing.T) {
	needFolder(t)
	umount := func(m *mount, args ...string) outcome {
		helper := m.command(append(args, m.point)...)
		helper.Args[0] = "umount.fuse.gpufs"
		return execute(m.t, helper)
	}
	t.Run("umount", func(t *testing.T) {
		m := mounted(t, "max_size=16M")
		m.overfillMapping(16 << 20)()
		requireLossReported(t, umount(m), "")
	})
	t.Run("lazy", func(t *testing.T) {
		m := mounted(t, "max_size=16M")
		pid := m.stats().PID
		defer m.overfillMapping(16 << 20)()
		result := umount(m, "-l")
		requireLossReported(t, result, "")
		require.Contains(t, result.stderr, fmt.Sprintf("(pid %d)", os.Getpid()))
		m.signal(pid, syscall.SIGKILL)
	})
	t.Run("SIGTERM while busy", func(t *testing.T) {
		needPlain(t)
		m := unmounted(t)
		daemon := m.command("mount", "-f", m.store, m.point, "-o", "max_size=16M")
		var stderr strings.Builder
		daemon.Stderr = &stderr
		require.NoError(t, daemon.Start())
		eventually(t, func() bool { return m.run("stats", m.point).status == 0 })
		defer m.overfillMapping(16 << 20)()
		require.NoError(t, daemon.Process.Signal(syscall.SIGTERM))
		require.Error(t, daemon.Wait())
		requireLossReported(t, outcome{status: daemon.ProcessState.ExitCode(), stderr: stderr.String()}, "")
	})
}

func TestSnapshotListTakesAStore(t *testing.T) {
	m := mounted(t)
	m.snapshot("create", "monday")
	require.Contains(t, m.run("snapshot", "list", m.store).ok(t), "monday")
	m.unmount()
	require.Contains(t, m.run("snapshot", "list", m.store).ok(t), "monday")
	require.Contains(t, m.run("snapshot", "delete", m.store, "monday").stderr, "mount the store first")

	const url = "s3://bucket/prefix"
	for _, line := range [][]string{{"du", url}, {"unmount", url}, {"export", m.store, url}, {"import", m.point, url}, {"bench", url}, {"mount", m.store, url}} {
		command := m.command(line...)
		command.Dir = m.point
		require.Contains(t, execute(t, command).stderr, "not a store in S3", line)
	}
}

func TestStatsSeparateCompressionFromSnapshots(t *testing.T) {
	m := mounted(t)
	m.write("text", sample.Text.Make(1, 4<<20))
	before := m.stats()
	m.snapshot("create", "a")
	m.snapshot("create", "b")
	require.NoError(t, os.Remove(m.path("text")))
	m.write("small", []byte("new"))
	check := func(target string) {
		var s struct {
			Ratio            float64
			CompressionRatio float64 `json:"compression_ratio"`
			SnapshotBytes    int64   `json:"snapshot_bytes"`
		}
		require.NoError(t, json.Unmarshal([]byte(m.run("stats", target, "--json").ok(t)), &s))
		require.Less(t, s.Ratio, 0.01)
		require.InDelta(t, before.Ratio, s.CompressionRatio, 0.001)
		require.Equal(t, before.Stored, s.SnapshotBytes)
	}
	check(m.point)
	m.unmount()
	check(m.store)
}

func TestJSONHasTheExactBytesOfNames(t *testing.T) {
	needFolder(t)
	m := mounted(t)
	m.write("\xfe", sample.Random.Make(1, 2000))
	m.shell(`sync .; ln $'\xfe' $'\xff'; echo > 'é<'`)
	var trees []struct {
		Children []struct {
			Exact []byte `json:"path_base64"`
		}
	}
	text := m.run("du", m.point, "--json").ok(t)
	require.NoError(t, json.Unmarshal([]byte(text), &trees))
	children := trees[0].Children
	require.Equal(t, []string{m.path("\xfe"), m.path("\xff"), ""}, []string{string(children[0].Exact), string(children[1].Exact), string(children[2].Exact)})
	require.Contains(t, text, "é<")

	m.unmount()
	flipByte(t, filepath.Join(m.store, "segments", "0000000000000001"), func([]byte) int { return 9 }, 1)
	var report struct {
		Damaged []struct {
			Exact [][]byte `json:"paths_base64"`
		} `json:"damaged_files"`
		Problems [][]byte `json:"problems_base64"`
	}
	require.NoError(t, json.Unmarshal([]byte(m.run("fsck", m.store, "--json").stdout), &report))
	require.Equal(t, [][]byte{{0xfe}, {0xff}}, report.Damaged[0].Exact)
	require.NoError(t, json.Unmarshal([]byte(m.run("export", m.store, tempDir(t), "--json").stdout), &report))
	require.Contains(t, string(report.Problems[0]), "\xfe")
}

func TestCommandsHandlePathsLongerThanPathMax(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir deep; cd deep; for i in $(seq 60); do echo beside > z; d=$(printf '%0100d' $i); mkdir $d; cd $d; done; seq 1000 > bottom`)
	const bytes = 60*len("beside\n") + 3893
	require.Contains(t, m.run("bench", m.path("deep")).ok(t), "A sample of 4.2 KiB, from 4.2 KiB in 61 files")
	m.run("clone", m.path("deep"), m.path("clone")).ok(t)
	for _, name := range []string{"deep", "clone"} {
		require.Contains(t, m.run("du", m.path(name), "--json", "--top=0").ok(t), fmt.Sprintf(`"logical_bytes": %d,`, bytes))
	}
}

// The export command waits five minutes for a bucket, so this test calls the export code directly, with a shorter
// timeout.
func TestExportNamesAnOutageOnce(t *testing.T) {
	needPlain(t)
	m, p := onBucket(t, newBucketStore(t))
	m.start()
	for i := range 20 {
		m.write(fmt.Sprint(i), sample.Random.Make(uint64(i), 4*blockSize))
	}
	m.unmount()
	for _, variable := range m.env {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	location, err := bucket.Parse(m.store)
	require.NoError(t, err)
	options := bucket.DefaultOptions()
	options.Timeout, options.CacheDir, options.Log = time.Second, tempDir(t), slog.New(slog.DiscardHandler)
	b, err := bucket.Open(location, false, options)
	require.NoError(t, err)
	memory, err := volume.NewMemory(volume.MinMemory)
	require.NoError(t, err)
	v, err := volume.Open(
		volume.Store{Disk: b, Superblock: b.Superblock, IndexPath: filepath.Join(b.Local, bucket.IndexFile), PrivateIndex: true},
		volume.Options{Engine: codec.CPU{}, Setting: codec.Default(), Memory: memory, Log: options.Log, ReadOnly: true})
	require.NoError(t, err)
	defer func() { require.NoError(t, errors.Join(v.Close(), b.Close())) }()

	p.inject(refuse(http.StatusServiceUnavailable, "SlowDown"))
	var problems []error
	x := treecopy.Export{Volume: v, To: tempDir(t), Problem: func(err error) { problems = append(problems, err) }}
	require.ErrorContains(t, x.Run(t.Context()), "503")
	require.Empty(t, problems)
	require.Empty(t, execute(t, exec.Command("ls", "-A", x.To)).ok(t))
}

func TestReportsArePlainAndTrue(t *testing.T) {
	m, outside := mounted(t), tempDir(t)
	require.Contains(t, m.run("stats", m.point).ok(t), "in 1 file or directory")
	require.NoError(t, os.WriteFile(outside+"/file", sample.Text.Make(1, 10<<10), 0o644))
	require.Equal(t, "Copied and verified 1 file or directory (10.0 KiB); 0 were there already.\n", m.run("import", outside, m.point).ok(t))
	require.Regexp(t, `^Checked 2 files and directories, and 1 block \(.* KiB compressed\)\.\n$`, m.run("fsck", m.point).ok(t))
	require.Equal(t, "Cloned 1 file or directory (10.0 KiB).\n", m.run("clone", m.path("file"), m.path("clone")).ok(t))
	m.shell(`echo other > other`)
	m.run("set", m.path("other"), "codec=none").ok(t)
	require.Contains(t, m.run("recompress", m.point).ok(t), "Examined 3 files (20.0 KiB). Rewrote 1 block.")

	report := m.run("bench", outside).ok(t)
	require.Contains(t, report, "in 1 file.")
	require.Contains(t, report, "too little data")
	require.NotContains(t, report, "0.00")
	require.NotContains(t, report, "-o codec")
}
