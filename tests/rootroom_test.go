package tests

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func (m *mount) statfs(name string) (stat unix.Statfs_t) {
	require.NoError(m.t, unix.Statfs(m.path(name), &stat))
	return stat
}

// writeMapped writes a file's first bytes through a shared mapping, and returns the result of msync.
func (m *mount) writeMapped(name string, data []byte) error {
	file := m.open(name, os.O_RDWR)
	require.NoError(m.t, file.Truncate(int64(len(data))))
	mapping, err := unix.Mmap(int(file.Fd()), 0, len(data), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(m.t, err)
	copy(mapping, data)
	err = unix.Msync(mapping, unix.MS_SYNC)
	require.NoError(m.t, unix.Munmap(mapping))
	_ = file.Close() // It may repeat the error.
	return err
}

func TestRootKeepsRoomOnAMountThatUsersHaveFilled(t *testing.T) {
	needRoot(t)
	for name, start := range map[string]func(t *testing.T) *mount{
		"max_size": func(t *testing.T) *mount { return mounted(t, "engine=cpu", "codec=none", "max_size=64M") },
		"disk":     func(t *testing.T) *mount { return mountedOnSmallDisk(t, "64m", "engine=cpu", "codec=none") },
	} {
		t.Run(name, func(t *testing.T) {
			m := start(t)
			m.shell(`chmod 1777 .; touch roots users; chown 65534 users`)
			empty := m.statfs("")
			require.InDelta(t, 2<<20, int64(empty.Bfree-empty.Bavail)*empty.Bsize, 64<<10)
			m.restart()

			result := m.shellAsNobody(`for i in 1 2 3 4; do dd if=/dev/urandom of=big$i bs=1M & done; wait
				dd if=/dev/urandom of=rest bs=16k`)
			require.Contains(t, result.stderr, "No space left on device")
			require.Contains(t, m.shellAsNobody(`fallocate -l 1M users`).stderr, "No space left on device")
			require.True(t, m.status().Health.Full)
			require.Less(t, int64(m.statfs("").Bavail)*empty.Bsize, int64(512<<10))

			// Writeback comes without a user, so the file's owner decides.
			require.ErrorIs(t, m.writeMapped("users", sample.Random.Make(1, 1<<20)), syscall.ENOSPC)
			require.NoError(t, os.Remove(m.path("users")))
			require.NoError(t, m.writeMapped("roots", sample.Random.Make(2, 256<<10)))
			require.NoError(t, writeDurably(m.path("log"), sample.Random.Make(3, 768<<10)))
			m.run("snapshot", "create", m.point, "full").ok(t)
			m.run("snapshot", "delete", m.point, "full").ok(t)

			m.shellAsNobody(`truncate -s 1000 big1; rm -f big* rest; head -c 8M /dev/urandom > again`).ok(t)
		})
	}
}
