package volume

import (
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/transfer"
	"github.com/gpufs/gpufs/internal/vfs"
)

func (f privateFile) ReadStored(batch *transfer.Batch) (size int64, err error) {
	size, err = f.file.ReadStored(f.ctx, batch)
	return size, publicError(err)
}

func (f privateFile) WriteStored(batch *transfer.Batch) error {
	return publicError(f.file.WriteStored(f.ctx, batch))
}

func (f privateFile) SeemsToHaveDeltas() bool { return f.file.SeemsToHaveDeltas() }

func (f privateFile) BorrowBases(batch *transfer.Batch) error {
	return publicError(f.file.BorrowBases(f.ctx, batch))
}

func (v privateVolume) LocateBases(dir, file vfs.Ino, batch *transfer.Batch, caller transfer.Caller) ([]string, error) {
	names, err := v.files.LocateBases(dir, file, batch, caller)
	return names, publicError(err)
}

func (v privateVolume) EffectiveSetting(setting codec.Setting) codec.Setting {
	return v.txn.Blocks.Effective(setting)
}

func (v privateVolume) BlockSize() int { return v.txn.Store.Superblock.BlockSize }
