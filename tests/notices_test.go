package tests

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// runningCommand is a command whose standard error can be read while it runs.
type runningCommand struct {
	*exec.Cmd
	t          *testing.T
	stderrPath string
}

func (m *mount) startCommand(t *testing.T, args ...string) runningCommand {
	c := runningCommand{m.command(args...), t, filepath.Join(tempDir(t), "stderr")}
	stderr, err := os.Create(c.stderrPath)
	require.NoError(t, err)
	c.Stderr = stderr
	require.NoError(t, c.Start())
	require.NoError(t, stderr.Close())
	t.Cleanup(func() { _ = c.Process.Kill() }) // It has exited, unless the test has failed.
	return c
}

func (c runningCommand) awaitMessage(words string) {
	c.t.Helper()
	eventually(c.t, func() bool {
		said, err := os.ReadFile(c.stderrPath)
		require.NoError(c.t, err)
		return strings.Contains(string(said), words)
	})
}

func TestUnmountedDaemonStaysVisibleUntilItHasStoredEverything(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t), "lease=10m")
	pid := fmt.Sprintf("(pid %d)", m.start().stats().PID)
	s := p.stall(t, allRequests)
	m.write("z", []byte("z"))

	first := m.startCommand(t, "unmount", m.point)
	first.awaitMessage("still waiting for the daemon " + pid)
	require.NoError(t, first.Process.Signal(syscall.SIGINT))
	require.EqualError(t, first.Wait(), "exit status 1")
	stillStoring := m.point + " is unmounted, but its daemon " + pid + " is still storing"
	first.awaitMessage(stillStoring)

	require.Contains(t, m.run("stats").ok(t), stillStoring)
	require.Contains(t, m.run("doctor").stdout, stillStoring)
	requireFailure(t, m.run("stats", m.point), stillStoring)
	asJSON := m.run("stats", "--json")
	require.Contains(t, asJSON.stderr, stillStoring)
	require.True(t, json.Valid([]byte(asJSON.ok(t))))
	require.NotContains(t, asJSON.stdout, m.point)

	// The next mount usually gets the same device number. When it dies, the first daemon must not be taken for its own.
	next := unmounted(t)
	next.store = filepath.Join(tempDir(t), "store")
	next.start().signal(next.stats().PID, syscall.SIGKILL)
	requireFailure(t, next.run("stats", next.point), "run gpufs mount again")
	next.mount()

	second, compact := m.startCommand(t, "unmount", m.point), m.startCommand(t, "compact", m.store)
	second.awaitMessage("still waiting for the daemon " + pid)
	compact.awaitMessage(pid + " has been unmounted")
	s.end()
	require.NoError(t, second.Wait())
	require.NoError(t, compact.Wait())
	require.NotContains(t, m.run("stats").ok(t), m.point)
	m.mount()
	m.requireHas("z", []byte("z"))
}

func TestStatsNamesADaemonThatServesOnlyAnOpenFile(t *testing.T) {
	m := mounted(t)
	file := m.open("file", os.O_CREATE|os.O_WRONLY)
	pid := m.stats().PID
	needRoot(t)
	require.NoError(t, syscall.Unmount(m.point, syscall.MNT_DETACH))
	require.Contains(t, m.run("stats").ok(t), fmt.Sprintf("%s is unmounted, but pid %d still serves", m.point, pid))
	require.NoError(t, file.Close())
	m.mount()
}

func TestCommandsSayThatTheyWaitForAStalledStore(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t), "lease=10m")
	m.start().shell(`mkdir dir`)
	s := p.stall(t, allRequests)
	m.write("dir/z", []byte("z"))
	var commands []runningCommand
	for _, args := range [][]string{
		{"du", m.path("dir")}, {"snapshot", "list", m.point}, {"snapshot", "create", m.point, "s"}, {"fsck", m.point},
		{"compact", m.point}, {"dedup", m.path("dir")}, {"clone", m.path("dir"), m.path("clone")}, {"import", tempDir(t), m.path("in")},
	} {
		commands = append(commands, m.startCommand(t, args...))
	}
	for _, c := range commands {
		c.awaitMessage("gpufs: still waiting for")
	}
	s.end()
	for _, c := range commands {
		require.NoError(t, c.Wait(), c.Args)
	}
}
