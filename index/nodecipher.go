package index

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"sync/atomic"
)

// Each sealed file has a key of its own, which comes from a master key and the salt in the file's header. A node is sealed with
// AES-256-GCM and a random nonce. Random nonces are safe for 2^32 messages, and a busy file can see more than that in its life. So
// the nodes are sealed under subkeys of the file's key, and a writer takes a new one when it starts and after maxSealsPerKey nodes.

const (
	fileSaltSize   = 32
	subkeySaltSize = 16
	nonceSize      = 12
	tagSize        = 16
	// sealOverhead is what sealing adds to a node: the subkey's salt, the nonce and the tag.
	sealOverhead   = subkeySaltSize + nonceSize + tagSize
	maxSealsPerKey = 1 << 24
)

// nodeTag identifies one version of a node. Nobody without the key can make another ciphertext that is valid with this tag.
type nodeTag [tagSize]byte

type subkey struct {
	salt [subkeySaltSize]byte
	aead cipher.AEAD
}

// nodeCipher seals and opens the nodes of one file. Any goroutine may open nodes, and only the file's writer seals them.
type nodeCipher struct {
	generation uint32
	fileKey    []byte
	// recent has subkeys by the first byte of their salt, since deriving one takes longer than opening a node.
	recent [256]atomic.Pointer[subkey]

	sealing   *subkey
	sealsLeft int
}

// newSealedHeader returns the one record that is stored in clear: the generation of the master key, and the file's salt.
func newSealedHeader(keys Keys) []byte {
	var salt [fileSaltSize]byte
	_, _ = rand.Read(salt[:]) // documented never to fail
	return append(binary.LittleEndian.AppendUint32(nil, keys.Generation()), salt[:]...)
}

func newNodeCipher(keys Keys, header []byte) (*nodeCipher, error) {
	if len(header) != 4+fileSaltSize {
		return nil, fmt.Errorf("%w: its header is missing or has the wrong size", ErrDamaged)
	}
	generation := binary.LittleEndian.Uint32(header)
	fileKey, err := keys.Derive(generation, bytes.Clone(header[4:]))
	if err != nil {
		return nil, err
	}
	return &nodeCipher{generation: generation, fileKey: fileKey}, nil
}

func (c *nodeCipher) subkey(salt [subkeySaltSize]byte) (*subkey, error) {
	place := &c.recent[salt[0]]
	if recent := place.Load(); recent != nil && recent.salt == salt {
		return recent, nil
	}
	derived := &subkey{salt: salt}
	secret, err := hkdf.Key(sha256.New, c.fileKey, derived.salt[:], "gpufs index node", 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(secret)
	if err != nil {
		return nil, err
	}
	derived.aead, err = cipher.NewGCM(block)
	if err != nil {
		return nil, err
	}
	place.Store(derived)
	return derived, nil
}

// seal returns the value to store under a bbolt key. It opens under no other.
func (c *nodeCipher) seal(boltKey, plain []byte) (sealed []byte, tag nodeTag, err error) {
	if c.sealsLeft == 0 {
		var salt [subkeySaltSize]byte
		_, _ = rand.Read(salt[:]) // documented never to fail
		c.sealing, err = c.subkey(salt)
		if err != nil {
			return nil, tag, err
		}
		c.sealsLeft = maxSealsPerKey
	}
	c.sealsLeft--
	sealed = make([]byte, subkeySaltSize+nonceSize, len(plain)+sealOverhead)
	copy(sealed, c.sealing.salt[:])
	nonce := sealed[subkeySaltSize:]
	_, _ = rand.Read(nonce)
	sealed = c.sealing.aead.Seal(sealed, nonce, plain, boltKey)
	return sealed, nodeTag(sealed[len(sealed)-tagSize:]), nil
}

// open checks and decrypts the value that is stored under a bbolt key. Its result does not point into that value.
func (c *nodeCipher) open(boltKey, stored []byte) (plain []byte, tag nodeTag, err error) {
	if len(stored) < sealOverhead || len(stored) > maxNodeSize+sealOverhead {
		return nil, tag, fmt.Errorf("%w: node %x is missing or has an impossible size", ErrDamaged, boltKey)
	}
	// The file is mapped, so its bytes could change between the check and the decryption.
	sealed := bytes.Clone(stored)
	subkey, err := c.subkey([subkeySaltSize]byte(sealed))
	if err != nil {
		return nil, tag, err
	}
	nonce, body := sealed[subkeySaltSize:][:nonceSize], sealed[subkeySaltSize+nonceSize:]
	tag = nodeTag(body[len(body)-tagSize:])
	plain, err = subkey.aead.Open(body[:0], nonce, body, boltKey)
	if err != nil {
		return nil, tag, fmt.Errorf("%w: node %x fails authentication", ErrDamaged, boltKey)
	}
	return plain, tag, nil
}
