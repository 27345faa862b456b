package workload

import (
	"errors"
	"fmt"
	"path"

	"golang.org/x/sys/unix"
)

// This file has the model's calls that take a name.

// place is where a file is on both sides: at a path from the root or the working directory, or behind a descriptor.
type place struct {
	base base
	slot int
	name string
}

type base int

const (
	fromRoot base = iota
	fromWorkDir
	inSlot
)

func openFile(slot int) place { return place{base: inSlot, slot: slot} }

// in returns the descriptor from which the place's name starts.
func (p place) in(s *side) int {
	return [...]int{fromRoot: s.root, fromWorkDir: s.workDir, inSlot: s.files[p.slot]}[p.base]
}

func (p place) parent() place { return place{base: p.base, name: path.Dir(p.name)} }

func (p place) String() string {
	return [...]string{fromRoot: "/", fromWorkDir: "./", inSlot: fmt.Sprint("slot ", p.slot)}[p.base] + p.name
}

func pick[T any](m *model, choices ...T) T { return choices[m.random.IntN(len(choices))] }

// randomPlace chooses from few names, so that calls often meet each other's files.
func (m *model) randomPlace(lastNames ...string) place {
	if m.random.IntN(4) == 0 {
		return place{base: fromWorkDir, name: pick(m, lastNames...)}
	}
	return place{name: pick(m, "", "", "a/", "b/", "a/a/", "a/b/") + pick(m, lastNames...)}
}

func (m *model) randomFile() place { return m.randomPlace("f", "g", "h", "i") }
func (m *model) randomDir() place  { return m.randomPlace("a", "b") }

// randomLink returns a place for a symbolic link or a pipe. Those have their own names, so that no call opens them.
func (m *model) randomLink() place { return m.randomPlace("l", "m") }

func (m *model) randomCall() error {
	slot := m.random.IntN(slots)
	switch choice := m.random.IntN(100); {
	case m.plain.files[slot] == closed && choice < 70:
		return m.open(slot)
	case choice < 3*slot/2 && m.random.IntN(slots) < slot:
		// A file in a low slot stays open for long, and the one in slot 0 for ever.
		return m.closeSlot(slot)
	case choice < 70:
		return m.callOnFile(slot)
	}
	return pick(m, m.mkdir, m.mkdir, m.rmdir, m.makeLink, m.link, m.unlink, m.rename, m.rename, m.chdir, m.lookAnywhere)()
}

func (m *model) lookAnywhere() error {
	return m.look(pick(m, m.randomFile, m.randomDir, m.randomLink)())
}

func (m *model) open(slot int) error {
	p, flags := m.randomFile(), pick(m, 0, unix.O_CREAT, unix.O_CREAT|unix.O_EXCL, unix.O_CREAT|unix.O_TRUNC)
	if m.random.IntN(8) == 0 {
		p, flags = place{name: "."}, unix.O_TMPFILE
	}
	flags |= pick(m, unix.O_RDWR, unix.O_RDWR, unix.O_RDWR, unix.O_WRONLY, unix.O_RDWR|unix.O_APPEND, unix.O_WRONLY|unix.O_APPEND)
	isNew := m.inodeAt(p) == nil || flags&unix.O_TMPFILE != 0
	opened, err := m.change(fmt.Sprintf("open %v with flags %#x in slot %d", p, flags, slot), func(s *side) (err error) {
		s.files[slot], err = unix.Openat(p.in(s), p.name, flags, 0o644)
		return err
	}, p, p.parent())
	if opened && isNew {
		m.created(openFile(slot))
	}
	return err
}

func (m *model) create(description string, p place, call func(*side) error) error {
	created, err := m.change(fmt.Sprint(description, " ", p), call, p.parent())
	if created {
		m.created(p)
	}
	return err
}

func (m *model) mkdir() error {
	p := m.randomDir()
	return m.create("mkdir", p, func(s *side) error { return unix.Mkdirat(p.in(s), p.name, 0o755) })
}

func (m *model) makeLink() error {
	p, target := m.randomLink(), fmt.Sprint("nowhere/", m.random.Uint64())
	if m.random.IntN(3) == 0 {
		return m.create("mkfifo", p, func(s *side) error { return unix.Mkfifoat(p.in(s), p.name, 0o600) })
	}
	return m.create("symlink", p, func(s *side) error { return unix.Symlinkat(target, p.in(s), p.name) })
}

func (m *model) rmdir() error { return m.remove(m.randomDir(), unix.AT_REMOVEDIR) }

func (m *model) unlink() error {
	return m.remove(pick(m, m.randomFile, m.randomFile, m.randomLink)(), 0)
}

func (m *model) remove(p place, flags int) error {
	_, err := m.change(fmt.Sprint("remove ", p), func(s *side) error { return unix.Unlinkat(p.in(s), p.name, flags) }, p, p.parent())
	return err
}

// link gives an open file another name, or an O_TMPFILE file its first.
func (m *model) link() error {
	from, to := openFile(m.random.IntN(slots)), m.randomFile()
	_, err := m.change(fmt.Sprint("link ", from, " to ", to), func(s *side) error {
		return unix.Linkat(unix.AT_FDCWD, descriptorPath(from.in(s)), to.in(s), to.name, unix.AT_SYMLINK_FOLLOW)
	}, from, to.parent())
	return err
}

func (m *model) rename() error {
	choose := pick(m, m.randomFile, m.randomFile, m.randomDir, m.randomLink)
	from, to, flags := choose(), choose(), pick[uint](m, 0, 0, unix.RENAME_NOREPLACE, unix.RENAME_EXCHANGE)
	if from.base == fromWorkDir || to.base == fromWorkDir {
		// A directory could otherwise sink to a depth where no call reaches it, and the tree would grow without end.
		from.name, to.name = path.Dir(from.name)+"/f", path.Dir(to.name)+"/g"
	}
	_, err := m.change(fmt.Sprint("rename ", from, " to ", to, " with flags ", flags), func(s *side) error {
		return unix.Renameat2(from.in(s), from.name, to.in(s), to.name, flags)
	}, from, to, from.parent(), to.parent())
	return err
}

// chdir changes the working directory, which later calls may rename or delete.
func (m *model) chdir() error {
	name := pick(m, "a", "b", "a/a", "a/b")
	_, err := m.both("chdir /"+name, func(s *side) error {
		dir, err := unix.Openat(s.root, name, unix.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		if s.workDir == unix.AT_FDCWD {
			return errors.Join(unix.Fchdir(dir), unix.Close(dir))
		}
		dir, s.workDir = s.workDir, dir
		return unix.Close(dir)
	})
	return err
}
