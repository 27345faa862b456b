package volume

import "github.com/gpufs/gpufs/internal/transfer"

// ReadStored serves the read of a direct transfer: it fills a batch with the file's blocks as they are stored, and checks no
// checksum. It returns the size that the file had then. It is for package fs.
func (f *File) ReadStored(batch *transfer.Batch) (size int64, err error) {
	size, err = f.file.ReadStored(f.ctx, batch)
	return size, publicError(err)
}

// WriteStored serves the write of a direct transfer: it replaces blocks inside the file with those of a batch, whose table
// has been checked. It does not decode them. It is for package fs.
func (f *File) WriteStored(batch *transfer.Batch) error {
	return publicError(f.file.WriteStored(f.ctx, batch))
}

// BlockSize returns the size of a block before compression.
func (v *Volume) BlockSize() int { return v.txn.Store.Superblock.BlockSize }
