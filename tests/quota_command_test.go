package tests

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

const overQuota = "Disk quota exceeded"

type quotaRow struct {
	Kind, Name string
	ID         uint64
	Bytes      int64  `json:"used_bytes"`
	Files      int64  `json:"used_files"`
	LimitBytes *int64 `json:"limit_bytes"`
	LimitFiles *int64 `json:"limit_files"`
}

func quotaRowsOf(t testing.TB, o outcome) (rows []quotaRow) {
	require.NoError(t, json.Unmarshal([]byte(o.ok(t)), &rows))
	return rows
}

func (m *mount) quotaRows() []quotaRow {
	return quotaRowsOf(m.t, m.run("quota", "list", m.point, "--json"))
}

// quotaRow takes a directory's name in the mount, or the id of a user or a group.
func (m *mount) quotaRow(kind, name string) quotaRow {
	m.t.Helper()
	rows := m.quotaRows()
	i := slices.IndexFunc(rows, func(r quotaRow) bool {
		return r.Kind == kind && (r.Name == m.path(name) || kind != "directory" && strconv.FormatUint(r.ID, 10) == name)
	})
	require.GreaterOrEqual(m.t, i, 0, "%v", rows)
	return rows[i]
}

func (m *mount) setQuota(name string, flags ...string) string {
	m.t.Helper()
	return m.run(append([]string{"quota", "set", m.path(name)}, flags...)...).ok(m.t)
}

func (m *mount) control() *control.Daemon {
	entry, _, err := mounttable.At(m.point)
	require.NoError(m.t, err)
	daemon, err := control.ForMount(entry)
	require.NoError(m.t, err)
	return daemon
}

func TestQuotasAreSetListedAndCleared(t *testing.T) {
	m := mounted(t, "engine=cpu", "metrics=0")
	const odd = "team/odd\xe9\n\"name"
	require.NoError(t, os.MkdirAll(m.path(odd), 0o755))
	m.write(odd+"/file", sample.Text.Make(1, 1<<20))
	me := strconv.Itoa(os.Geteuid())
	require.Equal(t, "The directory "+m.path("team")+" has 1.0 MiB and 2 files; its limits are 10.0 MiB and any number of files.\n",
		m.setQuota("team", "--size", "10 MB"))
	m.setQuota("team", "--files", "1.5k")
	m.setQuota(odd, "--size=2m")
	m.setQuota("", "--group=4000000", "--files=100,000")
	m.restart()

	m.twice(func() {
		require.Equal(t, quotaRow{"directory", m.path("team"), m.stat("team").Ino, 1 << 20, 2, new(int64(10 << 20)), new(int64(1500))}, m.quotaRow("directory", "team"))
		require.Equal(t, quotaRow{"group", "4000000", 4e6, 0, 0, nil, new(int64(1e5))}, m.quotaRow("group", "4000000"))
		require.EqualValues(t, 1<<20, m.quotaRow("user", me).Bytes)
		require.Regexp(t, `(?m)^directory +1.0 MiB +2.0 MiB +1 +- +/.*/team/odd\\xe9\\n"name$`, m.run("quota", "list", m.point).ok(t))
	})
	require.Contains(t, m.run("quota", "list", m.point, "--json").ok(t), "name_base64")

	page := m.metricsPage()
	require.EqualValues(t, 10<<20, page.get(fmt.Sprintf(`quota_limit_bytes{id="%d",kind="directory",name="team"}`, m.stat("team").Ino)))
	require.EqualValues(t, 1, page.get(fmt.Sprintf(`quota_used_files{id="%d",kind="directory",name="team/odd\\xe9\\n\"name"}`, m.stat(odd).Ino)))
	require.EqualValues(t, 1<<20, page.get(fmt.Sprintf(`quota_used_bytes{id="%s",kind="user",name=%q}`, me, m.quotaRow("user", me).Name)))
	require.NotContains(t, page.text(), `gpufs_quota_limit_bytes{id="`+me+`",kind="user"`)

	require.Contains(t, m.run("quota", "set", m.path("team"), "--size=0").stderr, "already at or over a limit")
	require.Contains(t, m.run("quota", "list", m.point).ok(t), "team  (used up)")
	m.setQuota("team", "--size=none")
	require.Nil(t, m.quotaRow("directory", "team").LimitBytes)
	require.Contains(t, m.run("quota", "clear", m.path(odd)).ok(t), "Removed the quota")
	require.Contains(t, m.run("quota", "clear", m.path(odd)).ok(t), "has no quota")
	require.NoError(t, os.Rename(m.path("team"), m.path("renamed")))
	want := m.quotaRows()
	want[len(want)-1].Name = "renamed"
	m.unmount()
	require.Equal(t, want, quotaRowsOf(t, m.run("quota", "list", m.store, "--json")))
}

