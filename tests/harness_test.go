// Package tests runs the gpufs binary end to end, through real mounts and a real S3 server.
//
// Each test owns its stores and mountpoints, which are under one scratch folder. The tests of one process share the S3
// server, and each uses its own prefix there.
//
// These environment variables change a run:
//   - GPUFS_BINARY names a binary to test, instead of building one.
//   - GPUFS_THOROUGH=1 runs the long versions of the tests, instead of quick samples.
//   - GPUFS_REQUIRE_GPU=1 makes tests that need a GPU fail, instead of being skipped, if there is none.
//   - GPUFS_STORE=s3 keeps the stores in a bucket, and GPUFS_STORE=encrypted encrypts them.
package tests

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
)

const blockSize = 64 << 10

var (
	binary   = os.Getenv("GPUFS_BINARY")
	thorough = os.Getenv("GPUFS_THOROUGH") == "1"
	// scratch holds all temporary files. Other users can enter it, because some tests run commands as another user.
	scratch string
	ioModes = []string{"io=auto", "io=cached", "io=direct"}
)

var raceDetector = func() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}()

func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == frontArgument {
		exitOnError(serveSharedFront(os.Args[2], os.Args[3]))
		return
	}
	if len(os.Args) == 3 && os.Args[1] == workloadArgument {
		exitOnError(runWorkload(os.Args[2]))
		return
	}
	exitOnError(setUp())
	defer func() { _ = os.RemoveAll(scratch) }()
	defer func() { stopS3Server() }()
	m.Run()
}

