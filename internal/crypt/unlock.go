package crypt

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
)

// Storage is where a store keeps its key file.
type Storage interface {
	// ReadKeyFile fails with fs.ErrNotExist if there is none.
	ReadKeyFile() ([]byte, error)
	// WriteKeyFile is durable on return. After an error or a crash, readers find either the old file or the new one.
	WriteKeyFile([]byte) error
}

// These errors are worded to follow the name of a store.
var (
	ErrWrongKey = errors.New("the key is wrong")
	// ErrMissing wraps no fs.ErrNotExist, which callers would take for the loss of whatever they were reading.
	ErrMissing    = errors.New("its key file is missing")
	ErrOtherStore = errors.New("its key file does not match its superblock")
	errRolledBack = errors.New("its key file has been replaced by an older one")
	errRevoked    = errors.New("the master key has been replaced, and the key that unlocked this mount has been removed; mount again with another")
)

// Create makes the first master key and the first slot of a store, and writes the key file.
func Create(store Store, storage Storage, secret []byte) (*Keyring, error) {
	first, private, err := newCandidate(secret)
	if err != nil {
		return nil, err
	}
	k := InMemory()
	k.store, k.storage, k.private = store, storage, private
	added, err := k.AddSlot(first, "")
	if err != nil {
		return nil, err
	}
	k.unlockedBy = added.Number
	return k, nil
}

func (k *Keyring) readKeyFile() (*keyFile, error) {
	file, err := k.storage.ReadKeyFile()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrMissing
	} else if err != nil {
		return nil, fmt.Errorf("cannot read the key file: %w", err)
	}
	f, err := parseKeyFile(file)
	if err == nil && f.Store != k.store {
		return nil, ErrOtherStore
	}
	return f, err
}

// Unlock tries a secret on each slot. It writes nothing.
func Unlock(store Store, storage Storage, secret []byte) (*Keyring, error) {
	k := &Keyring{store: store, storage: storage}
	f, err := k.readKeyFile()
	if err != nil {
		return nil, err
	}
	for i := range f.slots {
		private, ok := f.slots[i].Lock.open(secret)
		if !ok {
			continue
		}
		s, position := f.openAs(&private)
		if s == nil {
			return nil, ErrDamaged
		}
		k.private, k.unlockedBy = private, s.slots[position].Number
		k.state.Store(s)
		return k, nil
	}
	return nil, ErrWrongKey
}

// pass lets another process open the key file without the user's secret. The private half of the slot follows a rotation by another
// writer. The master keys are for a writer whose own slot has been removed, and Next is the one that it is about to store.
type pass struct {
	Private       seed
	Current, Next masterKey
	UnlockedBy    uint32
	Sequence      uint64
}

// KeepPass calls keep with what Resume needs, now and whenever that changes. Those bytes are as secret as the keys. They end with a
// spare copy of the key file, so keep must replace only the first 4 KiB atomically.
func (k *Keyring) KeepPass(keep func([]byte) error) error {
	k.changing.Lock()
	defer k.changing.Unlock()
	k.keep = keep
	s := k.state.Load()
	return k.updatePass(s, s)
}

func (k *Keyring) updatePass(stored, next *state) error {
	if k.keep == nil {
		return nil
	}
	p := pass{k.private, stored.masters[stored.current], next.masters[next.current], k.unlockedBy, stored.sequence}
	raw := append(appendFixed(make([]byte, 0, binary.Size(p)+CopySize), &p), stored.raw...)
	defer clear(raw)
	return k.keep(raw)
}

// isLost reports whether an error says that a key file which was once read is no longer there.
func isLost(err error) bool {
	return errors.Is(err, ErrMissing) || errors.Is(err, ErrDamaged) || errors.Is(err, errRolledBack)
}

