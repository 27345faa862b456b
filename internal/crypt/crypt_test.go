package crypt

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	testStore = Store{ID: StoreID{1, 2, 3}, BlockSize: 64 << 10}
	errFull   = errors.New("the disk has failed")
)

func secretOf(name string) []byte { return []byte(TestKeyPrefix + name) }

// memoryFile is a Storage. beforeWrite and afterWrite, unless they are nil, can make a write fail.
type memoryFile struct {
	content                 []byte
	beforeWrite, afterWrite error
}

func (m *memoryFile) ReadKeyFile() ([]byte, error) {
	if m.content == nil {
		return nil, fs.ErrNotExist
	}
	return slices.Clone(m.content), nil
}

func (m *memoryFile) WriteKeyFile(content []byte) error {
	if m.beforeWrite != nil {
		return m.beforeWrite
	}
	m.content = slices.Clone(content)
	return m.afterWrite
}

// newStore returns a keyring that the first name unlocked, with a slot for each name.
func newStore(t testing.TB, names ...string) (*Keyring, *memoryFile) {
	file := &memoryFile{}
	k, err := Create(testStore, file, secretOf(names[0]))
	require.NoError(t, err)
	for _, name := range names[1:] {
		require.NoError(t, addSlot(t, k, name))
	}
	return k, file
}

func addSlot(t testing.TB, k *Keyring, name string) error {
	made, err := NewCandidate(secretOf(name))
	require.NoError(t, err)
	sent, err := DecodeCandidate(made.Encode())
	require.NoError(t, err)
	_, err = k.AddSlot(sent, name)
	return err
}

func unlocked(t testing.TB, file Storage, name string) *Keyring {
	k, err := Unlock(testStore, file, secretOf(name))
	require.NoError(t, err)
	return k
}

func keyOf(t testing.TB, k *Keyring, g Generation) []byte {
	key, err := k.Derive(g, "test", nil)
	require.NoError(t, err)
	return key
}

func rotate(t testing.TB, k *Keyring) Generation {
	g, err := k.BeginRotation()
	require.NoError(t, err)
	return g
}

func remove(t testing.TB, k *Keyring, slot string) {
	_, err := k.RemoveSlot(slot)
	require.NoError(t, err)
}

// passOf returns where the keyring keeps its pass.
func passOf(t testing.TB, k *Keyring) *[]byte {
	var kept []byte
	require.NoError(t, k.KeepPass(func(pass []byte) error {
		kept = slices.Clone(pass)
		return nil
	}))
	return &kept
}

// withChecksum returns a key file that has two copies of the given one, with the right checksum.
func withChecksum(one []byte) []byte {
	body := make([]byte, CopySize-crc32.Size)
	copy(body, one)
	return bytes.Repeat(binary.LittleEndian.AppendUint32(body, crc32.Checksum(body, castagnoli)), 2)
}

func TestDerivedKeysDependOnEveryInput(t *testing.T) {
	k, _ := newStore(t, "a")
	rotate(t, k)
	moved := k.Only(1)
	moved.store.ID[0]++
	keys := map[string]bool{string(keyOf(t, moved, 1)): true}
	for _, g := range k.Generations() {
		for _, purpose := range []Purpose{"test", "other"} {
			for _, salt := range []string{"", "salt"} {
				key, err := k.Derive(g, purpose, []byte(salt))
				require.NoError(t, err)
				keys[string(key)] = true
			}
		}
	}
	require.Len(t, keys, 9)
	_, err := k.AEAD(3, "test", nil)
	require.ErrorIs(t, err, ErrNoGeneration)
	require.Equal(t, "keyring keyring", fmt.Sprintf("%v %#v", k, k))
}

func TestOnlyATestKeyIsCheap(t *testing.T) {
	c, err := NewCandidate([]byte("my " + TestKeyPrefix))
	require.NoError(t, err)
	require.Equal(t, cost{Passes: 3, MemoryKiB: 65536, Lanes: 4}, c.Lock.Cost)
}

