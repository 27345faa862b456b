package volume

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
)

// moment is the store just before one of its operations.
type moment struct {
	op    string
	image memdisk.Image
	// bbolt makes each transaction durable, but a new index file's name may be lost, and so the one before be back.
	indexFiles [2][]byte
	// The volume must come back as it was after one of the steps from acknowledged to current.
	acknowledged, current int
}

type history struct {
	mu      sync.Mutex
	moments []moment
	states  []string // the model after each step
	seen    census   // the sum over all steps
	// changedForUser is the workload's count at its end.
	changedForUser int64
}

// record runs a workload, with a neighbour for an odd seed, and keeps every moment of its store. An operation for which lies is true does nothing.
func record(t *testing.T, seed uint64, steps int, lies func(memdisk.Op, blockstore.Kind) bool) *history {
	return recordMostly(t, seed, steps, lies, nil)
}

// recordMostly is like record, but most steps are the usual one, unless that is nil.
func recordMostly(t *testing.T, seed uint64, steps int, lies func(memdisk.Op, blockstore.Kind) bool, usual func(*workload)) *history {
	return recordOn(t, memdisk.New(64<<20), seed, steps, lies, usual)
}

func recordOn(t *testing.T, disk *memdisk.Disk, seed uint64, steps int, lies func(memdisk.Op, blockstore.Kind) bool, usual func(*workload)) *history {
	r := rand.New(rand.NewPCG(seed, 0))
	w := newWorkload(newRig(t, disk), r.IntN)
	w.options.Setting = codec.Default()
	if seed%2 == 1 {
		w.withNeighbour()
	}
	h := &history{states: []string{w.state()}}
	var now moment
	var indexFile os.FileInfo
	w.synced = func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		now.acknowledged = now.current
	}
	w.disk.Before(func(op memdisk.Op, name blockstore.Name, image func() memdisk.Image) error {
		h.mu.Lock()
		defer h.mu.Unlock()
		// A missing file is an index that is lost.
		content, _ := os.ReadFile(w.store.IndexPath)
		if info, _ := os.Stat(w.store.IndexPath); !os.SameFile(info, indexFile) {
			now.indexFiles[0], indexFile = now.indexFiles[1], info
		}
		if !bytes.Equal(content, now.indexFiles[1]) {
			now.indexFiles[1] = content
		}
		now.op, now.image = fmt.Sprint(op, " ", name), image()
		h.moments = append(h.moments, now)
		return refusal(lies(op, name.Kind), memdisk.ErrLie)
	})

	w.open()
	all := w.steps()
	names := slices.Sorted(maps.Keys(all))
	for range steps {
		h.mu.Lock()
		now.current++
		h.mu.Unlock()
		if usual != nil && r.IntN(6) > 0 {
			usual(w)
		} else {
			all[names[r.IntN(len(names))]]()
		}
		h.states = append(h.states, w.state())
		h.seen.add(w.census())
	}
	h.changedForUser = w.changedForUser
	w.releaseAll()
	w.close()
	return h
}

// firstFault tries so many power cuts at each moment, and returns what is wrong after the first bad one.
func (h *history) firstFault(t *testing.T, cutsEach int) error {
	rig, r := newRig(t, nil), rand.New(rand.NewPCG(1, 2))
	for i, m := range h.moments {
		for range cutsEach {
			rig.disk = m.image.AfterPowerCut(r)
			rig.store.Disk = rig.disk
			require.NoError(t, os.RemoveAll(rig.store.IndexPath))
			if content := m.indexFiles[min(r.IntN(4), 1)]; content != nil {
				require.NoError(t, os.WriteFile(rig.store.IndexPath, content, 0o600))
			}
			err := recovers(rig, h.states[m.acknowledged:m.current+1])
			rig.kill()
			if err != nil {
				return fmt.Errorf("a power cut before operation %d, %s, in step %d: %w", i, m.op, m.current, err)
			}
		}
	}
	return nil
}

