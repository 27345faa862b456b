package tests

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var netRawCapability = append([]byte{1, 0, 0, 2, 0, 0x20}, make([]byte, 14)...)

// privilegesOf returns a file's mode in octal, followed by "+cap" if the file has capabilities.
func privilegesOf(m *mount, name string) string {
	mode := fmt.Sprintf("%o", m.stat(name).Mode&0o7777)
	if _, err := unix.Getxattr(m.path(name), "security.capability", nil); err == nil {
		return mode + "+cap"
	}
	return mode
}

// makePrivileged creates a file with privileges in the form that privilegesOf returns. It never opens the file, because
// the kernel's asynchronous RELEASE could then arrive during the test.
func makePrivileged(m *mount, name string, uid, gid int, privileges string) {
	var mode uint32
	_, err := fmt.Sscanf(privileges, "%o", &mode)
	path := m.path(name)
	require.NoError(m.t, errors.Join(err, unix.Mknod(path, unix.S_IFREG, 0), os.Truncate(path, 9), os.Chown(path, uid, gid), unix.Chmod(path, mode)))
	if strings.HasSuffix(privileges, "+cap") {
		require.NoError(m.t, unix.Setxattr(path, "security.capability", netRawCapability, 0))
	}
}

func TestPrivilegesAreDroppedAsOnExt4(t *testing.T) {
	needRoot(t)
	const root, refused = 0, "refused"
	changes := []string{
		`echo y >> $f`, `echo y 1<> $f`, `truncate -s 1 $f`, `: > $f`, `fallocate -l 99 $f`, `fallocate -p -l 5 $f`, `fallocate -z -l 5 $f`,
	}
	cases := []struct {
		caller, uid, gid int
		before, after    string
		scripts          []string
	}{
		{nobody, root, root, "6666+cap", "666", changes},
		{nobody, root, nobody, "6666", "2666", changes},
		{nobody, root, nobody, "2676", "676", changes},
		{nobody, nobody, root, "6666+cap", "666", changes},
		{root, root, root, "6777+cap", "6777", changes},
		{root, nobody, nobody, "6666", "6666", changes},
		{nobody, root, root, "6755+cap", refused, []string{`chown '' $f`, `unshare -Ur chown '' $f`}},
		{nobody, root, root, "755+cap", "755", []string{`unshare -Ur chown '' $f`}},
		{nobody, nobody, nobody, "755+cap", "755", []string{`unshare -Ur setfattr -x security.capability $f`}},
		{nobody, root, root, "6755", refused, []string{`chown '' $f`, `unshare -Ur chown '' $f`}},
		{nobody, root, root, "2644", refused, []string{`chown '' $f`}},
		{nobody, root, nobody, "2644", "2644", []string{`chown '' $f`}},
		{nobody, nobody, root, "6644+cap", "644", []string{`chown '' $f`, `chgrp 65534 $f`}},
		{root, nobody, nobody, "6755+cap", "755", []string{`chown '' $f`, `chown 1 $f`}},
		{root, root, root, "6644", "2644", []string{`chown '' $f`, `chown 1:1 $f`}},
		{root, root, root, "6755+cap", "6755", []string{`setfattr -x security.capability $f`}},
		{nobody, root, root, "6777+cap", "6777+cap", []string{`touch $f`, `cat $f`}},
	}
	m := mounted(t)
	canUnshare := execute(t, asNobody("unshare", "-Ur", "true")).status == 0
	for i, c := range cases {
		for j, script := range c.scripts {
			if strings.HasPrefix(script, "unshare") && !canUnshare {
				continue
			}
			name, about := fmt.Sprint(i, "-", j), fmt.Sprintf("user %d runs %s on %d:%d %s", c.caller, script, c.uid, c.gid, c.before)
			makePrivileged(m, name, c.uid, c.gid, c.before)
			command := exec.Command("bash", "-euc", "f=$0; "+script, m.path(name))
			if c.caller == nobody {
				command = asNobody(command.Args...)
			}
			result, want := execute(t, command), c.after
			if want == refused {
				want = c.before
				assert.Contains(t, result.stderr, "Operation not permitted", about)
			} else {
				assert.Zero(t, result.status, "%s: %s", about, result.stderr)
			}
			assert.Equal(t, want, privilegesOf(m, name), about)
		}
	}
}

