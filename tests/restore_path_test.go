package tests

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

type restoredPath struct {
	Path, Undo string
	Files      int64
	Removed    int64 `json:"files_removed"`
	Partial    int64 `json:"files_partial"`
	Kept, Left []string
}

func restoredPathOf(t testing.TB, o outcome) (r restoredPath) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(o.ok(t)), &r))
	return r
}

func (m *mount) restorePath(snapshot, path string) restoredPath {
	m.t.Helper()
	return restoredPathOf(m.t, gpufs(m.t, "snapshot", "restore", m.point, snapshot, "--path", path, "--json"))
}

// describeFully adds the extended attributes and the groups of hard links to describeTree.
func (m *mount) describeFully(name string) []string {
	firstName := map[uint64]string{}
	lines := describeTree(m.t, m.path(name))
	require.NoError(m.t, filepath.WalkDir(m.path(name), func(path string, _ os.DirEntry, err error) error {
		relative := strings.TrimPrefix(path, m.path(name))
		ino := m.stat(name + relative).Ino
		if first, seen := firstName[ino]; seen {
			lines = append(lines, relative+" is "+first)
		} else {
			firstName[ino] = relative
		}
		return err
	}))
	return append(lines, m.shell(`cd `+name+`; find . -print0 | sort -z | xargs -0 getfattr -hdm- --`))
}

