package tests

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

type keptCopies struct {
	Copies        []string
	CopiesAdded   []string `json:"copies_added"`
	CopiesRemoved []string `json:"copies_removed"`
	PathsAdded    []string `json:"paths_added"`
	PathsRemoved  []string `json:"paths_removed"`
	InodesAdded   int      `json:"inodes_added"`
	InodesChanged int      `json:"inodes_changed"`
	InodesRemoved int      `json:"inodes_removed"`
	Bytes         int64    `json:"bytes_copied"`
}

func (m *mount) backUpTo(backup *mount, flags ...string) (k keptCopies) {
	m.t.Helper()
	require.NoError(m.t, json.Unmarshal([]byte(m.run(append([]string{"copy", m.point, backup.store, "--json"}, flags...)...).ok(m.t)), &k))
	return k
}

func TestKeptCopiesCanBeListedMountedAndExported(t *testing.T) {
	source, backup, data := mounted(t), unmounted(t), sample.Text.Make(1, 300<<10)
	source.shell(`mkdir -p team/runs; echo 1 > team/runs/log; echo 1 > team/notes`)
	source.write("weights", data)
	planned := source.backUpTo(backup, "--keep", "2", "--dry-run")
	require.Equal(t, []string{"team/", "weights"}, planned.PathsAdded)
	require.Equal(t, 1, backup.run("fsck", backup.store).status, "the dry run has made a store")
	first := source.backUpTo(backup, "--keep", "2")
	require.Equal(t, planned.Bytes, first.Bytes)

	source.shell(`rm -r weights team/runs; echo 2 > team/notes; touch team/$'new\n'`)
	planned = source.backUpTo(backup, "--dry-run")
	require.Equal(t, [][]string{{"team/new\n"}, {"team/runs/", "weights"}}, [][]string{planned.PathsAdded, planned.PathsRemoved})
	require.Equal(t, [3]int{1, 1, 3}, [3]int{planned.InodesAdded, planned.InodesChanged, planned.InodesRemoved})
	text := source.run("copy", source.point, backup.store, "--dry-run", "--keep", "1").ok(t)
	require.Contains(t, text, "\n- weights\n")
	require.Contains(t, text, "Would remove 1 kept copy past the limit: "+first.Copies[0])

	second := source.backUpTo(backup)
	require.Equal(t, append(first.Copies, second.CopiesAdded...), second.Copies)
	require.Contains(t, source.run("copy", source.point, backup.store).ok(t), "No file has changed since the kept copy "+second.Copies[1])
	require.Regexp(t, first.Copies[0]+` .* copy\n`, backup.run("snapshot", "list", backup.store).ok(t))
	exported := tempDir(t)
	backup.run("export", backup.store, exported, "--snapshot", first.Copies[0]).ok(t)
	require.FileExists(t, filepath.Join(exported, "team/runs/log"))
	backup.options = []string{"snapshot=" + first.Copies[0]}
	backup.start().requireHas("weights", data)
	backup.unmount()

	backup.options = nil
	backup.mount()
	require.Contains(t, backup.run("snapshot", "diff", backup.point, second.Copies[0], second.Copies[1]).ok(t), "weights")
	backup.run("snapshot", "delete", backup.point, second.Copies[1]).ok(t)
	backup.unmount()
	require.Empty(t, source.backUpTo(backup).CopiesRemoved)
	source.write("more", nil)
	require.Equal(t, first.Copies, source.backUpTo(backup, "--verify").CopiesRemoved)
	backup.run("fsck", backup.store).ok(t)

	for _, wrong := range []string{"", "-1", "week", "2001"} {
		result := source.run("copy", source.point, backup.store, "--keep="+wrong)
		require.Equal(t, 2, result.status)
		require.Contains(t, result.stderr, `--keep "`+wrong+`"`)
	}
}

func TestFollowerOfABackupSeesKeptCopiesComeAndGo(t *testing.T) {
	source, backup := mounted(t), unmounted(t, "ro", "poll=50ms")
	backup.store = newBucketStore(t)
	var copies []string
	for _, night := range []string{"1", "2", "3"} {
		source.write("night", []byte(night))
		copies = append(copies, source.backUpTo(backup, "--keep", "2").CopiesAdded...)
		if night == "1" {
			backup.start()
		}
		backup.awaitFile(".snapshots/" + copies[len(copies)-1] + "/night")
	}
	backup.requireHas(".snapshots/"+copies[1]+"/night", []byte("2"))
	backup.requireHas(".snapshots/"+copies[2]+"/night", []byte("3"))
	require.ElementsMatch(t, copies[1:], strings.Fields(backup.shell(`ls .snapshots`)))
}

func TestMetricGivesTheTimeOfTheLastGoodBackup(t *testing.T) {
	const metric = "last_backup_timestamp_seconds"
	source, backup := mounted(t, "metrics=0"), unmounted(t)
	source.write("file", []byte("data"))
	source.backUpTo(backup, "--dry-run")
	require.Equal(t, 1, source.run("copy", source.point, filepath.Join(os.DevNull, "store")).status)
	require.Zero(t, source.metricsPage().get(metric))

	before := time.Now().Unix()
	source.backUpTo(backup)
	recorded := source.metricsPage().get(metric)
	require.True(t, before <= int64(recorded) && int64(recorded) <= time.Now().Unix(), recorded)
	source.remount()
	require.Equal(t, recorded, source.metricsPage().get(metric))
	require.Contains(t, source.run("stats", source.point).ok(t), "the last good one began")
}

// withoutSystemd has a systemctl that runs the backup service's command from the packaged unit. TestPackageUnderSystemd has the real one.
const withoutSystemd = `
	cp "$BINARY" /usr/local/bin/gpufs; sudo() { "$@"; }
	systemctl() (
		name=${*: -1}; instance=${name#*@}; instance=${instance%.*}; unit=$CHECKOUT/packaging/${name/@$instance/@}
		test -f "$unit"; test "$1" = start || exit 0
		value() { sed -n "s|^$1=||p" "$unit" | sed "s|%i|$instance|; s|%f|/${instance//-//}|; s|@BINDIR@|/usr/local/bin|"; }
		set +u -a; eval "export $(value Environment)"; . "$(value EnvironmentFile)"; eval "$(value ExecStart)"
	)
`

func TestRecipeOfNightlyBackupsOutlivesAMistake(t *testing.T) {
	setUp, getBack, found := strings.Cut(commandsIn(t, "docs/backups.md"), "sudo gpufs snapshot list")
	require.True(t, found)
	onMachine(t, withoutSystemd+`
		mkdir /mnt/x /mnt/backups; gpufs mount "$WORK/store" /mnt/x; cp -a "$CHECKOUT/docs" /mnt/x/projects
	`+setUp+`
		night() { systemctl start gpufs-backup@mnt-x.service; }
		echo new > /mnt/x/projects/new; cp -a /mnt/x/projects wanted; night
		rm -r /mnt/x/projects; night; night
	sudo gpufs snapshot list`+getBack+`
		diff -r wanted /mnt/x/projects; diff -r wanted /mnt/restored/projects
		gpufs copy /mnt/restored /mnt/backups/x; test "$(gpufs snapshot list /mnt/backups/x | grep -c ^copy-)" = 4
		for each in /mnt/x /mnt/restored; do gpufs unmount $each; done
		gpufs fsck /mnt/backups/x; gpufs fsck /var/lib/gpufs/restored
	`).ok(t)
}
