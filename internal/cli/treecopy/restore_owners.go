package treecopy

import (
	"fmt"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

// Only root can give a restored file its owner, so every other user restores only their own files. A name is left alone if another
// user owns it in the snapshot or in the live tree. Another user's directory that both trees have is still searched for the
// caller's files.

// isOthers reports whether the caller must leave a file alone. It accepts nil for a name that is free.
func isOthers(stat *unix.Stat_t) bool {
	return stat != nil && os.Geteuid() != 0 && int(stat.Uid) != os.Geteuid()
}

// holdsOthers reports whether taking a live file or tree away would move another user's file. A directory that cannot be listed might.
func (r *Restore) holdsOthers(name string, live *unix.Stat_t) bool {
	if live == nil || os.Geteuid() == 0 || isOthers(live) || !isDirectory(live) {
		return isOthers(live)
	}
	entries, err := r.to.list(name)
	return err != nil || slices.ContainsFunc(entries, func(entry string) bool {
		stat, err := r.to.stat(path.Join(name, entry))
		return err != nil || r.holdsOthers(path.Join(name, entry), &stat)
	})
}

// isClosed reports whether the caller may not look into a directory in one of the two trees.
func (r *Restore) isClosed(name string) bool {
	look := func(dir int, base string) error {
		return unix.Faccessat(dir, base, unix.R_OK|unix.X_OK, unix.AT_EACCESS)
	}
	return isAny(r.from.at("read", name, look), unix.EACCES) || isAny(r.to.at("read", name, look), unix.EACCES)
}

// leave records that a file or tree stays as it is. It fails for the path itself, since nothing would be restored then.
func (r *Restore) leave(name string) error {
	if name == r.top {
		return r.othersError(name)
	}
	r.Left = append(r.Left, r.to.path(name))
	return nil
}

func (r *Restore) othersError(name string) error {
	return fmt.Errorf("%s belongs or belonged to another user, or holds their files; ask them or root to restore it, or copy what you need from %s",
		r.to.path(name), r.from.path(name))
}