func TestRestoreOfATreeOnABusyMount(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir -p t/{stays,gone/deep,to-file,shut} other; cd t; seq 200000 > big; seq 50 > stays/same; ln stays/same gone/link
		echo 1 > pair; ln pair stays/pair; echo x > to-dir; echo small > $'gone/\xff\n'; ln -s big link; mkfifo gone/fifo; echo y > to-file/y
		echo abc > stealthy; echo twin > twin1; cp -a twin1 twin2; echo m > shut/m; chmod 555 shut; chmod 4751 big
		setfattr -n user.k -v v gone/deep big; setfacl -m u:123:r stays; touch -d 2001-01-01 . gone; echo old > ../other/file`)
	m.snapshot("create", "s")
	then := m.describeFully("t")
	m.shell(`cd t; rm -r gone to-file to-dir; mkdir -p to-dir new/tree; echo z | tee to-dir/z to-file new/tree/z > stays/extra; echo more >> big
		echo 2 > pair; ln -sfn stays link; ln -f twin1 twin2; touch -r stealthy ../time; echo xyz > stealthy; touch -r ../time stealthy
		setfacl -b stays; setfattr -n user.gpufs.codec -v none stays; chmod 755 shut; echo n > shut/m; echo new > ../other/file`)
	before, other, stored := m.describeFully("t"), m.describeFully("other"), m.stats().Stored
	same, directory, replaced := m.stat("t/stays/same").Ino, m.open("t/stays", os.O_RDONLY), m.open("t/pair", os.O_RDONLY)

	result := m.restorePath("s", "t")
	require.Equal(t, then, m.describeFully("t"))
	require.Equal(t, other, m.describeFully("other"))
	require.Equal(t, stored, m.stats().Stored)
	require.Equal(t, "other\nt\ntime\n", m.shell(`ls -A`))
	require.EqualValues(t, 2, result.Removed)
	require.Empty(t, result.Kept)
	require.Equal(t, same, m.stat("t/stays/same").Ino, "an unchanged file stays")
	names, err := directory.Readdirnames(0)
	require.NoError(t, err)
	require.ElementsMatch(t, []string{"same", "pair"}, names, "an open directory shows the restored files")
	data := make([]byte, 2)
	_, err = replaced.Read(data)
	require.NoError(t, err)
	require.Equal(t, "2\n", string(data))
	require.NoError(t, directory.Close())
	require.NoError(t, replaced.Close())

	require.Equal(t, restoredPath{Path: m.path("t")}, m.restorePath("s", m.path("t")), "a second run has nothing to do")
	require.Len(t, m.snapshots(), 2)
	m.restorePath(result.Undo, "t/")
	m.twice(func() { require.Equal(t, before, m.describeFully("t")) })

	m.restorePath("s", m.point)
	require.Equal(t, m.describeFully(".snapshots/s"), m.describeFully("."))
}

func TestRestoreOfOneFile(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir -p a/b/c; echo one > a/b/c/file; echo two > a/b/sibling; chmod 750 a/b; ln -s a/b short; mkdir bait; echo old > bait/sibling`)
	m.snapshot("create", "s")
	m.shell(`rm -r a/b`)
	require.Equal(t, restoredPath{Path: m.path("a/b/c/file"), Files: 3}, m.restorePath("s", "short/c/file"))
	require.Equal(t, "one\n750\nc\n", m.shell(`cat a/b/c/file; stat -c %a a/b; ls -A a/b`))

	// The printed command undoes the restore, whatever the name.
	m.shell(`cd a; echo first > $'it\'s \x1b'; ` + binary + ` snapshot create . odd; echo second > $'it\'s \x1b'`)
	lines := strings.Split(strings.TrimSpace(m.shell(`cd a/b; `+binary+` snapshot restore `+m.point+` odd --path ../it*`)), "\n")
	require.Equal(t, "first\n", m.shell(`cat a/it*`))
	m.shell(strings.Replace(lines[len(lines)-1], "gpufs", binary, 1))
	require.Equal(t, "second\n", m.shell(`cat a/it*`))

	m.restorePath("s", m.path(".snapshots/s/a/b/sibling"))
	m.requireHas("a/b/sibling", []byte("two\n"))
	m.shell(`ln -sfn bait short`)
	m.restorePath("s", "short")
	require.Equal(t, "a/b\n", m.shell(`readlink short`))

	m.shell(`rm -r a/b; ln -s ../bait a/b; echo new > bait/sibling`)
	before, snapshots := describeTree(t, m.point), len(m.snapshots())
	for line, want := range map[string]struct {
		status int
		says   string
	}{
		"s --path a/b/sibling": {1, "no longer a directory"}, "s --path missing": {1, "has no " + m.path("missing")},
		"t --path a": {1, `no snapshot "t"`}, "a/b --path a": {2, "cannot name"}, "s --path=": {2, "empty"},
		"s --path a --path bait": {2, "one path"}, "s --path /etc": {1, "is not in"}, "s --path ../..": {1, "is not in"},
		"s --path .snapshots/odd/a": {1, "in a snapshot"}, "s --path bait/sibling/x": {1, "has no"},
	} {
		result := gpufs(t, append([]string{"snapshot", "restore", m.point}, strings.Fields(line)...)...)
		require.Equal(t, want.status, result.status, "%s: %s", line, result.stderr)
		require.Contains(t, result.stderr, want.says, line)
	}
	require.Equal(t, before, describeTree(t, m.point))
	require.Len(t, m.snapshots(), snapshots)
}

func TestRestoreOfAPathMeetsFlagsAndMounts(t *testing.T) {
	needRoot(t)
	m := mounted(t)
	m.shell(`mkdir -p t/point; echo old | tee t/a t/z > t/point/hidden`)
	m.snapshot("create", "s")
	m.shell(`echo new | tee t/a > t/z; chattr +i t/z`)
	before := describeTree(t, m.point)
	require.Contains(t, gpufs(t, "snapshot", "restore", m.point, "s", "--path", "t").stderr, "chattr -i")
	require.Equal(t, before, describeTree(t, m.point))

	m.shell(`chattr -i t/z; mkdir -p t/new/point`)
	for _, name := range []string{"t/point", "t/new/point"} {
		require.NoError(t, unix.Mount("tmpfs", m.path(name), "tmpfs", 0, ""))
		t.Cleanup(func() { _ = unix.Unmount(m.path(name), 0) }) // One is unmounted by then.
		m.write(name+"/foreign", []byte("foreign\n"))
	}
	require.Contains(t, gpufs(t, "snapshot", "restore", m.point, "s", "--path", "t").stderr, "is mounted on "+m.path("t/new/point"))
	require.Contains(t, gpufs(t, "snapshot", "restore", m.point, "s", "--path", "t/point/hidden").stderr, "is mounted on "+m.path("t/point"))
	require.NoError(t, unix.Unmount(m.path("t/new/point"), 0))
	m.restorePath("s", "t")
	require.Equal(t, "old\nold\nforeign\n", m.shell(`cat t/a t/z t/point/*`))
}

