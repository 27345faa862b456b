package fs

import (
	"encoding/binary"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/transfer"
	"github.com/gpufs/gpufs/volume"
)

// This file serves chattr and lsattr, for the flags immutable and append-only. The only other ioctl is in transfer.go.
//
// On ext4 the kernel enforces these flags. On FUSE it only passes the ioctls on, and never marks its own inode
// (fs/fuse/ioctl.c). So the volume enforces them, on every change. The kernel cannot refuse a store to a shared mapping
// either. Such a store changes the page cache, and the volume refuses the page when it is written back.

// fsxattr is the argument of FS_IOC_FSGETXATTR and FS_IOC_FSSETXATTR, from linux/fs.h.
type fsxattr struct {
	Flags, ExtentSize, Extents, Project, CowExtentSize uint32
	_                                                  [8]byte
}

const (
	// The two ioctls have the direction bits of FS_IOC_GETFLAGS and FS_IOC_SETFLAGS, which differ between architectures.
	directionMask = 0xe000_0000
	fsxattrSize   = 28
	getFsxattr    = unix.FS_IOC_GETFLAGS&directionMask | fsxattrSize<<16 | 'X'<<8 | 31
	setFsxattr    = unix.FS_IOC_SETFLAGS&directionMask | fsxattrSize<<16 | 'X'<<8 | 32

	// An fsxattr has the same two flags, one bit lower.
	fsxattrFlagShift = 1
	// FS_IOC_GETFLAGS and FS_IOC_SETFLAGS take an int, although their numbers say that they take a long.
	flagsSize = 4

	supportedFlags = volume.Immutable | volume.AppendOnly
)

func (f *filesystem) Ioctl(interrupted <-chan struct{}, in *fuse.IoctlIn, input []byte, _ *fuse.IoctlOut, output []byte) fuse.Status {
	if in.Cmd == unix.TCGETS {
		// Python asks this of every file that it opens.
		return fuse.Status(syscall.ENOTTY)
	}
	r := f.begin(interrupted, &in.InHeader)
	defer r.end()
	switch {
	case in.Cmd == transfer.Command && len(output) == transfer.MessageSize:
		return r.transfer(f.handles.get(in.Fh), in.Fh, in, input, output)

	case in.Cmd == unix.FS_IOC_GETFLAGS && len(output) == flagsSize:
		a, err := r.volume().Attr(inoOf(&in.InHeader))
		binary.NativeEndian.PutUint32(output, uint32(a.Flags))
		return r.status(err)

	case in.Cmd == getFsxattr && len(output) == fsxattrSize:
		a, err := r.volume().Attr(inoOf(&in.InHeader))
		_, _ = binary.Encode(output, binary.NativeEndian, fsxattr{Flags: uint32(a.Flags) >> fsxattrFlagShift}) // it fits
		return r.status(err)

	case in.Cmd == unix.FS_IOC_SETFLAGS && len(input) == flagsSize:
		return r.setFlags(&in.InHeader, volume.Flags(binary.NativeEndian.Uint32(input)))

	case in.Cmd == setFsxattr && len(input) == fsxattrSize:
		var attr fsxattr
		_, _ = binary.Decode(input, binary.NativeEndian, &attr) // the size is right
		if attr.Flags&^uint32(supportedFlags>>fsxattrFlagShift) != 0 || attr.ExtentSize|attr.Project|attr.CowExtentSize != 0 {
			return fuse.ENOTSUP
		}
		return r.setFlags(&in.InHeader, volume.Flags(attr.Flags<<fsxattrFlagShift))
	}
	return fuse.Status(syscall.ENOTTY)
}

