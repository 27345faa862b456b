package tests

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

type healingStats struct {
	From, Problem string
	FetchedBlocks int64 `json:"fetched_blocks"`
	HealedBlocks  int64 `json:"healed_blocks"`
	Failures      int64
}

func (m *mount) healing() healingStats {
	var s struct {
		Health struct{ Healing healingStats }
	}
	require.NoError(m.t, json.Unmarshal([]byte(m.run("stats", m.point, "--json").ok(m.t)), &s))
	return s.Health.Healing
}

// spoilSegments changes one byte in each 4 KiB of an unmounted folder's segments.
func (m *mount) spoilSegments() {
	paths, err := filepath.Glob(filepath.Join(m.store, "segments", "*"))
	require.NoError(m.t, err)
	require.NotEmpty(m.t, paths)
	for _, path := range paths {
		content, err := os.ReadFile(path)
		require.NoError(m.t, err)
		for at := 10; at < len(content); at += 4 << 10 {
			content[at] ^= 4
		}
		require.NoError(m.t, os.WriteFile(path, content, 0o600))
	}
}

// damagedWithBackup returns a store that is not mounted, and in which every block of the file "f" is damaged.
func damagedWithBackup(t *testing.T, backup string, options, copyFlags []string) (m *mount, data []byte) {
	needFolder(t)
	m, data = mounted(t, options...), sample.Text.Make(1, 1<<20)
	m.write("f", data)
	m.run(append([]string{"copy", m.point, backup}, copyFlags...)...).ok(t)
	m.unmount()
	m.spoilSegments()
	return m, data
}

func (m *mount) requireEIO(name string) {
	_, err := os.ReadFile(m.path(name))
	require.ErrorIs(m.t, err, syscall.EIO)
}

func TestAMountHealsWhatProgramsReadMapAndChange(t *testing.T) {
	for name, newStore := range map[string]func(testing.TB) string{
		"folder": func(t testing.TB) string { return filepath.Join(tempDir(t), "Backup") },
		"bucket": newBucketStore,
	} {
		t.Run(name, func(t *testing.T) {
			backup := newStore(t)
			m, data := damagedWithBackup(t, backup, nil, nil)
			m.options = append(m.options, "heal_from="+backup, "metrics=0")
			m.mount()
			file := m.open("f", os.O_RDWR)
			data[900_000] = '!'
			_, err := file.WriteAt([]byte("!"), 900_000)
			require.NoError(t, err)
			mapped, err := unix.Mmap(int(file.Fd()), 0, 200_000, unix.PROT_READ, unix.MAP_SHARED)
			require.NoError(t, err)
			require.True(t, bytes.Equal(data[:200_000], mapped))
			require.NoError(t, unix.Munmap(mapped))
			require.NoError(t, file.Close())
			m.requireHas("f", data)

			eventually(t, func() bool { return m.run("fsck", m.point).status == 0 })
			healing := m.healing()
			require.Equal(t, backup, healing.From)
			require.GreaterOrEqual(t, healing.FetchedBlocks, int64(16))
			require.Zero(t, healing.Failures)
			require.Positive(t, m.metricsPage().get("heal_stored_blocks_total"))
			require.Contains(t, m.run("stats", m.point).ok(t), "stored again")
			// The backup is still open for healing.
			m.run("copy", m.point, backup, "--verify").ok(t)
		})
	}
}

func TestHealFromCanBeChangedOnALiveMount(t *testing.T) {
	dir := tempDir(t)
	m, data := damagedWithBackup(t, filepath.Join(dir, "backup"), nil, nil)
	m.options = append(m.options, "heal_from="+filepath.Join(dir, "mistyped"))
	m.mount()
	m.requireEIO("f")
	require.Contains(t, m.healing().Problem, "mistyped")

	for _, wrong := range []string{m.store, m.path("inside"), "ftp://host/x"} {
		require.NotZero(t, m.run("restart", m.point, "-o", "heal_from="+wrong).status, wrong)
	}
	restart := m.command("restart", m.point, "-o", "heal_from=backup")
	restart.Dir = dir
	execute(t, restart).ok(t)
	m.requireHas("f", data)
	m.restart("heal_from=")
	require.Empty(t, m.healing().From)
}

func TestAScrubChecksThatTheBackupOpens(t *testing.T) {
	backup := filepath.Join(tempDir(t), "backup")
	m := mounted(t, "heal_from="+backup)
	m.write("f", []byte("data"))
	require.Contains(t, m.run("scrub", m.point).ok(t), "check heal_from=")
	require.Contains(t, m.healing().Problem, backup)
	m.run("copy", m.point, backup).ok(t)
	eventually(t, func() bool { return !strings.Contains(m.run("scrub", m.point).ok(t), "heal_from=") })
	require.Empty(t, m.healing().Problem)
}

