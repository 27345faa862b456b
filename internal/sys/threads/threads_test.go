package threads

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestThreadIsHarmlessOnlyWhileItNotifies(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	harmless := func() bool {
		stat, err := os.ReadFile("/proc/thread-self/stat")
		require.NoError(t, err)
		return isHarmless(stat)
	}
	require.False(t, harmless())
	Notifying(func() { require.True(t, harmless()) })
	require.False(t, harmless())
}

func TestProcessIsHarmlessOnceItIsDead(t *testing.T) {
	child := exec.Command("sleep", "600")
	require.NoError(t, child.Start())
	pid := child.Process.Pid
	wasHarmless := AreHarmless(pid)
	require.NoError(t, child.Process.Kill())
	for err := error(unix.EINTR); errors.Is(err, unix.EINTR); {
		err = unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil)
	}
	require.False(t, wasHarmless)
	require.True(t, AreHarmless(pid))
	require.Error(t, child.Wait())
}

func FuzzStat(f *testing.F) {
	f.Add([]byte("7 (a) b) S 1 7 7 0 -1 4194304 90"))
	f.Fuzz(func(t *testing.T, stat []byte) {
		if isHarmless(stat) {
			require.Contains(t, string(stat), ")")
		}
	})
}
