package blockstore

import (
	"errors"
	"io"
	"syscall"

	"golang.org/x/sys/unix"
)

// ReadUncached is like ReadPieces, but gets the bytes from the disk even if the page cache has them, and leaves that cache as
// it is. On a filesystem without direct I/O, it has to drop the cached pages instead.
func (f localFile) ReadUncached(data []byte, offset int64) error {
	return f.call("read", func(fd int) error {
		if !f.inMemory {
			err := readDirect(fd, [][]byte{data}, offset, len(data))
			cause, hasCause := errors.AsType[syscall.Errno](err)
			switch {
			case err == nil || cause == unix.EIO || cause == unix.EBADMSG || cause == unix.EUCLEAN:
				return err
			case !hasCause && errors.Is(err, io.ErrUnexpectedEOF):
				return io.EOF
			}
			// This is only advice, and the read reports any real error.
			_ = unix.Fadvise(fd, offset, int64(len(data)), unix.FADV_DONTNEED)
		}
		_, err := transfer(fd, [][]byte{data}, offset, unix.Preadv)
		return err
	})
}
