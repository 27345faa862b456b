package tests

import (
	endian "encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// retentionResult is what snapshot schedule, prune and delete print.
type retentionResult struct {
	Hourly, Daily, Weekly int
	Name, Created, Paused string
	Names                 []string
	Freed                 int64 `json:"freed_bytes"`
}

func retain(t *testing.T, verb, target string, args ...string) (result retentionResult) {
	output := gpufs(t, append([]string{"snapshot", verb, target, "--json"}, args...)...).ok(t)
	require.NoError(t, json.Unmarshal([]byte(output), &result))
	return result
}

// mountedFarFromMidnight starts a daemon for which no day or week begins during the test.
func mountedFarFromMidnight(t *testing.T, options ...string) *mount {
	m := unmounted(t, options...)
	m.env = append(m.env, "TZ="+zoneWhoseDayBeginsAfter(t, time.Now().Add(-time.Hour)))
	return m.start()
}

func TestScheduleIsStoredAndShown(t *testing.T) {
	m := mountedFarFromMidnight(t)
	require.Equal(t, "The schedule is off.\n", gpufs(t, "snapshot", "schedule", m.point).ok(t))
	m.write("mapped", make([]byte, 4096))
	file := m.open("mapped", os.O_RDWR)
	mapping, err := unix.Mmap(int(file.Fd()), 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	copy(mapping, "only in the kernel")
	require.NotEmpty(t, retain(t, "schedule", m.point, "weekly=4", "--dry-run").Created)
	require.Empty(t, m.shell(`ls .snapshots`))

	first := retain(t, "schedule", m.point, "weekly=4").Created
	m.requireHas(".snapshots/"+first+"/mapped", mapping)
	require.NoError(t, errors.Join(unix.Munmap(mapping), file.Close()))
	require.Equal(t, first+"\n", m.shell(`ls .snapshots`))
	require.Equal(t, "The schedule is daily=7 weekly=4.\n", gpufs(t, "snapshot", "schedule", m.point, "Daily=7").ok(t))
	require.Regexp(t, first+` .* scheduled\n`, gpufs(t, "snapshot", "list", m.point).ok(t))

	m.crash(syscall.SIGKILL)
	m.snapshot("restore", first)
	require.Contains(t, gpufs(t, "stats", m.point).ok(t), "schedule     daily=7 weekly=4; last snapshot at ")
	m.unmount()
	require.Equal(t, retentionResult{Daily: 7, Weekly: 4}, retain(t, "schedule", m.store))

	m.options = append(m.options, "ro")
	m.mount()
	require.Contains(t, retain(t, "schedule", m.point).Paused, "read-only")
	require.Len(t, retain(t, "prune", m.point, "--keep-last=0", "--kind=all", "--dry-run").Names, 2)
	for _, args := range [][]string{{"schedule", m.point, "off"}, {"prune", m.point, "--keep-last=0"}, {"delete", m.point, first, first}} {
		require.Contains(t, gpufs(t, append([]string{"snapshot"}, args...)...).stderr, "read-only")
	}
}

func TestDaemonRunsTheScheduleUnaskedButNotInABackup(t *testing.T) {
	m, backup := mountedFarFromMidnight(t), unmounted(t)
	m.write("a", []byte("text"))
	m.snapshot("delete", retain(t, "schedule", m.point, "weekly=2").Created)
	gpufs(t, "copy", m.point, backup.store).ok(t)

	// A new daemon finds that the period has no snapshot.
	m.restart()
	eventually(t, func() bool { return strings.HasPrefix(m.shell(`ls .snapshots`), "auto-") })

	backup.start()
	shown := retain(t, "schedule", backup.point, "weekly=2")
	require.Equal(t, 2, shown.Weekly)
	require.Contains(t, shown.Paused, "copy")
	require.Empty(t, backup.snapshots())
	backup.unmount()
	gpufs(t, "copy", m.point, backup.store).ok(t)
}

func TestScheduleMakesRoomForAWriter(t *testing.T) {
	const size = 16 << 20
	m := mountedFarFromMidnight(t, "max_size=128M")
	m.snapshot("create", "mine")
	m.write("old", sample.Random.Make(1, size))
	first := retain(t, "schedule", m.point, "daily=10").Created
	m.shell(`rm old`)

	// A daemon whose day began after that snapshot takes the next.
	m.unmount()
	m.env = append(m.env, "TZ="+zoneWhoseDayBeginsAfter(t, time.Now()))
	m.mount()
	eventually(t, func() bool { return len(m.snapshots()) == 3 })

	var before unix.Statfs_t
	require.NoError(t, unix.Statfs(m.point, &before))
	minFree := int64(before.Bfree)*before.Bsize - size/2
	require.Empty(t, retain(t, "schedule", m.point, fmt.Sprint("min_free=", minFree)).Names)
	require.DirExists(t, m.path(".snapshots/"+first))
	m.write("new", sample.Random.Make(2, size))
	eventually(t, func() bool {
		_, err := os.Stat(m.path(".snapshots/" + first))
		return errors.Is(err, os.ErrNotExist)
	})
	require.Len(t, m.snapshots(), 2)
	require.Equal(t, "mine", m.snapshots()[0].Name)
}

// zoneWhoseDayBeginsAfter writes a time zone file whose midnight is the second after a time, and returns its path once that has passed.
func zoneWhoseDayBeginsAfter(t *testing.T, earlier time.Time) string {
	const secondsPerDay = 24 * 60 * 60
	midnight := earlier.Unix() + 1
	// The header of a TZif file ends in six counts. This one has only one type of local time, and the bytes of its name.
	file := append([]byte("TZif"), make([]byte, 16)...)
	for _, number := range []int64{0, 0, 0, 0, 1, 4, -midnight % secondsPerDay} {
		file = endian.BigEndian.AppendUint32(file, uint32(number))
	}
	path := tempDir(t) + "/zone"
	require.NoError(t, os.WriteFile(path, append(file, "\x00\x00TST\x00"...), 0o644))
	eventually(t, func() bool { return time.Now().Unix() >= midnight })
	return path
}

func TestSnapshotsAreDeletedTogether(t *testing.T) {
	const size = 1 << 20
	m := mounted(t)
	m.write("shared", sample.Random.Make(1, size))
	m.snapshot("create", "a")
	m.snapshot("create", "b")
	m.shell(`rm shared`)
	for _, name := range []string{"c", "d", "e"} {
		m.snapshot("create", name)
	}
	require.Equal(t, retentionResult{Name: "a", Names: []string{"a"}}, retain(t, "delete", m.point, "a", "--dry-run"))
	require.Equal(t, "Would delete 2 snapshots, which would free 1.0 MiB:\n  a\n  b\n",
		gpufs(t, "snapshot", "prune", m.point, "--keep-last", "3", "--dry-run").ok(t))
	require.Empty(t, retain(t, "prune", m.point, "--older-than", "2 weeks").Names)

	for line, says := range map[string]string{
		"delete a nothing": `"nothing"`, "prune": "--keep-last N", "prune --keep-last -1": `"-1"`, "prune --older-than 30": `"30"`,
		"prune --keep-last 1 --kind manul": "manual", "schedule dayly=1": "daily", "schedule min_free=1G": "hourly=N",
		"prune --older-than 6M": "minutes or months",
	} {
		words := strings.Fields(line)
		result := gpufs(t, append([]string{"snapshot", words[0], m.point}, words[1:]...)...)
		require.NotZero(t, result.status, line)
		require.Contains(t, result.stderr, says, line)
	}
	m.shell(`mkdir part`)
	require.Contains(t, gpufs(t, "snapshot", "prune", m.path("part"), "--keep-last", "0").stderr, "name the mountpoint "+m.point)
	require.Equal(t, "a\nb\nc\nd\ne\n", m.shell(`ls .snapshots/*/ >/dev/null; ls .snapshots`))

	require.Equal(t, retentionResult{Names: []string{"b", "a"}, Freed: size}, retain(t, "delete", m.point, "b", "a", "b"))
	require.Equal(t, []string{"c", "d"}, retain(t, "prune", m.point, "--keep-last", "1").Names)
	require.Equal(t, "e\n", m.shell(`test ! -e .snapshots/a -a ! -e .snapshots/d && ls .snapshots`))
}