func exitOnError(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func setUp() (err error) {
	syscall.Umask(0o022)
	if scratch, err = os.MkdirTemp("", "gpufs-tests"); err != nil {
		return err
	}
	if err := errors.Join(os.Chmod(scratch, 0o755), isolateFromAWS(), makeTestKey()); err != nil || binary != "" {
		return err
	}
	binary = filepath.Join(scratch, "gpufs")
	build := exec.Command("go", "build", "-o", binary)
	if raceDetector {
		build.Args = append(build.Args, "-race")
		// A background daemon has nowhere to report a race, so make it exit, which fails the test.
		err = os.Setenv("GORACE", "halt_on_error=1 atexit_sleep_ms=0")
	}
	build.Args, build.Stderr = append(build.Args, "../cmd/gpufs"), os.Stderr
	return errors.Join(err, build.Run())
}

// rounds returns full with GPUFS_THOROUGH=1, and quick otherwise.
func rounds(quick, full int) int {
	if thorough {
		return full
	}
	return quick
}

func needRoot(t testing.TB) {
	if os.Geteuid() != 0 {
		t.Skip("this needs root")
	}
}

func tempDir(t testing.TB) string {
	dir, err := os.MkdirTemp(scratch, "")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(dir, 0o755))
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// smallDisk mounts a tmpfs of the given size, and returns its path.
func smallDisk(t testing.TB, size string) string {
	needRoot(t)
	dir := tempDir(t)
	require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size="+size))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

type outcome struct {
	status         int
	stdout, stderr string
}

func execute(t testing.TB, command *exec.Cmd) outcome {
	var stdout, stderr bytes.Buffer
	command.Stdout, command.Stderr = &stdout, &stderr
	if err := command.Run(); err != nil {
		require.ErrorAs(t, err, new(*exec.ExitError))
	}
	return outcome{command.ProcessState.ExitCode(), stdout.String(), waitNotice.ReplaceAllString(stderr.String(), "")}
}

// waitNotice matches what a command prints after it has waited for some seconds. That depends on the machine's load, so
// execute leaves it out. notices_test.go checks those lines.
var waitNotice = regexp.MustCompile(`(?m)^gpufs: still waiting for .*\n`)

func gpufs(t testing.TB, args ...string) outcome {
	return (&mount{t: t, cache: scratch + "/cache"}).run(args...)
}

// ok returns the standard output of a command that must have succeeded.
func (o outcome) ok(t testing.TB) string {
	t.Helper()
	require.Zero(t, o.status, "%s%s", o.stdout, o.stderr)
	return o.stdout
}

// mount is a store and a mountpoint that belong to one test. It may or may not be mounted.
type mount struct {
	t            testing.TB
	store, point string
	options      []string
	// cache is XDG_CACHE_HOME for the mount's commands, and env holds their extra environment variables.
	cache string
	env   []string
}

func (m *mount) command(args ...string) *exec.Cmd {
	command := exec.Command(binary, m.withEncryption(args)...)
	command.Env = slices.Concat(os.Environ(), []string{"XDG_CACHE_HOME=" + m.cache}, m.env)
	return command
}

func (m *mount) run(args ...string) outcome { return execute(m.t, m.command(args...)) }

func unmounted(t testing.TB, options ...string) *mount {
	dir := tempDir(t)
	m := &mount{t: t, store: filepath.Join(dir, "store"), point: filepath.Join(dir, "mnt"), options: options, cache: tempDir(t)}
	if inBuckets {
		m.store = newBucketStore(t)
	}
	if raceDetector {
		// Under the race detector, Zstandard would take most of the time, and it has no goroutines of its own to check.
		m.options = append([]string{"codec=lz4"}, options...)
	}
	require.NoError(t, os.Mkdir(m.point, 0o755))
	return m
}

func mounted(t testing.TB, options ...string) *mount { return unmounted(t, options...).start() }

func mountedOnSmallDisk(t testing.TB, size string, options ...string) *mount {
	needFolder(t)
	m := unmounted(t, options...)
	m.store = filepath.Join(smallDisk(t, size), "store")
	return m.start()
}

// start mounts the store. If it is still mounted when the test ends, start's cleanup unmounts it and runs fsck.
func (m *mount) start() *mount {
	m.mount()
	m.t.Cleanup(func() {
		if result := gpufs(m.t, "unmount", m.point); !strings.Contains(result.stderr, "not a gpufs mountpoint") {
			require.Equal(m.t, outcome{}, result)
			m.run(append([]string{"fsck", m.store}, m.keyFlags()...)...).ok(m.t)
		}
	})
	return m
}

func (m *mount) tryMount() outcome {
	if inBuckets && strings.HasPrefix(m.store, "s3:") {
		// With grace=0, a bucket frees dead space as soon as a folder does.
		return m.run("mount", m.store, m.point, "-o", "grace=0", "-o", strings.Join(m.options, ","))
	}
	return m.run("mount", m.store, m.point, "-o", strings.Join(m.options, ","))
}

func (m *mount) mount()   { m.tryMount().ok(m.t) }
func (m *mount) unmount() { require.Equal(m.t, outcome{}, gpufs(m.t, "unmount", m.point)) }

func (m *mount) remount() {
	m.unmount()
	m.mount()
}

// twice runs check, remounts to empty the kernel's caches, and runs check again.
func (m *mount) twice(check func()) {
	check()
	m.remount()
	check()
}

type work struct {
	Compressed   int64 `json:"blocks_compressed"`
	Decompressed int64 `json:"blocks_decompressed"`
}

type stats struct {
	Logical             int64 `json:"logical_bytes"`
	Stored              int64 `json:"stored_bytes"`
	Disk                int64 `json:"disk_bytes"`
	Reserve             int64 `json:"reserve_bytes"`
	Ratio               float64
	Engine              string
	PID                 int
	Store, Log, Metrics string
	Cleaner             struct {
		Moved int64 `json:"moved_bytes"`
	}
	Pending struct {
		Files   int64
		Problem string
	}
	GPU, CPU work
}

func statsOf(t testing.TB, target string) (s stats) {
	require.NoError(t, json.Unmarshal([]byte(gpufs(t, "stats", target, "--json").ok(t)), &s))
	return s
}

func (m *mount) stats() stats { return statsOf(m.t, m.point) }

// commits returns the number of commits so far. It uses the watching form of stats, which does not itself commit.
func (m *mount) commits() int64 {
	var s struct{ Commits int64 }
	require.NoError(m.t, json.Unmarshal([]byte(m.run("stats", m.point, "--json", "--count=1", "--interval=0.01").ok(m.t)), &s))
	return s.Commits
}

// signal sends a signal to the daemon, and waits until the mount's processes have exited. SIGKILL goes to the supervisor too,
// so the mount is left dead, and the store is as after a crash of the machine.
func (m *mount) signal(pid int, signal syscall.Signal) {
	supervisor := supervisorOf(pid)
	awaitDaemon, awaitSupervisor := watchExit(m.t, pid), func() {}
	if supervisor != 0 {
		awaitSupervisor = watchExit(m.t, supervisor)
	}
	if supervisor != 0 && signal == syscall.SIGKILL {
		// Neither process may get to react to the other's death.
		require.NoError(m.t, syscall.Kill(supervisor, syscall.SIGSTOP))
		eventually(m.t, func() bool { return processStat(supervisor)[0] == "T" })
		require.NoError(m.t, errors.Join(syscall.Kill(pid, signal), syscall.Kill(supervisor, signal)))
	} else {
		require.NoError(m.t, syscall.Kill(pid, signal))
	}
	awaitDaemon()
	awaitSupervisor()
}

// crash sends a fatal signal to the daemon alone, and waits until another one is serving.
func (m *mount) crash(signal syscall.Signal) {
	pid := m.daemonPID()
	awaitExit := watchExit(m.t, pid)
	require.NoError(m.t, syscall.Kill(pid, signal))
	awaitExit()
	require.NotEqual(m.t, pid, m.daemonPID())
}

// restart hands the mount to a new daemon, with the options changed.
func (m *mount) restart(options ...string) {
	m.t.Helper()
	require.Equal(m.t, outcome{stderr: "gpufs: restarted " + m.point + "\n"}, m.run("restart", m.point, "-o", strings.Join(options, ",")))
}

// status returns what the daemon says of itself. Unlike stats, it does not commit.
func (m *mount) status() api.Status {
	m.t.Helper()
	entry, found, err := mounttable.At(m.point)
	require.True(m.t, found, "nothing is mounted: %v", err)
	daemon, err := control.ForMount(entry)
	require.NoError(m.t, err)
	return daemon.Status
}

func (m *mount) daemonPID() int { return m.status().PID }

// processStat returns a process's state and its parent's pid, or two empty strings if it has gone.
func processStat(pid int) (fields [2]string) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	copy(fields[:], strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])))
	return fields
}

