package tests

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Each fixture holds a folder store, the objects of a bucket store, and the output that this script prints in both. If the
// stores are encrypted, it also has their key.
const listFixture = `export LC_ALL=C; for top in . .snapshots/*; do (cd "$top"
	find . -printf '%p %y %m %U:%G %n %s %T@ %l\n' | sort
	find . -type f -print0 | sort -z | xargs -0 sha256sum
	find . -print0 | sort -z | xargs -0 getfattr -hd -m '^(user|system)' -e hex); done`

func TestStoresOfEachFormatVersionOpenWhole(t *testing.T) {
	needFolder(t)
	fixtures, err := filepath.Glob("testdata/format-*.tar.gz")
	require.NoError(t, err)
	require.NotEmpty(t, fixtures)
	for _, fixture := range fixtures {
		for _, form := range []string{"folder", "folder without its index", "bucket"} {
			t.Run(filepath.Base(fixture)+", "+form, func(t *testing.T) {
				dir, m := tempDir(t), unmounted(t)
				execute(t, exec.Command("tar", "-C", dir, "--no-same-owner", "-xzf", fixture)).ok(t)
				m.store = dir + "/folder"
				switch form {
				case "folder without its index":
					require.NoError(t, os.Remove(m.store+"/index.db"))
				case "bucket":
					m.store = newBucketStore(t)
					upload(t, os.DirFS(dir+"/bucket"), m.store)
				}
				want, err := os.ReadFile(dir + "/listing")
				require.NoError(t, err)
				var keyOptions, keyFlags []string
				if _, err := os.Stat(dir + "/key"); err == nil {
					keyOptions, keyFlags = []string{"key_file=" + dir + "/key"}, []string{"--key-file", dir + "/key"}
				}
				for _, mode := range []string{"ro", "rw"} {
					m.options = append([]string{mode}, keyOptions...)
					require.Equal(t, string(want), m.start().shell(listFixture))
					if mode == "rw" {
						m.run("snapshot", "create", m.point).ok(t)
						m.run("compact", m.point).ok(t)
					}
					m.unmount()
				}
				m.run(append([]string{"fsck", m.store}, keyFlags...)...).ok(t)
			})
		}
	}
}

func upload(t *testing.T, objects fs.FS, store string) {
	require.NoError(t, fs.WalkDir(objects, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := fs.ReadFile(objects, name)
		putObject(t, store, name, content)
		return err
	}))
}

// The fixture is the target of two copies with --keep. TestStoresOfEachFormatVersionOpenWhole checks its files.
func TestQuotasAndHistoryOfTheFixtureStay(t *testing.T) {
	needFolder(t)
	dir, m := tempDir(t), unmounted(t, "ro")
	execute(t, exec.Command("tar", "-C", dir, "--no-same-owner", "-xzf", "testdata/format-1-retention.tar.gz")).ok(t)
	m.store = dir + "/folder"
	require.Subset(t, m.start().enabledFeatures(m.point), []string{"quotas", "change-lists", "retention"})

	team, member, user := m.quotaRow("directory", "team"), m.quotaRow("directory", "team/member"), m.quotaRow("user", "1001")
	require.Equal(t, []int64{1 << 30, 3, 168905}, []int64{*team.LimitBytes, team.Files, team.Bytes})
	require.Equal(t, []int64{100, 1}, []int64{*member.LimitFiles, member.Files})
	require.Equal(t, []int64{10 << 20, 168894}, []int64{*user.LimitBytes, user.Bytes})

	schedule := retain(t, "schedule", m.store)
	require.Equal(t, []int{0, 7, 4}, []int{schedule.Hourly, schedule.Daily, schedule.Weekly})
	require.Regexp(t, `(?s)\bcopy\b.*\bmanual\b.*\bscheduled\b`, m.run("snapshot", "list", m.point).ok(t))
	changes := m.run("snapshot", "diff", m.point, "monday").ok(t)
	for _, path := range []string{"other/new", "other/renamed", "team/notes"} {
		require.Contains(t, changes, path)
	}
	require.NotContains(t, changes, "numbers")
}
