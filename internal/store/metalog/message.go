package metalog

import (
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/sys/zstdpart"
)

// A message is a commit, a checkpoint or an entry of the intent log. Its parts are sealed under one key, with their numbers as
// nonces. The first part starts with a header in clear, which gives that key.

const (
	forCommit     crypt.Purpose = "commit"
	forCheckpoint crypt.Purpose = "checkpoint"
	forIntent     crypt.Purpose = "intent"
)

// The flags are the last byte of a part's plaintext.
const (
	flagLast       = 1
	flagCompressed = 2
	knownFlags     = flagLast | flagCompressed
)

type header struct {
	Generation crypt.Generation
	Salt       Mark
	// Follows is the mark of the commit that the message builds on, or the salt of the intent log's previous entry.
	Follows Mark
}

const headerSize = 4 + 2*len(Mark{})

// message seals or opens the parts of one message, in order.
type message struct {
	header
	keys    *crypt.Keyring
	purpose crypt.Purpose
	commit  uint64

	aead cipher.AEAD // nil until the header is known
	// associated is the commit's number and then the header. Every part authenticates it.
	associated []byte
	parts      uint64
	ended      bool
}

// newMessage starts a message that is to be sealed.
func newMessage(keys *crypt.Keyring, purpose crypt.Purpose, commit uint64, follows Mark) (*message, error) {
	m := &message{header: header{Follows: follows}, keys: keys, purpose: purpose, commit: commit}
	m.Generation = keys.Current()
	_, _ = rand.Read(m.Salt[:]) // documented never to fail
	return m, m.deriveKey()
}

// expectMessage starts a message that is to be opened.
func expectMessage(keys *crypt.Keyring, purpose crypt.Purpose, commit uint64) *message {
	return &message{keys: keys, purpose: purpose, commit: commit}
}

func (m *message) deriveKey() (err error) {
	m.associated = binary.LittleEndian.AppendUint64(make([]byte, 0, 8+headerSize), m.commit)
	m.associated = binary.LittleEndian.AppendUint32(m.associated, uint32(m.Generation))
	m.associated = append(append(m.associated, m.Salt[:]...), m.Follows[:]...)
	m.aead, err = m.keys.AEAD(m.Generation, m.purpose, m.Salt[:])
	return err
}

func (m *message) nextNonce() []byte {
	nonce := make([]byte, crypt.NonceSize)
	binary.LittleEndian.PutUint64(nonce, m.parts)
	m.parts++
	return nonce
}

// seal returns the next part. It leaves its argument alone.
func (m *message) seal(body []byte, last bool) []byte {
	var flags byte
	if last {
		flags |= flagLast
	}
	// The intent log exists to make fsync quick, and takes whole pages anyway.
	if m.purpose != forIntent {
		var compressed bool
		if body, compressed = zstdpart.Compress(body); compressed {
			flags |= flagCompressed
		}
	}
	sealed := make([]byte, 0, headerSize+len(body)+1+crypt.TagSize)
	if m.parts == 0 {
		sealed = append(sealed, m.associated[8:]...)
	}
	plain := append(append(sealed[len(sealed):], body...), flags)
	return m.aead.Seal(sealed, m.nextNonce(), plain, m.associated)
}

// open returns the body of the next part. It overwrites its argument.
func (m *message) open(sealed []byte) ([]byte, error) {
	if m.ended && len(sealed) == 0 {
		// blockstore ends a checkpoint or a spooled commit with an empty part of its own.
		return nil, nil
	}
	if m.ended {
		return nil, m.damaged("it goes on after its last part")
	}
	if m.aead == nil {
		size, err := binary.Decode(sealed, binary.LittleEndian, &m.header)
		if err != nil {
			return nil, m.damaged("it is not sealed")
		}
		if err := m.deriveKey(); err != nil {
			return nil, m.explainKeyError(err)
		}
		sealed = sealed[size:]
	}
	plain, err := m.aead.Open(sealed[:0], m.nextNonce(), sealed, m.associated)
	if err != nil || len(plain) == 0 {
		return nil, m.damaged("it has been changed, or was not written with this store's key")
	}
	body, flags := plain[:len(plain)-1], plain[len(plain)-1]
	if unknown := flags &^ knownFlags; unknown != 0 {
		return nil, features.Unknown(fmt.Sprintf("the flags %#x in %v", unknown, m))
	}
	m.ended = flags&flagLast != 0
	if flags&flagCompressed == 0 {
		return body, nil
	}
	if body, err = zstdpart.Decompress(body); err != nil {
		return nil, m.damaged(err.Error())
	}
	return body, nil
}

func (m *message) explainKeyError(err error) error {
	switch {
	case !errors.Is(err, crypt.ErrNoGeneration):
		return err
	case m.Generation > m.keys.Current():
		// The log is probably intact, so this must not count as damage, which a repair would discard.
		return fmt.Errorf("%v needs master key %d, but the store's key file ends at %d; if an older copy of that file was put back, restore the newest",
			m, m.Generation, m.keys.Current())
	}
	return m.damaged(fmt.Sprintf("it is under master key %d, which has been replaced", m.Generation))
}

// checkEnded follows the last call of open.
func (m *message) checkEnded() error {
	if !m.ended {
		return m.damaged("its end is missing")
	}
	return nil
}

func (m *message) checkFollows(mark Mark) error {
	if m.Follows != mark {
		return m.damaged("it does not continue what comes before it, so one of the two is from another history of the store")
	}
	return nil
}

func (m *message) String() string {
	switch m.purpose {
	case forCheckpoint:
		return fmt.Sprint("the checkpoint of commit ", m.commit)
	case forIntent:
		return "an entry of the intent log"
	}
	return fmt.Sprintf("commit %d of the journal", m.commit)
}

func (m *message) damaged(why string) error {
	return fmt.Errorf("%v is %w: %s", m, blockstore.ErrDamaged, why)
}

// Parts calls its argument with each part of a checkpoint, or of a commit that may be too large for memory.
type Parts = func(each func(part []byte) error) error

// sealAll ends the sealed parts with an empty one, since the last is known only afterwards.
func (m *message) sealAll(bodies Parts) Parts {
	return func(each func([]byte) error) error {
		if err := bodies(func(body []byte) error { return each(m.seal(body, false)) }); err != nil {
			return err
		}
		return each(m.seal(nil, true))
	}
}

// openAll is the reverse of sealAll.
func (m *message) openAll(sealed Parts, each func(body []byte) error) error {
	err := sealed(func(part []byte) error {
		body, err := m.open(part)
		if err != nil {
			return err
		}
		return each(body)
	})
	if err != nil {
		return err
	}
	return m.checkEnded()
}
