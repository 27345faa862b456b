package volume

import (
	"cmp"
	"errors"
	"path/filepath"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
)

// Store describes where a volume lives.
type Store struct {
	Disk       blockstore.Disk
	Superblock blockstore.Superblock
	// Reserved is the space that the disk already holds back with its Reserve method.
	Reserved  int64
	IndexPath string
	// PrivateIndex means that the index file is this process's cache and no part of the store. It is written even if the
	// volume is read-only.
	PrivateIndex bool
	// TookOver means that the previous writer did not unmount, and may still be running.
	TookOver bool

	// store.Store documents these. They are behind pointers so that a Store stays comparable.
	otherBytes *func() int64
	indexRoom  *index.Room
	capped     *blockstore.Capped
	unlimited  blockstore.Disk
	keys       *crypt.Keyring
	// backup is nil, or is where to find good copies of damaged blocks.
	backup *private.Backup
}

// StoreIn describes a store in a local folder.
func StoreIn(f *blockstore.Folder) Store {
	return Store{
		Disk: f, Superblock: f.Superblock, Reserved: f.Reserved(), IndexPath: filepath.Join(f.Path, "index.db"),
		otherBytes: new(f.OtherBytesAllocated),
	}
}

// Limit makes the store full at a size in bytes. others returns the size of the store's files that are not on the Disk.
func (s *Store) Limit(bytes int64, others func() int64) error {
	capped, err := blockstore.Cap(s.Disk, bytes, s.Reserved, others)
	if err != nil {
		return err
	}
	s.unlimited = cmp.Or(s.unlimited, s.Disk)
	s.Disk, s.capped, s.indexRoom = capped, capped, new(index.Room(capped.Room))
	return nil
}

func (v privateVolume) SetLimit(bytes int64) error {
	capped := v.txn.Store.Cap
	if capped == nil {
		return errors.New("the volume's store has no limit to change; call Store.Limit before Open")
	}
	if err := capped.SetLimit(bytes); err != nil {
		return err
	}
	// The reserve may have a surplus that the new limit does not allow, or may be able to grow at last.
	return v.Settle()
}

func (s *Store) internal() *store.Store {
	converted := &store.Store{
		Properties: store.PropertiesOf(s.Disk), Disk: s.Disk, Unlimited: cmp.Or(s.unlimited, s.Disk), Superblock: s.Superblock,
		Reserved: s.Reserved, IndexPath: s.IndexPath, PrivateIndex: s.PrivateIndex, TookOver: s.TookOver, Cap: s.capped,
		Keys: s.keys,
	}
	if s.otherBytes != nil {
		converted.OtherBytes = *s.otherBytes
	}
	if s.indexRoom != nil {
		converted.IndexRoom = *s.indexRoom
	}
	return converted
}

// Bounds of a memory budget, in bytes.
const (
	DefaultMemory = 1 << 30
	MinMemory     = blocks.MinMemory
)

// Memory is a volume's write buffers and read cache.
type Memory struct {
	parts *blocks.Memory
	kept  *kept.Memory // nil unless Keep was called
}

// NewMemory maps the buffers for a budget in bytes. A page costs nothing until it is used.
func NewMemory(budget int) (*Memory, error) {
	parts, err := blocks.NewMemory(budget)
	if err != nil {
		return nil, err
	}
	return &Memory{parts: parts}, nil
}

func (m privateMemory) Keep(k *kept.Memory) error {
	if err := m.parts.Keep(k); err != nil {
		return err
	}
	m.kept = k
	return nil
}

// BlockBuffers returns the memory of the uncompressed blocks that the engine reads and fills, which it may want to pin.
func (m *Memory) BlockBuffers() []byte { return m.parts.PlainBuffers() }

// Free unmaps the buffers. Call it after the volume and the engine are closed.
func (m *Memory) Free() { m.parts.Free() }
