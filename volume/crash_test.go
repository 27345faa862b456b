package volume

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/vfs"
)

// keptRig is a rig whose memory is kept.
type keptRig struct {
	*rig
	memory *kept.Memory
}

func keep(r *rig) keptRig {
	memory, err := kept.New()
	require.NoError(r.t, err)
	r.t.Cleanup(func() {
		r.kill()
		require.NoError(r.t, memory.Close())
	})
	require.NoError(r.t, r.options.Memory.private().Keep(memory))
	return keptRig{r, memory}
}

func openKeptRig(t tester) keptRig {
	r := keep(newRig(t, memdisk.New(64<<20)))
	r.open()
	return r
}

// remains are what a killed daemon leaves behind.
type remains struct {
	disk      memdisk.Image
	indexFile []byte
	// before names the operation on the store that was about to begin, if any.
	before string
	// memory has the parts of each kept file that are in use, by their offsets.
	memory map[kept.Name]map[int64][]byte
}

func (r keptRig) remains() remains { return r.remainsWith(r.disk.Image()) }

func (r keptRig) remainsWith(disk memdisk.Image) remains {
	left := remains{disk: disk, memory: map[kept.Name]map[int64][]byte{}}
	left.indexFile, _ = os.ReadFile(r.store.IndexPath) // a missing file is an index that is lost
	for name, file := range r.memory.Files() {
		left.memory[name] = map[int64][]byte{}
		for end := int64(0); ; {
			start, err := file.Seek(end, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) {
				break
			}
			end, err = file.Seek(start, unix.SEEK_HOLE)
			require.NoError(r.t, err)
			left.memory[name][start] = make([]byte, end-start)
			_, err = file.ReadAt(left.memory[name][start], start)
			require.NoError(r.t, err)
		}
	}
	return left
}

// become ends the rig's volume, and replaces its store and its memory.
func (r keptRig) become(left remains) {
	r.disk.Before(nil)
	r.kill()
	r.disk = left.disk.AfterKill()
	r.store.Disk, r.store.Reserved = r.disk, left.disk.Reserved()
	require.NoError(r.t, os.RemoveAll(r.store.IndexPath))
	if left.indexFile != nil {
		require.NoError(r.t, os.WriteFile(r.store.IndexPath, left.indexFile, 0o600))
	}
	for name, parts := range left.memory {
		require.NoError(r.t, r.memory.Clear(name, 0))
		for at, part := range parts {
			_, err := r.memory.File(name).WriteAt(part, at)
			require.NoError(r.t, err)
		}
	}
}

// crash kills the volume, and opens it again.
func (r keptRig) crash() {
	r.become(r.remains())
	r.open()
}

// cutPower is like crash, and also loses the redo log, and any of the store's writes that were not flushed.
func (r keptRig) cutPower(random *rand.Rand) {
	left := r.remains()
	left.disk, left.memory = left.disk.AfterPowerCut(random).Image(), map[kept.Name]map[int64][]byte{kept.Redo: nil}
	r.become(left)
	r.open()
}

// remainsDuring returns what a kill would have left before each operation on the store that wanted chooses, while a function ran.
func (r keptRig) remainsDuring(wanted func() bool, run func()) (all []remains) {
	r.disk.Before(func(op memdisk.Op, name blockstore.Name, image func() memdisk.Image) error {
		if wanted() {
			left := r.remainsWith(image())
			left.before = fmt.Sprint(op, " ", name.Kind)
			all = append(all, left)
		}
		return nil
	})
	run()
	r.disk.Before(nil)
	return all
}

// details lists all that the kernel may have cached of a directory and its files, and that the model leaves out.
func details(t tester, v *Volume, dir Ino) string {
	var out strings.Builder
	describe := func(ino Ino) {
		a, err := v.files.Attr(vfs.Ino(ino))
		require.NoError(t, err)
		policy, err := v.files.Policy(vfs.Ino(ino))
		require.NoError(t, err)
		fmt.Fprintln(&out, ino, a.Links, a.UID, a.GID, a.Size, a.Parent, a.LastOffset, a.XattrListBytes, policy.ChosenBy, policy.Delta, policy.Dedup,
			a.Atime.UnixNano(), a.Mtime.UnixNano(), a.Ctime.UnixNano(), a.Birth.UnixNano())
	}
	describe(dir)
	var entries []Entry
	require.NoError(t, v.ReadDir(dir, 0, func(e Entry, _ func() (Attr, error)) bool {
		entries = append(entries, e)
		return true
	}))
	for _, e := range entries {
		fmt.Fprintf(&out, "%+v: ", e)
		if e.Type == unix.S_IFDIR {
			out.WriteString(details(t, v, e.Ino))
		} else {
			describe(e.Ino)
		}
	}
	return out.String()
}

