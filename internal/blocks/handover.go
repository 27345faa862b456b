package blocks

import (
	"context"
	"errors"
	"runtime"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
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
// In an encrypted store it opens them first, and the client gets only those that are authentic.
type Handover struct {
	store *Store
	batch *transfer.Batch
	loads []load
	// wanted has an element for each load.
	wanted []wantedBlock
	// pinned is how many of the loads Pin has seen.
	pinned int
}

// wantedBlock is what the caller has asked for, and has planned the memory for. A job may change the block's record meanwhile.
type wantedBlock struct {
	position           int // of its entry in the batch
	size               uint32
	bases              index.Bases
	decoded, withdrawn bool
}

// NewHandover returns a handover of no blocks. The batch must have room for all the blocks that it gets.
func (s *Store) NewHandover(batch *transfer.Batch) *Handover {
	count := len(batch.Entries) + batch.MaxBases
	return &Handover{store: s, batch: batch, loads: make([]load, 0, count), wanted: make([]wantedBlock, 0, count)}
}

// Add asks for a block as the batch's entry at a position. Payloads lie in the order of these calls.
func (h *Handover) Add(position int, block Ref) {
	h.loads = append(h.loads, load{Ref: block})
	h.wanted = append(h.wanted, wantedBlock{position: position, size: block.StoredSize, bases: block.Bases})
}

// AddDecoded is like Add, but the client gets the block uncompressed, and only if all decoders agree about it.
func (h *Handover) AddDecoded(position int, block Ref) {
	h.loads = append(h.loads, load{Ref: block})
	h.wanted = append(h.wanted, wantedBlock{position: position, size: block.PlainSize, decoded: true})
}

// Filter calls keep for each block that has been added, in order, and withdraws those for which it returns false.
func (h *Handover) Filter(keep func(position int, storedSize uint32, bases index.Bases) bool) {
	for i := range h.wanted {
		w := &h.wanted[i]
		w.withdrawn = !keep(w.position, w.size, w.bases)
	}
}

// Pin pins the segments of the blocks that have been added since its last call. It reads nothing, so the caller can hold the
// lock under which it looked the blocks up. The caller must then release that lock and call Wait.
func (h *Handover) Pin() {
	h.store.pinAll(h.loads[h.pinned:])
	h.pinned = len(h.loads)
}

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
	payloads, entries, runs, toDecode := h.layOut()
	// A lone request uses many threads. Many requests use few each, because more would only take turns on the cores.
	const minThreads = 32
	threads := max(2*runtime.GOMAXPROCS(0), minThreads) / int(s.handovers.Add(1))
	defer s.handovers.Add(-1)
	const decodedTogether = 16
	groups := slices.Collect(slices.Chunk(toDecode, decodedTogether))
	return parallel.Wait(len(runs)-1+len(groups), max(threads, 1), func(run int) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		if run >= len(runs)-1 {
			return h.decode(groups[run-(len(runs)-1)])
		}
		first := runs[run]
		for i, err := range s.readPayloadsInto(clientMemory, payloads[first:runs[run+1]], nil) {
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

// decode serves the loads of AddDecoded that have the given indexes.
func (h *Handover) decode(indexes []int) error {
	refs := make([]Ref, len(indexes))
	for k, i := range indexes {
		refs[k] = h.loads[i].Ref
	}
	plain, err := h.store.decodeBeyondDoubt(refs)
	if err != nil {
		return err
	}
	fault := hostmem.Guard(func() {
		for k, i := range indexes {
			e := &h.batch.Entries[h.wanted[i].position]
			if copy(h.batch.Payload(*e), plain[k]) == 0 {
				*e = transfer.Entry{Kind: transfer.Unavailable}
			}
		}
	})
	if fault != nil {
		return errno.Fault
	}
	return nil
}

// layOut gives each pinned block its place in the memory, and fills in its entry. It returns the payloads, their entries, and
// the indexes at which they are cut into runs, from zero to their number. toDecode has the indexes of the other loads to serve.
func (h *Handover) layOut() (payloads []Payload, entries []*transfer.Entry, runs, toDecode []int) {
	payloads, entries = make([]Payload, 0, len(h.loads)), make([]*transfer.Entry, 0, len(h.loads))
	at, runBytes := uint32(transfer.PayloadStart), int64(0)
	var next blockstore.Place
	var pinnedSegment uint64
	for i := range h.loads {
		l, w := &h.loads[i], &h.wanted[i]
		if l.pinned {
			pinnedSegment = l.Segment
		}
		// The file of a segment that is not pinned could be given other blocks during the read.
		if w.withdrawn || l.err != nil || l.Segment != pinnedSegment || int64(w.size) > h.store.backing.BlockSize() {
			continue
		}
		e := &h.batch.Entries[w.position]
		if w.decoded {
			*e = transfer.Entry{At: at, StoredSize: w.size, PlainSize: w.size, StoredSum: l.PlainSum, PlainSum: l.PlainSum}
			toDecode, at = append(toDecode, i), at+transfer.Aligned(w.size)
			continue
		}
		if l.StoredSize > w.size || l.Bases != w.bases {
			continue
		}
		// Cutting at each gap gives the runs that a save appended. For a remote store, readPayloads reads scattered payloads in
		// parallel by itself.
		if len(runs) == 0 || runBytes+l.Extent() > RunBytes || PlaceOf(l.Block) != next && !h.store.backing.Remote {
			runs, runBytes = append(runs, len(payloads)), 0
		}
		runBytes, next = runBytes+l.Extent(), placeAfter(l.Block)
		*e = transfer.Entry{
			At: at, StoredSize: l.StoredSize, PlainSize: l.PlainSize, StoredSum: l.StoredSum, PlainSum: l.PlainSum,
			Codec: l.Codec, Filter: l.Filter,
		}
		payloads, entries = append(payloads, Payload{Block: l.Block, Bytes: h.batch.Payload(*e)}), append(entries, e)
		at += transfer.Aligned(l.StoredSize)
	}
	return payloads, entries, append(runs, len(payloads)), toDecode
}
