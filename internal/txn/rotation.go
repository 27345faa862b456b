package txn

import (
	"errors"
	"io/fs"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/store"
)

// These are the steps of a master key's rotation that concern the reserve and local files. Package rotate gives their order.

// forgetRotatedKeys is for a machine that was away during a rotation. Its local index may be sealed in part under a key that is gone.
func forgetRotatedKeys(backing *store.Store) error {
	if backing.Keys == nil {
		return nil
	}
	return backing.ForgetBefore(backing.Keys.Generations()[0], false)
}

// isRotating reports whether a rotation is unfinished.
func isRotating(backing *store.Store) bool {
	return backing.Keys != nil && len(backing.Keys.Generations()) > 1
}

// WipeSpares overwrites the reserve's spare files with zeros. Until StopWiping, the same happens to each segment that is recycled.
func (c *Claims) WipeSpares() error {
	c.space.WipeRecycled(true)
	return c.space.WipeSpares()
}

// StopWiping lets recycled segments keep their bytes again.
func (c *Claims) StopWiping() { c.space.WipeRecycled(false) }

// IsReserveShort refills the reserve as far as the disk allows, and reports whether it still lacks more than the given bytes.
func (c *Claims) IsReserveShort(bytes int64) bool {
	c.UpdateReserve()
	if _, unclaimed := c.space.Usage(); unclaimed >= -bytes {
		return false
	}
	c.space.Fit()
	_, unclaimed := c.space.Usage()
	return unclaimed < -bytes
}

// SyncRemovals makes sure that a power cut brings back no file that was removed.
func (m *Manager) SyncRemovals() error { return m.syncNames(blockstore.Kinds[:]...) }

// syncNames passes over a kind of which the store has never had a file, and so has no folder.
func (m *Manager) syncNames(kinds ...blockstore.Kind) error {
	for _, kind := range kinds {
		if err := m.Store.Disk.SyncNames(kind); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