func TestRestoreOfAPathOnAFullDiskChangesNothing(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir t; cd t; for i in $(seq 40); do echo old > $i; done`)
	m.snapshot("create", "s")
	m.shell(`cd t; rm 1*; echo new > 2; head -c 20M /dev/urandom > ../filler; sync .`)
	gpufs(t, "set", m.point, "max_size=16M").ok(t)
	before := describeTree(t, m.path("t"))[1:]
	result := gpufs(t, "snapshot", "restore", m.point, "s", "--path", "t")
	require.Equal(t, 1, result.status, result.stdout)
	require.Contains(t, result.stderr, "is as it was")
	require.Equal(t, before, describeTree(t, m.path("t"))[1:])
	require.Len(t, m.snapshots(), 1)

	gpufs(t, "set", m.point, "max_size=none").ok(t)
	m.restorePath("s", "t")
	require.Equal(t, m.describeFully(".snapshots/s/t"), m.describeFully("t"))
}

func TestKilledRestoreOfAPathLeavesWholeFiles(t *testing.T) {
	const files = 150
	m, old, current := mounted(t), sample.Text.Make(1, 3000), sample.Text.Make(2, 2000)
	m.shell(`mkdir t`)
	writeAll := func(data []byte) {
		for i := range files {
			require.NoError(t, os.WriteFile(m.path(fmt.Sprint("t/", i)), data, 0o644))
		}
	}
	writeAll(old)
	m.snapshot("create", "s")
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		writeAll(current)
		command := m.command("snapshot", "restore", m.point, "s", "--path", "t")
		require.NoError(t, command.Start())
		exited := make(chan error, 1)
		go func() { exited <- command.Wait() }()
		for len(exited) == 0 {
			if entries, _ := os.ReadDir(m.path("t")); len(entries) > files {
				_ = command.Process.Signal(signal) // It may have exited.
				break
			}
		}
		failure := <-exited
		for i := range files {
			data, err := os.ReadFile(m.path(fmt.Sprint("t/", i)))
			require.NoError(t, err)
			if signal == syscall.SIGINT {
				require.Equal(t, failure == nil, slices.Equal(data, old), "an interrupted restore does all or nothing")
			}
			require.True(t, slices.Equal(data, old) || slices.Equal(data, current))
		}
		if signal == syscall.SIGINT {
			require.Empty(t, m.shell(`find t -name '.gpufs*'`))
		}
		m.restorePath("s", "t")
		require.Equal(t, describeTree(t, m.path(".snapshots/s/t")), describeTree(t, m.path("t")))
	}
}

// Each snapshot of a tree that changes at random is restored from every later and earlier state.
func TestRestoreOfARandomTree(t *testing.T) {
	m, random := mounted(t), rand.New(rand.NewPCG(1, 2))
	name := func() string {
		return strings.Join([]string{"t", string(rune('a' + random.IntN(3))), string(rune('a' + random.IntN(3))), "c"}[:2+random.IntN(3)], "/")
	}
	m.shell(`mkdir t`)
	var states [][]string
	for i := range rounds(5, 40) {
		script := ""
		for j := range 25 {
			script += strings.NewReplacer("A", name(), "B", name(), "N", fmt.Sprint(i, j)).Replace([]string{
				"mkdir -p A", "mkdir -p A", "echo N >> A", "echo N > A", "ln -f A B", "rm -rf A", "mv -T A B", "ln -sT nowhere/x A",
				"setfattr -hn user.k -v 'N' A", "chmod 750 A", "cp -aT A B",
			}[random.IntN(11)]) + "; "
		}
		// Many of these commands do not apply to what is there, and fail.
		execute(t, exec.Command("bash", "-c", `cd "$0" || exit; `+script, m.point))
		m.snapshot("create", fmt.Sprint(i))
		states = append(states, m.describeFully("t"))
	}
	for range 2 * len(states) {
		i := random.IntN(len(states))
		require.Empty(t, m.restorePath(fmt.Sprint(i), "t").Kept)
		require.Equal(t, states[i], m.describeFully("t"))
	}
}

func TestUserRestoresTheirOwnFiles(t *testing.T) {
	needRoot(t)
	m := mounted(t)
	m.shell(`mkdir -p home/me home/other; chown 65534:65534 home/me; chmod 700 home/other; echo secret > home/other/file`)
	m.shellAsNobody(`cd home/me; mkdir -p work/shut; echo old | tee notes work/a > work/shut/b; chmod 4755 work/a; chmod 555 work/shut`).ok(t)
	m.shell(`echo private > home/me/work/roots; chmod 4700 home/me/work/roots; echo public > home/me/public; chmod 4755 home/me/public`)
	m.snapshot("create", "s")
	then := m.describeFully("home/me/work")
	restore := func(path string) outcome {
		return m.shellAsNobody(`cd home/me; ` + binary + ` snapshot restore . s --json --path ` + path)
	}
	requireFailure(t, restore("notes"), "-o self_service")
	m.restart("self_service")

	m.shellAsNobody(`cd home/me; echo new | tee notes work/a work/shut/b > work/extra`).ok(t)
	kept := restoredPathOf(t, restore("notes")).Kept
	require.Equal(t, "old\nnew\n", m.shell(`cat home/me/notes `+kept[0]))
	kept = restoredPathOf(t, restore("work")).Kept
	require.Len(t, kept, 1)
	require.Equal(t, then, m.describeFully("home/me/work"))
	require.Equal(t, "new\nnew\nnew\n", m.shell(`cd `+kept[0]+`; cat a shut/b extra`))

	// The user may not write beside their home, so what is displaced stays inside. Root's file does not come back.
	m.shellAsNobody(`rm -f home/me/public`).ok(t)
	result := restoredPathOf(t, restore("."))
	require.Equal(t, []string{m.path("home/me/public")}, result.Left)
	require.Equal(t, m.path("home/me"), filepath.Dir(result.Kept[0]))
	require.NoFileExists(t, m.path("home/me/public"))
	require.Len(t, m.snapshots(), 1)

	requireFailure(t, restore("public"), "is as it was", "another user")
	requireFailure(t, restore("../other/file"), "permission denied")
}

func TestUserRestoreLeavesOtherOwnersAlone(t *testing.T) {
	needRoot(t)
	m := mounted(t, "self_service")
	m.shell(`mkdir -m 777 s s/open; cd s; mkdir -m 700 closed; mkdir gone; echo old | tee same changed deleted > gone/file; chown -R 123 .`)
	m.shellAsNobody(`cd s; echo old | tee mine taken retyped > open/mine`).ok(t)
	m.snapshot("create", "s")
	m.shellAsNobody(`cd s; echo new | tee mine extra > open/mine; rm taken retyped; mkdir mixed retyped`).ok(t)
	m.shell(`cd s; rm -r deleted gone; chmod 1777 open; echo new | tee changed added taken mixed/his > retyped/his; chown 123 added taken */his`)
	const theirs = `find s -user 123 -printf '%p %i %m\n' | sort; cat s/changed`
	before := m.shell(theirs)
	restore := func(arguments string) outcome {
		return m.shellAsNobody(binary + ` snapshot restore . s --path ` + arguments)
	}

	result := restoredPathOf(t, restore("s --json"))
	var left []string
	for name := range strings.FieldsSeq("added changed closed deleted gone mixed open retyped taken") {
		left = append(left, m.path("s/"+name))
	}
	require.ElementsMatch(t, left, result.Left)
	require.Equal(t, before, m.shell(theirs))
	require.Equal(t, "old\nold\n", m.shell(`cat s/mine s/open/mine`))
	require.NoFileExists(t, m.path("s/extra"))
	require.Contains(t, restore("s").ok(t), "Left alone 9 paths")
	for _, name := range []string{"s/changed", "s/gone/file", "s/closed"} {
		requireFailure(t, restore(name), "another user")
	}
}

func TestRestoreNoticesBlocksThatHaveMoved(t *testing.T) {
	const size = 1 << 20
	m := mounted(t)
	m.shell(`head -c 1M /dev/urandom > file; truncate -s 2M file`)
	m.snapshot("create", "s")
	m.shell(`truncate -s 0 file`)
	from, to := m.open(".snapshots/s/file", os.O_RDONLY), m.open("file", os.O_WRONLY)
	copied, err := unix.CopyFileRange(int(from.Fd()), new(int64(0)), int(to.Fd()), new(int64(size)), size, 0)
	require.NoError(t, err)
	require.Equal(t, size, copied)
	require.NoError(t, from.Close())
	require.NoError(t, to.Close())
	m.shell(`touch -r .snapshots/s/file file`)
	require.EqualValues(t, 1, m.restorePath("s", "file").Files)
	m.shell(`cmp file .snapshots/s/file`)
}

func TestRestoreNamesTheQuotasThatItEnds(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir -p t/stays`)
	m.snapshot("create", "s")
	m.shell(`mkdir -p 't/new/a b'`)
	m.setQuota("t/stays", "--size", "1M")
	m.setQuota("t/new/a b", "--size", "1234567", "--files", "7")
	before := m.quotaRow("directory", "t/new/a b")
	output := gpufs(t, "snapshot", "restore", m.point, "s", "--path", "t").ok(t)
	require.NotContains(t, output, "stays")
	// The printed commands undo the restore and set the quota again.
	for line := range strings.Lines(output) {
		if arguments, isCommand := strings.CutPrefix(line, "  gpufs"); isCommand {
			m.shell(binary + arguments)
		}
	}
	after := m.quotaRow("directory", "t/new/a b")
	after.ID = before.ID
	require.Equal(t, before, after)
}

func TestRestoreOfAPathKeepsToQuotas(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir -p team/member; cd team; for f in same member/same lost member/lost; do head -c 1M /dev/urandom > $f; done; echo old > small`)
	gpufs(t, "quota", "set", m.path("team"), "--size", "5M").ok(t)
	gpufs(t, "quota", "set", m.path("team/member"), "--size", "2M").ok(t)
	m.snapshot("create", "s")
	m.shell(`cd team; rm lost member/lost; echo new > small; head -c 2M /dev/urandom > junk`)
	before := m.shell(`find team -type f | sort | xargs cksum`)
	requireFailure(t, gpufs(t, "snapshot", "restore", m.point, "s", "--path", "team"), "is as it was", "quota", "lost")
	require.Equal(t, before, m.shell(`find team -type f | sort | xargs cksum`))
	require.Len(t, m.snapshots(), 1)

	// There is no room for a second copy of the unchanged files, and none is needed.
	m.shell(`rm team/junk`)
	m.restorePath("s", "team")
	require.Equal(t, m.describeFully(".snapshots/s/team"), m.describeFully("team"))
	require.ErrorIs(t, os.WriteFile(m.path("team/member/more"), []byte("x"), 0o644), unix.EDQUOT)
}
