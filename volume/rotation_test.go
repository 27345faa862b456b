package volume

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/residue"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
)

// rotationRig is an encrypted volume that knows what its files should have.
type rotationRig struct {
	*rig
	want map[string][]byte
}

func newRotationRig(t *testing.T, disk *memdisk.Disk) *rotationRig {
	r := &rotationRig{newRig(t, disk), map[string][]byte{}}
	require.NoError(t, disk.WriteFeatures(blockstore.Features(features.All().Union(features.Of(features.Encryption)))))
	r.store.keys, r.store.PrivateIndex = crypt.InMemory(), disk.WriteOnce()
	r.open()
	return r
}

func (r *rotationRig) add(name string, size int) {
	r.want[name] = sample.Random.Make(uint64(len(r.want)), size)
	r.put(name, r.want[name])
}

func (r *rotationRig) remove(name string) {
	require.NoError(r.t, errors.Join(r.Remove(Root, name, false), r.Sync()))
	delete(r.want, name)
}

// populate leaves live and dead bytes in several segments, a snapshot, a checkpoint and a journal.
func (r *rotationRig) populate(size int) {
	r.add("first", size)
	r.add("only in the snapshot", size/4)
	_, err := r.CreateSnapshot("before")
	require.NoError(r.t, err)
	require.NoError(r.t, r.checkpoint())
	r.remount()
	r.add("second", size)
	r.add("dead", size/2)
	r.remove("only in the snapshot")
	r.remove("dead")
	require.NoError(r.t, r.Settle())
}

// eachFile calls a function with every file of the store, including those that the volume does not need.
func (r *rotationRig) eachFile(each func(name string, data []byte)) {
	for _, kind := range append(blockstore.Kinds[:], "intents", "spare-segments", "spare-log") {
		sizes, err := r.disk.List(kind, 0)
		require.NoError(r.t, err)
		for number, size := range sizes {
			name, data := blockstore.Name{Kind: kind, Number: number}, make([]byte, size)
			file, err := r.disk.Open(name)
			require.NoError(r.t, err)
			require.NoError(r.t, file.ReadPieces([][]byte{data}, 0))
			each(name.String(), data)
		}
	}
	paths, err := filepath.Glob(r.store.IndexPath + "*")
	require.NoError(r.t, err)
	for _, path := range paths {
		data, err := os.ReadFile(path)
		require.NoError(r.t, err)
		each(filepath.Base(path), data)
	}
}

func (r *rotationRig) ciphertext() residue.Pieces {
	pieces := residue.Pieces{}
	r.eachFile(pieces.Add)
	require.NotEmpty(r.t, pieces)
	return pieces
}

func (r *rotationRig) begin() {
	began, err := r.private().RotateKey()
	require.NoError(r.t, err)
	require.True(r.t, began)
}

func (r *rotationRig) finish() {
	again := r.rotation.Run(background)
	status := r.private().KeyStatus()
	require.True(r.t, again == 0 && !status.Rotating, "%+v", status)
}

func (r *rotationRig) requireWhole() {
	for name, data := range r.want {
		r.requireHas(name, data)
	}
	r.requireClean()
}

// requireRotated checks that no old ciphertext remains, even after a power cut, and that the new key alone opens everything.
func (r *rotationRig) requireRotated(old residue.Pieces) {
	require.Len(r.t, r.store.keys.Generations(), 1)
	r.requireWhole()
	r.cutPower(r.disk.Image(), 1)
	r.eachFile(func(name string, data []byte) { require.Empty(r.t, old.Find(data), "%s has old ciphertext", name) })
	require.NoError(r.t, os.Remove(r.store.IndexPath))
	r.open()
	r.requireWhole()
}

func (r *rotationRig) cutPower(image memdisk.Image, seed uint64) {
	r.kill()
	if r.disk.WriteOnce() {
		// A bucket has nothing that is not durable.
		r.disk = image.AfterKill()
	} else {
		r.disk = image.AfterPowerCut(rand.New(rand.NewPCG(seed, 0)))
	}
	r.store.Disk, r.store.Reserved = r.disk, image.Reserved()
}

