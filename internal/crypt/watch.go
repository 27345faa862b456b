package crypt

import (
	"crypto/cipher"
	"crypto/sha256"
)

// Use is one sealing of a message. No two may be equal.
type Use struct {
	// KeyDigest is the SHA-256 of the derived key.
	KeyDigest [sha256.Size]byte
	Nonce     [NonceSize]byte
}

// Watched is like InMemory, and reports each sealing by the keyring's AEADs, from any goroutine. It lets a test show that no
// nonce repeats, even in bytes that never reach a disk.
func Watched(report func(Purpose, Use)) *Keyring {
	k := InMemory()
	k.report = report
	return k
}

type watchedAEAD struct {
	cipher.AEAD
	purpose   Purpose
	keyDigest [sha256.Size]byte
	report    func(Purpose, Use)
}

func (k *Keyring) watch(aead cipher.AEAD, g Generation, purpose Purpose, salt []byte) (cipher.AEAD, error) {
	key, err := k.Derive(g, purpose, salt)
	return watchedAEAD{aead, purpose, sha256.Sum256(key), k.report}, err
}

func (w watchedAEAD) Seal(dst, nonce, plaintext, associated []byte) []byte {
	w.report(w.purpose, Use{w.keyDigest, [NonceSize]byte(nonce)})
	return w.AEAD.Seal(dst, nonce, plaintext, associated)
}
