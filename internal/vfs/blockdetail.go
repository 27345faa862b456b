package vfs

import (
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
)

// BlockDetail describes one of a file's stored blocks, mostly with the fields of index.Block. Commands of other releases read
// it in this layout, which therefore never changes.
type BlockDetail struct {
	ID uint64
	// Offset is where the block starts in the file.
	Offset                                     int64
	PlainSize, StoredSize, AloneSize, PlainSum uint32
	Codec                                      codec.Codec
	Filter                                     codec.Filter
	Recipe                                     index.Recipe
	// Shared is as in volume.BlockInfo. InSnapshot means that the newest snapshot is known to have the block.
	Shared, InSnapshot bool
}

// Blocks describes up to maxBlocks of a file's committed blocks, from a block number on. It returns the number from which
// to continue, or zero at the end.
func (fs *FS) Blocks(ino Ino, from int64, maxBlocks int) (infos []BlockDetail, next int64, err error) {
	n, err := fs.nodes.pin(ino)
	if err != nil {
		return nil, 0, err
	}
	defer fs.nodes.unpin(n)
	newest := fs.txn.State().Snapshots.Newest()
	page, pageIsInSnapshot := int64(-1), false
	err = fs.scan(n, blocksFrom(max(from, 0)), func(c content) (err error) {
		if len(infos) == maxBlocks {
			next = c.number
			return index.ErrStop
		}
		b := c.stored
		if b.ID == 0 {
			return nil
		}
		if c.number/index.MapPageSize != page {
			page = c.number / index.MapPageSize
			pageIsInSnapshot, err = n.records.MapPageIsIn(newest, ino.InIndex(), page)
		}
		infos = append(infos, BlockDetail{
			ID: uint64(b.ID), Offset: c.number * fs.blockSize, PlainSize: b.PlainSize, StoredSize: b.StoredSize, AloneSize: b.AloneSize,
			PlainSum: b.PlainSum, Codec: b.Codec, Filter: b.Filter, Recipe: b.Recipe,
			Shared: b.References > 1 || pageIsInSnapshot, InSnapshot: pageIsInSnapshot,
		})
		return err
	}, nil)
	return infos, next, err
}