func TestTheOldKeyOpensNothingAfterARotation(t *testing.T) {
	for name, disk := range map[string]*memdisk.Disk{"folder": memdisk.New(64 << 20), "bucket": memdisk.NewWriteOnce(64 << 20)} {
		t.Run(name, func(t *testing.T) {
			r := newRotationRig(t, disk)
			r.populate(700 << 10)
			for n := range 8 {
				// In a folder, these open the intent log.
				require.NoError(t, r.write("first", int64(n*200), r.want["first"][n*200:][:200]))
				require.NoError(t, r.txn.SyncWrites(background))
			}
			require.Equal(t, disk.WriteOnce(), len(r.numbers("intents")) == 0)
			old, oldKey := r.ciphertext(), r.store.keys.Only(1)
			require.Zero(t, r.private().KeyStatus().Ended)

			r.begin()
			require.True(t, r.private().KeyStatus().Rotating)
			r.finish()
			r.requireRotated(old)
			status := r.private().KeyStatus()
			require.EqualValues(t, 2, status.Generation)
			require.NotZero(t, status.Ended)

			r.close()
			_, err := txn.IndexFile(r.store.IndexPath, r.store.Superblock.ID, oldKey).Open(true)
			require.ErrorIs(t, err, index.ErrDamaged)
			r.store.keys, r.options.ReadOnly = oldKey, true
			require.Error(t, r.tryOpen())
		})
	}
}

func TestAPlainStoreHasNoKeyToRotate(t *testing.T) {
	r := openRig(t)
	_, err := r.private().RotateKey()
	require.ErrorContains(t, err, "not encrypted")
	require.Zero(t, r.private().KeyStatus())
}

func TestARotationResumesAfterAPowerCutAtAnyStep(t *testing.T) {
	stride := 4
	if thoroughTests {
		stride = 1
	}
	for cutAt, wasCut := 0, true; wasCut; cutAt += stride {
		t.Run(fmt.Sprint(cutAt), func(t *testing.T) {
			wasCut = false
			r := newRotationRig(t, memdisk.New(16<<20))
			r.populate(40 << 10)
			old := r.ciphertext()
			var image memdisk.Image
			steps := 0
			r.disk.Before(func(_ memdisk.Op, _ blockstore.Name, now func() memdisk.Image) error {
				steps++
				if steps <= cutAt {
					return nil
				}
				if !wasCut {
					image, wasCut = now(), true
				}
				return syscall.EIO
			})
			if _, err := r.private().RotateKey(); err == nil {
				r.rotation.Run(background)
			}
			if !wasCut {
				return
			}
			r.cutPower(image, uint64(cutAt))
			r.open()
			r.requireWhole()
			if r.store.keys.Current() == 1 {
				r.begin()
			}
			r.finish()
			r.requireRotated(old)
		})
	}
}

func TestARotationWaitsForACopyAndKeepsItsProgress(t *testing.T) {
	r := newRotationRig(t, memdisk.New(64<<20))
	r.populate(100 << 10)
	old := r.ciphertext()
	hold, err := r.private().HoldSegments()
	require.NoError(t, err)
	hold.KeepOnly(r.numbers(blockstore.Segment)[:1])
	r.begin()
	require.NotZero(t, r.rotation.Run(background))
	status := r.private().KeyStatus()
	require.Contains(t, status.Waiting, "copy")
	require.True(t, status.Rotating && 0 < status.DoneBytes && status.DoneBytes < status.TotalBytes, "%+v", status)

	r.remount()
	require.Equal(t, status.DoneBytes, r.private().KeyStatus().DoneBytes)
	began, err := r.private().RotateKey()
	require.NoError(t, err)
	require.False(t, began)
	r.finish()
	require.Less(t, r.Activity().BytesMoved, status.TotalBytes)
	r.requireRotated(old)
}

