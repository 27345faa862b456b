package gpu

import (
	"unsafe"

	"github.com/gpufs/gpufs/internal/launch"
)

// A run of pinned blocks this long is worth a transfer of its own; shorter ones are cheaper to gather.
const shortestDirectRun = 128 << 10

// transfer is one copy to the device.
type transfer struct {
	at   int
	from []byte
}

// planUpload lays the pieces out on aligned boundaries, one after another, and returns the copies that put
// them there. Pieces that are neighbours in pinned memory go from where they are; others through staging.
func planUpload(pieces [][]byte, pinned, staging []byte) []transfer {
	var plan []transfer
	at, gatheredFrom := 0, 0
	sendGathered := func() {
		if gatheredFrom < at {
			plan = append(plan, transfer{gatheredFrom, staging[gatheredFrom:at]})
		}
	}
	for len(pieces) > 0 {
		count, run := pinnedRun(pieces, pinned)
		if len(run) >= shortestDirectRun {
			sendGathered()
			plan = append(plan, transfer{at, run})
			at += launch.Align(len(run))
			gatheredFrom = at
		} else {
			for _, piece := range pieces[:count] {
				at += launch.Align(copy(staging[at:], piece))
			}
		}
		pieces = pieces[count:]
	}
	sendGathered()
	return plan
}

// pinnedRun returns how many leading pieces, one at least, lie in pinned memory just as they will on the
// device, and that memory.
func pinnedRun(pieces [][]byte, pinned []byte) (int, []byte) {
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
		if offsetOf(piece) != start+uintptr(next) || int(start)+next+len(piece) > len(pinned) {
			break
		}
		count, size = count+1, next+len(piece)
	}
	return max(count, 1), pinned[start:][:size]
}
