package volume

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
)

func newObjectRig(t tester, disk *memdisk.Disk) *rig {
	r := newRig(t, disk)
	r.store.PrivateIndex = true
	return r
}

func readerOn(t tester, writer *rig) *rig {
	r := newObjectRig(t, writer.disk)
	r.store.Superblock, r.store.keys, r.options.ReadOnly = writer.store.Superblock, writer.store.keys, true
	r.open()
	return r
}

func (r *rig) requireState(want string) {
	got, err := stateOf(r.Volume)
	require.NoError(r.t, err)
	require.Equal(r.t, want, got)
	require.NoError(r.t, checkOldestDiff(r.Volume))
}

func eachSeed(t *testing.T, quick, full int, test func(t *testing.T, r *rand.Rand)) {
	if thoroughTests {
		quick = full
	}
	for seed := range quick {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { test(t, rand.New(rand.NewPCG(uint64(seed), 1))) })
	}
}

func (w *workload) run(steps int) {
	all := w.steps()
	names := slices.Sorted(maps.Keys(all))
	for range steps {
		all[names[w.pick(len(names))]]()
	}
}

// Removed files go at once here, so the readers that look seldom have to resync from a checkpoint.
func TestFollowersAgreeWithTheModel(t *testing.T) {
	eachSeed(t, 8, 300, func(t *testing.T, r *rand.Rand) {
		writer := newObjectRig(t, memdisk.NewWriteOnce(64<<20))
		if r.IntN(2) == 0 {
			asEncrypted(t, writer.disk)
		}
		readers := []*rig{readerOn(t, writer), readerOn(t, writer)}
		writer.open()
		w := newWorkload(writer, r.IntN)
		for round := range 40 {
			w.run(r.IntN(15))
			require.NoError(t, w.Sync())
			if round%13 == 12 {
				readers[1].remount()
			}
			for _, reader := range readers[:1+round%7/6] {
				_, err := reader.follower.CatchUp(background)
				require.NoError(t, err)
				reader.requireState(w.state())
			}
		}
		readers[0].requireClean()
		w.requireClean()
	})
}

// A follower applies each commit as soon as it is made, so it also sees those in the middle of a restore.
func TestFollowerSeesOnlyStatesThatTheWriterHad(t *testing.T) {
	eachSeed(t, 4, 100, func(t *testing.T, r *rand.Rand) {
		writer := newObjectRig(t, memdisk.NewWriteOnce(64<<20))
		writer.open()
		reader, w := readerOn(t, writer), newWorkload(writer, r.IntN)
		var mu sync.Mutex
		var seen []string
		var errs []error
		writer.disk.After(func(name blockstore.Name) {
			if name.Kind == blockstore.Journal {
				mu.Lock()
				defer mu.Unlock()
				_, followErr := reader.follower.CatchUp(background)
				state, err := stateOf(reader.Volume)
				seen, errs = append(seen, state), append(errs, followErr, err)
			}
		})
		had := []string{w.state()}
		for range 300 {
			w.run(1)
			had = append(had, w.state())
		}
		require.NoError(t, errors.Join(errs...))
		require.NotEmpty(t, seen)
		for _, state := range seen {
			at := slices.Index(had, state)
			require.GreaterOrEqual(t, at, 0, "the writer never had this, or only before:\n%s", state)
			had = had[at:]
		}
	})
}