func TestARotationKeepsTheOldKeyForWhatItCannotRead(t *testing.T) {
	for name, spoil := range map[string]func(r *rotationRig, segment uint64){
		"flipped": func(r *rotationRig, segment uint64) { r.flip(blockstore.Segment, segment, 100) },
		"lost": func(r *rotationRig, segment uint64) {
			require.NoError(t, r.disk.Remove(blockstore.Name{Kind: blockstore.Segment, Number: segment}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRotationRig(t, memdisk.New(64<<20))
			r.add("damaged", 20<<10)
			r.remount()
			r.add("sound", 20<<10)
			old := r.ciphertext()
			r.close()
			spoil(r, r.numbers(blockstore.Segment)[0])
			r.open()

			r.begin()
			require.NotZero(t, r.rotation.Run(background))
			require.ErrorContains(t, r.private().KeyStatus().Problem, "gpufs scrub")
			require.Len(t, r.store.keys.Generations(), 2)
			r.remove("damaged")
			r.finish()
			r.requireRotated(old)
		})
	}
}

// The neighbour makes the volume recycle segments as spare files, and write into them in place.
func TestARotationWipesRecycledSegments(t *testing.T) {
	r := newRotationRig(t, memdisk.New(64<<20))
	r.populate(600 << 10)
	r.add("hole", 600<<10)
	old := r.ciphertext()
	r.disk.SetNeighbour(true)
	r.remove("hole")
	require.NoError(t, unlessFull(r.maintain(txn.DiskFull)))
	r.begin()
	r.rotation.Run(background)
	if problem := r.private().KeyStatus().Problem; problem != nil {
		require.ErrorIs(t, problem, syscall.ENOSPC)
	}
	r.requireWhole()
	// Whatever became of the rotation, deleting still works.
	r.remove("second")
	r.disk.SetNeighbour(false)
	r.finish()
	r.requireRotated(old)
}

func unlessFull(err error) error {
	if blockstore.IsFull(err) {
		return nil
	}
	return err
}

func TestARotationNeedsLittleFreeSpace(t *testing.T) {
	r := newRotationRig(t, memdisk.New(10<<20))
	const size = 128 << 10
	for n := 0; ; n++ {
		name, data := fmt.Sprint(n), sample.Random.Make(uint64(n), size)
		if err := r.write(name, 0, data); err != nil {
			require.Equal(t, errNoSpace, err)
			_ = r.Remove(Root, name, false) // it may not have been made
			break
		}
		r.want[name] = data
		require.NoError(t, r.Settle())
	}
	require.Greater(t, len(r.want)*size, 5<<20)
	old := r.ciphertext()
	r.begin()
	r.rotation.Run(background)
	if status := r.private().KeyStatus(); status.Rotating {
		require.ErrorIs(t, status.Problem, syscall.ENOSPC)
		require.NotZero(t, status.DoneBytes)
	}
	for n := range 4 {
		r.remove(fmt.Sprint(n * 10))
	}
	r.finish()
	r.requireRotated(old)
}

func TestARotationEndsWhileFilesAreWrittenAndRead(t *testing.T) {
	r := newRotationRig(t, memdisk.New(64<<20))
	r.populate(300 << 10)
	r.options.manual = false
	r.remount()
	old := r.ciphertext()

	stop := make(chan struct{})
	var working sync.WaitGroup
	failures, written := make([]error, 2), make([][]byte, 2)
	for n := range failures {
		working.Go(func() {
			for round := uint64(0); failures[n] == nil; round++ {
				written[n] = sample.Random.Make(round, 3*testBlock)
				got, err := r.read("second", 0, len(r.want["second"]))
				if err == nil && string(got) != string(r.want["second"]) {
					err = errors.New("a read gave other bytes")
				}
				failures[n] = errors.Join(err, r.write(fmt.Sprint("busy", n), 0, written[n]), r.txn.SyncWrites(background))
				select {
				case <-stop:
					return
				case <-time.After(time.Millisecond):
				}
			}
		})
	}
	for range 2 {
		r.begin()
		require.Eventually(t, func() bool { return !r.private().KeyStatus().Rotating }, time.Minute, 5*time.Millisecond)
	}
	close(stop)
	working.Wait()
	require.NoError(t, errors.Join(append(failures, r.Sync())...))
	r.want["busy0"], r.want["busy1"] = written[0], written[1]
	r.options.manual = true
	r.remount()
	r.requireRotated(old)
}
