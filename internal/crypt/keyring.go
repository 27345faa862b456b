package crypt

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// Sizes in bytes.
const (
	SaltSize  = 32
	NonceSize = 12
	TagSize   = 16
	keySize   = 32
)

// Generation numbers a store's master keys, from 1.
type Generation uint32

// Purpose names what a derived key is for. Keys for different purposes are independent.
type Purpose string

// Salt makes a derived key unique.
type Salt [SaltSize]byte

// NewSalt returns a random salt.
func NewSalt() (s Salt) {
	_, _ = rand.Read(s[:]) // documented never to fail
	return s
}

// ErrNoGeneration means that something claims to be sealed under a master key which the store does not have.
var ErrNoGeneration = errors.New("the store has no such master key")

// StoreID is the id in a store's superblock. Every derived key depends on it.
type StoreID = [16]byte

type masterKey [keySize]byte

func newMasterKey() masterKey { return masterKey(NewSalt()) }

// Keyring holds the master keys of one store. The layers of a plain store have a nil Keyring.
type Keyring struct {
	store Store
	// storage is nil if there is no key file.
	storage Storage
	// private is the private half of the slot with the number unlockedBy.
	private    seed
	unlockedBy uint32
	state      atomic.Pointer[state]
	// report is nil unless the keyring is from Watched.
	report func(Purpose, Use)

	// changing serializes the replacements of state, and guards the fields below. It is held during I/O.
	changing sync.Mutex
	keep     func([]byte) error
	// isWriter means that state is the authority, and that the key file is never read into it again.
	isWriter bool
}

// state is what a Keyring knows at one moment. It is immutable.
type state struct {
	current Generation
	masters map[Generation]masterKey
	slots   []slot
	// sequence, lastSlot and hasRemoved are as in header, and raw is one copy of the key file.
	sequence   uint64
	lastSlot   uint32
	hasRemoved bool
	raw        []byte
}

// InMemory returns a keyring with a random master key and no key file. It is for data that ends with the process.
func InMemory() *Keyring {
	k := &Keyring{}
	k.state.Store(&state{current: 1, masters: map[Generation]masterKey{1: newMasterKey()}})
	return k
}

// Format keeps the keys out of logs and messages.
func (k *Keyring) Format(f fmt.State, _ rune) { _, _ = f.Write([]byte("keyring")) }

// Current returns the generation under which new data is sealed.
func (k *Keyring) Current() Generation { return k.state.Load().current }

// Generations lists the master keys in ascending order. A writer has more than one only while a rotation is unfinished.
func (k *Keyring) Generations() []Generation { return slices.Sorted(maps.Keys(k.state.Load().masters)) }

// AEAD returns AES-256-GCM under the key that Derive gives. It is safe for concurrent use. The caller must never seal two
// messages under one salt and one nonce.
func (k *Keyring) AEAD(g Generation, purpose Purpose, salt []byte) (cipher.AEAD, error) {
	master, err := k.master(g)
	if err != nil {
		return nil, err
	}
	aead, err := master.aead(k.store.ID, purpose, salt)
	if err == nil && k.report != nil {
		return k.watch(aead, g, purpose, salt)
	}
	return aead, err
}

// Derive returns a key of 32 bytes. If the generation is newer than the keyring, it first reads the key file again, since a
// writer in another process may have begun a rotation.
func (k *Keyring) Derive(g Generation, purpose Purpose, salt []byte) ([]byte, error) {
	master, err := k.master(g)
	if err != nil {
		return nil, err
	}
	return master.derive(k.store.ID, purpose, salt)
}

func (k *Keyring) master(g Generation) (masterKey, error) {
	if g > k.Current() {
		if err := k.Refresh(); err != nil {
			return masterKey{}, err
		}
	}
	master, ok := k.state.Load().masters[g]
	if !ok {
		return master, fmt.Errorf("%w: generation %d", ErrNoGeneration, g)
	}
	return master, nil
}

func (m *masterKey) aead(store StoreID, purpose Purpose, salt []byte) (cipher.AEAD, error) {
	key, err := m.derive(store, purpose, salt)
	if err != nil {
		return nil, err
	}
	defer clear(key)
	return newGCM(key)
}

func (m *masterKey) derive(store StoreID, purpose Purpose, salt []byte) ([]byte, error) {
	return hkdf.Key(sha256.New, m[:], salt, "gpufs "+string(purpose)+"\x00"+string(store[:]), keySize)
}

func newGCM(key []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCM(block)
}

// BeginRotation makes a new master key the current one, and returns its generation. The older keys remain until DropBefore.
func (k *Keyring) BeginRotation() (Generation, error) {
	var begun Generation
	err := k.change(func(s *state) error {
		if len(s.masters) == maxGenerations {
			return errors.New("too many rotations are unfinished; let this one end first")
		}
		s.current++
		s.hasRemoved = false
		s.masters[s.current], begun = newMasterKey(), s.current
		return nil
	})
	return begun, err
}

// DropBefore forgets the master keys that are older than a generation. Whatever is still sealed under them is lost.
func (k *Keyring) DropBefore(g Generation) error {
	return k.change(func(s *state) error {
		maps.DeleteFunc(s.masters, func(old Generation, _ masterKey) bool { return old < min(g, s.current) })
		return nil
	})
}

// change applies an edit to a copy of the state, stores the copy, and then publishes it.
func (k *Keyring) change(edit func(*state) error) error {
	k.changing.Lock()
	defer k.changing.Unlock()
	stored := k.state.Load()
	next := *stored
	next.masters, next.slots = maps.Clone(next.masters), slices.Clone(next.slots)
	next.sequence++
	if err := edit(&next); err != nil {
		return err
	}
	if err := k.write(stored, &next); err != nil {
		return err
	}
	k.isWriter = true
	k.state.Store(&next)
	return k.updatePass(&next, &next)
}

func (k *Keyring) write(stored, next *state) (err error) {
	if k.storage == nil {
		return nil
	}
	next.raw, err = next.encode(k.store)
	if err != nil {
		return err
	}
	// If this process dies during the write, the next one must be able to open either file.
	if err := k.updatePass(stored, next); err != nil {
		return err
	}
	return k.storage.WriteKeyFile(next.file())
}

// Only returns a keyring that has one of the master keys and no key file. It shows what that key alone can open.
func (k *Keyring) Only(g Generation) *Keyring {
	masters := maps.Clone(k.state.Load().masters)
	maps.DeleteFunc(masters, func(other Generation, _ masterKey) bool { return other != g })
	only := &Keyring{store: k.store}
	only.state.Store(&state{current: g, masters: masters})
	return only
}
