package blocks

import (
	"context"
	"errors"
	"runtime"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/sys/hostmem"
	"github.com/gpufs/gpufs/internal/sys/parallel"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/transfer"
)

// RunBytes is the most stored bytes of a direct transfer that one thread reads, or appends to a folder. A direct read
// is widened to whole pages, and must then still fit in blockstore's bounce buffer of 4 MiB, so that it is one disk request.
const RunBytes = 4<<20 - 4<<10

// Handover reads payloads straight into a client's memory. It neither decodes nor checks them, since the client does both.
type Handover struct {
	store *Store
	batch *transfer.Batch
	loads []load
	// positions has, for each load, the index of its entry in the batch.
	positions []int
}

// NewHandover returns a handover of no blocks. The batch must have room for all its blocks.
func (s *Store) NewHandover(batch *transfer.Batch) *Handover {
	count := len(batch.Entries)
	return &Handover{store: s, batch: batch, loads: make([]load, 0, count), positions: make([]int, 0, count)}
}

// Add asks for a block as the batch's entry at a position. Positions must ascend.
func (h *Handover) Add(position int, block Ref) {
	h.loads = append(h.loads, load{Ref: block})
	h.positions = append(h.positions, position)
}

// Pin pins the blocks' segments. It reads nothing, so the caller can hold the lock under which it looked the blocks up. The
// caller must then release that lock and call Wait.
func (h *Handover) Pin() { h.store.pinAll(h.loads) }

// Wait reads the payloads, and sets the entries of those that it could read. It leaves the other entries as they are, and
// fails only in an outage, if the memory faults or if the context ends. After an error the caller must not touch the entries.
func (h *Handover) Wait(ctx context.Context) error {
	if !h.store.backing.Remote {
		return h.read(ctx)
	}
	// A remote store can stall, so it is read in the background, and the caller can stop waiting.
	release := h.batch.Hold()
	return wait.InBackground(ctx, &h.store.background, func() error {
		defer release()
		return h.read(ctx)
	})
}

func (h *Handover) read(ctx context.Context) error {
	s := h.store
	defer func() {
		for i := range h.loads {
			s.unpin(&h.loads[i])
		}
	}()
	payloads, entries, runs := h.layOut()
	// A lone request uses many threads. Many requests use few each, because more would only take turns on the cores.
	const minThreads = 32
	threads := max(2*runtime.GOMAXPROCS(0), minThreads) / int(s.handovers.Add(1))
	defer s.handovers.Add(-1)
	return parallel.Wait(len(runs)-1, max(threads, 1), func(run int) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		first := runs[run]
		for i, err := range s.readPayloads(payloads[first:runs[run+1]], nil) {
			switch {
			case errors.Is(err, hostmem.ErrFault):
				return errno.Fault
			case s.IsOutage(err):
				return err
			case err != nil:
				*entries[first+i] = transfer.Entry{Kind: transfer.Unavailable}
			}
		}
		return nil
	})
}

// layOut gives each pinned block its place in the memory, and fills in its entry. It returns the payloads, their entries, and
// the indexes at which they are cut into runs, from zero to their number.
func (h *Handover) layOut() (payloads []Payload, entries []*transfer.Entry, runs []int) {
	payloads, entries = make([]Payload, 0, len(h.loads)), make([]*transfer.Entry, 0, len(h.loads))
	at, runBytes := uint32(transfer.PayloadStart), uint32(0)
	var next blockstore.Place
	var pinnedSegment uint64
	for i := range h.loads {
		l := &h.loads[i]
		if l.pinned {
			pinnedSegment = l.Segment
		}
		// The file of a segment that is not pinned could be given other blocks during the read.
		if l.err != nil || l.Segment != pinnedSegment || int64(l.StoredSize) > h.store.backing.BlockSize() {
			continue
		}
		// Cutting at each gap gives the runs that a save appended. For a remote store, readPayloads reads scattered payloads in
		// parallel by itself.
		if len(runs) == 0 || runBytes+l.StoredSize > RunBytes || PlaceOf(l.Block) != next && !h.store.backing.Remote {
			runs, runBytes = append(runs, len(payloads)), 0
		}
		runBytes, next = runBytes+l.StoredSize, placeAfter(l.Block)
		e := &h.batch.Entries[h.positions[i]]
		*e = transfer.Entry{
			At: at, StoredSize: l.StoredSize, PlainSize: l.PlainSize, StoredSum: l.StoredSum, PlainSum: l.PlainSum,
			Codec: l.Codec, Filter: l.Filter,
		}
		payloads, entries = append(payloads, Payload{Block: l.Block, Bytes: h.batch.Payload(*e)}), append(entries, e)
		at += (l.StoredSize + transfer.Alignment - 1) / transfer.Alignment * transfer.Alignment
	}
	return payloads, entries, append(runs, len(payloads))
}
