package tests

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func TestSnapshotDiffListsWhatChanged(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir draft; echo a | tee draft/main.tex scratch saved; truncate -s 4096 mapped; ln -s scratch link`)
	m.snapshot("create", "monday")
	require.Empty(t, m.snapshot("diff", "monday"))

	m.shell(`mv draft paper; echo b >> paper/main.tex; rm scratch; sed -i s/a/b/ saved; ln -sf saved link; mkfifo "$(printf 'odd\n\377')"`)
	file := m.open("mapped", os.O_RDWR)
	mapping, err := unix.Mmap(int(file.Fd()), 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	copy(mapping, "only in the kernel")
	want := strings.Join([]string{
		"changed  link (replaced)", "changed  mapped (contents)", `added    odd\n\xff`, "renamed  draft/ -> paper/",
		"changed  paper/main.tex (contents)", "changed  saved (replaced)", "removed  scratch",
	}, "\n")
	require.Equal(t, want, strings.TrimSpace(m.snapshot("diff", "monday")))
	require.NoError(t, errors.Join(unix.Munmap(mapping), file.Close()))
	m.snapshot("create", "tuesday")

	type change struct {
		Action, Path, From, Type string
		Exact                    []byte `json:"path_base64"`
		What                     []string
	}
	var changes []change
	require.NoError(t, json.Unmarshal([]byte(gpufs(t, "snapshot", "diff", m.point, "monday", "tuesday", "--json").ok(t)), &changes))
	require.Equal(t, []change{
		{Action: "changed", Path: "mapped", Type: "file", What: []string{"contents"}},
		{Action: "added", Path: "odd\n\ufffd", Exact: []byte("odd\n\xff"), Type: "fifo"},
		{Action: "renamed", Path: "paper", From: "draft", Type: "directory"},
	}, changes[1:4])
	require.JSONEq(t, "[]", gpufs(t, "snapshot", "diff", m.point, "tuesday", "--json").ok(t))

	for names, message := range map[string]string{
		"tuesday monday": `"tuesday" is newer than "monday"`, "sunday": `no snapshot "sunday"`, "monday a/b": `"a/b" cannot name a snapshot`,
	} {
		refused := gpufs(t, append([]string{"snapshot", "diff", m.point}, strings.Fields(names)...)...)
		require.NotZero(t, refused.status)
		require.Contains(t, refused.stderr, message)
	}

	// These names take several replies of the daemon.
	m.shell(`mkdir many; cd many; seq -f '%0200g' 1000 | xargs touch`)
	long := m.snapshot("diff", "tuesday")
	require.Equal(t, m.shell(`find many | LC_ALL=C sort | sed 's/^/added    /; 1s,$,/,'`), long)
	m.unmount()
	require.Equal(t, long, gpufs(t, "snapshot", "diff", m.store, "tuesday").ok(t))
	m.mount()
}

// Long names that do not compress are the worst case for the change lists, which repeat each of them.
func TestNamesInSnapshotsCanBeDeletedFromAFullDisk(t *testing.T) {
	m := mountedOnSmallDisk(t, "24m")
	name := func(n int) string { return m.path(fmt.Sprintf("%x", sample.Random.Make(uint64(n), 120))) }
	const names = 2000
	for n := range names {
		require.NoError(t, syscall.Mknod(name(n), syscall.S_IFREG|0o644, 0))
	}
	m.snapshot("create", "s")
	fill(t, func(n int) error {
		return os.WriteFile(m.path(fmt.Sprint(n)), sample.Random.Make(uint64(n), 100<<10), 0o644)
	})
	require.Error(t, os.WriteFile(m.store+"/../hog", make([]byte, 24<<20), 0o644))
	for n := range names {
		require.NoError(t, syscall.Unlink(name(n)))
	}
	m.remount()
	require.Equal(t, names, strings.Count(m.snapshot("diff", "s"), "removed"))
	m.snapshot("delete", "s")
	m.shell(`rm *`)
	require.NoError(t, writeDurably(m.path("new"), sample.Random.Make(1, 8<<20)))
}
