package fs

import (
	"math"
	"math/bits"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/gpufs/gpufs/volume"
)

// limitRequests fits the size of the kernel's reads and writes to a memory budget; zero means no limit. Call it once
// m.MaxWrite is set.
//
// go-fuse holds a buffer of a request's size until the reply is sent, and the kernel sends as many requests as there
// are callers. The limit is on their size, because a limit on their number (MaxInflightRequestBytes) is not safe. A
// handler that calls InodeNotify waits for other requests, which that limit could keep out forever, and the requests for
// one slow file could use it up.
func limitRequests(m *fuse.MountOptions, memory int) {
	const (
		// With 64 callers, the requests then take an eighth of the budget.
		requestsInBudget = 512
		// This is FUSE's own default. It holds a whole block, or the largest extended attribute.
		minRequestSize = 128 << 10
	)
	// The kernel has up to eight requests in flight for each sequential reader. On a congested mount it drops its read-ahead, after
	// it has allocated and cleared the pages. So a large budget allows more.
	const budgetPerBackgroundRequest, maxBackground = 8 * maxRequestSize, 256
	if allowed := min(memory/budgetPerBackgroundRequest, maxBackground); allowed > m.MaxBackground {
		m.MaxBackground, m.CongestionThreshold = allowed, allowed-allowed/8
	}
	share := uint(max(memory/requestsInBudget, minRequestSize))
	// A power of two keeps requests aligned with blocks.
	size := 1 << (bits.Len(share) - 1)
	if memory == 0 || size >= m.MaxWrite {
		return
	}
	m.MaxWrite = size
	// Read-ahead now takes more requests. If the kernel considered the mount congested, it would drop part of it, and read those pages
	// later one at a time, each at the cost of a whole block. MaxBackground still bounds how many are in flight.
	m.CongestionThreshold = math.MaxUint16
}

func (f *filesystem) Read(interrupted <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	r := f.begin(interrupted, &in.InHeader)
	defer r.end()
	return r.read(f.handles.get(in.Fh), in, buffer)
}

func (r *request) read(h *handle, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	if h == nil {
		return nil, errFailedHandle
	}
	loan, err := r.file(h).Borrow(buffer[:in.Size], int64(in.Offset))
	if err != nil {
		// The result must be nil. Otherwise go-fuse sends the result's own status, and an empty read means the end of the file.
		return nil, r.status(err)
	}
	return borrowedResult{fuse.ReadResultVector(loan.Pieces), loan}, fuse.OK
}

// borrowedResult lets go-fuse send data straight from the volume's read cache, which stays pinned until Done.
type borrowedResult struct {
	fuse.ReadResult
	loan *volume.Loan
}

func (r borrowedResult) Slices() ([][]byte, fuse.Status) { return r.loan.Pieces, fuse.OK }
func (r borrowedResult) Done()                           { r.loan.Return() }
