package fs

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/sys/threads"
	"github.com/gpufs/gpufs/volume"
)

// In the tests of adoption, the test process is the supervisor, and runs its own binary as each daemon. A daemon takes one command on
// each line of its input, and answers it with one line.

const daemonVariable = "GPUFS_TEST_DAEMON"

func TestMain(m *testing.M) {
	if os.Getenv(daemonVariable) != "" {
		runDaemon()
	}
	if dir := os.Getenv(workloadVariable); dir != "" {
		runWorkload(dir)
	}
	os.Exit(m.Run())
}

// daemonSettings is the first line of a daemon's input.
type daemonSettings struct {
	Store, Point string
	// Devices is the number of inherited descriptors of the device, which follow those of the kept memory.
	Devices  int
	IO       IOMode
	Memory   int
	ReadOnly bool
	// NoResend hides that the kernel can send requests again.
	NoResend bool
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func runDaemon() {
	input := bufio.NewScanner(os.Stdin)
	if !input.Scan() {
		os.Exit(0)
	}
	var settings daemonSettings
	check(json.Unmarshal(input.Bytes(), &settings))
	files := map[kept.Name]*os.File{}
	for i, name := range kept.Names {
		files[name] = os.NewFile(uintptr(3+i), string(name))
	}
	var inherited []*os.File
	for i := range settings.Devices {
		inherited = append(inherited, os.NewFile(uintptr(3+len(files)+i), device))
	}
	options := Options{IO: settings.IO, Memory: settings.Memory, Log: slog.New(slog.NewTextHandler(os.Stderr, nil))}
	if settings.ReadOnly {
		options.Flags = unix.MS_RDONLY
	}
	memory := must(volume.NewMemory(volume.MinMemory))
	check(private.MemoryOf(memory).Keep(must(kept.From(files))))
	// A killed daemon may still have the folder's lock.
	v := must(volume.Open(volume.StoreIn(must(blockstore.PeekFolder(settings.Store))), volume.Options{
		Engine: codec.CPU{}, Setting: codec.Setting{Codec: codec.LZ4, Level: codec.DefaultLevel},
		Memory: memory, Log: options.Log, ReadOnly: settings.ReadOnly,
	}))
	detect := func(init *fuse.InitIn) kernelFeatures {
		found := featuresOf(init)
		found.resends = found.resends && !settings.NoResend
		return found
	}
	var s *Server
	if len(inherited) == 0 {
		s = must(mount(v, settings.Point, options, options.fuseOptions(false), detect))
	} else {
		s = must(adopt(v, inherited, options, detect))
	}
	var descriptors []uintptr
	for _, file := range private.ServerOf(s).Devices() {
		check(must(file.SyscallConn()).Control(func(descriptor uintptr) { descriptors = append(descriptors, descriptor) }))
	}
	fmt.Println(string(must(json.Marshal(descriptors))))
	for input.Scan() {
		fmt.Println(string(must(json.Marshal(obey(s, input.Text())))))
	}
	os.Exit(0)
}

type daemonState struct {
	Inodes  int64
	Handles int
	Loss    string
}

func obey(s *Server, command string) (state daemonState) {
	f := s.fs
	switch command {
	case "drain":
		check(private.ServerOf(s).Drain(context.Background()))
	case "resume":
		private.ServerOf(s).Resume()
	case "close":
		check(f.volume.Close())
	case "withhold replies":
		// A request that has changed the volume now stops at the end of its handler.
		for i := range f.receipts {
			// The last reply may have arrived before its receipt was dropped. Its reader must not be stopped too.
			for f.receipts[i].count.Load() > 0 {
				time.Sleep(time.Millisecond)
			}
			f.receipts[i].mu.Lock()
		}
	case "await change":
		for stacks := make([]byte, 1<<20); !strings.Contains(string(stacks[:runtime.Stack(stacks, true)]), "unansweredReceipts).add"); {
			time.Sleep(time.Millisecond)
		}
	case "drop pages":
		go s.WriteDirtyPages()
	case "sync":
		check(f.volume.Sync())
	case "fail":
		f.volume.Abandon(io.ErrShortWrite)
	case "report":
		check(f.volume.Settle())
		state.Inodes = must(f.volume.Usage()).Inodes
		for range f.handles.kept.handles.All() {
			state.Handles++
		}
		if loss := f.volume.Loss(); loss != nil {
			state.Loss = loss.Error()
		}
	}
	return state
}

type daemonProcess struct {
	*exec.Cmd
	input  io.Writer
	output *json.Decoder
}

type supervisor struct {
	t *testing.T
	daemonSettings
	kept    *kept.Memory
	devices []*os.File
	daemon  daemonProcess
	// spare is started while the mount is served, since exec(2) closes the test's files, and that needs a daemon.
	spare daemonProcess
	// commitsFirst is for interrupted.
	commitsFirst bool
}

func supervise(t *testing.T, settings daemonSettings) *supervisor {
	if os.Geteuid() != 0 {
		t.Skip("this needs root")
	}
	s := &supervisor{t: t, daemonSettings: settings, kept: must(kept.New())}
	s.Point = t.TempDir()
	if s.Store == "" {
		s.Store = filepath.Join(t.TempDir(), "store")
		superblock := blockstore.Superblock{ID: blockstore.ID{1}, BlockSize: blockstore.MinBlockSize}
		superblock.Features = blockstore.Features(features.Of(features.FileFlags))
		require.NoError(t, must(blockstore.CreateFolderWith(s.Store, superblock)).Close())
	}
	s.spare = s.spawn()
	descriptors := s.promote()
	process := must(unix.PidfdOpen(s.daemon.Process.Pid, 0))
	defer func() { check(unix.Close(process)) }()
	for _, descriptor := range descriptors {
		s.devices = append(s.devices, os.NewFile(uintptr(must(unix.PidfdGetfd(process, descriptor, 0))), device))
	}
	s.Devices = len(s.devices)
	s.spare = s.spawn()
	t.Cleanup(func() {
		require.NoError(t, unix.Unmount(s.Point, unix.MNT_DETACH|unix.MNT_FORCE))
		for _, p := range []daemonProcess{s.daemon, s.spare} {
			_ = p.Process.Kill() // it may have crashed
			_ = p.Wait()
		}
		devices(s.devices).close()
		require.NoError(t, s.kept.Close())
	})
	return s
}

func (s *supervisor) spawn() daemonProcess {
	p := daemonProcess{Cmd: exec.Command(os.Args[0])}
	p.Env, p.Stderr = append(os.Environ(), daemonVariable+"=1"), os.Stderr
	for _, name := range kept.Names {
		p.ExtraFiles = append(p.ExtraFiles, s.kept.File(name))
	}
	p.ExtraFiles = append(p.ExtraFiles, s.devices...)
	p.input, p.output = must(p.StdinPipe()), json.NewDecoder(must(p.StdoutPipe()))
	require.NoError(s.t, p.Start())
	return p
}

// promote makes the spare serve, and returns its descriptors of the device.
func (s *supervisor) promote() (descriptors []int) {
	s.daemon = s.spare
	must(fmt.Fprintln(s.daemon.input, string(must(json.Marshal(s.daemonSettings)))))
	require.NoError(s.t, s.daemon.output.Decode(&descriptors))
	return descriptors
}

func (s *supervisor) command(command string) (state daemonState) {
	must(fmt.Fprintln(s.daemon.input, command))
	answered := make(chan error, 1)
	go func() { answered <- s.daemon.output.Decode(&state) }()
	require.NoError(s.t, receive(s.t, answered), command)
	return state
}

func (s *supervisor) crash() {
	old := s.daemon
	require.NoError(s.t, old.Process.Kill())
	require.Eventually(s.t, func() bool { return threads.AreHarmless(old.Process.Pid) }, patience, time.Millisecond)
	go func() { _ = old.Wait() }() // it may wait for the next daemon
	s.promote()
	s.spare = s.spawn()
}

func (s *supervisor) restart() {
	s.command("drain")
	s.command("close")
	s.crash()
}

func (s *supervisor) path(name string) string { return filepath.Join(s.Point, name) }

func (s *supervisor) open(name string, flags int) *os.File {
	file, err := os.OpenFile(s.path(name), flags, 0o644)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = file.Close() }) // the test may have closed it
	return file
}

// await waits for a state, since the kernel sends RELEASE and FORGET in the background.
func (s *supervisor) await(want daemonState) {
	s.t.Helper()
	for start := time.Now(); s.command("report") != want && time.Since(start) < patience; {
		time.Sleep(time.Millisecond)
	}
	require.Equal(s.t, want, s.command("report"))
}

// eachHandOver runs a test with each way of getting to the next daemon.
func eachHandOver(t *testing.T, test func(t *testing.T, s *supervisor, handOver func())) {
	t.Run("restart", func(t *testing.T) {
		s := supervise(t, daemonSettings{IO: IOAuto})
		test(t, s, s.restart)
	})
	eachKernel(t, func(t *testing.T, s *supervisor) { test(t, s, s.crash) })
}

func eachKernel(t *testing.T, test func(*testing.T, *supervisor)) {
	t.Run("crash", func(t *testing.T) { test(t, supervise(t, daemonSettings{IO: IOAuto})) })
	t.Run("crash without resend", func(t *testing.T) { test(t, supervise(t, daemonSettings{IO: IOAuto, NoResend: true})) })
}
