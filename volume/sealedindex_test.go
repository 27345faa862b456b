package volume

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/txn"
)

// rigWithSealedIndex returns an open volume whose index file has a file named "secret-name".
func rigWithSealedIndex(t *testing.T) *rig {
	r := newRig(t, memdisk.New(64<<20))
	require.NoError(t, r.disk.WriteFeatures(blockstore.Features(features.Of(features.Encryption))))
	r.store.keys = crypt.InMemory()
	r.open()
	r.put("secret-name", []byte("contents"))
	require.NoError(t, r.txn.FlushIndex(background))
	return r
}

func TestAnUnusableSealedIndexIsRebuiltSealed(t *testing.T) {
	build := func(t *testing.T, r *rig, keys *crypt.Keyring) {
		x, err := txn.IndexFile(r.store.IndexPath, r.store.Superblock.ID, keys).Build(1, func(func([]byte) error) error { return nil })
		require.NoError(t, err)
		require.NoError(t, x.Close())
	}
	for name, spoil := range map[string]func(*testing.T, *rig){
		"a plain file": func(t *testing.T, r *rig) { build(t, r, nil) },
		"another key":  func(t *testing.T, r *rig) { build(t, r, crypt.InMemory()) },
		"a generation that the store lacks": func(t *testing.T, r *rig) {
			keys := crypt.InMemory()
			_, err := keys.BeginRotation()
			require.NoError(t, err)
			build(t, r, keys)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := rigWithSealedIndex(t)
			r.remount()
			require.True(t, r.txn.Recovery.UsedIndexFile)
			r.close()
			spoil(t, r)
			r.open()
			require.ErrorIs(t, r.txn.Recovery.IndexProblem, index.ErrDamaged)
			r.requireHas("secret-name", []byte("contents"))
			r.requireClean()
			r.remount()
			require.True(t, r.txn.Recovery.UsedIndexFile)
			raw, err := os.ReadFile(r.store.IndexPath)
			require.NoError(t, err)
			require.False(t, bytes.Contains(raw, []byte("secret-name")))
		})
	}
}

func TestResealingTheIndexWaitsForRoomAndKeepsLaterCommits(t *testing.T) {
	r := rigWithSealedIndex(t)
	old := r.store.keys.Current()
	_, err := r.store.keys.BeginRotation()
	require.NoError(t, err)
	// A new file starts with some free pages, and these names need more.
	for i := range 1000 {
		require.NoError(t, r.write(fmt.Sprintf("%0250d", i), 0, nil))
	}
	r.put("unflushed", []byte("not flushed to the index"))
	// A crash during an earlier attempt leaves such a file.
	require.NoError(t, os.WriteFile(r.store.IndexPath+".new", []byte("half"), 0o600))

	r.txn.Index.LimitGrowth(func() (int64, bool) { return 0, true })
	err = r.txn.ResealIndex(background)
	require.True(t, blockstore.IsFull(err), "%v", err)
	require.ErrorContains(t, err, "free about")
	r.txn.Index.LimitGrowth(func() (int64, bool) { return 0, false })
	require.NoError(t, r.txn.ResealIndex(background))
	r.put("later", []byte("contents"))
	r.kill()

	files, err := filepath.Glob(r.store.IndexPath + "*")
	require.NoError(t, err)
	require.Equal(t, []string{r.store.IndexPath}, files)
	_, err = txn.IndexFile(r.store.IndexPath, r.store.Superblock.ID, r.store.keys.Only(old)).Open(true)
	require.ErrorIs(t, err, index.ErrDamaged)
	r.open()
	require.True(t, r.txn.Recovery.UsedIndexFile)
	r.requireHas("unflushed", []byte("not flushed to the index"))
	r.requireHas("later", []byte("contents"))
	r.requireClean()
}
