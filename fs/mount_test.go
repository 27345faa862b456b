package fs

import (
	"bufio"
	"bytes"
	"log/slog"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/private"
)

type brokenFilesystem struct{ fuse.RawFileSystem }

func (brokenFilesystem) StatFs(<-chan struct{}, *fuse.InHeader, *fuse.StatfsOut) fuse.Status {
	panic("a bug in a handler")
}

func TestPanicInAHandlerEndsTheProcess(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("this needs root")
	}
	const variable = "GPUFS_TEST_BROKEN_MOUNT"
	if point := os.Getenv(variable); point != "" {
		options := Options{Source: "broken", Log: slog.New(slog.NewTextHandler(os.Stdout, nil))}
		server, err := connect(brokenFilesystem{fuse.NewDefaultRawFileSystem()}, point, options.fuseOptions(false))
		require.NoError(t, err)
		options.Log.Info("mounted")
		server.serve()
		return
	}

	point := t.TempDir()
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+point)
	pipe, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	log := bufio.NewReader(pipe)
	line, _ := log.ReadString('\n')
	require.Contains(t, line, "mounted")
	defer func() { require.NoError(t, unix.Unmount(point, unix.MNT_DETACH)) }()

	require.ErrorIs(t, unix.Statfs(point, new(unix.Statfs_t)), syscall.ECONNABORTED)
	var rest bytes.Buffer
	_, err = rest.ReadFrom(log)
	require.NoError(t, err)
	require.ErrorAs(t, child.Wait(), new(*exec.ExitError))
	require.Contains(t, rest.String(), "a bug in a handler")
	require.Contains(t, rest.String(), "brokenFilesystem.StatFs")
}

func TestFlagsSayWhichChangesCommit(t *testing.T) {
	v := newVolume(t)
	server, point := serve(t, v, Options{IO: IOAuto}, false)
	path := point + "/dir"
	commits := func(change func() error) bool {
		require.NoError(t, v.Sync())
		before := v.Activity().Commits
		require.NoError(t, change())
		return v.Activity().Commits > before
	}
	private.ServerOf(server).SetFlags(syscall.MS_DIRSYNC)
	require.True(t, commits(func() error { return os.Mkdir(path, 0o755) }))
	private.ServerOf(server).SetFlags(syscall.MS_SYNCHRONOUS)
	require.True(t, commits(func() error { return os.Chmod(path, 0o700) }))
	require.True(t, commits(func() error { return unix.Rmdir(path) }))
}
