package fs

import (
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/kept"
)

func TestKeptBuffersHaveTheUnansweredRequestsAndGiveBackTheirMemory(t *testing.T) {
	const maxData, count = 128 << 10, 3 * maxFreeBuffers
	memory := must(kept.New())
	defer func() { require.NoError(t, memory.Close()) }()
	b := newRequestBuffers(maxData)
	require.Empty(t, must(b.keepIn(memory)))
	var all []heldRequest
	for i := range count {
		length := []int{100, maxData, maxData}[i%3]
		buffer := b.get()
		copy(*buffer, bytesOf(&fuse.InHeader{Length: uint32(length), Unique: uint64(i + 1)}))
		all = append(all, b.hold(buffer, (*buffer)[:length], new(shortRequest)))
	}
	for _, held := range all[2:] {
		b.release(held)
	}
	var stat unix.Stat_t
	require.NoError(t, unix.Fstat(int(memory.File(kept.Requests).Fd()), &stat))
	require.LessOrEqual(t, stat.Blocks*512, int64((maxFreeBuffers+1)*b.size))

	var unanswered []message
	for _, held := range must(newRequestBuffers(maxData).keepIn(memory)) {
		if len(held.message) > 0 {
			unanswered = append(unanswered, held.message)
		}
	}
	require.Equal(t, []message{all[0].message, all[1].message}, unanswered)
}
