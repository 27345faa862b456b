package gpu

import (
	"unsafe"

	"github.com/gpufs/gpufs/internal/cuda/launch"
	"github.com/gpufs/gpufs/internal/sys/parallel"
)

// minDirectBytes is the minimum size at which adjacent pinned blocks get a transfer of their own. It is cheaper to
// gather shorter runs in the staging buffer.
const minDirectBytes = 128 << 10

// transfer is one copy to or from the device.
type transfer struct {
	at   int // the offset in the device buffer
	host []byte
	// first is the position of its first piece in the list that was planned.
	first int
	// If staged is not nil, host is part of the staging buffer, and staged lists the pieces that are copied through it.
	// Otherwise host is the pieces' own pinned memory.
	staged [][]byte
}

// direction says where a transfer goes.
type direction bool

const toDevice, toHost direction = false, true

// plan lays the pieces out in the device buffer, one after another at aligned offsets, and returns the transfers that
// move them. Pieces that are adjacent in pinned memory are transferred in place, and the others through staging.
func plan(pieces [][]byte, to direction, pinned, staging []byte) (transfers []transfer) {
	for at, first := 0, 0; len(pieces) > 0; {
		count, run := pinnedRun(pieces, to, pinned)
		if len(run) >= minDirectBytes {
			transfers = append(transfers, transfer{at: at, host: run, first: first})
			at += launch.Align(len(run))
		} else {
			if len(transfers) == 0 || transfers[len(transfers)-1].staged == nil {
				transfers = append(transfers, transfer{at: at, first: first})
			}
			for _, piece := range pieces[:count] {
				at += launch.Align(len(piece))
			}
			t := &transfers[len(transfers)-1]
			t.host, t.staged = staging[t.at:at], append(t.staged, pieces[:count]...)
		}
		pieces, first = pieces[count:], first+count
	}
	return transfers
}

// grain returns the grain for parallel.For when it copies pieces that total size bytes: the number of pieces that makes
// it worth waking another core.
func grain(pieces, size int) int {
	const bytesPerCore = 1 << 20
	return max(pieces*bytesPerCore/max(size, 1), 1)
}

// stagingPlaces returns each piece's place in the staging buffer, or nil if it is transferred in place.
func stagingPlaces(transfers []transfer, pieces int) [][]byte {
	places := make([][]byte, pieces)
	for _, t := range transfers {
		for i, piece := range t.staged {
			places[t.first+i], t.host = t.host[:len(piece)], t.host[launch.Align(len(piece)):]
		}
	}
	return places
}

// copyEach copies each source to its target, in parallel. A pair of which one is nil costs nothing.
func copyEach(targets, sources [][]byte) {
	size := 0
	for i := range targets {
		size += min(len(targets[i]), len(sources[i]))
	}
	parallel.For(len(targets), grain(len(targets), size), func(i int) { copy(targets[i], sources[i]) })
}

// pinnedRun finds the leading pieces that are laid out in pinned memory exactly as they will be on the device. It
// returns their number and the memory that they cover. If the first piece is not pinned, it returns 1 and nil.
func pinnedRun(pieces [][]byte, to direction, pinned []byte) (int, []byte) {
	offsetOf := func(piece []byte) uintptr {
		return uintptr(unsafe.Pointer(unsafe.SliceData(piece))) - uintptr(unsafe.Pointer(unsafe.SliceData(pinned)))
	}
	start := offsetOf(pieces[0])
	if start >= uintptr(len(pinned)) {
		return 1, nil
	}
	count, size := 0, 0
	for _, piece := range pieces {
		next := launch.Align(size)
		// A transfer must not overwrite the alignment gap after a short piece, because that memory belongs to someone else.
		if to == toHost && next != size || offsetOf(piece) != start+uintptr(next) || int(start)+next+len(piece) > len(pinned) {
			break
		}
		count, size = count+1, next+len(piece)
	}
	return max(count, 1), pinned[start:][:size]
}
