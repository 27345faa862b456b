package supervisor

import (
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestCrashLoop(t *testing.T) {
	deathsUntilGivenUp := func(served time.Duration, wasKilled bool) int {
		var l crashLoop
		for deaths := 1; deaths <= 1000; deaths++ {
			if l.record(served, wasKilled) {
				return deaths
			}
		}
		return 0
	}
	require.Equal(t, maxFailures, deathsUntilGivenUp(time.Second, false))
	require.Equal(t, maxKills, deathsUntilGivenUp(0, true))
	require.Zero(t, deathsUntilGivenUp(time.Minute, false))
	require.Zero(t, deathsUntilGivenUp(time.Second, true))

	var l crashLoop
	for death := range 100 {
		require.False(t, l.record(time.Duration(death%maxFailures/(maxFailures-1))*time.Hour, false), "a good run starts the count again")
	}
}

// A daemon's last message says whether it crashed, so it must arrive even if the daemon left some of ours unread.
func TestLastMessageAndItsFilesOutliveTheSender(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	ours, err := connOf(os.NewFile(uintptr(pair[0]), "ours"))
	require.NoError(t, err)
	defer func() { require.NoError(t, ours.Close()) }()
	theirs, err := connOf(os.NewFile(uintptr(pair[1]), "theirs"))
	require.NoError(t, err)
	pipeOut, pipeIn, err := os.Pipe()
	require.NoError(t, err)

	require.NoError(t, send(ours, message{Kind: handOver}))
	require.NoError(t, send(theirs, message{Kind: keep, files: Files{"pipe": pipeIn}}))
	require.NoError(t, theirs.Close())
	require.NoError(t, pipeIn.Close())
	m, err := receive(ours)
	require.NoError(t, err)
	_, err = m.files["pipe"].WriteString("passed")
	require.NoError(t, err)
	m.files.Close()
	text, err := io.ReadAll(pipeOut)
	require.NoError(t, err)
	require.Equal(t, "passed", string(text))
	_, err = receive(ours)
	require.Error(t, err)
}

func TestEveryStepOfAPathMustBeTrusted(t *testing.T) {
	top := t.TempDir()
	for _, dir := range []string{"/safe", "/open"} {
		require.NoError(t, os.Mkdir(top+dir, 0o755))
		require.NoError(t, os.WriteFile(top+dir+"/gpufs", nil, 0o755))
	}
	require.NoError(t, os.Chmod(top+"/open", 0o757))
	for link, target := range map[string]string{"/good": "safe/gpufs", "/bad": "open/gpufs", "/open/back": "../safe/gpufs", "/detour": "open/back", "/loop": "loop"} {
		require.NoError(t, os.Symlink(target, top+link))
	}
	resolved, err := resolveTrusted(top, "good", 40)
	require.NoError(t, err)
	require.Equal(t, top+"/safe/gpufs", resolved)
	for _, path := range []string{"open/gpufs", "bad", "detour"} {
		_, err := resolveTrusted(top, path, 40)
		require.ErrorContains(t, err, "another user can change "+top+"/open")
	}
	_, err = resolveTrusted(top, "loop", 40)
	require.ErrorIs(t, err, unix.ELOOP)
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(`{"kind":"keep","names":["a"],"later":1}`), uint8(1))
	f.Add([]byte(`{"kind":"drop","names":["a"]}`), uint8(0))
	f.Fuzz(func(t *testing.T, packet []byte, descriptors uint8) {
		if m, err := decode(packet, int(descriptors)); err == nil && descriptors > 0 {
			require.Len(t, m.Names, int(descriptors))
		}
	})
}
