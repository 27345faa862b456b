package metalog

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/zstdpart"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
)

var (
	testKeys  = crypt.InMemory()
	testParts = [][]byte{[]byte("a secret"), bytes.Repeat([]byte("long secret "), zstdpart.MinSize), []byte("the last secret")}
)

func newLog(t testing.TB, keys *crypt.Keyring) *Log {
	disk := memdisk.New(16 << 20)
	l, err := Open(&store.Store{Disk: disk, Keys: keys}, blockstore.NewSpace(disk, 0))
	require.NoError(t, err)
	return l
}

func exporting(parts [][]byte) Parts {
	return func(each func([]byte) error) error {
		for _, part := range parts {
			if err := each(part); err != nil {
				return err
			}
		}
		return nil
	}
}

func collecting(into *[]byte) func([]byte) error {
	return func(part []byte) error {
		*into = append(*into, part...)
		return nil
	}
}

// sealCommit returns the bodies of a commit as the journal has them.
func sealCommit(t testing.TB, keys *crypt.Keyring, after Position) (link Link, sealed [][]byte) {
	l := newLog(t, keys)
	link, err := l.Append(after, testParts, nil)
	require.NoError(t, err)
	_, err = l.framed.Replay(after.Commit, func(_ uint64, parts [][]byte) error {
		sealed = parts
		return nil
	})
	require.NoError(t, err)
	return link, sealed
}

// replayForged puts commits in a journal with right checksums, as someone without the key can, and returns how many are accepted.
func replayForged(t testing.TB, keys *crypt.Keyring, commits ...[][]byte) (accepted int, err error) {
	l := newLog(t, keys)
	for i, parts := range commits {
		require.NoError(t, l.framed.Append(uint64(i+1), parts))
	}
	_, err = l.Replay(Position{}, func(link Link, parts [][]byte) error {
		if link.Mark != link.Previous {
			require.Equal(t, slices.Concat(testParts...), slices.Concat(parts...))
		}
		accepted++
		return nil
	})
	return accepted, err
}

var fence = [][]byte{nil}

func TestNoChangedByteOfACommitIsAcceptedOrTakenForATornWrite(t *testing.T) {
	_, sealed := sealCommit(t, testKeys, Position{})
	require.NotContains(t, string(slices.Concat(sealed...)), "secret")
	require.Less(t, len(sealed[1]), 200, "parts are compressed before they are sealed")
	for _, part := range sealed {
		for at := range part {
			part[at] ^= 1
			accepted, err := replayForged(t, testKeys, sealed)
			part[at] ^= 1
			require.Zero(t, accepted)
			require.Error(t, err)
		}
	}
	accepted, err := replayForged(t, testKeys, sealed)
	require.NoError(t, err)
	require.Equal(t, 1, accepted)
}

func TestRearrangedPartsAndCommitsAreDamage(t *testing.T) {
	one, first := sealCommit(t, testKeys, Position{})
	two, second := sealCommit(t, testKeys, one.Position)
	_, third := sealCommit(t, testKeys, two.Position)
	_, stale := sealCommit(t, testKeys, one.Position)
	_, foreign := sealCommit(t, crypt.InMemory(), one.Position)
	checkpoint, err := newMessage(testKeys, forCheckpoint, 2, one.Mark)
	require.NoError(t, err)

	for name, c := range map[string]struct {
		inPlaceOfSecond [][]byte
		accepted        int
	}{
		"in clear":                  {testParts, 1},
		"under another key":         {foreign, 1},
		"the one before":            {first, 1},
		"the one after":             {third, 1},
		"a checkpoint":              {[][]byte{checkpoint.seal(testParts[0], true)}, 1},
		"without its last part":     {second[:2], 1},
		"with an empty last part":   {[][]byte{second[0], second[1], nil}, 1},
		"without a part":            {[][]byte{second[0], second[2]}, 1},
		"with swapped parts":        {[][]byte{second[0], second[2], second[1]}, 1},
		"with a part twice":         {append(slices.Clone(second), second[2]), 1},
		"with a part of a stale":    {[][]byte{second[0], stale[1], second[2]}, 1},
		"a stale one of its number": {stale, 2},
		"a fence":                   {fence, 2},
	} {
		accepted, err := replayForged(t, testKeys, first, c.inPlaceOfSecond, third)
		require.ErrorIs(t, err, blockstore.ErrDamaged, name)
		require.Equal(t, c.accepted, accepted, name)
	}
}

