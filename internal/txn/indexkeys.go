package txn

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/text/human"
)

const indexPurpose crypt.Purpose = "index"

// indexKeys implements index.Keys.
type indexKeys struct{ ring *crypt.Keyring }

func (k indexKeys) Generation() uint32 { return uint32(k.ring.Current()) }

func (k indexKeys) Derive(generation uint32, salt []byte) ([]byte, error) {
	key, err := k.ring.Derive(crypt.Generation(generation), indexPurpose, salt)
	if errors.Is(err, crypt.ErrNoGeneration) {
		// A machine that was away during a rotation has such a file.
		err = fmt.Errorf("%w: %w", index.ErrDamaged, err)
	}
	return key, err
}

// IndexFile describes the index file of a store. keys is nil for a plain store.
func IndexFile(path string, id [16]byte, keys *crypt.Keyring) index.File {
	file := index.File{Path: path, ID: id}
	if keys != nil {
		file.Keys = indexKeys{keys}
	}
	return file
}

func (d *Metadata) indexFile() index.File {
	return IndexFile(d.backing.IndexPath, d.backing.Superblock.ID, d.backing.Keys)
}

// ResealIndex puts the index file under the current master key. Once it has succeeded, no older key opens any part of
// that file, even after a power cut. It needs room for a second file, and fails as on a full disk without that.
func (m *Manager) ResealIndex(ctx context.Context) error {
	if !m.WritesIndex() {
		return nil
	}
	if err := m.flushing.Lock(ctx); err != nil {
		return err
	}
	defer m.flushing.Unlock()
	switch err := m.writeIndexFile(m.Index.Reseal); {
	case blockstore.IsFull(err):
		live, _ := m.Index.Usage()
		return fmt.Errorf("%w; free about %s for a second copy of %s", err, human.Bytes(live), m.backing.IndexPath)
	case err != nil:
		return err
	}
	// The index does not flush the renaming of a new file, be it this one or that of an earlier compaction.
	folder, err := os.Open(filepath.Dir(m.backing.IndexPath))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
