package fs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/volume"
)

// A file's privileges are its capabilities and its set-user-id and set-group-id bits. It loses them as on ext4, and only
// through a change that the caller was allowed to make:
//
//   - It loses its capabilities when its data, size or owner changes.
//   - It loses its set-id bits when its owner changes, and when a caller without CAP_FSETID changes its data or size. The
//     set-group-id bit stays if the group may not execute the file and the caller is in that group.
//
// With CAP_HANDLE_KILLPRIV_V2, the daemon must do this. The kernel announces such a change beforehand, with a REMOVEXATTR of
// the capabilities and a SETATTR that sets nothing. But it sends the same two requests for chown(-1, -1) by any user, without
// a permission check. So the daemon acts on an announcement only if its caller could have removed the privileges directly,
// and the request that makes the real change always removes them itself.

const (
	setIDBits       = syscall.S_ISUID | syscall.S_ISGID
	capabilityXattr = "security.capability"
)

// setIDBitsLost returns which set-id bits a file loses if the caller makes a change that drops privileges.
func setIDBitsLost(a volume.Attr, header *fuse.InHeader) uint32 {
	bits := a.Mode & setIDBits
	if a.Mode&syscall.S_IFMT == syscall.S_IFDIR {
		return 0
	}
	if a.Mode&(syscall.S_ISGID|syscall.S_IXGRP) == syscall.S_ISGID && callerOf(header).mayKeepSetGID(a.GID) {
		bits &^= syscall.S_ISGID
	}
	return bits
}

// dropPrivilegesForWrite removes the privileges that a file loses in a WRITE. A flag in the request says whether the caller
// lacks CAP_FSETID. But overlayfs writes with the credentials of whoever mounted it, so the thread's own are checked too.
func (r *request) dropPrivilegesForWrite(h *handle, in *fuse.WriteIn) error {
	return r.dropPrivileges(h, &in.InHeader, func(c caller) bool {
		return in.WriteFlags&fuse.WRITE_KILL_SUIDGID == 0 && (!c.visible || c.has(unix.CAP_FSETID))
	})
}

// dropPrivilegesForChange does the same for a FALLOCATE or a COPY_FILE_RANGE, which have no such flag.
func (r *request) dropPrivilegesForChange(h *handle, header *fuse.InHeader) error {
	return r.dropPrivileges(h, header, func(c caller) bool { return c.has(unix.CAP_FSETID) })
}

func (r *request) dropPrivileges(h *handle, header *fuse.InHeader, keepsSetID func(caller) bool) error {
	var bits uint32
	if a := h.file.Attr(); a.Mode&setIDBits != 0 && !keepsSetID(callerOf(header)) {
		bits = setIDBitsLost(a, header)
	}
	dropped, err := r.file(h).RevokePrivileges(bits)
	if dropped || r.repeated {
		r.fs.invalidateAttr(h.ino)
	}
	return err
}

// addPrivilegeLoss extends a change of attributes so that it also removes the privileges that the file must lose.
func (r *request) addPrivilegeLoss(in *fuse.SetAttrIn, change *volume.AttrChange) error {
	isEmpty := in.Valid&^(fuse.FATTR_FH|fuse.FATTR_CTIME) == 0
	if !isEmpty && in.Valid&(fuse.FATTR_SIZE|fuse.FATTR_UID|fuse.FATTR_GID) == 0 {
		return nil
	}
	a, err := r.volume().Attr(inoOf(&in.InHeader))
	if err != nil || a.Mode&syscall.S_IFMT == syscall.S_IFDIR {
		return err
	}
	dropsSetID := in.Valid&fuse.FATTR_KILL_SUIDGID != 0
	if isEmpty {
		dropsSetID, err = r.fs.emptySetAttrDropsPrivileges(a, &in.InHeader)
		if !dropsSetID {
			return err
		}
	}
	change.DropCapabilities = true
	if dropsSetID {
		change.DropSetID, change.DropSetGID = true, setIDBitsLost(a, &in.InHeader)&syscall.S_ISGID != 0
	}
	return nil
}

// emptySetAttrDropsPrivileges decides whether a SETATTR that sets nothing removes a file's privileges. If the file is not open
// for writing, the request comes from chown(-1, -1). Otherwise it may announce a write, and so it must not fail.
func (f *filesystem) emptySetAttrDropsPrivileges(a volume.Attr, header *fuse.InHeader) (drops bool, err error) {
	c := callerOf(header)
	wasLosing, isOpen := f.handles.swapLosingCapabilities(a.Ino, false)
	switch {
	case wasLosing && c.has(unix.CAP_FSETID):
		// The kernel announced this caller's write only because of the capabilities. The write keeps the set-id bits.
		return false, nil
	case !isOpen && a.Flags != 0:
		// As on ext4, no chown is allowed on an immutable or append-only file.
		return false, volume.Errno(syscall.EPERM)
	case c.mayChmod(a):
		return true, nil
	case !isOpen && setIDBitsLost(a, header) != 0:
		return false, volume.Errno(syscall.EPERM)
	}
	return false, nil
}

// mayRemoveCapabilities reports whether a REMOVEXATTR of a file's capabilities should be carried out. A program needs
// CAP_SETFCAP over the file to ask for that, so a request from a caller without it is only an announcement.
//
// Whether a capability in a nested namespace applies to a file depends on the owner that the caller's mount shows. On an
// ID-mapped mount that is not the stored owner, and the request does not name its mount. So the owner is checked only for a
// set-id file. From any other file, ext4 too lets every user remove the capabilities, with chown(-1, -1).
func (r *request) mayRemoveCapabilities(header *fuse.InHeader) (bool, error) {
	r.fs.handles.swapLosingCapabilities(inoOf(header), true)
	a, err := r.volume().Attr(inoOf(header))
	if err != nil {
		return false, err
	}
	c := callerOf(header)
	switch {
	case !c.visible:
		return true, nil
	case a.Mode&setIDBits == 0:
		return c.hasInOwnNamespace(unix.CAP_SETFCAP), nil
	}
	return c.hasOver(a, unix.CAP_SETFCAP), nil
}

// aclDropsSetGID reports whether setting an access ACL clears the set-group-id bit.
func (f *filesystem) aclDropsSetGID(in *fuse.SetXAttrIn) bool {
	if f.kernel.flagsACLs {
		return in.SetXAttrFlags&fuse.SETXATTR_ACL_KILL_SGID != 0
	}
	a, err := f.volume.Attr(inoOf(&in.InHeader))
	return err != nil || a.Mode&syscall.S_ISGID != 0 && !callerOf(&in.InHeader).mayKeepSetGID(a.GID)
}

// allowedMode returns the mode of a new file. In a set-group-id directory the file gets the directory's group, and a
// caller outside that group must not create a program that runs with that group.
func (f *filesystem) allowedMode(header *fuse.InHeader, mode uint32) uint32 {
	const runsAsGroup = syscall.S_ISGID | syscall.S_IXGRP
	if f.kernel.stripsNewSetGID || mode&runsAsGroup != runsAsGroup {
		return mode
	}
	dir, err := f.volume.Attr(inoOf(header))
	if err != nil || dir.Mode&syscall.S_ISGID != 0 && !callerOf(header).mayKeepSetGID(dir.GID) {
		return mode &^ syscall.S_ISGID
	}
	return mode
}
