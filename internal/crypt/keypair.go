package crypt

import (
	"bytes"
	"crypto/cipher"
	"crypto/hpke"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/crypto/argon2"
)

// A slot is a key pair. The user's secret locks its private half, and the master key is wrapped for its public half. So a new
// master key can be wrapped for every slot without any secret. The public half is sealed under the master key, because whoever
// knows it can make a store that the slot opens.

// These are the sizes of MLKEM768-X25519, whose private key is a seed.
const (
	seedSize      = 32
	publicKeySize = 1216
	wrappedSize   = 1120 + keySize + TagSize
)

type (
	seed      [seedSize]byte
	publicKey [publicKeySize]byte
	wrapped   [wrappedSize]byte
)

// cost has the parameters of Argon2id.
type cost struct {
	Passes, MemoryKiB uint32
	Lanes             uint8
}

var (
	// usualCost is the second choice that RFC 9106 recommends.
	usualCost = cost{Passes: 3, MemoryKiB: 64 << 10, Lanes: 4}
	leastCost = cost{Passes: 1, MemoryKiB: 8, Lanes: 1}
)

// TestKeyPrefix starts a secret that is not worth protecting. Its slot gets the least cost, so that tests stay quick.
const TestKeyPrefix = "insecure-test-key"

// isSane bounds the work that a key file can ask for before anything in it is authenticated.
func (c cost) isSane() bool {
	return 1 <= c.Passes && c.Passes <= 16 && c.Lanes >= 1 && 8*uint32(c.Lanes) <= c.MemoryKiB && c.MemoryKiB <= 1<<20
}

// lock is the private half of a slot, sealed under a secret.
type lock struct {
	Cost   cost
	Salt   [16]byte
	Sealed [seedSize + TagSize]byte
}

// zeroNonce is for keys that seal only one message.
var zeroNonce = make([]byte, NonceSize)

func (l *lock) cipher(secret []byte) (cipher.AEAD, error) {
	key := argon2.IDKey(secret, l.Salt[:], l.Cost.Passes, l.Cost.MemoryKiB, l.Cost.Lanes, keySize)
	defer clear(key)
	return newGCM(key)
}

func (l *lock) open(secret []byte) (private seed, ok bool) {
	aead, err := l.cipher(secret)
	if err == nil {
		_, err = aead.Open(private[:0], zeroNonce, l.Sealed[:], nil)
	}
	return private, err == nil
}

// Candidate is a slot that no store has yet. It does not reveal its secret, so a command can send it to a daemon.
type Candidate struct {
	Lock   lock
	Public publicKey
}

// NewCandidate makes a key pair, and locks it with a secret.
func NewCandidate(secret []byte) (Candidate, error) {
	c, _, err := newCandidate(secret)
	return c, err
}

func newCandidate(secret []byte) (c Candidate, private seed, err error) {
	c.Lock.Cost = usualCost
	if bytes.HasPrefix(secret, []byte(TestKeyPrefix)) {
		c.Lock.Cost = leastCost
	}
	_, _ = rand.Read(c.Lock.Salt[:]) // documented never to fail
	_, _ = rand.Read(private[:])
	pair, err := hpke.MLKEM768X25519().NewPrivateKey(private[:])
	if err != nil {
		return c, private, err
	}
	c.Public = publicKey(pair.PublicKey().Bytes())
	aead, err := c.Lock.cipher(secret)
	if err != nil {
		return c, private, err
	}
	aead.Seal(c.Lock.Sealed[:0], zeroNonce, private[:], nil)
	return c, private, nil
}

// Encode returns what DecodeCandidate takes.
func (c *Candidate) Encode() []byte { return appendFixed(nil, c) }

// DecodeCandidate refuses a slot that would make a key file unreadable.
func DecodeCandidate(raw []byte) (c Candidate, err error) {
	size, err := binary.Decode(raw, binary.LittleEndian, &c)
	if err != nil || size != len(raw) || !c.Lock.Cost.isSane() {
		return c, errors.New("the new slot is malformed")
	}
	return c, nil
}

func wrappingInfo(store StoreID, g Generation) []byte {
	return binary.LittleEndian.AppendUint32(append([]byte("gpufs slot\x00"), store[:]...), uint32(g))
}

func (p *publicKey) wrap(master masterKey, info []byte) (wrapped, error) {
	key, err := hpke.MLKEM768X25519().NewPublicKey(p[:])
	if err != nil {
		return wrapped{}, fmt.Errorf("a slot's public key is invalid: %w", err)
	}
	sealed, err := hpke.Seal(key, hpke.HKDFSHA256(), hpke.AES256GCM(), info, master[:])
	if err != nil {
		return wrapped{}, err
	}
	return wrapped(sealed), nil
}

func (s *seed) unwrap(w *wrapped, info []byte) (master masterKey, ok bool) {
	key, err := hpke.MLKEM768X25519().NewPrivateKey(s[:])
	if err != nil {
		return master, false
	}
	opened, err := hpke.Open(key, hpke.HKDFSHA256(), hpke.AES256GCM(), info, w[:])
	defer clear(opened)
	copy(master[:], opened)
	return master, err == nil
}
