package blocks

import (
	"context"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/sys/parallel"
	"github.com/gpufs/gpufs/internal/sys/wait"
)

// In an encrypted store, a payload is sealed on its way into a segment, and opened on its way out (unseal.go). No other code
// sees ciphertext, so sizes, checksums, engines and clients are the same as in a plain store.
//
// Each write to a segment draws a random salt, and so has a key of its own. The nonce is the payload's offset. A write that is
// repeated, after a full disk or a crash, therefore never repeats a key and a nonce. The salt is in the block's record and
// nowhere else, so that record accepts no older bytes at the same place.

const payloadPurpose crypt.Purpose = "payload"

const (
	// sealStepBytes is the most that is sealed for one write to a folder. Half of it is still enough for blockstore to start
	// the disk's work at once.
	sealStepBytes = 4 << 20
	// sealShareBytes is what one core seals or opens at a time. That takes several times as long as waking the core.
	sealShareBytes = 512 << 10
)

// Overhead returns the bytes that a segment takes for each payload, beyond its stored size.
func (s *Store) Overhead() int64 {
	if s.backing.Keys == nil {
		return 0
	}
	return crypt.TagSize
}

func (s *Store) cipherFor(seal index.Seal) (cipher.AEAD, error) {
	return s.backing.Keys.AEAD(crypt.Generation(seal.Generation), payloadPurpose, seal.Salt[:])
}

type nonce [crypt.NonceSize]byte

func (n *nonce) of(b *index.Block) []byte {
	binary.LittleEndian.PutUint64(n[:], uint64(b.Offset))
	return n[:]
}

// stretch is some payloads that follow each other in a segment.
type stretch struct {
	first, end int // positions in a list of payloads
	// The bytes are counted from the start of the list's first payload.
	from, to int
}

func (t stretch) size() int { return t.to - t.from }

// cutEvenly cuts adjacent payloads, of which there is at least one, into few stretches of similar sizes, up to a limit.
func cutEvenly(payloads []Payload, limit int) []stretch {
	total := int(placeAfter(payloads[len(payloads)-1].Block).Offset - payloads[0].Offset)
	count := (total + limit - 1) / limit
	stretches, enough := make([]stretch, 1, count+1), (total+count-1)/count
	for i := range payloads {
		size := int(payloads[i].Extent())
		if last := stretches[len(stretches)-1]; i > 0 && (last.size() >= enough || last.size()+size > limit) {
			stretches = append(stretches, stretch{first: i, from: last.to, to: last.to})
		}
		last := &stretches[len(stretches)-1]
		last.end, last.to = i+1, last.to+size
	}
	return stretches
}

// appendSealed is the part of Append that writes to an encrypted store. It enters the seals in the payloads' records.
func (s *Store) appendSealed(payloads []Payload, priority blockstore.Priority) ([]blockstore.Place, error) {
	generation := s.sealers.begin(s.backing.Keys)
	defer s.sealers.end(generation)
	sizes := make([]int64, len(payloads))
	for i := range payloads {
		sizes[i] = int64(len(payloads[i].Bytes)) + crypt.TagSize
	}
	// The callers' records stay as they are unless the append succeeds.
	sealed := make([]Payload, len(payloads))
	places, err := s.segments.AppendWith(sizes, priority, func(file blockstore.File, first, end int, offset int64) error {
		seal := index.Seal{Generation: uint32(generation)}
		_, _ = rand.Read(seal.Salt[:]) // documented never to fail
		aead, err := s.cipherFor(seal)
		if err != nil {
			return err
		}
		for i := first; i < end; i++ {
			bytes := payloads[i].Bytes
			sealed[i] = Payload{index.Block{Offset: offset, StoredSize: uint32(len(bytes)), Seal: seal}, bytes}
			offset += sizes[i]
		}
		if s.backing.ImmutableFiles {
			return writeSealedAtOnce(file, aead, sealed[first:end])
		}
		return writeSealedInSteps(file, aead, sealed[first:end])
	})
	for i := range places {
		payloads[i].Seal = sealed[i].Seal
	}
	return places, err
}

