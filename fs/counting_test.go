package fs

import (
	"syscall"
	"testing"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/sys/measure"
)

func answeredWrite(status fuse.Status) *exchange {
	in := &fuse.WriteIn{InHeader: fuse.InHeader{Opcode: opWrite}}
	x := &exchange{request: unsafe.Slice((*byte)(unsafe.Pointer(in)), unsafe.Sizeof(*in)), buffer: new(make([]byte, maxFixedReply))}
	x.setReply(status, 0)
	return x
}

func TestCountingAllocatesNothingAndLosesNothing(t *testing.T) {
	d := &dispatcher{counters: new(measure.Requests)}
	const readers, runs = 50, 10
	for range readers {
		x := answeredWrite(fuse.EIO)
		// AllocsPerRun makes one more call to warm up.
		require.Zero(t, testing.AllocsPerRun(runs-1, func() { d.count(x, startTiming(x.request)) }))
	}
	counts := d.counters.Counts()
	require.EqualValues(t, readers*runs, counts.Errors[syscall.EIO])
	var timed int64
	for _, count := range counts.Latency[measure.Write].Counts {
		timed += count
	}
	require.EqualValues(t, readers*runs, timed)
}

func BenchmarkCounting(b *testing.B) {
	d := &dispatcher{counters: new(measure.Requests)}
	b.RunParallel(func(pb *testing.PB) {
		for x := answeredWrite(fuse.OK); pb.Next(); {
			d.count(x, startTiming(x.request))
		}
	})
}
