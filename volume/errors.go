package volume

import "syscall"

// Errno is a refusal that POSIX prescribes. Any other error from a volume is a fault of the store, even if it
// wraps an errno of the disk below.
type Errno syscall.Errno

func (e Errno) Error() string { return syscall.Errno(e).Error() }

const (
	errExists       = Errno(syscall.EEXIST)
	errInvalid      = Errno(syscall.EINVAL)
	errIsDirectory  = Errno(syscall.EISDIR)
	errNameTooLong  = Errno(syscall.ENAMETOOLONG)
	errNoAttribute  = Errno(syscall.ENODATA)
	errNoEntry      = Errno(syscall.ENOENT)
	errNoMoreData   = Errno(syscall.ENXIO)
	errNoSpace      = Errno(syscall.ENOSPC)
	errNotDirectory = Errno(syscall.ENOTDIR)
	errNotEmpty     = Errno(syscall.ENOTEMPTY)
	errNotPermitted = Errno(syscall.EPERM)
	errRange        = Errno(syscall.ERANGE)
	errReadOnly     = Errno(syscall.EROFS)
	errStale        = Errno(syscall.ESTALE)
	errTooBig       = Errno(syscall.EFBIG)
	errTooManyLinks = Errno(syscall.EMLINK)
	errValueTooBig  = Errno(syscall.E2BIG)
)

// Limits. They are those of Linux itself, but for the number of links.
const (
	MaxNameLength = 255
	MaxFileSize   = 1<<63 - 1
	MaxLinks      = 1<<31 - 1

	maxTargetLength = 4095
	maxXattrBytes   = 64 << 10 // for one value, and for one file's list of names
)
