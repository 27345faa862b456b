// Package errno defines the refusals that POSIX prescribes, such as "file exists" and "no space left".
//
// They have a type of their own so that they differ from faults of the store. When the disk below the store returns
// ENOENT, a program on the mount must get EIO, and not be told that its own file is missing.
package errno

import "syscall"

// Errno is a refusal that goes to the calling program unchanged.
type Errno syscall.Errno

func (e Errno) Error() string { return syscall.Errno(e).Error() }

// The refusals that a volume gives.
const (
	CrossDevice  = Errno(syscall.EXDEV)
	Exists       = Errno(syscall.EEXIST)
	Invalid      = Errno(syscall.EINVAL)
	IsDirectory  = Errno(syscall.EISDIR)
	NameTooLong  = Errno(syscall.ENAMETOOLONG)
	NoAttribute  = Errno(syscall.ENODATA)
	NoEntry      = Errno(syscall.ENOENT)
	NoMoreData   = Errno(syscall.ENXIO)
	NoSpace      = Errno(syscall.ENOSPC)
	NotDirectory = Errno(syscall.ENOTDIR)
	NotEmpty     = Errno(syscall.ENOTEMPTY)
	NotPermitted = Errno(syscall.EPERM)
	NotSupported = Errno(syscall.EOPNOTSUPP)
	OverQuota    = Errno(syscall.EDQUOT)
	Range        = Errno(syscall.ERANGE)
	ReadOnly     = Errno(syscall.EROFS)
	Stale        = Errno(syscall.ESTALE)
	TooBig       = Errno(syscall.EFBIG)
	TooManyLinks = Errno(syscall.EMLINK)
	ValueTooBig  = Errno(syscall.E2BIG)
)

// The refusals that only direct transfers give.
const (
	BadFile    = Errno(syscall.EBADF)
	BadMessage = Errno(syscall.EBADMSG)
	Fault      = Errno(syscall.EFAULT)
	// OutOfReach means that the daemon cannot get at the client's memory.
	OutOfReach      = Errno(syscall.EREMOTE)
	UnknownProtocol = Errno(syscall.EPROTONOSUPPORT)
)
