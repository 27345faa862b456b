package treecopy

import (
	"errors"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// Root may copy into a directory in which a user renames things meanwhile. Pinning a name to its inode (tree.pinned) ensures that
// no other directory is filled, given an owner or deleted in its place.

var errReplaced = errors.New("another program has replaced it meanwhile")

// checkPin takes a descriptor that was opened by a name.
func (t tree) checkPin(name string, fd int) error {
	ino, isPinned := t.pinned[name]
	if !isPinned {
		return nil
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Ino == ino {
		return err
	}
	return errReplaced
}

// pinNew pins a directory that has just been created, after checking that it is as good as new.
func (t tree) pinNew(name string) error {
	stat, err := t.stat(name)
	if err != nil {
		return err
	}
	t.pinned[name] = stat.Ino
	entries, err := t.list(name)
	if err == nil && (len(entries) > 0 || int(stat.Uid) != os.Geteuid() || stat.Mode&0o077 != 0) {
		err = pathError("create", t.path(name), errReplaced)
	}
	if err != nil {
		delete(t.pinned, name)
	}
	return err
}

// removeBuilt deletes what a copy has built under a temporary name, if anything. It deletes a directory only if that is pinned.
func (t tree) removeBuilt(name string) error {
	var err error
	if _, isPinned := t.pinned[name]; isPinned {
		err = t.removeAll(name)
	} else {
		err = t.remove(name, 0)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (t tree) removeAll(name string) error {
	// The directory may already have a mode that forbids this. If the mode stays, the steps below report what that prevents.
	_ = t.chmodDirectory(name, 0o700)
	entries, err := t.list(name)
	for _, entry := range entries {
		failure := t.remove(path.Join(name, entry), 0)
		if isAny(failure, unix.EISDIR) {
			failure = t.removeAll(path.Join(name, entry))
		}
		if err == nil && !errors.Is(failure, fs.ErrNotExist) {
			err = failure
		}
	}
	if err != nil {
		return err
	}
	return t.remove(name, unix.AT_REMOVEDIR)
}
