package blocks

import (
	"errors"
	"syscall"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/store"
)

var errEngine = errors.New("the engine failed")

// ProvesDamage reports whether an error shows that stored bytes are wrong, missing or unreadable. An error that comes
// from this process or machine, such as a failed engine or a lack of descriptors, memory or permission, says nothing
// about the store.
func (s *Store) ProvesDamage(err error) bool {
	if errors.Is(err, errEngine) {
		return false
	}
	// These stand for a bad sector, and for the checksum and structure errors of the filesystem below.
	badMedium := errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EBADMSG) || errors.Is(err, syscall.EUCLEAN)
	return store.IsLost(err) || errors.Is(err, codec.ErrDamaged) || badMedium && !s.backing.Remote
}

// IsOutage reports whether a read has failed because a remote store does not answer. The next block would fail in the
// same way, so work on many blocks must stop, and must not report damage.
func (s *Store) IsOutage(err error) bool {
	damaged := store.IsLost(err) || errors.Is(err, codec.ErrDamaged) || errors.Is(err, index.ErrDamaged)
	return s.backing.Remote && err != nil && !damaged
}

// evict makes the next read of a block's payload bypass the store's local cache.
func (s *Store) evict(b index.Block) {
	s.backing.Evict(blockstore.Name{Kind: blockstore.Segment, Number: b.Segment}, b.Offset, b.Extent())
}
