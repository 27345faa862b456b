package tests

import (
	encoding "encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
)

func TestBadInputGetsOneLineAndChangesNothing(t *testing.T) {
	needFolder(t)
	busy, newer, m := mounted(t), mounted(t), unmounted(t)
	newer.unmount()
	raiseFormatVersion(t, newer.store)
	made := mounted(t)
	made.unmount()
	dir := filepath.Dir(m.point)
	foreign, file := filepath.Join(dir, "photos"), filepath.Join(dir, "photos", "cat.jpg")
	require.NoError(t, os.Mkdir(foreign, 0o755))
	require.NoError(t, os.WriteFile(file, []byte("cat"), 0o644))

	mountWith := func(options string) *exec.Cmd { return exec.Command(binary, "mount", m.store, m.point, "-o", options) }
	command := func(args ...string) *exec.Cmd { return exec.Command(binary, args...) }
	noGPU := mountWith("engine=gpu")
	noGPU.Env = append(os.Environ(), "CUDA_VISIBLE_DEVICES=")
	type refusal struct {
		command     *exec.Cmd
		status      int
		cause, cure string
	}
	cases := []refusal{
		{command("mount", m.store, dir+"/missing"), 1, "missing does not exist", "mkdir"},
		{command("mount", m.store, file), 1, "not a directory", "name an empty one"},
		{command("mount", busy.store, m.point), 1, fmt.Sprint("in use by pid ", busy.stats().PID), "unmount " + busy.point},
		{command("mount", m.store, busy.point), 1, "is in use", "gpufs unmount"},
		{command("mount", foreign, m.point), 1, "no gpufs store", "an empty folder"},
		{command("mount", file, m.point), 1, "no gpufs store", "check the path"},
		{command("mount", m.path("inside"), m.point), 1, "one within the other", "keep them apart"},
		{command("mount", newer.store, m.point), 1, "format version 2", "install a newer gpufs"},
		{command("mount", made.store, m.point, "-o", "block_size=4K"), 1, "made with block_size=64K", "leave the option out"},
		{mountWith("ro"), 1, "no gpufs store", "check the path"},
		{mountWith("turbo"), 2, `unknown option "turbo"`, "--help"},
		{mountWith("engine=tpu"), 2, "engine=tpu", "did you mean gpu?"},
		{mountWith("codec=rar"), 2, `unknown codec "rar"`, "lz4"},
		{mountWith("codec=zsdt:3"), 2, `unknown codec "zsdt"`, "did you mean zstd?"},
		{mountWith("maxsize=1G"), 2, `unknown option "maxsize=1G"`, "did you mean max_size=?"},
		{mountWith("metrics=everywhere"), 2, "metrics=everywhere", "use a port"},
		{command("mount", "/dev/sdz9", m.point), 1, "not a device", "mount the disk first"},
		{command("stats", "--jsno"), 2, "--jsno", "did you mean --json?"},
		{command("stats", made.store, "--watch"), 1, "not mounted", "gpufs stats"},
		{command("snapshot", "craete", busy.point), 2, "craete", "did you mean create?"},
		{command("import", foreign, m.point), 1, "not in a gpufs mount", "gpufs stats"},
		{command("import", file, busy.point), 1, "not a directory", "use cp"},
		{command("import", busy.point, busy.path("new"), "--move"), 1, "same mount", "use mv"},
		{command("import", busy.store+"/journal", busy.point, "--move"), 1, "part of the store", "another directory"},
		{command("export", busy.store, dir+"/out"), 1, "is mounted", "unmount"},
		{command("export", made.store, made.store+"/out"), 1, "inside the store", "outside it"},
		{command("export", made.store, dir+"/out", "../photos"), 1, "has no ../photos", "from its top"},
		{command("export", made.store, dir+"/out", "--snapshot=x"), 1, `no snapshot "x"`, "use one of"},
		{mountWith("level=10"), 2, "level 10", "1 to 9"},
		{mountWith("block_size=5K"), 2, "block_size=5K", "64K"},
		{mountWith("memory=1M"), 2, "too little", "16M"},
		{noGPU, 1, "engine=gpu needs a GPU", "engine=auto"},
		{command("mount"), 2, "arg", "--help"},
		{command("mont"), 2, "unknown command", "mount"},
		{command("unmount", m.point), 1, "not a gpufs mountpoint", "gpufs stats"},
		{command("stats", foreign), 1, "neither in a gpufs mount nor", "gpufs stats"},
		{command("fsck", foreign, "--repair"), 1, "neither in a gpufs mount nor", "gpufs stats"},
		{command("fsck", busy.point, "--repair"), 1, "mounted store cannot be repaired", "unmount"},
	}
	if os.Geteuid() == 0 {
		inNamespace := func(script string) *exec.Cmd {
			return exec.Command("unshare", "--mount", "bash", "-ec", script+` "$0" mount "$1" "$2"`, binary, m.store, m.point)
		}
		cases = append(cases,
			refusal{inNamespace(`mount -t tmpfs none /dev; mknod /dev/null c 1 3;`), 1, "FUSE is not available", "modprobe fuse"},
			refusal{inNamespace(`mount --bind /dev/null /dev/fuse;`), 1, "FUSE is not available", "--device /dev/fuse"})
	}

	state := func() []string {
		return slices.Concat(describeTree(t, dir), describeTree(t, newer.store), describeTree(t, made.store))
	}
	before := state()
	for _, c := range cases {
		result := execute(t, c.command)
		require.Equal(t, c.status, result.status, "%v: %s", c.command, result.stderr)
		require.Equal(t, 1, strings.Count(result.stdout+result.stderr, "\n"), result.stderr)
		require.Contains(t, result.stderr, c.cause)
		require.Contains(t, result.stderr, c.cure)
		require.Equal(t, before, state(), c.command)
	}
}

// raiseFormatVersion edits the superblock as docs/format.md describes it.
func raiseFormatVersion(t *testing.T, store string) {
	path := filepath.Join(store, "superblock")
	raw, err := os.ReadFile(path)
	require.NoError(t, err)
	for half := range slices.Chunk(raw, 4096) {
		half[8]++
		encoding.LittleEndian.PutUint32(half[4092:], codec.Checksum(half[:4092]))
	}
	require.NoError(t, os.WriteFile(path, raw, 0o600))
}
