package hostmem

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestGuardCatchesOnlyFaults(t *testing.T) {
	fd, err := unix.MemfdCreate("empty", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Close(fd)) }()
	pastTheEnd, err := unix.Mmap(fd, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	defer Unmap(pastTheEnd)

	require.ErrorIs(t, Guard(func() { copy(pastTheEnd, make([]byte, 4096)) }), ErrFault)
	require.NoError(t, Guard(func() {}))
	require.Panics(t, func() { _ = Guard(func() { panic("a bug") }) })
}