// recovers checks the volume after the power cut: read-only, writable, and again after it has been used and killed.
func recovers(r *rig, allowed []string) error {
	var first string
	for round := range 3 {
		r.options.ReadOnly = round == 0
		if err := r.tryOpen(); err != nil {
			return err
		}
		state, err := stateOf(r.Volume)
		if err != nil {
			return err
		}
		if round == 0 {
			first = state
		}
		if state != first || !slices.Contains(allowed, state) {
			return fmt.Errorf("the volume is as it never was since the last sync:\n%s", state)
		}
		if (r.txn.Recovery.UsedIndexFile || len(r.numbers("witness")) > 0) && r.txn.Recovery.LostCommits != nil {
			return fmt.Errorf("a crash was taken for a loss: %w", r.txn.Recovery.LostCommits)
		}
		// A lost index is a problem only until a writable mount has rebuilt it.
		r.txn.Recovery.IndexProblem = nil
		if report, err := r.Check(noProgress); err != nil || !report.Clean() {
			return fmt.Errorf("the volume needs repair: %+v, %w", report, err)
		}
		if round == 1 {
			if err := checkOldestDiff(r.Volume); err != nil {
				return err
			}
			if err := errors.Join(r.commit(nil), r.resume(), r.cleaner.RemoveEmptySegments(background)); err != nil {
				return err
			}
		}
		if err := checkLedger(r.Volume); err != nil {
			return err
		}
		r.kill()
	}
	return nil
}

func honest(memdisk.Op, blockstore.Kind) bool { return false }

func TestPowerCutLosesNothingAcknowledged(t *testing.T) {
	wanted, cutsEach := 500, 1
	if thoroughTests {
		wanted, cutsEach = 20000, 4
	}
	tried, kinds := 0, map[string]bool{}
	var seen census
	// The test goes on until it has met each kind of block, and each of the operations that are rare.
	rare := []string{
		"remove segments", "remove journal", "write checkpoints", "remove checkpoints",
		"rename segments", "rename journal", "rename checkpoints", "rename spare-log",
	}
	hasMetAll := func() bool {
		isUnmet := func(kind string) bool { return !kinds[kind] }
		return !slices.ContainsFunc(rare, isUnmet) && min(seen.floats, seen.deltas, seen.deep, seen.stranded) > 0
	}
	for seed := uint64(0); tried < wanted || seed < 2 || !hasMetAll(); seed++ {
		require.True(t, seed < 10 || hasMetAll(), "the workload has only %v and %+v", kinds, seen)
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			h := record(t, seed, 300, honest)
			tried += cutsEach * len(h.moments)
			seen.add(h.seen)
			for _, m := range h.moments {
				kinds[filepath.Dir(m.op)] = true
			}
			require.NoError(t, h.firstFault(t, cutsEach))
		})
		require.False(t, t.Failed())
	}
	t.Logf("%d crash states", tried)
}

func TestPowerCutDuringAUsersJobLosesNothing(t *testing.T) {
	seeds, changed := uint64(1), int64(0)
	if thoroughTests {
		seeds = 20
	}
	for seed := uint64(0); seed < seeds || changed == 0; seed++ {
		require.True(t, seed < 10 || changed > 0, "no job has changed a block")
		h := recordMostly(t, 2*seed, 120, honest, func(w *workload) {
			[]func(){w.train, w.train, w.write, w.choosePolicy, w.changeOwner, w.rewriteForUser}[w.pick(6)]()
		})
		changed += h.changedForUser
		require.NoError(t, h.firstFault(t, 1))
	}
}

// Each flush is needed, and the test above would notice if one were left out.
func TestPowerCutFindsEachMissingFlush(t *testing.T) {
	for _, missing := range []memdisk.Op{memdisk.Sync, memdisk.SyncNames} {
		for _, of := range []blockstore.Kind{blockstore.Segment, blockstore.Journal, blockstore.Checkpoint} {
			t.Run(fmt.Sprint(missing, " of ", of), func(t *testing.T) {
				h := record(t, 0, 300, func(op memdisk.Op, kind blockstore.Kind) bool { return op == missing && kind == of })
				require.Error(t, h.firstFault(t, 1))
			})
		}
	}
}