func TestWrongQuotasAreNamed(t *testing.T) {
	m := mounted(t, "engine=cpu")
	m.shell(`mkdir dir; touch file`)
	m.run("snapshot", "create", m.point, "s").ok(t)
	before := m.quotaRows()
	for want, args := range map[string][]string{
		`--size: "10X" is not a size`:   {m.point, "--size=10X"},
		`--size: "-1" is not a size`:    {m.point, "--size=-1"},
		`--files: "1.5" is not a count`: {m.point, "--files=1.5"},
		`"GB" is one argument too many`: {m.point, "--size", "10", "GB"},
		`no user named "no-such"`:       {m.point, "--user=no-such", "--size=1G"},
		`no group named "no-such"`:      {m.point, "--group=no-such", "--size=1G"},
		`"" is not a user`:              {m.point, "--user=", "--size=1G"},
		"only once":                     {m.point, "--user=0", "--group=0", "--size=1G"},
		"give a limit":                  {m.point},
		"covers the whole mount":        {m.path("dir"), "--user=0", "--size=1G"},
		"is not a directory":            {m.path("file"), "--size=1G"},
		"is in a snapshot":              {m.path(".snapshots/s/dir"), "--size=1G"},
		"check the path":                {m.path("missing"), "--size=1G"},
		"not in a gpufs mount":          {tempDir(t), "--size=1G"},
	} {
		requireFailure(t, m.run(append([]string{"quota", "set"}, args...)...), want)
	}
	one := new(int64(1))
	for want, args := range map[string]api.QuotaArgs{
		`"kind" must be`: {Kind: "project", ID: new(uint64(1)), Bytes: one},
		`an "id"`:        {Kind: api.UserQuota, Bytes: one},
		"too large":      {Kind: api.UserQuota, ID: new(uint64(1 << 32)), Bytes: one},
		"or both":        {Kind: api.UserQuota, ID: new(uint64(1))},
		"not a limit":    {Kind: api.UserQuota, ID: new(uint64(1)), Files: new(int64(-2))},
		"no directory":   {Kind: api.DirectoryQuota, ID: new(uint64(999999)), Bytes: one},
	} {
		_, _, err := control.Do(t.Context(), m.control(), api.SetQuota, args, nil)
		require.ErrorContains(t, err, want)
	}
	require.Equal(t, before, m.quotaRows())

	m.unmount()
	m.run("mount", m.store, m.point, "-o", "ro").ok(t)
	requireFailure(t, m.run("quota", "set", m.point, "--size=1G"), "read-only")
	require.Equal(t, before, m.quotaRows())
}

func TestAnOldStoreSaysThatQuotasNeedTheirFeature(t *testing.T) {
	m := unmounted(t, "metrics=0")
	m.runRelease("mount", m.store, m.point).ok(t)
	m.write("file", sample.Text.Make(1, 1000))
	m.runRelease("unmount", m.point).ok(t)
	requireFailure(t, m.run("quota", "list", m.store), "--enable quotas")
	m.start()
	requireFailure(t, m.run("quota", "list", m.point), "--enable quotas")
	requireFailure(t, m.run("quota", "set", m.point, "--size=1M"), "--enable quotas")
	require.NotContains(t, m.metricsPage().text(), "gpufs_quota")
	m.run("features", m.point, "--enable", "quotas").ok(t)
	require.Contains(t, m.setQuota("", "--size=1M"), "has 1000 B and 1 file")
}

