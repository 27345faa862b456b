package fs

import (
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/transfer"
)

// This file serves direct transfers (docs/transfer-protocol.md). The kernel takes them for ordinary ioctls, so it does none of
// what it does for a read or a write: it neither checks the handle's mode, nor keeps its caches in step.

func (r *request) transfer(in *fuse.IoctlIn, input, output []byte) fuse.Status {
	f := r.fs
	h := f.handles.get(in.Fh)
	if in.Flags&fuse.IOCTL_DIR != 0 || h == nil {
		return fuse.Status(syscall.ENOTTY)
	}
	m, err := transfer.ParseRequest(input)
	switch {
	case err != nil:
		return r.transferStatus(err)
	case !h.allows(m.Operation):
		return fuse.EBADF
	case r.thread == 0 || !procMatchesRequests():
		return r.transferStatus(errno.OutOfReach)
	}
	memory, err := f.mappings.Attach(in.Fh, r.thread, m.Descriptor)
	if err != nil {
		return r.transferStatus(err)
	}
	defer memory.Release()

	m.FileSize, m.BlockSize = h.file.Attr().Size, uint32(f.volume.BlockSize())
	status := fuse.OK
	switch m.Operation {
	case transfer.Describe:
		// After an error the policy still has a valid setting, which is the one that a write would use.
		policy, _ := r.volume().Policy(h.ino)
		m.Setting = policy.Setting
	case transfer.Read:
		status = r.readStored(h, &m, transfer.NewBatch(m, memory))
	case transfer.Write:
		status = r.writeStored(h, &in.InHeader, &m, transfer.NewBatch(m, memory))
	}
	reply := m.Encode()
	copy(output, reply[:])
	return status
}

// transferStatus is like status, and also takes the refusals of package transfer.
func (r *request) transferStatus(err error) fuse.Status {
	if refusal, refused := errors.AsType[errno.Errno](err); refused {
		return fuse.Status(refusal)
	}
	return r.status(err)
}

// allows reports whether the handle's mode permits an operation. The access mode 3 permits neither reading nor writing.
func (h *handle) allows(operation transfer.Operation) bool {
	access := h.flags & unix.O_ACCMODE
	switch operation {
	case transfer.Read:
		return access == unix.O_RDONLY || access == unix.O_RDWR
	case transfer.Write:
		return (access == unix.O_WRONLY || access == unix.O_RDWR) && h.flags&unix.O_APPEND == 0
	default:
		return true
	}
}

func (r *request) readStored(h *handle, m *transfer.Message, batch *transfer.Batch) fuse.Status {
	if r.fs.handles.mayHaveDirtyPages(h.ino) {
		r.fs.dropPagesOf(h, m)
	}
	size, err := r.file(h).ReadStored(batch)
	if err != nil {
		return r.status(err)
	}
	m.FileSize, m.Used = size, batch.Used()
	return r.transferStatus(batch.StoreTable())
}

func (r *request) writeStored(h *handle, header *fuse.InHeader, m *transfer.Message, batch *transfer.Batch) fuse.Status {
	if err := batch.LoadTable(); err != nil {
		return r.transferStatus(err)
	}
	if r.fs.handles.mayHaveDirtyPages(h.ino) {
		// Dirty pages must be written back now, or they would later overwrite this write.
		r.fs.dropPagesOf(h, m)
	}
	err := r.dropPrivilegesForChange(h, header)
	if err == nil {
		err = r.file(h).WriteStored(batch)
	}
	if err == nil {
		// The kernel may have pages even from a handle that was closed long ago.
		r.fs.dropPagesOf(h, m)
	}
	return r.finishDataChange(h, h.flags, err)
}

// dropPagesOf makes the kernel write back and drop its pages of a transfer's blocks, and drop the file's attributes.
func (f *filesystem) dropPagesOf(h *handle, m *transfer.Message) {
	const maxOffset = 1<<63 - 1
	blockSize := int64(m.BlockSize)
	if m.First <= uint64(maxOffset/blockSize) {
		offset := int64(m.First) * blockSize
		f.server.InodeNotify(uint64(h.ino), offset, min(int64(m.Count)*blockSize, maxOffset-offset))
	}
}