// supervisorOf returns zero for a daemon that has none.
func supervisorOf(pid int) int {
	parent := processStat(pid)[1]
	line, _ := os.ReadFile("/proc/" + parent + "/cmdline")
	if words := strings.Split(string(line), "\x00"); len(words) < 2 || words[1] != "mount" {
		return 0
	}
	supervisor, _ := strconv.Atoi(parent)
	return supervisor
}

// watchExit returns a function that waits until a process, which is running now, has exited.
func watchExit(t testing.TB, pid int) (await func()) {
	process, err := unix.PidfdOpen(pid, 0)
	require.NoError(t, err)
	return func() {
		eventually(t, func() bool {
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, 0)
			return ready > 0
		})
		require.NoError(t, unix.Close(process))
	}
}

// eventually polls until the condition holds. Its deadline only keeps a broken test from hanging.
func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "the condition did not hold within a minute")
	}
}

func (m *mount) path(name string) string { return filepath.Join(m.point, name) }

func (m *mount) open(name string, flags int) *os.File {
	file, err := os.OpenFile(m.path(name), flags, 0o644)
	require.NoError(m.t, err)
	m.t.Cleanup(func() { _ = file.Close() })
	return file
}

func (m *mount) write(name string, data []byte) {
	require.NoError(m.t, os.WriteFile(m.path(name), data, 0o644))
}

func writeDurably(path string, data []byte) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}

func (m *mount) requireHas(name string, want []byte) {
	m.t.Helper()
	got, err := os.ReadFile(m.path(name))
	require.NoError(m.t, err)
	require.True(m.t, bytes.Equal(want, got), "%s has the wrong content: got %d bytes, want %d", name, len(got), len(want))
}

func (m *mount) stat(name string) (stat unix.Stat_t) {
	require.NoError(m.t, unix.Lstat(m.path(name), &stat))
	return stat
}

// shell runs a script in the mount, and returns its output.
func (m *mount) shell(script string) string {
	m.t.Helper()
	return execute(m.t, exec.Command("bash", "-euc", `cd "$0"; `+script, m.point)).ok(m.t)
}

const nobody = 65534

func asNobody(args ...string) *exec.Cmd {
	command := exec.Command(args[0], args[1:]...)
	command.Dir = "/"
	command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	return command
}

func (m *mount) shellAsNobody(script string) outcome {
	return execute(m.t, asNobody("bash", "-euc", `cd "$0"; `+script, m.point))
}

// diskUsage returns the disk space of a tree as du counts it, without asking the daemon.
func diskUsage(dir string) (bytes int64) {
	// Errors are ignored, because the daemon may remove files during the walk.
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat unix.Stat_t
		if unix.Lstat(path, &stat) == nil {
			bytes += stat.Blocks * 512
		}
		return nil
	})
	return bytes
}

// describeTree returns a line for each file, with its name, mode, modification time, owner and content hash.
func describeTree(t testing.TB, root string) (lines []string) {
	require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err = errors.Join(err, unix.Lstat(path, &stat)); err != nil {
			return err
		}
		line := fmt.Sprintf("%q %o %v %d", path[len(root):], stat.Mode, stat.Mtim, stat.Rdev)
		if os.Geteuid() == 0 {
			line += fmt.Sprintf(" %d:%d", stat.Uid, stat.Gid)
		}
		var content []byte
		if entry.Type().IsRegular() {
			content, err = os.ReadFile(path)
		}
		target, _ := os.Readlink(path) // empty for other types
		lines = append(lines, fmt.Sprintf("%s %x %q", line, sha256.Sum256(content), target))
		return err
	}))
	return lines
}