// Resume is Unlock for the process that follows one which called KeepPass.
func Resume(store Store, storage Storage, kept []byte) (*Keyring, error) {
	var p pass
	size, err := binary.Decode(kept, binary.LittleEndian, &p)
	if err != nil {
		return nil, fmt.Errorf("the last daemon has left no key: %w", err)
	}
	k := &Keyring{store: store, storage: storage, private: p.Private, unlockedBy: p.UnlockedBy}
	s, err := k.load(p.Sequence, p.Current, p.Next)
	if spare := parseCopy(slices.Clone(kept[size:])); isLost(err) && spare != nil && spare.Store == store {
		if s = spare.open(p.Current); s != nil {
			err = nil
		}
	}
	if err != nil {
		return nil, err
	}
	k.state.Store(s)
	return k, nil
}

// load opens the key file with one of the given master keys, or else through the keyring's slot.
func (k *Keyring) load(minSequence uint64, masters ...masterKey) (*state, error) {
	f, err := k.readKeyFile()
	if err != nil {
		return nil, err
	}
	if f.Sequence < minSequence {
		return nil, errRolledBack
	}
	for _, master := range masters {
		if s := f.open(master); s != nil {
			return s, nil
		}
	}
	if s, _ := f.openAs(&k.private); s != nil {
		return s, nil
	}
	return nil, errRevoked
}

// Refresh reads the key file again. It keeps the master keys that the file has dropped, since a reader's open views may need them.
func (k *Keyring) Refresh() error { return k.reload(true) }

// BecomeWriter is Refresh for a process that has just got the right to write. It keeps no dropped key, so that none is stored again.
// If the key file has been lost since it was opened, the keyring stays as it is, and Mend writes the file again.
func (k *Keyring) BecomeWriter() error { return k.reload(false) }

func (k *Keyring) reload(keepDropped bool) error {
	k.changing.Lock()
	defer k.changing.Unlock()
	if k.storage == nil || k.isWriter {
		return nil
	}
	known := k.state.Load()
	s, err := k.load(known.sequence, known.masters[known.current])
	if isLost(err) && !keepDropped {
		k.isWriter = true
		return nil
	} else if err != nil {
		return err
	}
	if keepDropped {
		all := maps.Clone(known.masters)
		maps.Copy(all, s.masters)
		s.masters = all
	}
	k.isWriter = !keepDropped
	k.state.Store(s)
	return k.updatePass(s, s)
}

// IsWhole reports whether both copies of the key file are sound, and for a writer also whether they are what it last stored.
func (k *Keyring) IsWhole() (bool, error) {
	k.changing.Lock()
	defer k.changing.Unlock()
	return k.isWhole()
}

// IsLost reports whether the key file is missing, or has no sound copy.
func (k *Keyring) IsLost() (bool, error) {
	file, err := k.storage.ReadKeyFile()
	if errors.Is(err, fs.ErrNotExist) {
		return true, nil
	}
	return err == nil && !FirstCopyIsSound(file) && !FirstCopyIsSound(file[min(CopySize, len(file)):]), err
}

func (k *Keyring) isWhole() (bool, error) {
	file, err := k.storage.ReadKeyFile()
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return false, nil
	case err != nil:
		return false, err
	case k.isWriter:
		return bytes.Equal(file, k.state.Load().file()), nil
	}
	return FirstCopyIsSound(file) && slices.Equal(file[:CopySize], file[CopySize:]), nil
}

// Mend rewrites the key file of a writer unless it is whole, and reports whether it did.
func (k *Keyring) Mend() (mended bool, err error) {
	if k.storage == nil {
		// A keyring in memory has no file.
		return false, nil
	}
	k.changing.Lock()
	defer k.changing.Unlock()
	if !k.isWriter {
		// What a reader knows may lack the writer's newest master key.
		return false, nil
	}
	if whole, err := k.isWhole(); whole || err != nil {
		return false, err
	}
	err = k.storage.WriteKeyFile(k.state.Load().file())
	return err == nil, err
}
