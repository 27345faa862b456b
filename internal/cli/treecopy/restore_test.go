package treecopy

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// These tests change the live tree between the steps of a restore. Ordinary directories serve as both trees.

func shellIn(t *testing.T, directory, script string) string {
	t.Helper()
	command := exec.Command("bash", "-ec", script)
	command.Dir = directory
	output, err := command.CombinedOutput()
	require.NoError(t, err, string(output))
	return string(output)
}

// restoreOf returns a restore from old to live, which a script fills, and the directory that has both.
func restoreOf(t *testing.T, top, script string) (*Restore, string) {
	directory := t.TempDir()
	shellIn(t, directory, "mkdir -p old/t live/t; "+script)
	live := filepath.Join(directory, "live")
	r := &Restore{Mountpoint: live, Path: filepath.Join(live, top), top: top, undo: undoState{label: "aside"}}
	var err error
	r.from, err = openRootOfTree(filepath.Join(directory, "old"))
	require.NoError(t, err)
	r.to, err = openRootOfTree(live)
	require.NoError(t, err)
	t.Cleanup(func() {
		closeQuietly(r.from.top)
		closeQuietly(r.to.top)
	})
	return r, directory
}

func TestRestoreLeavesADirectoryThatTakesAStagedName(t *testing.T) {
	for _, contents := range []string{"", "echo old > old/t/d/file"} {
		r, directory := restoreOf(t, "t/d", "mkdir -m 755 old/t/d; mkdir -m 710 live/t/other; touch live/t/other/kept; "+contents)
		require.NoError(t, r.makePlan(t.Context()))
		require.NoError(t, r.stageDirectories(t.Context()))
		shellIn(t, directory, `cd live/t; name=$(echo .gpufs*); mv $name away; mv other $name`)
		require.ErrorIs(t, r.stageContents(t.Context()), errReplaced)
		require.ErrorIs(t, r.unstage(), errReplaced)
		require.Equal(t, "710\nkept\n", shellIn(t, directory, `cd live/t/.gpufs*; stat -c %a .; ls -A`))
	}
}

func TestRestoreLeavesADirectoryThatTakesAKeptName(t *testing.T) {
	r, directory := restoreOf(t, "t/d", "mkdir -m 755 old/t/d; mkdir -m 700 live/t/d live/t/other; touch live/t/{d,other}/extra")
	require.NoError(t, r.makePlan(t.Context()))
	require.NoError(t, r.stage(t.Context()))
	shellIn(t, directory, `cd live/t; mv d away; mv other d`)
	require.ErrorIs(t, r.install(), errReplaced)
	require.Equal(t, "700\nextra\n", shellIn(t, directory, `cd live/t/d; stat -c %a .; ls -A`))
}

func TestRestoreNarrowsADirectoryBeforeItClonesIntoIt(t *testing.T) {
	cases := map[string]string{"chmod 750 old/t": "750"}
	if os.Geteuid() == 0 {
		cases["chmod 750 old/t; chgrp 123 live/t"] = "700"
		cases["chmod 700 old/t; chown 123 old/t"] = "700"
		cases["setfacl -m u:123:- old/t"] = "700"
	}
	for change, mode := range cases {
		r, directory := restoreOf(t, "t", "chmod 755 {old,live}/t; mkdir {old,live}/t/d; touch old/t/d/file; "+change)
		modeOf := func(tree string) string { return shellIn(t, directory, "stat -c %a "+tree+"/t") }
		require.NoError(t, r.makePlan(t.Context()))
		require.NoError(t, r.stage(t.Context()))
		require.Equal(t, mode+"\n", modeOf("live"), change)
		require.NoError(t, r.unstage())
		require.Equal(t, "755\n", modeOf("live"), change)
		require.NoError(t, r.makePlan(t.Context()))
		require.NoError(t, r.stage(t.Context()))
		require.NoError(t, r.install())
		require.Equal(t, modeOf("old"), modeOf("live"), change)
	}
}

func TestUnstagingRemovesReadOnlyDirectories(t *testing.T) {
	r, directory := restoreOf(t, "t", "mkdir -p old/t/d/e; touch old/t/d/e/file; ln -s d old/t/link; chmod 555 old/t/d/e")
	defer shellIn(t, directory, "chmod 755 old/t/d/e")
	require.NoError(t, r.makePlan(t.Context()))
	require.NoError(t, r.stage(t.Context()))
	require.NoError(t, r.unstage())
	require.Empty(t, shellIn(t, directory, `ls -A live/t`))
}

func TestRootRestoresNoPrivateFileIntoAnotherUsersDirectory(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	const trees = "mkdir -m 700 old/t/d live/t/d; echo old > old/t/d/file; chown 65534 live/t/d"
	r, _ := restoreOf(t, "t/d/file", trees)
	require.ErrorContains(t, r.makePlan(t.Context()), "was private")

	r, directory := restoreOf(t, "t", trees)
	require.NoError(t, r.makePlan(t.Context()))
	require.NoError(t, r.stage(t.Context()))
	require.Empty(t, shellIn(t, directory, `ls -A live/t/d`))
	require.NoError(t, r.install())
	require.Equal(t, "700 0\nold\n", shellIn(t, directory, `stat -c '%a %u' live/t/d; cat live/t/d/file`))
}
