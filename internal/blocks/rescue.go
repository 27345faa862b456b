package blocks

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
)

// A Rescuer finds the bytes of damaged blocks outside the store. Only reads through the cache use it, and each does so for itself,
// after its loads have ended. So a slow Rescuer holds no pin, and no other reader waits for it. Decode and ReadPayloads always report
// what the store has.
type Rescuer interface {
	// Rescue returns each block's bytes, which it has checked, or an error. The caller must not change the bytes.
	Rescue(ctx context.Context, damaged []Ref) []Decoded
	// NoteDamage asks for a block to be repaired later. It must not block.
	NoteDamage(id index.BlockID)
}

// SetRescuer must be called before the first read.
func (s *Store) SetRescuer(r Rescuer) { s.rescuer = r }

// NoteDamage is for a job that has failed to read a block. If the error proves damage, the Rescuer hears of it.
func (s *Store) NoteDamage(ref Ref, err error) {
	if s.canRescue(ref, err) {
		s.rescuer.NoteDamage(ref.ID)
	}
}

// canRescue is false for a block without an id, since no other store can have that yet.
func (s *Store) canRescue(ref Ref, err error) bool {
	return s.rescuer != nil && ref.ID != 0 && s.ProvesDamage(err) && !errors.Is(err, index.ErrDamaged)
}

// rescue takes the rest of a read, whose first part has failed with the given error. It waits for the others, and gives all damaged
// ones to the Rescuer as one batch. It succeeds if all parts then have their bytes.
func (s *Store) rescue(ctx context.Context, parts []Part, firstErr error) error {
	var damaged []*Part
	var refs []Ref
	var causes []error
	for i := range parts {
		p, err := &parts[i], firstErr
		if i > 0 {
			err = s.await(ctx, p)
		}
		if err == nil {
			continue
		}
		if !s.canRescue(p.Ref, err) {
			return err
		}
		damaged, refs, causes = append(damaged, p), append(refs, p.Ref), append(causes, err)
	}
	results := s.rescuer.Rescue(ctx, refs)
	for i, result := range results {
		if result.Err == nil {
			s.cache.discard(damaged[i].entry)
			damaged[i].entry = newOverflowEntry(refs[i].Block)
			copy(damaged[i].entry.data, result.Plain)
			close(damaged[i].entry.ready)
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		// The second error is only text, since its errno is the backup's and must not reach the program.
		return fmt.Errorf("%w; it was not healed, because %s", causes[i], result.Err.Error())
	}
	return nil
}

// ConfirmSegment returns an error unless a block's segment still has its name. It is for a reader that does not keep the store's
// writer from recycling a segment's file. That file is renamed before it is overwritten, so a read that came before a successful
// call has got the segment's own bytes.
func (s *Store) ConfirmSegment(b index.Block) error {
	if s.backing.ImmutableFiles {
		return nil
	}
	file, err := s.backing.Disk.Open(blockstore.Name{Kind: blockstore.Segment, Number: b.Segment})
	if err != nil {
		return err
	}
	return file.Close()
}

// DecodeAgainst decodes a delta against the given plain bytes of its bases, and not against what the store has of them. It returns
// nil unless the result passes the delta's checksum.
func (s *Store) DecodeAgainst(delta Ref, bases map[index.BlockID][]byte) []byte {
	for _, r := range delta.Bases.Ranges() {
		if int(r.Offset)+int(r.Length) > len(bases[r.Block]) {
			return nil
		}
	}
	l := &load{Ref: delta, entry: newEntry(make([]byte, delta.PlainSize)), base: make([]byte, delta.PlainSize)}
	assemble(l.base, delta.Bases, func(i int) []byte { return bases[delta.Bases.Range(i).Block] })
	s.pin(l)
	defer s.unpin(l)
	if l.Bases != delta.Bases {
		// The block has been rewritten since the caller looked it up.
		return nil
	}
	defer s.fetch([]*load{l}).release()
	s.decode([]*load{l}, checkNow)
	if l.err != nil {
		return nil
	}
	return l.entry.data
}