func TestSlotsAreAddedAndRemovedUpToTheLast(t *testing.T) {
	k, file := newStore(t, "a", "b", "c")
	require.EqualValues(t, 3, unlocked(t, file, "c").UnlockedBy())
	require.ErrorContains(t, addSlot(t, k, "b"), "already")
	for _, name := range []string{"7", "a\nb", "\xff", strings.Repeat("n", maxNameBytes+1)} {
		require.Error(t, addSlot(t, k, name))
	}
	for _, unknown := range []string{"", "4", "d"} {
		_, err := k.RemoveSlot(unknown)
		require.ErrorContains(t, err, "no slot")
	}

	require.False(t, k.SlotWasRemoved())
	remove(t, k, "1")
	remove(t, k, "c")
	_, err := k.RemoveSlot("b")
	require.ErrorContains(t, err, "the last key")
	for _, name := range []string{"a", "c", "never added"} {
		_, err := Unlock(testStore, file, secretOf(name))
		require.ErrorIs(t, err, ErrWrongKey)
	}
	require.NoError(t, addSlot(t, k, "d"))
	again := unlocked(t, file, "d")
	require.Equal(t, k.Slots(), again.Slots())
	require.EqualValues(t, 4, again.UnlockedBy())
	require.Equal(t, keyOf(t, k, 1), keyOf(t, again, 1))
	require.True(t, again.SlotWasRemoved())
	rotate(t, again)
	require.False(t, unlocked(t, file, "b").SlotWasRemoved())
}

func TestTheLargestKeyFileFits(t *testing.T) {
	k, file := newStore(t, "a")
	k.storage = nil
	for len(k.Generations()) < maxGenerations {
		rotate(t, k)
	}
	_, err := k.BeginRotation()
	require.ErrorContains(t, err, "too many")
	k.storage = file
	var name string
	for i := range MaxSlots - 1 {
		name = fmt.Sprintf("n%063d", i)
		require.NoError(t, addSlot(t, k, name))
	}
	require.ErrorContains(t, addSlot(t, k, "more"), "at most 16")
	again := unlocked(t, file, name)
	require.Equal(t, k.Slots(), again.Slots())
	require.Equal(t, k.state.Load().masters, again.state.Load().masters)
}

func TestRotationReachesEverySlotButARemovedOne(t *testing.T) {
	k, file := newStore(t, "a", "stays", "leaves")
	stays, leaves, old := unlocked(t, file, "stays"), unlocked(t, file, "leaves"), keyOf(t, k, 1)
	remove(t, k, "leaves")
	g := rotate(t, k)
	require.Equal(t, old, keyOf(t, unlocked(t, file, "stays"), 1))
	require.NoError(t, k.DropBefore(g+5))

	require.Equal(t, keyOf(t, k, g), keyOf(t, stays, g))
	require.Equal(t, old, keyOf(t, stays, 1), "a reader keeps a dropped key")
	_, err := leaves.Derive(g, "test", nil)
	require.ErrorIs(t, err, errRevoked)
	require.Equal(t, []Generation{g}, unlocked(t, file, "stays").Generations())
	require.NoError(t, stays.BecomeWriter())
	require.Equal(t, []Generation{g}, stays.Generations())
}

func TestKeyFileShowsNoKeyAndNoName(t *testing.T) {
	k, file := newStore(t, "a", "a telling name")
	rotate(t, k)
	s := k.state.Load()
	older, newer := s.masters[1], s.masters[2]
	for _, hidden := range [][]byte{older[:], newer[:], k.private[:], s.slots[0].Public[:16], s.slots[0].Public[1200:], []byte("telling")} {
		require.False(t, bytes.Contains(file.content, hidden))
	}
}

func TestEveryChangeOfTheKeyFileIsNoticed(t *testing.T) {
	k, file := newStore(t, "a", "b")
	rotate(t, k)
	f, err := parseKeyFile(file.content)
	require.NoError(t, err)
	costs := binary.Size(header{})
	for at := 0; at < len(f.clear)+len(f.sealed); at++ {
		// Long fields are sampled, and a cost of a gigabyte would only take time.
		if at >= costs+binary.Size(lock{}) && at%61 != 0 || at == costs+6 {
			continue
		}
		changed := slices.Clone(f.raw)
		changed[at] ^= 1
		_, err := Unlock(testStore, &memoryFile{content: withChecksum(changed)}, secretOf("a"))
		require.Error(t, err, "byte %d", at)
	}
	for _, other := range []Store{{ID: StoreID{9}, BlockSize: testStore.BlockSize}, {ID: testStore.ID, BlockSize: 4096}} {
		_, err := Unlock(other, file, secretOf("a"))
		require.ErrorIs(t, err, ErrOtherStore)
	}
}