// requireSurvives opens what a kill has left. It must be in one of the allowed states, and must stay in that state through a kill
// during the recovery, and through a power cut after the next commit.
func (r keptRig) requireSurvives(random *rand.Rand, left remains, allowed []string, wantedDetails string) {
	var state string
	requireState := func() {
		require.NoError(r.t, r.private().ReplayFailure())
		require.Empty(r.t, r.txn.Recovery.SetAside)
		got, err := stateOf(r.Volume)
		require.NoError(r.t, err)
		require.Contains(r.t, allowed, got)
		state, allowed = got, []string{got}
		if wantedDetails != "" {
			require.Equal(r.t, wantedDetails, details(r.t, r.Volume, Root))
		}
	}
	r.become(left)
	again := r.remainsDuring(func() bool { return true }, func() {
		r.open()
		requireState()
		require.NoError(r.t, r.Sync())
	})
	if len(again) > 0 && random.IntN(2) == 0 {
		r.become(again[random.IntN(len(again))])
		r.open()
		requireState()
		require.NoError(r.t, r.Sync())
	}
	requireState()
	r.txn.Recovery.IndexProblem = nil
	r.requireClean()
	if r.disk.WriteOnce() {
		return
	}
	r.cutPower(random)
	r.requireState(state)
}

func TestCrashLosesNothingAcknowledged(t *testing.T) {
	kinds := map[string]func(t *testing.T) *rig{
		"folder": func(t *testing.T) *rig { return newRig(t, memdisk.New(64<<20)) },
		"bucket": func(t *testing.T) *rig { return newObjectRig(t, memdisk.NewWriteOnce(64<<20)) },
	}
	kinds["full disk"], kinds["small syncs"] = kinds["folder"], kinds["folder"]
	names := []string{"folder", "bucket", "full disk", "small syncs", "encrypted bucket", "encrypted small syncs"}
	if thoroughTests {
		names = append(names, "encrypted folder", "encrypted full disk")
	}
	for _, name := range names {
		kind, encrypted := strings.CutPrefix(name, "encrypted ")
		t.Run(name, func(t *testing.T) {
			eachSeed(t, 1, 60, func(t *testing.T, random *rand.Rand) {
				r, successor := keep(kinds[kind](t)), keep(kinds[kind](t))
				if encrypted {
					asEncrypted(t, r.disk)
				}
				w := newWorkload(r.rig, random.IntN)
				successor.options.reclaimStep = r.options.reclaimStep
				// A bucket's lease tells a daemon that the last one has crashed.
				successor.store.TookOver = kind == "bucket"
				if kind == "full disk" {
					w.withNeighbour()
					successor.store.indexRoom = w.store.indexRoom
				}
				w.open()
				steps := w.steps()
				steps["crash"] = func() {
					clear(w.held)
					r.crash()
					require.NoError(t, w.private().ReplayFailure())
					w.requireSameTree()
				}
				names := slices.Sorted(maps.Keys(steps))
				// Operations on the store come from several goroutines, in any order, so they must not draw from the workload's numbers.
				sampling := rand.New(rand.NewPCG(random.Uint64(), 0))
				var mu sync.Mutex
				sometimes := func() bool {
					mu.Lock()
					defer mu.Unlock()
					return sampling.IntN(12) == 0
				}
				count := 250
				if encrypted && !thoroughTests {
					count = 80
				}
				for range count {
					step, before := steps[names[random.IntN(len(names))]], w.state()
					if kind == "small syncs" && random.IntN(4) > 0 {
						step = w.writeAndSync
					}
					during := r.remainsDuring(sometimes, step)
					for _, left := range during {
						successor.requireSurvives(sampling, left, []string{before, w.state()}, "")
					}
					if sampling.IntN(5) == 0 {
						successor.requireSurvives(sampling, r.remains(), []string{w.state()}, details(t, w.Volume, Root))
					}
				}
			})
		})
	}
}
