package volume

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// nonceLedger has every key and nonce under which anything was sealed, whether or not it became durable.
type nonceLedger struct {
	t    *testing.T
	keys *crypt.Keyring

	mu       sync.Mutex // guards the fields below
	used     map[crypt.Use]bool
	counts   map[crypt.Purpose]int
	repeated []crypt.Purpose
	// nodes has the sealed nodes of index files, by the salt and the nonce with which they start.
	nodes map[string]string
}

func newNonceLedger(t *testing.T) *nonceLedger {
	l := &nonceLedger{t: t, used: map[crypt.Use]bool{}, counts: map[crypt.Purpose]int{}, nodes: map[string]string{}}
	l.keys = crypt.Watched(func(purpose crypt.Purpose, use crypt.Use) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.used[use] {
			l.repeated = append(l.repeated, purpose)
		}
		l.used[use] = true
		l.counts[purpose]++
	})
	return l
}

// readIndex enters the nodes of an index file, which derives its own keys.
func (l *nonceLedger) readIndex(r *rig) {
	const saltAndNonce, headerSize = 16 + 12, 4 + 32
	path := filepath.Join(filepath.Dir(r.store.IndexPath), "unlocked.db")
	require.NoError(l.t, os.WriteFile(path, r.metadataFiles()[blockstore.Name{}], 0o600))
	db, err := bbolt.Open(path, 0o600, nil)
	require.NoError(l.t, err)
	defer func() { require.NoError(l.t, db.Close()) }()
	l.mu.Lock()
	defer l.mu.Unlock()
	require.NoError(l.t, db.View(func(tx *bbolt.Tx) error {
		return tx.ForEach(func(_ []byte, bucket *bbolt.Bucket) error {
			return bucket.ForEach(func(_, node []byte) error {
				if len(node) <= headerSize {
					return nil
				}
				if earlier, seen := l.nodes[string(node[:saltAndNonce])]; seen && earlier != string(node) {
					l.repeated = append(l.repeated, "index")
				}
				l.nodes[string(node[:saltAndNonce])] = string(node)
				l.counts["index"]++
				return nil
			})
		})
	}))
}

func (l *nonceLedger) requireNoRepeat(purposes ...crypt.Purpose) {
	l.mu.Lock()
	defer l.mu.Unlock()
	require.Empty(l.t, l.repeated)
	for _, purpose := range append(purposes, "payload", "commit", "checkpoint", "index") {
		require.Greater(l.t, l.counts[purpose], 10, purpose)
	}
	l.t.Log(l.counts)
}

// sealEverything does the same work each time, so a nonce that came from the store's state would repeat.
func (l *nonceLedger) sealEverything(r *rig) {
	if r.disk.WriteOnce() {
		r.put("db", sample.Text.Make(1, 5*testBlock))
	} else {
		databaseOn(r).change(10, 10)
	}
	require.NoError(l.t, r.Sync())
	require.NoError(l.t, r.checkpoint())
	require.NoError(l.t, r.Compact())
	l.readIndex(r)
}

func TestNoNonceRepeatsAcrossPowerCuts(t *testing.T) {
	l, random := newNonceLedger(t), rand.New(rand.NewPCG(1, 2))
	r := newRig(t, asEncrypted(t, memdisk.New(64<<20)))
	r.store.keys = l.keys
	var images []memdisk.Image
	r.disk.Before(func(_ memdisk.Op, _ blockstore.Name, image func() memdisk.Image) error {
		images = append(images, image())
		return nil
	})
	r.open()
	l.sealEverything(r)
	r.kill()
	index := r.metadataFiles()[blockstore.Name{}]

	cuts := 15
	if thoroughTests {
		cuts = 500
	}
	for cut := range cuts {
		// The last image comes back again and again with its index file, as after a rollback of the whole store.
		image, index := images[len(images)-1], index
		if cut%3 > 0 {
			image, index = images[random.IntN(len(images))], nil
		}
		r.disk = image.AfterPowerCut(random)
		r.store.Disk = r.disk
		r.plant(blockstore.Name{}, index)
		r.open()
		l.sealEverything(r)
		r.kill()
	}
	l.requireNoRepeat("intent")
}

// The writer that has lost the store goes on sealing, with the commit number that its successor has taken.
func TestNoNonceRepeatsAcrossTakeOvers(t *testing.T) {
	l, disk := newNonceLedger(t), asEncrypted(t, memdisk.NewWriteOnce(64<<20))
	var old *rig
	for turn := range 12 {
		next := newObjectRig(t, disk)
		// Without a fence, as after a lease that was released, both writers seal a commit with one number.
		next.store.keys, next.store.TookOver = l.keys, turn%2 == 1
		next.open()
		l.sealEverything(next)
		if old != nil {
			require.NoError(t, old.write("db", 0, sample.Text.Make(1, 5*testBlock)))
			require.ErrorIs(t, old.Sync(), blockstore.ErrOtherWriter)
			old.kill()
		}
		old = next
	}
	old.requireClean()
	l.requireNoRepeat()
}

// A write that finds no room is made again in a spare file.
func TestNoNonceRepeatsOnAFullDisk(t *testing.T) {
	l := newNonceLedger(t)
	w := newWorkload(newRig(t, asEncrypted(t, memdisk.New(64<<20))), rand.New(rand.NewPCG(1, 2)).IntN)
	w.store.keys = l.keys
	w.withNeighbour()
	w.open()
	for range 12 {
		w.run(25)
		require.NoError(t, w.checkpoint())
		l.readIndex(w.rig)
	}
	l.requireNoRepeat()
}
