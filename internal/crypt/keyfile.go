package crypt

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"maps"
	"slices"
)

// The key file has two equal copies, since nothing in a store can be read without it. Their size is fixed, so that they can be
// replaced in place on a full disk.
const (
	CopySize = 64 << 10
	FileSize = 2 * CopySize
)

// These limits let a copy fit.
const (
	MaxSlots       = 16
	maxNameBytes   = 64
	maxGenerations = 256
)

const keyFilePurpose Purpose = "key file"

var (
	keyFileMagic = [8]byte{'g', 'p', 'u', 'f', 's', 'k', 'e', 'y'}
	castagnoli   = crc32.MakeTable(crc32.Castagnoli)
)

// ErrDamaged is the error for a key file that has no sound copy, or that was changed without the master key.
var ErrDamaged = errors.New("its key file is damaged")

// Store is what a key file authenticates of its store's superblock. Another block size would move every byte of every file.
type Store struct {
	ID        StoreID
	BlockSize uint32
}

// A copy has a header, a clearSlot for each slot, and the sealed part. That has a sealedSlot for each slot, and the older
// master keys. Zeros and a checksum follow.
type (
	header struct {
		Magic [8]byte
		Store Store
		// Sequence counts the changes of the file.
		Sequence   uint64
		Generation Generation
		// LastSlot is the highest number that a slot has had.
		LastSlot       uint32
		Slots, OldKeys uint16
		// HasRemoved is set if a slot has been removed since the current master key was made.
		HasRemoved bool
		Salt       Salt
	}
	clearSlot struct {
		Lock    lock
		Wrapped wrapped
	}
	sealedSlot struct {
		Number uint32
		Added  int64
		Name   [maxNameBytes]byte
		Public publicKey
	}
	oldKey struct {
		Generation Generation
		Key        masterKey
	}
)

// slot is all that a keyring knows of a slot.
type slot struct {
	lock lock
	sealedSlot
}

// appendFixed appends values that have a fixed size, for which encoding cannot fail.
func appendFixed[T any](to []byte, value T) []byte {
	to, _ = binary.Append(to, binary.LittleEndian, value)
	return to
}

// encode returns one copy of the key file.
func (s *state) encode(store Store) ([]byte, error) {
	h := header{
		Magic: keyFileMagic, Store: store, Sequence: s.sequence, Generation: s.current, LastSlot: s.lastSlot,
		Slots: uint16(len(s.slots)), OldKeys: uint16(len(s.masters) - 1), HasRemoved: s.hasRemoved, Salt: NewSalt(),
	}
	master := s.masters[s.current]
	raw := appendFixed(nil, &h)
	var hidden []byte
	for _, slot := range s.slots {
		w, err := slot.Public.wrap(master, wrappingInfo(store.ID, s.current))
		if err != nil {
			return nil, err
		}
		raw = appendFixed(raw, &clearSlot{slot.lock, w})
		hidden = appendFixed(hidden, &slot.sealedSlot)
	}
	for _, g := range slices.Sorted(maps.Keys(s.masters)) {
		if g != s.current {
			hidden = appendFixed(hidden, &oldKey{g, s.masters[g]})
		}
	}
	defer clear(hidden)
	aead, err := master.aead(store.ID, keyFilePurpose, h.Salt[:])
	if err != nil {
		return nil, err
	}
	padded := make([]byte, CopySize-crc32.Size)
	copy(padded, append(raw, aead.Seal(nil, zeroNonce, hidden, raw)...))
	return binary.LittleEndian.AppendUint32(padded, crc32.Checksum(padded, castagnoli)), nil
}

// keyFile is a copy whose checksum is right. Nothing in it has been authenticated.
type keyFile struct {
	header
	slots []clearSlot
	// raw is the whole copy. It starts with clear, and sealed follows that.
	raw, clear, sealed []byte
}

// FirstCopyIsSound reports whether readers use the first copy of a key file.
func FirstCopyIsSound(file []byte) bool {
	return len(file) >= CopySize && parseCopy(file[:CopySize]) != nil
}

func parseKeyFile(file []byte) (*keyFile, error) {
	for raw := range slices.Chunk(file[:min(len(file), FileSize)], CopySize) {
		if f := parseCopy(raw); f != nil {
			return f, nil
		}
	}
	return nil, ErrDamaged
}

func parseCopy(raw []byte) *keyFile {
	const end = CopySize - crc32.Size
	if len(raw) != CopySize || crc32.Checksum(raw[:end], castagnoli) != binary.LittleEndian.Uint32(raw[end:]) {
		return nil
	}
	f := &keyFile{raw: raw}
	size, _ := binary.Decode(raw, binary.LittleEndian, &f.header) // the limits let everything fit
	if f.Magic != keyFileMagic || f.Slots == 0 || f.Slots > MaxSlots || f.OldKeys >= maxGenerations {
		return nil
	}
	f.slots = make([]clearSlot, f.Slots)
	more, _ := binary.Decode(raw[size:], binary.LittleEndian, f.slots)
	if slices.ContainsFunc(f.slots, func(s clearSlot) bool { return !s.Lock.Cost.isSane() }) {
		return nil
	}
	f.clear = raw[:size+more]
	f.sealed = raw[size+more:][:int(f.Slots)*binary.Size(sealedSlot{})+int(f.OldKeys)*binary.Size(oldKey{})+TagSize]
	return f
}

// open authenticates the copy with what may be its master key. It returns nil if that fails.
func (f *keyFile) open(master masterKey) *state {
	aead, err := master.aead(f.Store.ID, keyFilePurpose, f.Salt[:])
	if err != nil {
		return nil
	}
	hidden, err := aead.Open(nil, zeroNonce, f.sealed, f.clear)
	if err != nil {
		return nil
	}
	defer clear(hidden)
	sealed, old := make([]sealedSlot, f.Slots), make([]oldKey, f.OldKeys)
	size, _ := binary.Decode(hidden, binary.LittleEndian, sealed) // parseCopy has taken the length from the counts
	_, _ = binary.Decode(hidden[size:], binary.LittleEndian, old)

	s := &state{
		current: f.Generation, masters: map[Generation]masterKey{}, sequence: f.Sequence, lastSlot: f.LastSlot, hasRemoved: f.HasRemoved, raw: f.raw,
	}
	for _, key := range old {
		s.masters[key.Generation] = key.Key
	}
	s.masters[s.current] = master
	for i := range sealed {
		s.slots = append(s.slots, slot{f.slots[i].Lock, sealed[i]})
	}
	return s
}

// openAs opens the copy with the private half of a slot, and returns that slot's position. The state is nil if that fails.
func (f *keyFile) openAs(private *seed) (_ *state, position int) {
	for i := range f.slots {
		if master, ok := private.unwrap(&f.slots[i].Wrapped, wrappingInfo(f.Store.ID, f.Generation)); ok {
			return f.open(master), i
		}
	}
	return nil, 0
}

func (s *state) file() []byte { return bytes.Repeat(s.raw, 2) }