func TestHealingWorksBetweenKeys(t *testing.T) {
	needPlain(t)
	otherKey := filepath.Join(tempDir(t), "key")
	require.NoError(t, os.WriteFile(otherKey, []byte("insecure-test-key of the backup"), 0o600))
	heals := func(t *testing.T, m *mount, data []byte, options ...string) {
		m.options = append(m.options, options...)
		m.mount()
		m.requireHas("f", data)
		m.unmount()
		m.run("fsck", m.store, "--key-file", testKeyFile).ok(t)
	}
	t.Run("the same key", func(t *testing.T) {
		backup := filepath.Join(tempDir(t), "backup")
		m, data := damagedWithBackup(t, backup, []string{encryptedOptions()}, []string{"--key-file", testKeyFile})
		heals(t, m, data, "heal_from="+backup)
	})
	t.Run("another key", func(t *testing.T) {
		backup := filepath.Join(tempDir(t), "backup")
		m, data := damagedWithBackup(t, backup, []string{encryptedOptions()}, []string{"--key-file", testKeyFile, "--to-key-file", otherKey})
		m.options = append(m.options, "heal_from="+backup)
		m.mount()
		m.requireEIO("f")
		require.Contains(t, m.healing().Problem, "heal_key_file=")
		m.unmount()
		heals(t, m, data, "heal_key_file="+otherKey)
	})
}

func TestScrubHealsFromANamedBackup(t *testing.T) {
	needPlain(t)
	backup := filepath.Join(tempDir(t), "backup")
	m, data := damagedWithBackup(t, backup, nil, []string{"--to-key-file", testKeyFile})
	scrub := func(target string, flags ...string) outcome {
		return m.run(append([]string{"scrub", target, "--from", backup}, flags...)...)
	}
	require.Contains(t, scrub(m.store).stderr, "--from-key-file")
	require.Contains(t, m.run("scrub", m.store, "--from", backup+"2").stderr, "check the path")
	require.Equal(t, 2, m.run("scrub", m.store, "--from", m.store).status)
	require.Contains(t, scrub(m.store, "--from-key-file", testKeyFile).ok(t), "16 healed, 0 still damaged")
	m.run("fsck", m.store).ok(t)

	require.NoError(t, os.RemoveAll(filepath.Join(m.store, "segments")))
	require.NoError(t, os.Mkdir(filepath.Join(m.store, "segments"), 0o700))
	m.mount()
	m.requireEIO("f")
	require.Contains(t, scrub(m.point).stderr, "--from-key-file")
	require.Contains(t, scrub(m.point, "--from-key-file", testKeyFile).ok(t), "16 healed, 0 still damaged")
	m.requireHas("f", data)
	m.run("copy", m.point, backup, "--to-key-file", testKeyFile).ok(t)
}

func TestABucketAndItsFollowerHealLostObjects(t *testing.T) {
	backup, data := filepath.Join(tempDir(t), "backup"), sample.Text.Make(1, 1<<20)
	writer := unmounted(t, "heal_from="+backup)
	writer.store = newBucketStore(t)
	writer.start().write("f", data)
	writer.run("copy", writer.point, backup).ok(t)
	writer.unmount()
	for name := range objectsOf(t, writer.store, "segments/") {
		deleteObject(t, writer.store, name)
	}
	writer.forgetLocalState()

	follower := unmounted(t, "ro", "heal_from="+backup)
	follower.store = writer.store
	follower.start().requireHas("f", data)
	require.Equal(t, healingStats{From: backup, FetchedBlocks: 16}, follower.healing())
	writer.mount()
	writer.requireHas("f", data)
	writer.unmount()
	writer.run("fsck", writer.store).ok(t)
}

func TestABucketThatDoesNotAnswerDelaysOnlyDamagedReads(t *testing.T) {
	if !thorough {
		t.Skip("waits for a timeout; set GPUFS_THOROUGH=1")
	}
	backup, p := newBucketStore(t), newProxy(t)
	m, data := damagedWithBackup(t, backup, nil, nil)
	m.options, m.env = append(m.options, "heal_from="+backup), append(m.env, "AWS_ENDPOINT_URL="+p.URL)
	p.inject(stayMute)
	m.mount()
	failed := make(chan error)
	go func() {
		_, err := os.ReadFile(m.path("f"))
		failed <- err
	}()
	m.write("other", data)
	m.requireHas("other", data)
	require.ErrorIs(t, <-failed, syscall.EIO)
	require.NotEmpty(t, m.healing().Problem)
	require.NoError(t, os.Remove(m.path("f")))
}