func TestAFencePassesOnTheMarkBeforeIt(t *testing.T) {
	l := newLog(t, testKeys)
	first, err := l.Append(Position{}, testParts, nil)
	require.NoError(t, err)
	fenced, err := l.Fence(first.Position)
	require.NoError(t, err)
	last, err := l.Append(fenced.Position, [][]byte{nil}, nil)
	require.NoError(t, err)
	require.NotEqual(t, last.Previous, last.Mark, "an empty commit is no fence")

	for from, want := range []Position{{}, first.Position, fenced.Position} {
		start, found, err := l.Trace(uint64(from), last.Position)
		require.NoError(t, err)
		require.True(t, found)
		require.Equal(t, want, start)
	}
	for _, other := range []Position{{last.Commit, first.Mark}, {last.Commit + 1, last.Mark}} {
		_, found, err := l.Trace(1, other)
		require.NoError(t, err)
		require.False(t, found)
	}
}

func TestAMissingKeyIsDamageOnlyIfItWasReplaced(t *testing.T) {
	keys := crypt.InMemory()
	_, old := sealCommit(t, keys, Position{})
	_, err := keys.BeginRotation()
	require.NoError(t, err)
	_, recent := sealCommit(t, keys, Position{})

	_, err = replayForged(t, keys.Only(2), old)
	require.ErrorIs(t, err, blockstore.ErrDamaged)
	_, err = replayForged(t, keys.Only(1), recent)
	require.ErrorContains(t, err, "restore the newest")
	require.False(t, store.IsLost(err))
}

func TestAnUnknownSealedFlagIsNotDamage(t *testing.T) {
	m, err := newMessage(testKeys, forCommit, 1, Mark{})
	require.NoError(t, err)
	sealed := m.aead.Seal(slices.Clone(m.associated[8:]), m.nextNonce(), []byte{flagLast | 8}, m.associated)
	_, err = replayForged(t, testKeys, [][]byte{sealed})
	require.ErrorIs(t, err, features.ErrUnknown)
	require.NotErrorIs(t, err, blockstore.ErrDamaged)
}

// Writing a checkpoint removes the journal, so it must not rely on one that only has right checksums.
func TestACheckpointReplacesAForgedOneOfItsCommit(t *testing.T) {
	at := Position{5, Mark{1}}
	cut := func(each func([]byte) error) error {
		m, err := newMessage(testKeys, forCheckpoint, at.Commit, at.Mark)
		require.NoError(t, err)
		return each(m.seal(testParts[0], false))
	}
	for name, plant := range map[string]func(*Log) error{
		"in clear":        func(l *Log) error { return l.framed.WriteCheckpoint(at.Commit, exporting(testParts[:1])) },
		"cut":             func(l *Log) error { return l.framed.WriteCheckpoint(at.Commit, cut) },
		"another history": func(l *Log) error { return l.WriteCheckpoint(Position{at.Commit, Mark{2}}, exporting(testParts[:1])) },
	} {
		l := newLog(t, testKeys)
		require.NoError(t, plant(l))
		require.NoError(t, l.WriteCheckpoint(at, exporting(testParts)), name)
		var read []byte
		found, err := l.ReadCheckpoint(at.Commit, collecting(&read))
		require.NoError(t, err)
		require.Equal(t, at, found)
		require.Equal(t, slices.Concat(testParts...), read)
	}
}

