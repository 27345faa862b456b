package blocks

import (
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/sys/hostmem"
	"github.com/gpufs/gpufs/internal/sys/parallel"
)

// maxParallelReads limits both the prefetches in progress and one read's requests to a remote store.
const maxParallelReads = 32

// Payload is a block as it is stored, but not encrypted, together with its record.
type Payload struct {
	index.Block
	Bytes []byte
}

// ReadPayloads fills in the Bytes of each payload without decoding them, and checks them against their checksum. It
// returns an error, or nil, for each. It grows the buffer as needed.
//
// It reads exactly the places given, and pins nothing, so the caller must keep the segments from being removed.
func (s *Store) ReadPayloads(payloads []Payload, buffer *[]byte) []error {
	if size := bufferSizeFor(payloads); len(*buffer) < size {
		*buffer = make([]byte, size)
	}
	errs := s.readPayloads(payloads, *buffer)
	for i, p := range payloads {
		if errs[i] == nil && !p.IsIntact() || errors.Is(errs[i], errNotAuthentic) {
			errs[i] = s.readAgain(p)
		}
	}
	return errs
}

// IsIntact reports whether the bytes match the record's checksum.
func (p Payload) IsIntact() bool { return codec.Checksum(p.Bytes) == p.StoredSum }

func (s *Store) readAgain(p Payload) error {
	s.evict(p.Block)
	if err := s.readPayloads([]Payload{p}, nil)[0]; err != nil {
		return err
	}
	if !p.IsIntact() {
		return fmt.Errorf("the block at byte %d is %w", p.Offset, blockstore.ErrDamaged)
	}
	return nil
}

// bufferSizeFor returns the total size of the payloads that have no memory yet.
func bufferSizeFor(payloads []Payload) (size int) {
	for i := range payloads {
		if payloads[i].Bytes == nil {
			size += int(payloads[i].StoredSize)
		}
	}
	return size
}

func placeAfter(b index.Block) blockstore.Place {
	return blockstore.Place{Segment: b.Segment, Offset: b.Offset + b.Extent()}
}

// readPayloads reads adjacent payloads with one call. Payloads that have no memory yet get it from the buffer.
func (s *Store) readPayloads(payloads []Payload, buffer []byte) []error {
	return s.readPayloadsInto(ownMemory, payloads, buffer)
}

func (s *Store) readPayloadsInto(into destination, payloads []Payload, buffer []byte) []error {
	pieces := make([][]byte, len(payloads))
	type run struct{ first, end int }
	var runs []run
	var next blockstore.Place
	for i := range payloads {
		p := &payloads[i]
		if p.Bytes == nil {
			p.Bytes, buffer = buffer[:p.StoredSize], buffer[p.StoredSize:]
		}
		pieces[i] = p.Bytes
		if i == 0 || PlaceOf(p.Block) != next {
			runs = append(runs, run{first: i})
		}
		runs[len(runs)-1].end = i + 1
		next = placeAfter(p.Block)
	}

	errs := make([]error, len(payloads))
	readRun := func(r run) {
		if s.backing.Keys != nil {
			sealedRun{s, payloads[r.first:r.end], errs[r.first:r.end], into}.read()
			return
		}
		err := s.readPieces(payloads[r.first].Block, pieces[r.first:r.end]...)
		if err == nil {
			return
		}
		for i := r.first; i < r.end; i++ {
			errs[i] = err
			if s.isWorthReadingAlone(err) {
				errs[i] = s.readPieces(payloads[i].Block, pieces[i])
			}
		}
	}
	if s.backing.Remote && len(runs) > 1 {
		_ = parallel.Wait(len(runs), maxParallelReads, func(i int) error {
			readRun(runs[i])
			return nil // each payload has its own error
		})
		return errs
	}
	for _, r := range runs {
		readRun(r)
	}
	return errs
}

// isWorthReadingAlone takes the error of a read of several payloads. One bad sector must not fail the blocks beside it, so each
// is then read alone. But an outage must not be waited out once for each block.
func (s *Store) isWorthReadingAlone(err error) bool {
	return !s.backing.Remote || errors.Is(err, blockstore.ErrDamaged)
}

// readPieces reads adjacent payloads, of which first is the first. The pieces may lie in a client's memory.
func (s *Store) readPieces(first index.Block, pieces ...[]byte) (err error) {
	if fault := hostmem.Guard(func() { err = s.segments.Read(PlaceOf(first), pieces...) }); fault != nil {
		return fault
	}
	return err
}