func TestOutsiderStripsNothingFromAFileThatIsOpen(t *testing.T) {
	needRoot(t)
	m := mounted(t)
	makePrivileged(m, "file", 0, 0, "6755+cap")
	file := m.open("file", os.O_RDWR)
	m.shellAsNobody(`chown '' file`)
	require.Equal(t, "6755+cap", privilegesOf(m, "file"))

	// A user who inherits the descriptor may write to the file, and the write must drop the file's privileges.
	for _, script := range []string{`echo y >&3`, `python3 -c 'import os; os.copy_file_range(os.open("/dev/stdin", 0), 3, 1)' < source`} {
		if _, err := exec.LookPath("python3"); err != nil && strings.HasPrefix(script, "python3") {
			continue
		}
		m.shell(`echo y > source; chmod 6745 file`)
		require.NoError(t, unix.Setxattr(m.path("file"), "security.capability", netRawCapability, 0))
		command := asNobody("bash", "-euc", `cd "$0"; `+script, m.point)
		command.ExtraFiles = []*os.File{file}
		execute(t, command).ok(t)
		require.Equal(t, "745", privilegesOf(m, "file"), script)
	}
	require.NoError(t, file.Close())
}

func TestDaemonKeepsTheDeviceFromItsChildren(t *testing.T) {
	m := mounted(t)
	descriptors, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", m.stats().PID))
	require.NoError(t, err)
	found := 0
	for _, descriptor := range descriptors {
		if target, _ := os.Readlink(descriptor); target != "/dev/fuse" {
			continue
		}
		info, err := os.ReadFile(strings.Replace(descriptor, "/fd/", "/fdinfo/", 1))
		require.NoError(t, err)
		var position, flags int
		_, err = fmt.Sscanf(string(info), "pos: %d\nflags: %o", &position, &flags)
		require.NoError(t, err)
		require.NotZero(t, flags&syscall.O_CLOEXEC)
		found++
	}
	require.Equal(t, 2, found, "the device, and the clone that is polled")
}

func TestIDMappedMount(t *testing.T) {
	needRoot(t)
	const shift = 100000
	m, mapped := mounted(t), tempDir(t)
	m.shell(`chmod 777 .; echo secret > private; chown 7:7 private; chmod 600 private`)
	if !kernelIsAtLeast(t, 6, 12) {
		t.Skip("FUSE has ID-mapped mounts from Linux 6.12")
	}
	holder, ids := exec.Command("sleep", "600"), []syscall.SysProcIDMap{{ContainerID: 0, HostID: shift, Size: 65536}}
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids}
	require.NoError(t, holder.Start())
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/user", holder.Process.Pid))
	require.NoError(t, errors.Join(err, holder.Process.Kill()))
	_ = holder.Wait() // it was killed
	defer func() { require.NoError(t, namespace.Close()) }()

	tree, err := unix.OpenTree(unix.AT_FDCWD, m.point, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	require.NoError(t, err)
	err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(namespace.Fd())})
	if err == nil {
		err = unix.MoveMount(tree, "", unix.AT_FDCWD, mapped, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	require.NoError(t, errors.Join(err, unix.Close(tree)))
	defer func() { require.NoError(t, unix.Unmount(mapped, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)) }()

	as := func(id uint32, script string) outcome {
		command := exec.Command("bash", "-euc", script)
		command.Dir, command.SysProcAttr = mapped, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: id, Gid: id}}
		return execute(t, command)
	}
	require.Equal(t, "secret\n100007\n", as(shift+7, `cat private; mkdir d; ln -s x d/l; echo y > d/f; stat -c %u d/f`).ok(t))
	require.Contains(t, as(shift+8, `cat private`).stderr, "Permission denied")
	require.Equal(t, "7:7\n7:7\n7:7\n", m.shell(`stat -c %u:%g d d/l d/f`))

	// The container's root removes the capabilities of its own file. The owner in the store is outside its namespace.
	makePrivileged(m, "program", 0, 0, "755+cap")
	remove := exec.Command("setfattr", "-x", "security.capability", "program")
	remove.Dir, remove.SysProcAttr = mapped, &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids, Credential: &syscall.Credential{NoSetGroups: true},
	}
	execute(t, remove).ok(t)
	require.Equal(t, "755", privilegesOf(m, "program"))
}

func kernelIsAtLeast(t *testing.T, wantMajor, wantMinor int) bool {
	var system unix.Utsname
	require.NoError(t, unix.Uname(&system))
	var major, minor int
	_, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	require.NoError(t, err)
	return major > wantMajor || major == wantMajor && minor >= wantMinor
}
