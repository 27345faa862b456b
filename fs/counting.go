package fs

import (
	"syscall"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/gpufs/gpufs/internal/sys/measure"
)

func (s privateServer) Requests() measure.RequestCounts { return s.fs.counted.Counts() }

func (f *filesystem) counters() *measure.Requests { return &f.counted }

// countersOf returns the counters of a filesystem, or of a handler that embeds one. Any other handler gets new ones.
func countersOf(handler fuse.RawFileSystem) *measure.Requests {
	if f, ok := handler.(interface{ counters() *measure.Requests }); ok {
		return f.counters()
	}
	return new(measure.Requests)
}

// timing says when a request began. It is zero for a request whose duration is not measured.
type timing struct {
	operation measure.Operation
	start     time.Duration
}

func startTiming(m message) timing {
	const fsync, fsyncDir = 20, 30
	switch m.header().Opcode {
	case opRead:
		return timing{measure.Read, measure.Now()}
	case opWrite:
		return timing{measure.Write, measure.Now()}
	case fsync, fsyncDir:
		return timing{measure.Fsync, measure.Now()}
	}
	return timing{}
}

// count is for a request that has its reply.
func (d *dispatcher) count(x *exchange, t timing) {
	if len(x.reply) == 0 {
		return
	}
	if x.stripe == nil {
		x.stripe = d.counters.NextStripe()
	}
	if t.start != 0 {
		x.stripe.Latency[t.operation].Observe(measure.Now() - t.start)
	}
	// The reply to an INTERRUPT reaches no program.
	if status := (*fuse.OutHeader)(unsafe.Pointer(&x.reply[0][0])).Status; status < 0 && x.request.header().Opcode != opInterrupt {
		x.stripe.CountError(syscall.Errno(-status))
	}
}
