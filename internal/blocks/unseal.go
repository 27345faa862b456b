package blocks

import (
	"crypto/cipher"
	"errors"
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/sys/hostmem"
	"github.com/gpufs/gpufs/internal/sys/parallel"
)

// errNotAuthentic is the error of a sealed payload whose bytes are not those that were written. It is damage, like a wrong
// checksum, whether a disk or a person has caused it.
var errNotAuthentic error = notAuthentic{}

type notAuthentic struct{}

func (notAuthentic) Error() string {
	return "the block is damaged: its stored bytes fail authentication"
}

func (notAuthentic) Is(target error) bool {
	return target == codec.ErrDamaged || target == blockstore.ErrDamaged
}

// destination says whose memory payloads are read into.
type destination bool

const (
	ownMemory destination = false
	// A client can take the pages of its memory away at any moment.
	clientMemory destination = true
)

// sealedRun is the work of reading and opening adjacent payloads of an encrypted store.
type sealedRun struct {
	store    *Store
	payloads []Payload
	errs     []error // has an element for each payload
	into     destination
}

func (r sealedRun) part(t stretch) sealedRun {
	r.payloads, r.errs = r.payloads[t.first:t.end], r.errs[t.first:t.end]
	return r
}

// inParts calls work for parts of up to a size, on several cores.
func (r sealedRun) inParts(limit int, work func(part sealedRun, t stretch)) {
	if size := r.size(); size <= limit {
		work(r, stretch{end: len(r.payloads), to: size})
		return
	}
	parts := cutEvenly(r.payloads, limit)
	parallel.For(len(parts), 1, func(i int) { work(r.part(parts[i]), parts[i]) })
}

func (r sealedRun) start() blockstore.Place { return PlaceOf(r.payloads[0].Block) }

func (r sealedRun) size() int {
	return int(placeAfter(r.payloads[len(r.payloads)-1].Block).Offset - r.payloads[0].Offset)
}

// read fills in the bytes, or sets the error, of each payload. A remote store and a disk are best asked for much at once. What
// the page cache has is read in shares that stay in a core's cache until they are opened.
func (r sealedRun) read() {
	if r.store.backing.Remote {
		r.readAndOpen()
		return
	}
	r.inParts(RunBytes, func(part sealedRun, _ stretch) {
		if !part.openFromDisk() {
			part.inParts(sealShareBytes, func(share sealedRun, _ stretch) { share.readAndOpen() })
		}
	})
}

// openFromDisk opens the payloads straight from the buffer of a direct read, and reports whether it has opened them all. After
// any failure, readAndOpen finds its cause.
func (r sealedRun) openFromDisk() bool {
	return r.store.segments.ReadDirect(r.start(), r.size(), r.open) && !slices.ContainsFunc(r.errs, func(err error) bool { return err != nil })
}

func (r sealedRun) readAndOpen() {
	buffer := takePayloadBuffer(r.size())
	defer buffer.release()
	sealed := (*buffer.bytes)[:r.size()]
	err := r.store.segments.Read(r.start(), sealed)
	if err == nil {
		r.open(sealed)
		return
	}
	for i := range r.payloads {
		r.errs[i] = err
		if len(r.payloads) > 1 && r.store.isWorthReadingAlone(err) {
			r.part(stretch{first: i, end: i + 1}).readAndOpen()
		}
	}
}

// open takes the run's bytes as they lie in the segment.
func (r sealedRun) open(sealed []byte) {
	r.inParts(sealShareBytes, func(share sealedRun, t stretch) {
		if share.into == ownMemory {
			share.openOnOneCore(sealed[t.from:t.to])
		} else if fault := hostmem.Guard(func() { share.openOnOneCore(sealed[t.from:t.to]) }); fault != nil {
			for i := range share.errs {
				share.errs[i] = fault
			}
		}
	})
}

func (r sealedRun) openOnOneCore(sealed []byte) {
	var (
		seal   index.Seal
		aead   cipher.AEAD
		keyErr error
		n      nonce
	)
	for i := range r.payloads {
		p := &r.payloads[i]
		message := sealed[:p.Extent()]
		sealed = sealed[len(message):]
		if i == 0 || p.Seal != seal {
			seal = p.Seal
			aead, keyErr = r.store.cipherFor(seal)
		}
		switch {
		case errors.Is(keyErr, crypt.ErrNoGeneration):
			r.errs[i] = fmt.Errorf("%w (%w)", errNotAuthentic, keyErr)
		case keyErr != nil:
			r.errs[i] = keyErr
		default:
			r.errs[i] = openInto(p.Bytes, aead, n.of(&p.Block), message)
		}
	}
}

// openInto leaves zeros in a payload that is not authentic. AES-GCM writes its output before it has checked the tag, so a client that
// watches its memory can see the altered bytes of its own block for a moment. That tells it nothing, since the key and the nonce are
// those of a block that it may read. Nor can it sway the check, which reads only the daemon's copy of the ciphertext.
func openInto(payload []byte, aead cipher.AEAD, nonce, message []byte) error {
	if _, err := aead.Open(payload[:0], nonce, message, nil); err != nil {
		return errNotAuthentic
	}
	return nil
}
