package blockstore

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const (
	mostPiecesPerWrite = 1024 // IOV_MAX
	// Writes this large start their way to the disk at once, so that a later Sync has little left to wait for.
	eagerWriteback = 1 << 20
)

type localFile struct{ *os.File }

func (f localFile) WriteAt(pieces [][]byte, offset int64) error {
	return f.call("write", func(fd int) error {
		at, pending := offset, [][]byte(nil)
		for len(pieces) > 0 || len(pending) > 0 {
			taken := min(len(pieces), mostPiecesPerWrite-len(pending))
			pending, pieces = append(pending, pieces[:taken]...), pieces[taken:]
			written, err := unix.Pwritev(fd, pending, at)
			if errors.Is(err, unix.EINTR) {
				continue
			} else if err != nil {
				return err
			}
			at += int64(written)
			for len(pending) > 0 && written >= len(pending[0]) {
				pending, written = pending[1:], written-len(pending[0])
			}
			if len(pending) > 0 {
				pending[0] = pending[0][written:]
			}
		}
		if at-offset >= eagerWriteback {
			// Without a wait flag this call consumes no write error, so Sync still reports any.
			_ = unix.SyncFileRange(fd, offset, at-offset, unix.SYNC_FILE_RANGE_WRITE)
		}
		return nil
	})
}

func (f localFile) Sync() error { return f.call("flush", unix.Fdatasync) }

func (f localFile) call(op string, withDescriptor func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = withDescriptor(int(fd)) }); closed != nil {
		return closed
	}
	if err != nil {
		return &fs.PathError{Op: op, Path: f.Name(), Err: err}
	}
	return nil
}

func retryInterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
