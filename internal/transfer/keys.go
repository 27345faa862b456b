package transfer

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
)

// Key stands for a file handle that is open for reading. Only a request on that handle gets it, and nobody can guess it. So
// it proves, in a request on another file, that the caller may read this one.
type Key [aes.BlockSize]byte

// Secret is the random number from which a mount makes its keys.
type Secret [16]byte

// Keys makes and recognises the keys of one mount. A key is a handle's number and eight zero bytes, encrypted with a secret, so
// no table is needed.
type Keys struct{ cipher cipher.Block }

// NewKeys returns the keys of a secret.
func NewKeys(secret Secret) Keys {
	block, _ := aes.NewCipher(secret[:]) // the size is right
	return Keys{block}
}

// Of returns the key of a handle. Handles must never be numbered zero, and their numbers must never be reused.
func (k *Keys) Of(handle uint64) (key Key) {
	binary.LittleEndian.PutUint64(key[:], handle)
	k.cipher.Encrypt(key[:], key[:])
	return key
}

// Handle returns the number that a key was made for, or zero if it is no key of this mount.
func (k *Keys) Handle(key Key) uint64 {
	k.cipher.Decrypt(key[:], key[:])
	if binary.LittleEndian.Uint64(key[8:]) != 0 {
		return 0
	}
	return binary.LittleEndian.Uint64(key[:])
}
