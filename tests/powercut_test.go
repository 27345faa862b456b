package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// Package volume cuts the power before each operation of a simulated store. The tests here are for commands that work through
// the mount, and so need a real one.

// cutPower drops all that the disk of mountedOnExt4 has not been sent, and calls meanwhile. It then mounts the disk and the store again.
func (m *mount) cutPower(meanwhile func()) {
	const shutdown, withoutFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN and EXT4_GOING_FLAGS_NOLOGFLUSH
	disk, pid := filepath.Dir(m.store), m.daemonPID()
	top, err := os.Open(disk)
	require.NoError(m.t, err)
	require.NoError(m.t, unix.IoctlSetPointerInt(int(top.Fd()), shutdown, withoutFlush))
	require.NoError(m.t, top.Close())
	m.signal(pid, syscall.SIGKILL)
	meanwhile()
	require.NoError(m.t, unix.Unmount(m.point, unix.MNT_DETACH))
	eventually(m.t, func() bool { return unix.Unmount(disk, 0) == nil })
	shellIn(m.t, filepath.Dir(disk), `mount -o loop image disk`)
	m.mount()
}

// watchNames returns a function that waits until a directory has had a number of events of a kind.
func watchNames(t *testing.T, directory string, kind uint32) (await func(events int)) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	require.NoError(t, err)
	watch := os.NewFile(uintptr(fd), "inotify")
	_, err = unix.InotifyAddWatch(fd, directory, kind)
	require.NoError(t, err)
	return func(events int) {
		defer func() { require.NoError(t, watch.Close()) }()
		require.NoError(t, watch.SetReadDeadline(time.Now().Add(time.Minute)))
		for range events {
			// This has room for one event with a name of up to 63 bytes, or for two with short names.
			_, err := watch.Read(make([]byte, unix.SizeofInotifyEvent+64))
			require.NoError(t, err)
		}
	}
}

func TestPowerCutDuringARestoreOfAPathDestroysNothing(t *testing.T) {
	const files = 150
	m := mountedOnExt4(t, "400m")
	version := func(seed, file int) []byte { return sample.Text.Make(uint64(seed*files+file), 3000) }
	writeAll := func(seed int) {
		for i := range files {
			require.NoError(t, os.WriteFile(m.path(fmt.Sprint("t/", i)), version(seed, i), 0o644))
		}
	}
	m.shell(`mkdir -p t/gone; echo old > t/gone/file`)
	writeAll(0)
	m.snapshot("create", "s")
	wanted := m.describeFully("t")

	// The cuts come in turn while the clones are made, and while they are renamed into place.
	for round, mixed := 1, 0; round <= rounds(2, 40) || mixed == 0; round++ {
		require.Less(t, round, 100, "no cut has found a restore half done")
		writeAll(round)
		m.shell(`rm -r t/gone; mkdir t/added; echo new > t/added/file; sync t`)
		before := m.describeFully("t")
		await := watchNames(t, m.path("t"), []uint32{unix.IN_MOVED_TO, unix.IN_CREATE}[round%2])
		command := m.command("snapshot", "restore", m.point, "s", "--path", "t")
		require.NoError(t, command.Start())
		await(1 + round*7%(files/3))
		_ = command.Process.Signal(syscall.SIGSTOP) // It may have exited.
		m.shell(`sync t`)
		_ = command.Process.Signal(syscall.SIGCONT)
		m.cutPower(func() { _ = command.Wait() }) // It fails, unless it was done.

		restored := 0
		for i := range files {
			data, err := os.ReadFile(m.path(fmt.Sprint("t/", i)))
			require.NoError(t, err)
			if !slices.Equal(data, version(round, i)) {
				require.Equal(t, version(0, i), data)
				restored++
			}
		}
		if restored > 0 && restored < files {
			mixed++
		}
		undo := m.snapshots()[1].Name
		require.True(t, strings.HasPrefix(undo, "before-restore-"), undo)
		require.Equal(t, before, m.describeFully(".snapshots/"+undo+"/t"))

		m.restorePath("s", "t")
		require.Equal(t, wanted, m.describeFully("t"))
		m.run("fsck", m.point).ok(t)
		for _, s := range m.snapshots()[1:] {
			m.snapshot("delete", s.Name)
		}
	}
}
