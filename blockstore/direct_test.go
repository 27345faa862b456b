package blockstore

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/sys/hostmem"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func TestLongColdReadsBypassThePageCache(t *testing.T) {
	data := sample.Random.Make(1, 2*bounceBufferSize+12345)
	file, err := os.Create(filepath.Join(t.TempDir(), "segment"))
	require.NoError(t, err)
	f, fd := newLocalFile(file), int(file.Fd())
	defer func() { require.NoError(t, f.Close()) }()
	require.NoError(t, errors.Join(f.WriteAt([][]byte{data}, 0), f.Sync()))
	require.True(t, isCached(fd, 0, len(data)))
	require.NoError(t, unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED))
	if isCached(fd, 0, len(data)) {
		t.Skip("the temporary folder is in memory")
	}

	for _, offset := range []int{0, 1, directAlignment - 1, bounceBufferSize + 7, len(data) - minDirectRead} {
		got := make([]byte, len(data)-offset)
		require.NoError(t, f.ReadPieces(slices.Collect(slices.Chunk(got, 50001)), int64(offset)))
		require.True(t, bytes.Equal(data[offset:], got), "from %d", offset)
	}
	require.False(t, isCached(fd, 0, len(data)))
	require.ErrorIs(t, f.ReadPieces([][]byte{make([]byte, len(data))}, 1), io.EOF)
}

func TestAFaultInTheReadersMemoryLosesNoBounceBuffer(t *testing.T) {
	forbidden, err := unix.Mmap(-1, 0, directAlignment, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer hostmem.Unmap(forbidden)
	require.NoError(t, withBounceBuffer(func([]byte) error { return nil }))
	idle := len(bounceBuffers.idle)
	require.ErrorIs(t, hostmem.Guard(func() {
		_ = withBounceBuffer(func(bounce []byte) error {
			copy(forbidden, bounce)
			return nil
		})
	}), hostmem.ErrFault)
	require.Len(t, bounceBuffers.idle, idle)
}
