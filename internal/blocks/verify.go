package blocks

import (
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
)

// Verify checks the stored bytes of blocks against their checksums, and against their tags in an encrypted store. It returns an
// error, or nil, for each. It decodes nothing, and so reads no bases. It is fastest for blocks in the order of their places.
//
// Unlike every other read, it opens each segment anew by its name, and neither uses nor fills any cache. So it sees what a
// read would see after a reboot.
//
// It pins nothing. A block that fails is looked up again instead: one that has been freed passes, and one that has moved is
// checked at its new place, which Verify enters in its ref. It grows the buffer as needed.
func (s *Store) Verify(refs []Ref, buffer *[]byte) []error {
	errs := make([]error, len(refs))
	pending := make([]int, len(refs))
	for i := range pending {
		pending[i] = i
	}
	// The fault may have been in the read, so a block is damaged only if it fails twice at the same place. Each further round
	// takes another move of the block.
	failedAt := map[int]blockstore.Place{}
	for len(pending) > 0 {
		payloads := make([]Payload, len(pending))
		for n, i := range pending {
			payloads[n].Block = refs[i].Block
		}
		outcomes := s.verifyPayloads(payloads, buffer)
		catchUpErr := s.catchUpIfMissing(outcomes)
		table := s.index.BlockTable()
		var again []int
		for n, i := range pending {
			errs[i] = outcomes[n]
			if !s.ProvesDamage(errs[i]) {
				continue
			}
			tried := PlaceOf(refs[i].Block)
			earlier, hasFailed := failedAt[i]
			current, err := findSame(table, refs[i])
			switch {
			case errors.Is(err, ErrFreed):
				errs[i] = nil
			case err != nil:
				errs[i] = err
			case PlaceOf(current) != tried || !hasFailed || earlier != tried:
				refs[i].Block, failedAt[i], again = current, tried, append(again, i)
			case catchUpErr != nil && errors.Is(errs[i], fs.ErrNotExist):
				// The segment may be missing only because the index is behind. The cause is not wrapped, since it is no damage here.
				errs[i] = errors.New("cannot catch up with the writer: " + catchUpErr.Error())
			default:
				errs[i] = fmt.Errorf("block at byte %d of segment %x: %w", tried.Offset, tried.Segment, errs[i])
			}
		}
		pending = again
	}
	return errs
}

// catchUpIfMissing brings a follower's index up to date if a segment has gone, since the writer may have cleaned it.
func (s *Store) catchUpIfMissing(errs []error) error {
	for _, err := range errs {
		if s.catchUp != nil && errors.Is(err, fs.ErrNotExist) {
			return s.catchUp()
		}
	}
	return nil
}

// verifyPayloads makes one read for each span of payloads that are close together. After an outage it reads no more.
func (s *Store) verifyPayloads(payloads []Payload, buffer *[]byte) []error {
	// Reading this much dead space takes no longer than another seek or request.
	const maxGap = 1 << 20
	errs := make([]error, len(payloads))
	var outage error
	var end int
	for first := 0; first < len(payloads); first = end {
		for end = first + 1; end < len(payloads); end++ {
			after, p := placeAfter(payloads[end-1].Block), &payloads[end]
			isNear := p.Segment == after.Segment && p.Offset >= after.Offset && p.Offset-after.Offset <= maxGap
			if !isNear || p.Offset+p.Extent()-payloads[first].Offset > int64(s.Memory.BatchBytes) {
				break
			}
		}
		if outage != nil {
			for i := first; i < end; i++ {
				errs[i] = outage
			}
			continue
		}
		s.verifySpan(payloads[first:end], errs[first:end], buffer)
		if s.IsOutage(errs[first]) {
			outage = errs[first]
		}
	}
	return errs
}

func (s *Store) verifySpan(payloads []Payload, errs []error, buffer *[]byte) {
	start := PlaceOf(payloads[0].Block)
	size := int(placeAfter(payloads[len(payloads)-1].Block).Offset - start.Offset)
	if len(*buffer) < size {
		*buffer = make([]byte, size)
	}
	span := (*buffer)[:size]
	err := s.readUncached(start, span)
	for i := range payloads {
		switch {
		case err == nil:
			errs[i] = s.verifyExtent(payloads[i].Block, span[payloads[i].Offset-start.Offset:][:payloads[i].Extent()])
		case len(payloads) > 1 && s.isWorthReadingAlone(err) && !errors.Is(err, fs.ErrNotExist):
			s.verifySpan(payloads[i:i+1], errs[i:i+1], buffer)
		default:
			errs[i] = err
		}
	}
}

// verifyExtent checks a payload as it lies in its segment, and may overwrite it.
func (s *Store) verifyExtent(b index.Block, extent []byte) error {
	p := Payload{Block: b, Bytes: extent[:b.StoredSize]}
	if s.backing.Keys != nil {
		run := sealedRun{store: s, payloads: []Payload{p}, errs: make([]error, 1), into: ownMemory}
		run.openOnOneCore(extent)
		if run.errs[0] != nil {
			return run.errs[0]
		}
	}
	if !p.IsIntact() {
		return fmt.Errorf("%w: its stored bytes fail their checksum", blockstore.ErrDamaged)
	}
	return nil
}

// uncachedReader is a blockstore.File that has a cache, and can read past it.
type uncachedReader interface {
	ReadUncached(data []byte, offset int64) error
}

func (s *Store) readUncached(place blockstore.Place, data []byte) error {
	name := blockstore.Name{Kind: blockstore.Segment, Number: place.Segment}
	file, err := s.backing.Disk.Open(name)
	if err != nil {
		return err
	}
	if direct, ok := file.(uncachedReader); ok {
		err = direct.ReadUncached(data, place.Offset)
	} else {
		err = file.ReadPieces([][]byte{data}, place.Offset)
	}
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("%v is %w: it is cut short", name, blockstore.ErrDamaged)
	}
	return errors.Join(err, file.Close())
}
