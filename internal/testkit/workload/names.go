package workload

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	namesThreads  = 3
	cyclesPerStep = 10
)

// names makes, as fast as it can, only calls that would fail or show if they took effect twice. A daemon that dies is
// therefore likely to have applied one of them without having answered it.
type names struct {
	Config
	steps int
}

func (n *names) log(thread int) string { return filepath.Join(n.Dir, fmt.Sprint("log", thread)) }

func logLine(cycle int) []byte { return fmt.Appendf(nil, "%d\n", cycle) }

func (n *names) step() error {
	var threads errgroup.Group
	for thread := range namesThreads {
		threads.Go(func() error {
			for cycle := n.steps * cyclesPerStep; cycle < (n.steps+1)*cyclesPerStep; cycle++ {
				if err := n.cycle(thread, cycle); err != nil {
					return fmt.Errorf("cycle %d of thread %d: %w", cycle, thread, err)
				}
			}
			return nil
		})
	}
	err := threads.Wait()
	n.steps++
	return err
}

func (n *names) cycle(thread, cycle int) error {
	dir := filepath.Join(n.Dir, fmt.Sprint("dir", thread))
	a, b, c := dir+"/a", dir+"/b", dir+"/c"
	rename := func(from, to string, flags uint) error {
		return unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, flags)
	}
	for i, call := range []func() error{
		func() error { return unix.Mkdir(dir, 0o755) },
		func() error { return appendTo(a, os.O_EXCL, logLine(cycle)) },
		func() error { return unix.Setxattr(a, "user.x", []byte("x"), unix.XATTR_CREATE) },
		func() error { return unix.Symlink("a", b) },
		func() error { return rename(a, b, unix.RENAME_EXCHANGE) },
		func() error { return unix.Link(b, c) },
		func() error { return unix.Unlink(b) },
		func() error { return rename(c, b, unix.RENAME_NOREPLACE) },
		func() error { return rename(b, a, 0) },
		func() error { return unix.Removexattr(a, "user.x") },
		func() error { return checkOnlyLink(a, logLine(cycle)) },
		func() error { return unix.Unlink(a) },
		func() error { return unix.Rmdir(dir) },
		func() error { return appendTo(n.log(thread), 0, logLine(cycle)) },
	} {
		if err := call(); err != nil {
			return fmt.Errorf("call %d: %w", i, err)
		}
	}
	return nil
}

func appendTo(path string, flags int, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND|flags, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Close())
}

func checkOnlyLink(path string, want []byte) error {
	stat, err := freshStat(unix.AT_FDCWD, path)
	if err == nil && (stat.Nlink != 1 || stat.Size != uint64(len(want))) {
		return fmt.Errorf("%s has %s, but should have 1 link and %d bytes", path, describeStat(stat), len(want))
	}
	return err
}

func (n *names) verify() error {
	var want []byte
	for cycle := range n.steps * cyclesPerStep {
		want = append(want, logLine(cycle)...)
	}
	for thread := range namesThreads {
		got, err := readUncached(n.log(thread))
		if err = errors.Join(err, compareBytes(got, want)); err != nil {
			return fmt.Errorf("%s: %w", n.log(thread), err)
		}
	}
	entries, err := os.ReadDir(n.Dir)
	if err == nil && len(entries) != namesThreads {
		return fmt.Errorf("%s should have only the logs, but has %v", n.Dir, entries)
	}
	return err
}