func TestALockInAnotherKeyFileOpensNothing(t *testing.T) {
	victim, _ := newStore(t, "a")
	forger, forged := newStore(t, "b")
	// The lock is in clear, but the public key that belongs to it is not.
	_, err := forger.AddSlot(Candidate{victim.state.Load().slots[0].lock, forger.state.Load().slots[0].Public}, "")
	require.NoError(t, err)
	_, err = Unlock(testStore, forged, secretOf("a"))
	require.ErrorIs(t, err, ErrDamaged)
}

func TestOneSoundCopyIsEnoughAndIsMended(t *testing.T) {
	for _, damage := range []func([]byte) []byte{
		func(b []byte) []byte { b[100]++; return b },
		func(b []byte) []byte { b[CopySize+100]++; return b },
		func(b []byte) []byte { return b[:CopySize+5] },
	} {
		_, file := newStore(t, "a")
		sound := slices.Clone(file.content)
		file.content = damage(file.content)
		k := unlocked(t, file, "a")
		whole, err := k.IsWhole()
		require.NoError(t, err)
		require.False(t, whole)
		require.NoError(t, k.BecomeWriter())
		mended, err := k.Mend()
		require.NoError(t, err)
		require.True(t, mended)
		require.Equal(t, sound, file.content)
	}
}

func TestAReaderNeverWritesTheKeyFile(t *testing.T) {
	writer, file := newStore(t, "a")
	reader := unlocked(t, file, "a")
	g := rotate(t, writer)
	file.content[100]++
	mended, err := reader.Mend()
	require.NoError(t, err)
	require.False(t, mended)
	require.Equal(t, keyOf(t, writer, g), keyOf(t, unlocked(t, file, "a"), g))
}

func TestAFailedWriteChangesNoKeyAndCanBeResumed(t *testing.T) {
	for _, reachesDisk := range []bool{false, true} {
		k, file := newStore(t, "a", "b")
		pass := passOf(t, k)
		remove(t, k, "1")
		if reachesDisk {
			file.afterWrite = errFull
		} else {
			file.beforeWrite = errFull
		}
		_, err := k.BeginRotation()
		require.ErrorIs(t, err, errFull)
		require.Equal(t, []Generation{1}, k.Generations())

		// This is also what a process leaves that dies during the write.
		next, err := Resume(testStore, file, *pass)
		require.NoError(t, err)
		require.Equal(t, reachesDisk, next.Current() == 2)
		require.Equal(t, keyOf(t, k, 1), keyOf(t, next, 1))
	}
}

func TestAnOlderKeyFileBringsNoSlotBackToAMount(t *testing.T) {
	k, file := newStore(t, "a", "b")
	older, pass := file.content, passOf(t, k)
	remove(t, k, "b")
	for _, replacement := range [][]byte{older, nil, make([]byte, FileSize)} {
		file.content = replacement
		kept := slices.Clone(*pass)
		next, err := Resume(testStore, file, kept)
		require.NoError(t, err)
		clear(kept)
		require.NoError(t, next.BecomeWriter())
		_, err = next.Mend()
		require.NoError(t, err)
		require.Len(t, unlocked(t, file, "a").Slots(), 1)
		rotate(t, next)
		require.Len(t, unlocked(t, file, "a").Slots(), 1)
	}
	file.content = older
	require.NoError(t, k.Refresh())
	require.Len(t, k.Slots(), 1)
}

func FuzzKeyFile(f *testing.F) {
	k, file := newStore(f, "a", "b")
	f.Add(bytes.TrimRight(file.content[:CopySize-crc32.Size], "\x00"))
	f.Add(*passOf(f, k))
	f.Fuzz(func(t *testing.T, raw []byte) {
		_, _ = DecodeCandidate(raw)
		_, _ = Resume(testStore, file, raw)
		parsed, err := parseKeyFile(withChecksum(raw))
		if err != nil {
			return
		}
		// Argon2id is left out, since a sane cost can still take seconds.
		if s, _ := parsed.openAs(&k.private); s != nil {
			require.Equal(t, k.state.Load().masters, s.masters)
		}
	})
}
