package target

import (
	"context"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
)

// servedBy returns a target whose daemon listens as a user, and has the option key_command=.
func servedBy(t *testing.T, uid int) Target {
	dir, err := os.MkdirTemp("", "gpufs-key")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.Remove(dir)) })
	require.NoError(t, os.Chown(dir, uid, uid))
	status := api.Status{State: api.Serving, PID: os.Getpid(), Options: []api.Text{"key_command=true"}}
	server := control.Server{Describe: func() (api.Status, error) { return status, nil }}
	control.Handle(&server, api.Describe, func(context.Context, *control.Call, api.None) (api.None, error) { return api.None{}, nil })

	listening := make(chan error)
	go func() {
		// Only this thread changes its user, and it ends with the goroutine.
		runtime.LockOSThread()
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, 0, uintptr(uid), 0); errno != 0 {
			listening <- errno
			return
		}
		err := server.Listen(mounttable.Mount{Point: dir}, store.Location(dir))
		_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, 0, 0, 0) // The saved user is root.
		listening <- err
	}()
	require.NoError(t, <-listening)
	t.Cleanup(server.Suspend)
	daemon, err := control.ForStore(store.Location(dir))
	require.NoError(t, err)
	return Target{Store: store.Location(dir), Daemon: daemon}
}

func TestRootRunsOnlyItsOwnMountsKeyCommand(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("this needs root")
	}
	require.Equal(t, "true", servedBy(t, 0).StoreKey().Command)
	other := servedBy(t, 65534).StoreKey()
	require.False(t, other.IsNamed())
	require.True(t, other.Required)
}