func TestTheSpoolIsSealed(t *testing.T) {
	folder := t.TempDir()
	t.Setenv("TMPDIR", folder)
	l, parts := newLog(t, testKeys), slices.Repeat([][]byte{[]byte("a secret")}, 3)
	var temporary []byte
	spooled, err := l.Spool(Position{}, func(each func([]byte) error) error {
		err := exporting(parts)(each)
		// The file has no name any more.
		descriptors, _ := filepath.Glob("/proc/self/fd/*")
		for _, descriptor := range descriptors {
			if path, _ := os.Readlink(descriptor); strings.HasPrefix(path, folder) {
				temporary, _ = os.ReadFile(descriptor)
			}
		}
		return err
	})
	require.NoError(t, err)
	defer func() { require.NoError(t, spooled.Close()) }()
	require.NotEmpty(t, temporary)
	require.NotContains(t, string(temporary), "secret")

	var applied []byte
	require.NoError(t, spooled.Parts(collecting(&applied)))
	require.Equal(t, slices.Concat(parts...), applied)
	require.NoError(t, spooled.Append())
	mark, err := l.MarkOf(1)
	require.NoError(t, err)
	require.Equal(t, spooled.Link.Mark, mark)
}

func TestIntentEntriesOpenOnlyInTheirOwnOrder(t *testing.T) {
	l, after := newLog(t, testKeys), Position{7, Mark{1}}
	sealTwo := func() (entries [2][]byte) {
		in := l.Intents(after)
		for i := range entries {
			var err error
			entries[i], err = in.Seal(testParts[i])
			require.NoError(t, err)
			require.NotContains(t, string(entries[i]), "secret")
		}
		return entries
	}
	own, stale := sealTwo(), sealTwo()
	opened := func(after Position, entries ...[]byte) int {
		in := l.Intents(after)
		for i, entry := range entries {
			writes, err := in.Open(bytes.Clone(entry))
			if err != nil {
				require.ErrorIs(t, err, blockstore.ErrDamaged)
				return i
			}
			require.Equal(t, testParts[i], writes)
		}
		return len(entries)
	}
	require.Equal(t, 2, opened(after, own[:]...))
	require.Equal(t, 1, opened(after, own[0], stale[1]))
	require.Equal(t, 1, opened(after, own[0], own[0]))
	require.Zero(t, opened(after, own[1]))
	require.Zero(t, opened(after, nil))
	require.Zero(t, opened(Position{7, Mark{2}}, own[0]))
	require.Zero(t, opened(Position{8, after.Mark}, own[0]))
}

func FuzzMessage(f *testing.F) {
	f.Add([]byte("body\x01"), true)
	frame, _ := zstdpart.Compress(testParts[1])
	f.Add(append(frame, flagCompressed), true)
	f.Add(binary.LittleEndian.AppendUint32(nil, 1), false)
	f.Fuzz(func(t *testing.T, raw []byte, authentic bool) {
		part := bytes.Clone(raw)
		if authentic {
			// With a right tag, so that the flags and the decompressor are reached.
			m, err := newMessage(testKeys, forCommit, 1, Mark{})
			require.NoError(t, err)
			part = m.aead.Seal(slices.Clone(m.associated[8:]), m.nextNonce(), raw, m.associated)
		}
		body, err := expectMessage(testKeys, forCommit, 1).open(part)
		require.True(t, authentic || err != nil)
		require.LessOrEqual(t, len(body), max(len(raw), zstdpart.MaxSize))
		if link := ParseStamp(string(raw)); link != (Link{}) {
			require.Equal(t, string(raw), link.Stamp())
		}
	})
}

func BenchmarkAppend(b *testing.B) {
	for name, keys := range map[string]*crypt.Keyring{"plain": nil, "encrypted": testKeys} {
		b.Run(name, func(b *testing.B) {
			var l *Log
			var last Link
			for part := make([]byte, 200); b.Loop(); {
				if last.Commit%100 == 0 {
					l = newLog(b, keys)
				}
				var err error
				last, err = l.Append(last.Position, [][]byte{part}, nil)
				require.NoError(b, err)
			}
		})
	}
}
