package index

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/features"
)

// indexWithHistory has the given commits, each with a snapshot, and each rewriting some of 100 attributes.
func indexWithHistory(t *testing.T, commits uint64, withLists bool) *Index {
	x, random := InMemory(), rand.New(rand.NewPCG(1, 2))
	for commit := uint64(1); commit <= commits; commit++ {
		b := x.NewBatch(commit, commit)
		if withLists {
			b.SetFeatures(Features(features.Of(features.ChangeLists)))
			b.KeepChangeLists()
		}
		for range random.IntN(150) {
			b.SetXattr(Ino(1+random.IntN(100)), "name", []byte{byte(commit)})
		}
		require.NoError(t, b.Preserve(Snapshot{Commit: commit - 1, LastIno: 100}))
		x.Committed(b)
	}
	return x
}

func problemsOfChangeLists(t *testing.T, x *Index) (problems []string) {
	require.NoError(t, x.CheckChangeLists(func(text string) { problems = append(problems, text) }))
	return problems
}

func TestHistoryOfSelectsExactlyItsLifetimes(t *testing.T) {
	const commits = 40
	for _, withLists := range []bool{false, true} {
		x, random := indexWithHistory(t, commits, withLists), rand.New(rand.NewPCG(3, 4))
		require.Empty(t, problemsOfChangeLists(t, x))
		found := 0
		for range 100 {
			l := Lifetimes{FirstBirth: random.Uint64N(commits)}
			l.LastBirth, l.FirstDeath = l.FirstBirth+random.Uint64N(4), l.FirstBirth+random.Uint64N(6)
			l.LastDeath = []uint64{l.FirstDeath + random.Uint64N(6), Alive}[random.IntN(2)]
			want, got := map[string]Version{}, map[string]Version{}
			require.NoError(t, x.History(func(v Version) error {
				if l.has(v) {
					want[v.String()] = v
				}
				return nil
			}))
			require.NoError(t, x.HistoryOf([]Lifetimes{l}, func(v Version) error {
				require.NotContains(t, got, v.String())
				got[v.String()] = v
				return nil
			}))
			require.Equal(t, want, got, "%+v", l)
			found += len(got)
		}
		require.Greater(t, found, 1000)
	}
}

func TestChangeListsFollowACopiedHistory(t *testing.T) {
	target := indexWithHistory(t, 5, true)
	for i, source := range []*Index{indexWithHistory(t, 9, false), indexWithHistory(t, 3, true), InMemory()} {
		b := target.NewBatch(uint64(10+i), 0)
		b.KeepChangeLists()
		require.NoError(t, b.MatchTree(source.Reader))
		target.Committed(b)
		require.Empty(t, problemsOfChangeLists(t, target))
	}
}

func TestCheckFindsWrongChangeLists(t *testing.T) {
	for want, spoil := range map[string]func(*Batch, Version){
		"is in no change list":   func(b *Batch, v Version) { b.set(v.changeListKey(), nil) },
		"but not in the history": func(b *Batch, v Version) { b.set(changeListKey(v.Death, v.Birth+1, v.key), newValue(0)) },
		"lacks the feature":      func(b *Batch, _ Version) { b.set(keyFeatures, nil) },
	} {
		x := indexWithHistory(t, 4, true)
		b := x.NewBatch(5, 5)
		require.NoError(t, x.History(func(v Version) error {
			spoil(b, v)
			return ErrStop
		}))
		problems := problemsOfChangeLists(t, x)
		require.Len(t, problems, 1)
		require.Contains(t, problems[0], want)
	}
}

func FuzzChangeListKeys(f *testing.F) {
	f.Add(string(changeListKey(300, 2, mapKey(1, 1))[1:]))
	f.Fuzz(func(t *testing.T, rest string) {
		k := tableChanges + key(rest)
		v, err := decodeChangeListEntry(change{k, newValue(0)})
		if err == nil {
			require.Equal(t, k, v.changeListKey())
		} else {
			require.ErrorIs(t, err, ErrDamaged)
		}
	})
}