func (r *request) setFlags(header *fuse.InHeader, flags volume.Flags) fuse.Status {
	if flags&^supportedFlags != 0 {
		return fuse.ENOTSUP
	}
	f, ino := r.fs, inoOf(header)
	a, err := r.volume().Attr(ino)
	if err != nil {
		return r.status(err)
	}
	if status := f.checkMaySetFlags(header, a, flags); !status.Ok() {
		return status
	}
	if flags != a.Flags && f.handles.mayHaveDirtyPages(ino) {
		// Dropping the pages writes them back, so the stores that were made to a mapping so far are judged by the old flags.
		f.server.InodeNotify(uint64(ino), 0, 0)
	}
	err = r.once(func() error { return r.volume().SetFlags(ino, flags) })
	if errors.Is(err, volume.Errno(syscall.EOPNOTSUPP)) && f.mayLogFailure() {
		f.log.Warn("chattr failed, because the store lacks a format feature; run gpufs features MOUNTPOINT --enable " + features.FileFlags.Name)
	}
	if err == nil {
		// The change time is new, and the kernel does not expect an ioctl to change any attribute.
		f.invalidateAttr(ino)
	}
	return r.finishAttrChange(err)
}

// checkMaySetFlags makes the checks of vfs_fileattr_set, on a kernel that does not make them for FUSE. A newer kernel is
// trusted, because it also knows the credentials of a caller whom the daemon cannot see.
func (f *filesystem) checkMaySetFlags(header *fuse.InHeader, a volume.Attr, flags volume.Flags) fuse.Status {
	if f.kernel.checksFileFlags {
		return fuse.OK
	}
	if f.hasFlag(syscall.MS_RDONLY) {
		return fuse.EROFS
	}
	c := callerOf(header)
	if !c.mayChmod(a) || flags != a.Flags && !c.has(unix.CAP_LINUX_IMMUTABLE) {
		return fuse.EPERM
	}
	return fuse.OK
}

// checkOpenAgainstFlags returns EPERM if a file's flags forbid an open with these flags of open(2). O_TRUNC needs no check
// here, since the kernel sends it as a SETATTR.
func checkOpenAgainstFlags(flags volume.Flags, openFlags uint32) fuse.Status {
	writes := openFlags&syscall.O_ACCMODE != syscall.O_RDONLY
	if writes && (flags&volume.Immutable != 0 || flags&volume.AppendOnly != 0 && openFlags&syscall.O_APPEND == 0) {
		return fuse.EPERM
	}
	return fuse.OK
}

// writeBack stores pages that were written through a shared mapping.
//
// If the file's flags refuse them, the reply is still a success. The kernel would pass an error on to whoever uses the file
// next, which may be a mere reader. So the refusal is kept for the programs that can map the file for writing, and the
// pages, which the kernel now takes for clean, are dropped.
func (f *filesystem) writeBack(h *handle, data []byte, offset int64) fuse.Status {
	status := f.status(h.writePages(data, offset))
	if status == fuse.Status(unix.EDQUOT) {
		// For close(2), the kernel turns any failed writeback but ENOSPC into EIO. The volume has recorded the loss, and reports
		// its true cause to the next fsync or close of each open file.
		return fuse.OK
	}
	if status != fuse.EPERM {
		return status
	}
	h.inode.set(unreportedRefusal)
	if !h.inode.set(hadRefusedPages) {
		f.log.Warn("a program wrote to a shared mapping of an immutable or append-only file; the write was refused", "inode", h.ino)
	}
	// Dropping a page waits for its writeback, and so for this reply.
	go f.server.prepare(uint64(h.ino), offset, int64(len(data)))()
	return fuse.OK
}

// orRefusedPages takes the status of an fsync or a close, and replaces a success with EPERM once after each refusal.
func (h *handle) orRefusedPages(status fuse.Status) fuse.Status {
	if status.Ok() && h.mappable && h.inode.clear(unreportedRefusal) {
		return fuse.EPERM
	}
	return status
}

// dropRefusedPages must run before a handle is removed. Afterwards mayHaveRefusedPages may be false, and the goroutine of
// writeBack may not have run yet.
func (f *filesystem) dropRefusedPages(h *handle) {
	if h != nil && h.mappable && h.inode.has(hadRefusedPages) {
		f.server.InodeNotify(uint64(h.ino), 0, 0)
	}
}

// mayHaveRefusedPages reports whether the page cache may hold stores to a mapping that the file's flags forbid. The kernel
// must then drop the file's pages, so that no other reader sees those bytes.
func (f *filesystem) mayHaveRefusedPages(ino volume.Ino, flags volume.Flags) bool {
	return flags != 0 && f.handles.mayHaveDirtyPages(ino)
}
