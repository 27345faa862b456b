package volume

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/delta"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

var (
	alice     = private.User{UID: 1000, Groups: []uint32{1000, 50}}
	wholeTree = []private.Ino{vfs.Root}
)

const bobUID = 1001

func (r *rig) giveTo(uid uint32, paths ...string) {
	for _, path := range paths {
		_, err := r.SetAttr(r.inoAt(path), AttrChange{UID: &uid})
		require.NoError(r.t, err)
	}
}

func (r *rig) useCodec(name string) {
	require.NoError(r.t, r.SetXattr(Root, "user.gpufs.codec", []byte(name), XattrOptions{}))
}

// payloadsOf returns how each of a file's blocks is stored, and where.
func (r *rig) payloadsOf(ino vfs.Ino) map[index.BlockID]string {
	found, err := r.files.AppendBlocks(nil, ino, txn.WholeFile)
	require.NoError(r.t, err)
	payloads := map[index.BlockID]string{}
	for _, b := range found {
		payloads[b.ID] = fmt.Sprint(b.Codec, b.Segment, b.Offset, b.StoredSize)
	}
	return payloads
}

func TestAUserRecompressesOnlyWhatIsTheirsAlone(t *testing.T) {
	const blocks = 5
	r := openRig(t)
	for i, name := range []string{"old", "own", "lent", "theirs"} {
		r.put(name, sample.Text.Make(uint64(i), blocks*testBlock))
		r.giveTo(alice.UID, name)
		if name == "old" {
			_, err := r.CreateSnapshot("s")
			require.NoError(t, err)
		}
	}
	require.NoError(t, r.copyFile("own", "own clone"))
	require.NoError(t, r.copyFile("lent", "their clone"))
	r.giveTo(alice.UID, "own clone")
	r.giveTo(bobUID, "theirs", "their clone")
	r.useCodec("zstd")
	require.NoError(t, r.Sync())
	before := map[string]map[index.BlockID]string{}
	for _, name := range []string{"old", "lent", "theirs"} {
		before[name] = r.payloadsOf(r.inoOf(name))
	}

	// The clone lies outside these trees.
	outcome, err := r.private().RecompressFor(alice, []private.Ino{r.inoOf("own")}, nil)
	require.NoError(t, err)
	require.Equal(t, [2]int64{0, blocks}, [2]int64{outcome.Changed, outcome.Held})

	// A file that is listed twice must not count as two holders.
	outcome, err = r.private().RecompressFor(alice, []private.Ino{vfs.Root, r.inoOf("lent")}, nil)
	require.NoError(t, err)
	require.Equal(t, [3]int64{5, blocks, 2 * blocks}, [3]int64{outcome.Files, outcome.Changed, outcome.Held})
	require.Less(t, outcome.StoredAfter, outcome.StoredBefore)
	require.Less(t, outcome.StoredBefore, r.stored())
	for name, payloads := range before {
		require.Equal(t, payloads, r.payloadsOf(r.inoOf(name)), name)
	}
	r.requireExactStoredSize("own")
	r.requireExactStoredSize("own clone")
	r.requireClean()
}

func TestTheCommitDecidesWhetherABlockIsAUsersAlone(t *testing.T) {
	intrusions := map[string]func(*rig){
		"clone":    func(r *rig) { assert.NoError(t, r.copyFile("tuned", "clone")) },
		"chown":    func(r *rig) { r.giveTo(bobUID, "tuned") },
		"snapshot": func(r *rig) { _, err := r.CreateSnapshot("s"); assert.NoError(t, err) },
	}
	for name, intrude := range intrusions {
		for _, job := range []string{"recompress", "delta"} {
			r := openRigForDeltas(t)
			require.NoError(t, r.txn.EnableFeatures(background, features.All()))
			model := sample.NewModel(1, 1, 20*testBlock)
			r.put("base", model.Safetensors(""))
			r.put("tuned", model.Next(1, 0.01).Safetensors(""))
			r.giveTo(alice.UID, "tuned")
			tops, before := []private.Ino{r.inoOf("tuned")}, r.payloadsOf(r.inoOf("tuned"))
			// The first report comes after the job has chosen a block, and before it has committed any.
			once := sync.OnceFunc(func() { intrude(r) })
			progress := func(int64, int64) error { once(); return nil }
			var outcome jobs.UserOutcome
			var err error
			if job == "delta" {
				outcome, err = r.private().DeltaFor(alice, tops, r.inoOf("base"), progress)
			} else {
				r.useCodec("lz4")
				outcome, err = r.private().RecompressFor(alice, tops, progress)
			}
			require.NoError(t, err)
			require.Positive(t, outcome.Held, "%s during %s", name, job)
			require.Equal(t, before, r.payloadsOf(tops[0]), "%s during %s", name, job)
			r.requireClean()
		}
	}
}

