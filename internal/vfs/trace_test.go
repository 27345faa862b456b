package vfs

import (
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/txn"
)

func TestChangeWithoutARecordMakesTheReplayFail(t *testing.T) {
	k, err := kept.New()
	require.NoError(t, err)
	defer func() { require.NoError(t, k.Close()) }()
	memory, err := blocks.NewMemory(blocks.MinMemory)
	require.NoError(t, err)
	defer memory.Free()
	require.NoError(t, memory.Keep(k))
	disk, indexPath := memdisk.New(64<<20), filepath.Join(t.TempDir(), "index.db")
	open := func() *txn.Manager {
		m, err := txn.Open(
			&store.Store{Disk: disk, Unlimited: disk, IndexPath: indexPath, Superblock: blockstore.Superblock{BlockSize: blockstore.MinBlockSize}},
			txn.Options{Blocks: blocks.Options{Engine: codec.CPU{}, Memory: memory}, Logger: slog.New(slog.DiscardHandler), Manual: true, UseRedoLog: true})
		require.NoError(t, err)
		return m
	}

	m := open()
	fs, err := New(m, Options{})
	require.NoError(t, err)
	root, err := fs.nodes.pin(Root)
	require.NoError(t, err)
	require.NoError(t, fs.update(t.Context(), 0, func(c change) error {
		root.mu.Lock()
		defer root.mu.Unlock()
		c.markChanged(root)
		return nil
	}))
	require.NoError(t, m.Close())

	m = open()
	require.ErrorContains(t, m.Redo.Loss(), "without a record")
	require.NoError(t, m.Close())
}
