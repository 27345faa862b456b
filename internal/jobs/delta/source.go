package delta

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/relatives"
	"github.com/gpufs/gpufs/internal/tensorfile"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// sources opens the volume's files for package relatives. That package goes on after a failed read, so sources keeps the first
// failure that must end the run, such as an outage.
type sources struct {
	ctx   context.Context
	txn   *txn.Manager
	files *vfs.FS

	firstFailure atomic.Pointer[error]
	// damagedFiles counts the files with a damaged block in their header.
	damagedFiles int64
	// checkpoint is the folder of the latest .distcp file. The next one probably lies there too.
	checkpoint checkpoint
}

// checkpoint is a folder that torch.distributed.checkpoint has written.
type checkpoint struct {
	folder   vfs.Ino
	owner    uint32
	metadata tensorfile.Metadata
	names    map[vfs.Ino]string
}

func newSources(ctx context.Context, m *txn.Manager, files *vfs.FS) *sources {
	return &sources{ctx: ctx, txn: m, files: files}
}

// fail ignores the errors that concern only one file: that it is damaged, has changed or is gone.
func (s *sources) fail(err error) {
	if unlessStale(err) != nil && !errors.Is(err, blocks.ErrFreed) && !s.txn.Blocks.ProvesDamage(err) {
		s.firstFailure.CompareAndSwap(nil, &err)
	}
}

func (s *sources) failure() error {
	if err := s.firstFailure.Load(); err != nil {
		return *err
	}
	return s.ctx.Err()
}

// open returns nil unless the inode is a regular file. A file that is not understood has no tensors.
func (s *sources) open(ino vfs.Ino) *relatives.File {
	attr, err := s.files.Attr(ino)
	s.fail(err)
	if err != nil || !isRegular(attr) {
		return nil
	}
	file := &relatives.File{ID: uint64(ino), Owner: attr.UID, Size: attr.Size, Source: source{s, ino}}
	file.Listing, err = tensorfile.List(file.Source, attr.Size)
	if s.txn.Blocks.ProvesDamage(err) {
		s.damagedFiles++
	}
	if file.Format == tensorfile.Distcp {
		if s.checkpoint.folder != attr.Parent || s.checkpoint.owner != attr.UID {
			s.checkpoint = s.readCheckpoint(attr.Parent, attr.UID)
		}
		s.checkpoint.metadata.Name(s.checkpoint.names[ino], file.Tensors)
	}
	return file
}

// readCheckpoint reads a folder's metadata, if that has the given owner. Without it, tensors are matched by their order.
func (s *sources) readCheckpoint(folder vfs.Ino, owner uint32) checkpoint {
	const maxNames = 1 << 16
	c := checkpoint{folder: folder, owner: owner, names: map[vfs.Ino]string{}}
	attr, err := s.files.Lookup(folder, tensorfile.MetadataName)
	if err != nil {
		if !errors.Is(err, errno.NoEntry) {
			s.fail(err)
		}
		return c
	}
	defer s.files.Forget(s.ctx, attr.Ino, 1)
	if !isRegular(attr) || attr.UID != owner {
		return c
	}
	c.metadata, err = tensorfile.ReadMetadata(source{s, attr.Ino}, attr.Size)
	if err != nil {
		return c
	}
	s.fail(s.files.ReadDir(folder, 0, func(entry vfs.Entry, _ func() (vfs.Attr, error)) bool {
		c.names[entry.Ino] = entry.Name
		return len(c.names) < maxNames
	}))
	return c
}

// source is a file's committed blocks. Unlike a vfs.File, it starts no read-ahead, and keeps no deleted file alive.
type source struct {
	*sources
	ino vfs.Ino
}

// ReadAt gives zeros where the file has no committed block.
func (s source) ReadAt(data []byte, offset int64) (int, error) {
	if err := s.failure(); err != nil {
		return 0, err
	}
	blockSize := s.txn.Store.BlockSize()
	found, err := s.files.AppendBlocks(nil, s.ino, spanOf(offset, offset+int64(len(data)), blockSize))
	if err != nil {
		s.fail(err)
		return 0, err
	}
	var parts []blocks.Part
	for _, b := range found {
		start := int(b.Number*blockSize - offset)
		if from, to := max(start, 0), min(start+int(b.PlainSize), len(data)); from < to {
			parts = append(parts, blocks.Part{Ref: b.Ref, Skip: from - start, Length: to - from, At: from})
		}
	}
	read := s.txn.Blocks.StartRead(parts)
	if err := read.WaitForStored(s.ctx); err != nil {
		s.fail(err)
		return 0, err
	}
	defer read.Release()
	clear(data)
	for i := range read.Parts {
		copy(data[read.Parts[i].At:], read.Parts[i].Bytes())
	}
	return len(data), nil
}

// LineageAt does not check the records' hints. A wrong one only adds a useless candidate.
func (s source) LineageAt(offset int64) (lineage relatives.Lineage) {
	found, err := s.files.AppendBlocks(nil, s.ino, spanOf(offset, offset+1, s.txn.Store.BlockSize()))
	s.fail(err)
	for _, b := range found {
		// Tensors shift between files, so a file usually has two blocks that depend on this one.
		lineage.Depth, lineage.Dependants = int(b.Depth), int(b.Dependants+1)/2
		for i := range b.Bases.Len() {
			if file := b.Bases.Range(i).File; file != 0 {
				lineage.Bases = append(lineage.Bases, uint64(file))
			}
		}
	}
	return lineage
}

// spanOf returns the blocks that have the bytes between two offsets, of which the second is greater.
func spanOf(from, to, blockSize int64) txn.Span {
	return txn.Span{First: from / blockSize, End: (to-1)/blockSize + 1}
}
