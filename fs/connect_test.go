package fs

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestEachMountFindsItsOwnDescriptor(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("this needs root")
	}
	// Other descriptors of the device come and go, and their numbers are used again.
	for i := range 3 {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			for range 20 {
				other, err := os.OpenFile(device, os.O_RDWR, 0)
				require.NoError(t, err)
				closed := make(chan error, 1)
				go func() { closed <- other.Close() }()

				m := mountGated(t)
				require.NoError(t, <-closed)
				require.ErrorIs(t, m.lookUp("free"), unix.ENOENT)
				require.True(t, m.loopIs(func(l *requestLoop) bool { return l.taken > 0 }))
				flags, err := unix.FcntlInt(uintptr(m.loop.device), unix.F_GETFD, 0)
				require.NoError(t, err)
				require.Equal(t, unix.FD_CLOEXEC, flags)
				require.NoError(t, unix.Unmount(m.point, unix.MNT_DETACH))
			}
		})
	}
}
