package hostmem

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOnlyAWholeRangeCountsAsResident(t *testing.T) {
	memory, err := Map(HugePageSize)
	require.NoError(t, err)
	defer Unmap(memory)
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // a kernel without huge pages refuses it

	memory[0] = 1
	require.False(t, isResident(memory))
	for at := range memory {
		memory[at] = 1
	}
	require.True(t, isResident(memory))
}