func TestARestoreWarnsOfTheQuotasThatItChanges(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir limited free same`)
	m.setQuota("limited", "--size", "10M")
	m.setQuota("same", "--size", "10M")
	m.snapshot("create", "s")
	m.shell(`rmdir limited free; mkdir limited free new`)
	for _, name := range []string{"limited", "free", "same", "new"} {
		m.setQuota(name, "--size", "50M")
	}
	result := m.run("snapshot", "restore", m.point, "s")
	require.Zero(t, result.status, result.stderr)
	require.Contains(t, result.stderr, m.path("limited")+" is back with the quota")
	require.Contains(t, result.stderr, m.path("free")+" is now an earlier directory")
	require.Equal(t, 2, strings.Count(result.stderr, "warning"), result.stderr)
	require.EqualValues(t, 10<<20, *m.quotaRow("directory", "limited").LimitBytes)
	require.EqualValues(t, 50<<20, *m.quotaRow("directory", "same").LimitBytes)
}

func TestAMountOfASnapshotListsNoQuotas(t *testing.T) {
	m := mounted(t)
	m.snapshot("create", "s")
	m.unmount()
	gpufs(t, "mount", m.store, m.point, "-o", "snapshot=s").ok(t)
	require.Contains(t, m.run("quota", "list", m.point).stderr, "quotas count only the live files")
}

func TestDFShowsADirectorysQuota(t *testing.T) {
	m := mounted(t, "engine=cpu", "max_size=200M")
	m.shell(`mkdir -p team/member/deep huge free; yes | head -c 1M > team/member/deep/file; yes | head -c 6M > team/file`)
	m.setQuota("team", "--size=10M", "--files=100")
	m.setQuota("team/member", "--size=8M")
	m.setQuota("huge", "--size=1T")
	df := func(name string) string {
		return strings.Join(strings.Fields(m.shell(`df -BM --output=size,used,avail,itotal,iused `+name+` | tail -1`)), " ")
	}
	require.Equal(t, "10M 7M 3M 100 4", df("team"))
	require.Equal(t, "8M 1M 3M 100 4", df("team/member/deep"))
	require.Equal(t, "8M 1M 3M 100 4", df("team/member/deep/file"))
	require.Regexp(t, `^1048576M 0M 1\d\dM `, df("huge"))
	require.Regexp(t, `^200M `, df("free"))
	m.setQuota("team", "--size=4M")
	require.Equal(t, "4M 4M 0M 100 4", df("team"))
}

func TestAUserSeesOnlyTheirOwnQuotasAndSetsNone(t *testing.T) {
	needRoot(t)
	m := mounted(t, "engine=cpu")
	m.shell(`mkdir mine ours secret; chown 65534 mine; chgrp 65534 ours; chown 1234:1234 secret`)
	for _, name := range []string{"mine", "ours", "secret"} {
		m.setQuota(name, "--size=1G")
	}
	m.setQuota("", "--user=nobody", "--size=1M")
	m.setQuota("", "--user=1234", "--size=1M")
	var seen []string
	for _, row := range quotaRowsOf(t, execute(t, asNobody(binary, "quota", "list", m.point, "--json"))) {
		seen = append(seen, row.Kind+" "+map[bool]string{true: row.Name, false: strconv.FormatUint(row.ID, 10)}[row.Kind == "directory"])
	}
	require.Equal(t, []string{"user 65534", "group 65534", "directory " + m.path("mine"), "directory " + m.path("ours")}, seen)
	requireFailure(t, execute(t, asNobody(binary, "quota", "clear", m.path("mine"))), "another user")
	requireFailure(t, execute(t, asNobody(binary, "quota", "set", m.point, "--user=nobody", "--size=1T")), "another user")
	require.EqualValues(t, 1<<20, *m.quotaRow("user", "65534").LimitBytes)
}

// Each kind of quota covers the same files here: those of the user and the group 65534 in the directory q.
func TestEveryWayOfAddingDataMeetsEveryKindOfQuota(t *testing.T) {
	needRoot(t)
	const limit = 1 << 20
	data := sample.Text.Make(1, 2*limit)
	for kind, args := range map[string][]string{"directory": {"q"}, "user": {"", "--user=65534"}, "group": {"", "--group=65534"}} {
		t.Run(kind, func(t *testing.T) {
			m := mounted(t, "engine=cpu")
			m.shell(`mkdir -m 777 q; mkdir tree`)
			m.write("tree/large", data)
			m.setQuota(args[0], append(args[1:], "--size=1M", "--files=20")...)
			requireEmpty := func() {
				t.Helper()
				require.Empty(t, m.shell(`ls -A q`))
				eventually(t, func() bool {
					row := m.quotaRow(kind, map[bool]string{true: "q", false: "65534"}[kind == "directory"])
					return row.Bytes == 0 && row.Files == 0
				})
			}
			for _, script := range []string{
				`dd if=tree/large of=q/file bs=100k`, `dd if=tree/large of=q/file bs=64k oflag=direct`, `cp tree/large q/file`,
				`fallocate -l 2M q/file`, `touch q/{1..21}`, `mkdir q/{1..21}`, `for i in {1..21}; do ln -s x q/$i; done`,
			} {
				require.Contains(t, m.shellAsNobody(script).stderr, overQuota, script)
				m.write("others", data)
				require.LessOrEqual(t, m.stats().Logical, int64(2*len(data)+limit), script)
				m.shellAsNobody(`rm -rf q/*; head -c 1M tree/large > q/file; rm q/file`).ok(t)
				requireEmpty()
			}
			requireFailure(t, execute(t, asNobody(binary, "clone", m.path("tree"), m.path("q/clone"))), "gpufs quota list")
			requireEmpty()

			if kind == "directory" {
				require.ErrorIs(t, os.Link(m.path("others"), m.path("q/link")), syscall.EXDEV)
				require.Contains(t, execute(t, exec.Command("mv", m.path("others"), m.path("q"))).stderr, overQuota)
				m.shell(`rm q/*`)
			} else {
				require.ErrorIs(t, os.Chown(m.path("others"), nobody, nobody), syscall.EDQUOT)
				require.Equal(t, "0:0\n", m.shell(`stat -c %u:%g others`))
			}
			m.requireHas("others", data)
			requireEmpty()

			source := tempDir(t)
			require.NoError(t, os.WriteFile(source+"/large", data, 0o644))
			execute(t, exec.Command("chown", "-R", "65534:65534", source)).ok(t)
			result := m.run("import", source, m.path("q/new"), "--move")
			requireFailure(t, result, source+"/large", "raise the limit")
			require.FileExists(t, source+"/large")
			require.NoFileExists(t, m.path("q/new/large"))
			m.setQuota(args[0], append(args[1:], "--size=2100k")...)
			m.run("import", source, m.path("q/new"), "--move").ok(t)
			m.requireHas("q/new/large", data)
		})
	}
}

func TestAMappedWritePastAQuotaIsReportedAsLost(t *testing.T) {
	m := mounted(t, "engine=cpu", "metrics=0")
	m.shell(`mkdir q; touch q/held q/sparse`)
	m.setQuota("q", "--size=1M")
	data := sample.Text.Make(1, 1<<20)

	// What fallocate has accepted is safe, though another file tries to take the room.
	held := m.open("q/held", os.O_RDWR)
	require.NoError(t, unix.Fallocate(int(held.Fd()), 0, 0, 1<<20))
	bystander := m.open("q/sparse", os.O_RDWR)
	require.ErrorIs(t, m.writeMapped("q/sparse", data), syscall.EDQUOT)
	require.ErrorIs(t, bystander.Close(), syscall.EDQUOT)
	require.NoError(t, m.writeMapped("q/held", data))
	require.NoError(t, held.Close())

	// Without an msync, close(2) writes the pages back.
	closed := m.open("q/sparse", os.O_RDWR)
	mapping, err := unix.Mmap(int(closed.Fd()), 0, len(data), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	copy(mapping, data)
	require.ErrorIs(t, closed.Close(), syscall.EDQUOT)
	require.NoError(t, unix.Munmap(mapping))

	require.EqualValues(t, 2*len(data), metricsPage{t, m.status().Metrics}.get("lost_bytes_total"))
	requireFailure(t, m.run("snapshot", "create", m.point, "s"), `q/sparse" are lost (disk quota exceeded)`)
	require.NoError(t, os.Remove(m.path("q/sparse")))
	m.twice(func() { m.requireHas("q/held", data) })
}

// This reports the time of each command among many quotas. Only the list should depend on their number.
func BenchmarkCommandsAmongQuotas(b *testing.B) {
	for _, count := range []int{100, 10_000} {
		m := mounted(b, "engine=cpu", "metrics=0")
		daemon := m.control()
		for i := range count {
			name := fmt.Sprint("home", i)
			require.NoError(b, os.Mkdir(m.path(name), 0o755))
			args := api.QuotaArgs{Kind: api.DirectoryQuota, ID: new(m.stat(name).Ino), Bytes: new(int64(1 << 30))}
			if i%2 == 0 {
				args.Kind = api.UserQuota
			}
			_, _, err := control.Do(b.Context(), daemon, api.SetQuota, args, nil)
			require.NoError(b, err)
		}
		page := m.metricsPage()
		for name, run := range map[string]func(){
			"set and clear": func() {
				m.setQuota("home0", "--size=1G")
				m.run("quota", "clear", m.path("home0")).ok(b)
			},
			"list":    func() { m.run("quota", "list", m.point).ok(b) },
			"stats":   func() { m.stats() },
			"df":      func() { m.statfs("home1") },
			"scrape":  func() { page.text() },
			"restart": func() { m.restart() },
		} {
			b.Run(fmt.Sprintf("%s/%d", name, count), func(b *testing.B) {
				for b.Loop() {
					run()
				}
			})
		}
	}
}
