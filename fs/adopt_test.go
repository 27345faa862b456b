package fs

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/volume"
)

func requireContent(t *testing.T, file *os.File, want string) {
	t.Helper()
	// The daemon must supply it.
	require.NoError(t, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
	got, err := io.ReadAll(io.NewSectionReader(file, 0, 1<<30))
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func write(t *testing.T, file *os.File, text string) {
	t.Helper()
	_, err := file.WriteString(text)
	require.NoError(t, err)
}

func TestFilesWithoutNamesSurviveAndAreFreedAfterTheirLastUse(t *testing.T) {
	eachHandOver(t, func(t *testing.T, s *supervisor, handOver func()) {
		const create = os.O_RDWR | os.O_CREATE
		deleted, later, unnamed := s.open("deleted", create), s.open("later", create), s.open(".", os.O_RDWR|unix.O_TMPFILE)
		files := []*os.File{deleted, later, unnamed}
		for _, file := range files {
			write(t, file, file.Name())
		}
		// The daemon never hears of this descriptor.
		overwrite(t, s.path("pinned"), "pinned", 0)
		pin := s.open("pinned", unix.O_PATH)
		overwrite(t, s.path("closed"), "closed", 0)
		require.NoError(t, os.Remove(deleted.Name()))
		handOver()
		for _, name := range []string{"later", "pinned", "closed"} {
			require.NoError(t, os.Remove(s.path(name)))
		}
		s.await(daemonState{Inodes: 5, Handles: 3})
		handOver()
		s.await(daemonState{Inodes: 5, Handles: 3})

		requireText(t, procPath(pin), "pinned")
		for _, file := range files {
			write(t, file, "!")
			requireContent(t, file, file.Name()+"!")
		}
		require.NoError(t, unix.Linkat(unix.AT_FDCWD, procPath(unnamed), unix.AT_FDCWD, s.path("named"), unix.AT_SYMLINK_FOLLOW))
		require.NoError(t, errors.Join(deleted.Close(), later.Close(), unnamed.Close(), pin.Close()))
		s.await(daemonState{Inodes: 2})
		requireText(t, s.path("named"), unnamed.Name()+"!")
	})
}

func procPath(file *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(file.Fd())) }

func TestAdoptionKeepsTheSizeOfRequestsAndTheLackOfOpens(t *testing.T) {
	s := supervise(t, daemonSettings{IO: IOAuto})
	file := s.open("file", os.O_WRONLY|os.O_CREATE)
	s.Memory = volume.MinMemory
	s.restart()
	text := strings.Repeat("large ", maxRequestSize)
	write(t, file, text)
	require.NoError(t, file.Close())
	s.command("drain")
	s.command("close")

	static := supervise(t, daemonSettings{IO: IOAuto, Store: s.Store, ReadOnly: true})
	file = static.open("file", os.O_RDONLY)
	static.IO = IODirect
	static.restart()
	requireContent(t, file, text)
	static.crash()
	requireContent(t, file, text)
}

func TestALossOfMappedPagesIsReportedByTheNextDaemon(t *testing.T) {
	s := supervise(t, daemonSettings{IO: IOAuto})
	file := s.open("file", os.O_RDWR|os.O_CREATE)
	write(t, file, "old")
	mapping := mapShared(t, file.Name(), unix.O_RDWR, unix.PROT_READ|unix.PROT_WRITE, 3)
	s.command("sync")
	s.command("fail")
	copyThroughPipe(t, mapping, []byte("new"))
	require.Error(t, unix.Msync(mapping, unix.MS_SYNC))
	s.crash()
	s.restart()
	require.Contains(t, s.command("report").Loss, `3 bytes written through a shared mapping of "file" are lost`)
	require.Error(t, s.open("file", os.O_RDWR).Sync())
	require.NoError(t, os.Truncate(file.Name(), 0))
	s.restart()
	require.Empty(t, s.command("report").Loss)
}

// interrupted runs a call whose daemon dies between the change and the reply. Every other time, it commits first.
func (s *supervisor) interrupted(call func() error) {
	s.t.Helper()
	s.command("withhold replies")
	result := make(chan error, 1)
	go func() { result <- call() }()
	s.command("await change")
	s.commitsFirst = !s.commitsFirst
	if s.commitsFirst {
		s.command("sync")
	}
	s.crash()
	require.NoError(s.t, receive(s.t, result))
}

func TestARequestThatACrashInterruptsTakesEffectOnce(t *testing.T) {
	eachKernel(t, func(t *testing.T, s *supervisor) {
		a, b, c := s.path("a"), s.path("b"), s.path("dir/c")
		var file, unnamed *os.File
		s.interrupted(func() (err error) {
			file, err = os.OpenFile(a, os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o644)
			return err
		})
		descriptor := int(file.Fd())
		s.interrupted(func() error { return unix.IoctlSetPointerInt(descriptor, unix.FS_IOC_SETFLAGS, int(volume.AppendOnly)) })
		long := strings.Repeat("long", 1000)
		for _, text := range []string{"short", long} {
			s.interrupted(func() error {
				_, err := file.WriteString(text)
				return err
			})
		}
		require.NoError(t, errors.Join(unix.IoctlSetPointerInt(descriptor, unix.FS_IOC_SETFLAGS, 0), file.Close()))
		overwrite(t, b, "b", 0)
		for _, call := range []func() error{
			func() error { return os.Mkdir(s.path("dir"), 0o755) },
			func() error { return os.Link(a, c) },
			func() error { return unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE) },
			func() error { return unix.Unlink(b) },
			func() error { return unix.Rename(c, b) },
			func() error { return unix.Rmdir(s.path("dir")) },
			func() error { return os.Symlink("b", s.path("link")) },
			func() error { return unix.Setxattr(a, "user.x", []byte("x"), unix.XATTR_CREATE) },
			func() error { return unix.Removexattr(a, "user.x") },
			func() error { return os.Truncate(a, 2) },
		} {
			s.interrupted(call)
		}
		s.interrupted(func() (err error) {
			unnamed, err = os.OpenFile(s.Point, os.O_RDWR|unix.O_TMPFILE, 0o644)
			return err
		})
		write(t, unnamed, "unnamed")
		requireContent(t, unnamed, "unnamed")
		require.NoError(t, unnamed.Close())

		s.await(daemonState{Inodes: 4})
		s.command("drain")
		s.command("close")
		// A new mount has nothing cached.
		again := supervise(t, daemonSettings{IO: IOAuto, Store: s.Store})
		requireText(t, again.path("a"), "b\x00")
		requireText(t, again.path("link"), "short"+long)
	})
}