// writeSealedInSteps seals each step while it writes the one before. So the writer waits only for the first, and needs memory for two.
func writeSealedInSteps(file blockstore.File, aead cipher.AEAD, payloads []Payload) error {
	steps := cutEvenly(payloads, sealStepBytes)
	ready := sealStep(aead, payloads, steps[0])
	for i, step := range steps {
		var next payloadBuffer
		var sealing sync.WaitGroup
		if i+1 < len(steps) {
			sealing.Go(func() { next = sealStep(aead, payloads, steps[i+1]) })
		}
		err := file.WriteAt([][]byte{(*ready.bytes)[:step.size()]}, payloads[step.first].Offset)
		ready.release()
		sealing.Wait()
		if err != nil {
			next.release()
			return err
		}
		ready = next
	}
	return nil
}

// writeSealedAtOnce is for an object, which takes only one write.
func writeSealedAtOnce(file blockstore.File, aead cipher.AEAD, payloads []Payload) error {
	var pieces [][]byte
	for _, step := range cutEvenly(payloads, sealStepBytes) {
		buffer := sealStep(aead, payloads, step)
		defer buffer.release()
		pieces = append(pieces, (*buffer.bytes)[:step.size()])
	}
	return file.WriteAt(pieces, payloads[0].Offset)
}

// sealStep returns a buffer that starts with the step's bytes, as they go into the segment. It cannot seal in place, because
// an uncompressed payload is the write buffer itself, which readers still use.
func sealStep(aead cipher.AEAD, payloads []Payload, step stretch) payloadBuffer {
	payloads = payloads[step.first:step.end]
	buffer, shares := takePayloadBuffer(step.size()), cutEvenly(payloads, sealShareBytes)
	parallel.For(len(shares), 1, func(k int) {
		share := shares[k]
		sealed := (*buffer.bytes)[share.from:share.from:share.to]
		var n nonce
		for i := share.first; i < share.end; i++ {
			sealed = aead.Seal(sealed, n.of(&payloads[i].Block), payloads[i].Bytes, nil)
		}
	})
	return buffer
}

// sealers counts the appends in progress, by the generation under which they seal.
type sealers struct {
	mu      sync.Mutex // guards all below
	running map[crypt.Generation]int
	ended   wait.Cond
}

func (all *sealers) begin(keys *crypt.Keyring) crypt.Generation {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.running == nil {
		all.running = map[crypt.Generation]int{}
	}
	generation := keys.Current()
	all.running[generation]++
	return generation
}

func (all *sealers) end(generation crypt.Generation) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.running[generation]--
	if all.running[generation] == 0 {
		delete(all.running, generation)
		all.ended.Broadcast()
	}
}

func (all *sealers) awaitOlderThan(ctx context.Context, current crypt.Generation) error {
	all.mu.Lock()
	defer all.mu.Unlock()
	for len(all.running) > 0 && slices.Min(slices.Collect(maps.Keys(all.running))) < current {
		if err := all.ended.Wait(ctx, &all.mu); err != nil {
			return err
		}
	}
	return nil
}

// EndSegments is for a key rotation, once the keyring has its new master key. It waits for the appends that still use an older
// one, ends appends to all segments, and returns the highest number that a segment has or had. Segments with higher numbers
// have nothing under an older key. The others may still be pinned until the next commit.
func (s *Store) EndSegments(ctx context.Context) (last uint64, err error) {
	if s.backing.Keys == nil {
		return 0, errors.New("the store is not encrypted")
	}
	if err := s.sealers.awaitOlderThan(ctx, s.backing.Keys.Current()); err != nil {
		return 0, err
	}
	s.flushes.mu.Lock()
	defer s.flushes.mu.Unlock()
	return s.segments.EndAppends()
}
