package tests

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// sizeInDF returns the size of the filesystem in MiB, rounded to the nearest.
func (m *mount) sizeInDF() int64 {
	var stat unix.Statfs_t
	require.NoError(m.t, unix.Statfs(m.point, &stat))
	return (int64(stat.Blocks)*stat.Bsize + 1<<19) >> 20
}

func (m *mount) setCap(size string) string { return m.run("set", m.point, "max_size="+size).ok(m.t) }

func TestAStoredCapAppliesAtOnceAndToEveryMount(t *testing.T) {
	m := mounted(t, "engine=cpu")
	data := sample.Random.Make(1, 48<<20)
	m.write("old", data[:8<<20])
	m.remount()
	m.write("new", data[:8<<20])
	m.run("snapshot", "create", m.point, "before").ok(t)

	require.Equal(t, "max_size is 40.0 MiB, stored with the store\n", m.setCap("40M"))
	m.twice(func() {
		require.EqualValues(t, 40, m.sizeInDF())
		require.ErrorIs(t, writeDurably(m.path("large"), data), syscall.ENOSPC)
		require.LessOrEqual(t, m.stats().Stored, int64(40<<20))
		require.NoError(t, os.Remove(m.path("large")))
	})
	m.run("snapshot", "restore", m.point, "before").ok(t)
	require.EqualValues(t, 40, m.sizeInDF())

	// A store that is over its cap can still be read, and its cap can be raised.
	m.setCap("16M")
	require.ErrorIs(t, writeDurably(m.path("large"), data[:4<<20]), syscall.ENOSPC)
	m.requireHas("old", data[:8<<20])
	m.setCap("200M")
	require.EqualValues(t, 200, m.sizeInDF())
	require.NoError(t, writeDurably(m.path("large"), data))
	require.Equal(t, "max_size is none\n", m.setCap("none"))
	m.twice(func() { require.Greater(t, m.sizeInDF(), int64(200)) })
}

func TestTheMountOptionLowersAStoredCapAndNeverLiftsIt(t *testing.T) {
	m := mounted(t, "max_size=64M")
	require.Contains(t, m.setCap("100M"), "64.0 MiB, from the mount option; without that, 100.0 MiB")
	require.EqualValues(t, 64, m.sizeInDF())
	m.setCap("none")
	require.EqualValues(t, 64, m.sizeInDF())
	m.unmount()

	require.JSONEq(t, `{"max_size": {"value": "33554432", "from": "store"}}`, m.run("set", m.store, "max_size=32M", "--json").ok(t))
	require.Regexp(t, `(?m)^max_size +32.0 MiB, stored`, m.run("stats", m.store).ok(t))
	require.Contains(t, m.tryMount().stderr, "the store has a lower cap")
	require.Contains(t, m.run("restart", m.point, "-o", "max_size=1G").stderr, "warning: the option max_size= has no effect")
	require.NotContains(t, m.run("restart", m.point, "-o", "max_size=32M").stderr, "warning")
	require.EqualValues(t, 32, m.sizeInDF())
}

func TestACopyKeepsToItsOwnCap(t *testing.T) {
	m, backup := mounted(t, "engine=cpu"), unmounted(t)
	m.setCap("1G")
	m.run("copy", m.point, backup.store).ok(t)
	require.NotContains(t, m.run("stats", backup.store).ok(t), "max_size")

	m.write("file", sample.Random.Make(1, 24<<20))
	m.run("set", backup.store, "max_size=16M").ok(t)
	require.Contains(t, m.run("copy", m.point, backup.store).stderr, "max_size")
	m.run("set", backup.store, "max_size=100M").ok(t)
	m.run("copy", m.point, backup.store).ok(t)
	require.EqualValues(t, 100, backup.start().sizeInDF())
}

func TestBadCapsAndOtherUsersAreRefused(t *testing.T) {
	needRoot(t)
	needFolder(t)
	m := mounted(t, "allow_other")
	m.setCap("64M")
	m.shell(`mkdir dir; chown 65534 .`)
	for want, args := range map[string][]string{
		"16M or more": {m.point, "max_size=1M"}, "not a size": {m.point, "max_size=lots"}, "max_size=SIZE": {m.point, "max_size"},
		"of its own": {m.point, "level=3", "max_size=1G"}, "name the mountpoint": {m.path("dir"), "max_size=1G"},
		"neither in a gpufs mount": {tempDir(t), "max_size=1G"},
	} {
		result := m.run(append([]string{"set"}, args...)...)
		require.NotZero(t, result.status, want)
		require.Contains(t, result.stderr, want)
	}
	require.Contains(t, execute(t, asNobody(binary, "set", m.point, "max_size=none")).stderr, "belongs to another user")
	m.twice(func() { require.EqualValues(t, 64, m.sizeInDF()) })
	m.unmount()

	// A cap that cannot be read is not taken for none, and does not keep anyone from the data.
	require.NoError(t, os.WriteFile(filepath.Join(m.store, "max_size"), []byte("6710"), 0o600))
	require.Contains(t, m.tryMount().stderr, "gpufs set STORE max_size=")
	m.run("mount", m.store, m.point, "-o", "ro").ok(t)
	require.Contains(t, m.run("set", m.point, "max_size=none").stderr, "read-only")
	m.unmount()
	m.run("set", m.store, "max_size=none").ok(t)
	m.mount()
}

func TestTheFirstReleaseOpensAStoreWithACap(t *testing.T) {
	m := unmounted(t)
	m.runRelease("mount", m.store, m.point).ok(t)
	require.Contains(t, m.run("set", m.point, "max_size=64M").stderr, "mount again")
	m.runRelease("unmount", m.point).ok(t)
	m.run("set", m.store, "max_size=64M").ok(t)

	m.runRelease("mount", m.store, m.point).ok(t)
	m.write("file", []byte("data"))
	m.runRelease("unmount", m.point).ok(t)
	m.runRelease("fsck", m.store).ok(t)
	require.EqualValues(t, 64, m.start().sizeInDF())
}

func TestAStoreAtItsCapSaysSoAfterARestart(t *testing.T) {
	m := mounted(t, "engine=cpu", "codec=none")
	require.NoError(t, writeDurably(m.path("large"), sample.Random.Make(1, 20<<20)))
	m.setCap("16M")
	m.restart()
	require.True(t, m.status().Health.Full)
	requireFailure(t, m.run("snapshot", "create", m.point, "s"), "reached its max_size")
	m.setCap("none")
}