// Random clones, owners, overwrites and snapshots come between the jobs.
func TestUsersJobsNeverChangeWhatOthersHold(t *testing.T) {
	runs, changed := 8, int64(0)
	if thoroughTests {
		runs = 500
	}
	for seed := range uint64(runs) {
		r, random, names := openRig(t), rand.New(rand.NewPCG(seed, 0)), []string{"a", "b", "c", "d"}
		pick := func() string { return names[random.IntN(len(names))] }
		for i, name := range names {
			r.put(name, sample.Text.Make(uint64(i), 3*testBlock))
		}
		for step := range 40 {
			from, to := pick(), pick()
			switch random.IntN(8) {
			case 0:
				if from != to {
					require.NoError(t, r.copyFile(from, to))
				}
			case 1:
				r.giveTo(bobUID, to)
			case 2, 3:
				r.giveTo(alice.UID, to)
			case 4:
				_, err := r.CreateSnapshot(fmt.Sprint(step))
				require.NoError(t, err)
			default:
				require.NoError(t, r.write(to, int64(random.IntN(3))*testBlock, sample.Text.Make(random.Uint64N(4), testBlock)))
			}
			r.useCodec([]string{"lz4", "none"}[step%2])
			require.NoError(t, r.Sync())
			before := r.payloadsOfOthers(names)
			run := r.private().RecompressFor
			if step%3 == 0 {
				run = r.private().DedupFor
			}
			outcome, err := run(alice, wholeTree, nil)
			require.NoError(t, err)
			require.Equal(t, before, r.payloadsOfOthers(names), "seed %d, step %d", seed, step)
			changed += outcome.Changed
		}
		r.requireClean()
	}
	require.Positive(t, changed)
}

// payloadsOfOthers returns the payloads of all but Alice's live files.
func (r *rig) payloadsOfOthers(names []string) (all []map[index.BlockID]string) {
	for _, name := range names {
		attr, err := r.Attr(r.inoAt(name))
		require.NoError(r.t, err)
		if attr.UID != alice.UID {
			all = append(all, r.payloadsOf(vfs.Ino(attr.Ino)))
		}
		for _, s := range r.snapshotList() {
			all = append(all, r.payloadsOf(vfs.Ino(inSnapshot(s, attr.Ino))))
		}
	}
	return all
}

func TestAUsersJobEntersOnlyDirectoriesThatTheyMayList(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, testBlock)
	for _, mode := range []uint32{0o700, 0o711, 0o744, 0o705, 0o750, 0o755} {
		name := fmt.Sprintf("%o", mode)
		_, err := r.Create(Root, name, NewFile{Mode: syscall.S_IFDIR | mode, UID: bobUID, GID: 50})
		require.NoError(t, err)
		r.putAt(name+"/hers", data)
		r.putAt(name+"/his", data)
		r.giveTo(alice.UID, name+"/hers")
		r.giveTo(bobUID, name+"/his")
	}
	outcome, err := r.private().DedupFor(alice, wholeTree, nil)
	require.NoError(t, err)
	require.Equal(t, jobs.Outcome{Files: 2, LogicalBytes: 2 * testBlock, Changed: 1, StoredBefore: 2 * testBlock, StoredAfter: testBlock}, outcome.Outcome)
	require.Equal(t, r.payloadsOf(vfs.Ino(r.inoAt("750/hers"))), r.payloadsOf(vfs.Ino(r.inoAt("755/hers"))))
}

func TestAUsersDeltaUsesNoBaseThatTheyMayNotRead(t *testing.T) {
	r, tuned := rigWithModels(t)
	r.giveTo(alice.UID, "tuned")
	_, err := r.SetAttr(r.inoAt("base"), AttrChange{UID: new(uint32(bobUID)), Mode: new(uint32(0o600))})
	require.NoError(t, err)
	_, err = r.private().DeltaFor(alice, wholeTree, r.inoOf("base"), nil)
	require.ErrorIs(t, err, delta.ErrUnreadableBase)
	outcome, err := r.private().DeltaFor(alice, wholeTree, 0, nil)
	require.NoError(t, err)
	require.Zero(t, outcome.Changed)

	r.giveTo(alice.UID, "base")
	outcome, err = r.private().DeltaFor(alice, wholeTree, 0, nil)
	require.NoError(t, err)
	require.InDelta(t, len(tuned)/testBlock, outcome.Changed, 2)
	r.requireHas("tuned", tuned)
	r.requireClean()
}

func TestAUsersJobLetsOthersHaveATurn(t *testing.T) {
	r := openRig(t)
	r.recompressor.Turn, r.recompressor.BatchBytes = 0, 4*testBlock
	r.put("long", sample.Text.Make(1, 2000*testBlock))
	r.put("short", sample.Text.Make(2, testBlock))
	r.giveTo(alice.UID, "long")
	r.useCodec("none")
	short, other := r.inoAt("short"), make(chan error, 1)
	start := sync.OnceFunc(func() {
		go func() {
			_, err := r.Recompress([]Ino{short}, nil)
			other <- err
		}()
	})
	overtaken := false
	outcome, err := r.private().RecompressFor(alice, wholeTree, func(int64, int64) error {
		start()
		if !overtaken {
			select {
			case err := <-other:
				overtaken = true
				return err
			case <-time.After(10 * time.Millisecond):
			}
		}
		return nil
	})
	require.NoError(t, err)
	require.True(t, overtaken)
	require.EqualValues(t, 2000, outcome.Changed)
	r.requireExactStoredSize("long")
	r.requireClean()
}

func TestAUsersJobLeavesRootsRoom(t *testing.T) {
	r := newRig(t, memdisk.New(32<<20))
	r.open()
	r.private().KeepRoomForRoot(true)
	r.put("grows", bytes.Repeat([]byte("abcdefg"), 5<<20))
	r.giveTo(alice.UID, "grows")
	r.useCodec("none")
	_, err := r.private().RecompressFor(alice, wholeTree, nil)
	require.ErrorIs(t, err, errNoSpace)
	outcome, err := r.Recompress([]Ino{Root}, nil)
	require.ErrorIs(t, err, errNoSpace)
	require.Greater(t, outcome.Changed, int64(100))
	r.requireClean()
}