func TestADaemonThatIsKilledInsideANotificationIsFreedByTheNext(t *testing.T) {
	eachKernel(t, func(t *testing.T, s *supervisor) {
		file, old := s.open("file", os.O_RDWR|os.O_CREATE), "/proc/"+strconv.Itoa(s.daemon.Process.Pid)
		s.command("withhold replies")
		result := make(chan error, 1)
		go func() {
			// The kernel keeps a partly written page locked until the reply.
			_, err := file.WriteString("part")
			result <- err
		}()
		s.command("await change")
		s.command("drop pages")
		require.Eventually(t, func() bool {
			return slices.ContainsFunc(must(filepath.Glob(old+"/task/*/stat")), func(path string) bool {
				stat, _ := os.ReadFile(path)
				return strings.Contains(string(stat), "(gpufs-notify) D")
			})
		}, patience, time.Millisecond)
		s.crash()
		require.NoError(t, receive(t, result))
		requireContent(t, file, "part")
		require.Eventually(t, func() bool { return unix.Access(old, unix.F_OK) != nil }, patience, time.Millisecond)
	})
}

func TestAFailedReplayFailsTheDescriptorsThatMayHaveSeenLostChanges(t *testing.T) {
	s := supervise(t, daemonSettings{IO: IOAuto})
	overwrite(t, s.path("still"), "still", 0)
	overwrite(t, s.path("changed"), "old", 0)
	s.await(daemonState{Inodes: 3})
	still, reader := s.open("still", os.O_RDONLY), s.open("changed", os.O_RDONLY)
	writer := s.open("changed", os.O_RDWR)
	write(t, writer, "newer")
	requireContent(t, reader, "newer")
	created := s.open("created", os.O_RDWR|os.O_CREATE)
	// The changes of a volume that has failed are not replayed.
	s.command("fail")
	s.crash()

	requireFailures := func() {
		for _, file := range []*os.File{reader, writer} {
			require.Eventually(t, func() bool {
				_, err := file.ReadAt(make([]byte, 1), 0)
				return errors.Is(err, unix.EIO)
			}, patience, time.Millisecond)
			requireText(t, s.path("changed"), "old")
			for _, offset := range []int64{0, 4} {
				_, err := file.ReadAt(make([]byte, 1), offset)
				require.ErrorIs(t, err, unix.EIO)
			}
		}
		for _, file := range []*os.File{writer, created} {
			_, err := file.WriteString("x")
			require.Error(t, err)
			require.Error(t, file.Sync())
			require.Error(t, file.Truncate(0))
		}
		requireContent(t, still, "still")
	}
	requireFailures()
	require.ErrorIs(t, os.Mkdir(s.path("dir"), 0o755), unix.EROFS)
	require.Eventually(t, func() bool { return errors.Is(unix.Stat(created.Name(), new(unix.Stat_t)), unix.ENOENT) }, patience, time.Millisecond)

	s.restart()
	overwrite(t, s.path("created"), "another", 0)
	requireFailures()
	requireText(t, s.path("created"), "another")
	require.ErrorIs(t, writer.Close(), unix.EIO)
}

func TestADrainGivesUpOnARequestThatWaits(t *testing.T) {
	m := mountGated(t)
	result := make(chan error, 1)
	go func() { result <- m.lookUp("gated") }()
	receive(t, m.arrived)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, m.loop.drain(ctx, new(notifier)), context.DeadlineExceeded)
	require.ErrorIs(t, m.lookUp("free"), unix.ENOENT)

	m.open()
	require.NoError(t, m.loop.drain(t.Context(), new(notifier)))
	require.ErrorIs(t, receive(t, result), unix.ENOENT)
	go func() { result <- m.lookUp("free") }()
	require.Eventually(t, func() bool { return isReadable(m.loop.device) }, patience, time.Millisecond)
	require.Empty(t, result)
	m.loop.resume()
	require.ErrorIs(t, receive(t, result), unix.ENOENT)
}
