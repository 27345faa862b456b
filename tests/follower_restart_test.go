package tests

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestFollowersNextDaemonDropsThePagesThatChangedMeanwhile(t *testing.T) {
	writer, _ := onBucket(t, newBucketStore(t))
	writer.start().shell(`printf 0 > mapped; printf old > replaced; sync .`)
	// Only a new daemon sees a new commit.
	follower, _ := readerOf(writer, "poll=1h")
	replaced := follower.open("replaced", os.O_RDONLY)
	mapping, err := unix.Mmap(int(follower.open("mapped", os.O_RDONLY).Fd()), 0, 1, unix.PROT_READ, unix.MAP_SHARED)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(mapping)) }()
	mapped := func() string { return readMapping(t, mapping) }
	require.Equal(t, "0", mapped())

	writer.shell(`printf 1 | dd of=mapped conv=notrunc status=none; printf new > other; mv other replaced; sync .`)
	follower.restart()
	eventually(t, func() bool { return mapped() == "1" })
	writer.shell(`printf 2 | dd of=mapped conv=notrunc status=none; sync .`)
	follower.crash(syscall.SIGKILL)
	eventually(t, func() bool { return mapped() == "2" })

	// The writer may not have freed the old file yet. Its descriptor must never reach the new one.
	data := make([]byte, 3)
	if _, err := replaced.ReadAt(data, 0); err == nil {
		require.Equal(t, "old", string(data))
	} else {
		require.ErrorIs(t, err, syscall.EIO)
	}
	follower.requireHas("replaced", []byte("new"))
}
