package treecopy

import (
	"bytes"
	"errors"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// A directory that stays gets the snapshot's attributes last, when the files that do not belong in it are gone. But a restored file
// may be private only through those attributes. So before anything is cloned below it, a directory is narrowed to the access that
// both trees allow.

const accessACL = "system.posix_acl_access"

// access is a directory's owner and mode.
type access struct{ uid, mode uint32 }

// adjustDirectories narrows directories, and makes the caller's own read-only ones writable if their entries are to change.
func (r *Restore) adjustDirectories() error {
	receives := map[string]bool{}
	for _, s := range r.plan.swaps {
		for name := path.Dir(s.name); !receives[name]; name = path.Dir(name) {
			receives[name] = true
		}
	}
	r.adjusted = map[string]access{}
	for _, d := range r.plan.directories {
		before := access{d.live.Uid, d.live.Mode}
		meanwhile := before
		if d.differs && receives[d.name] {
			meanwhile = d.narrowed()
		}
		if r.plan.touched[d.name] && isOwnAndReadOnly(&d.live) {
			meanwhile.mode |= unix.S_IWUSR
		}
		if meanwhile == before {
			continue
		}
		r.adjusted[d.name] = before
		if err := r.setAccess(d.name, meanwhile); err != nil {
			return err
		}
	}
	return nil
}

// narrowed returns access that lets nobody read more than either the live directory or the snapshot's does.
func (d keptDirectory) narrowed() access {
	const groupAndOthers, readableByAll = 0o077, 0o055
	a := access{d.live.Uid, d.live.Mode &^ (groupAndOthers &^ d.want.mode)}
	acl := d.want.xattrs[accessACL]
	if acl == nil && d.want.mode&readableByAll == readableByAll {
		return a
	}
	// The same bits mean other people under another group or ACL.
	if d.live.Gid != d.want.gid || !bytes.Equal(d.liveACL, acl) {
		a.mode &^= groupAndOthers
	}
	// An owner could widen the mode again. Only root's restore changes owners.
	if d.live.Uid != d.want.uid {
		a.uid = 0
	}
	return a
}

// revertDirectories undoes adjustDirectories.
func (r *Restore) revertDirectories() (err error) {
	for name, before := range r.adjusted {
		err = errors.Join(err, r.setAccess(name, before))
	}
	return err
}

func (r *Restore) setAccess(name string, a access) error {
	if os.Geteuid() == 0 {
		err := r.to.withHandle(name, func(dir *os.File) error {
			return pathError("change the owner of", dir.Name(), unix.Fchownat(descriptor(dir), "", int(a.uid), -1, unix.AT_EMPTY_PATH))
		})
		if err != nil {
			return err
		}
	}
	return r.to.chmodDirectory(name, a.mode)
}

func isOwnAndReadOnly(stat *unix.Stat_t) bool {
	return stat.Uid != 0 && int(stat.Uid) == os.Geteuid() && stat.Mode&unix.S_IWUSR == 0
}
