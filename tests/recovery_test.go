package tests

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func (m *mount) filesIn(kind string) []string {
	files, err := filepath.Glob(filepath.Join(m.store, kind, "*"))
	require.NoError(m.t, err)
	return files
}

func TestMountUnderALimitOnAddressSpace(t *testing.T) {
	needFolder(t)
	if raceDetector {
		t.Skip("the detector needs more address space than that")
	}
	m := mounted(t, "engine=cpu")
	m.write("file", []byte("kept"))
	m.unmount()
	before, err := os.Stat(m.store + "/index.db")
	require.NoError(t, err)
	execute(t, exec.Command("bash", "-ec", `ulimit -v 16000000; "$0" mount "$1" "$2" -o engine=cpu`, binary, m.store, m.point)).ok(t)
	m.requireHas("file", []byte("kept"))
	after, err := os.Stat(m.store + "/index.db")
	require.NoError(t, err)
	require.True(t, os.SameFile(before, after))
	m.run("compact", m.point).ok(t)
}

func TestLostEndOfTheJournalIsReportedAndItsSegmentsAreKept(t *testing.T) {
	needFolder(t)
	for _, by := range []string{"mount", "repair"} {
		t.Run(by, func(t *testing.T) {
			m, data := mounted(t), sample.Random.Make(1, 1<<20)
			m.write("old", data)
			m.remount()
			m.write("new", data[1:])
			m.unmount()
			newest, err := os.ReadFile(slices.Max(m.filesIn("segments")))
			require.NoError(t, errors.Join(err, os.Remove(slices.Max(m.filesIn("journal"))), os.Remove(m.store+"/index.db")))

			require.Contains(t, m.run("fsck", m.store).stdout, "was durable")
			backup := m.run("copy", m.store, tempDir(t))
			require.Equal(t, 1, backup.status)
			require.Contains(t, backup.stderr, "may lack the newest changes")
			if by == "repair" {
				result := m.run("fsck", m.store, "--repair")
				require.Equal(t, 1, result.status)
				require.Contains(t, result.stdout, "lost: all changes after commit")
				require.Equal(t, outcome{}, m.tryMount())
			} else {
				require.Contains(t, m.tryMount().stderr, "set-aside")
				require.Contains(t, m.shell(fmt.Sprintf("cat %q", m.stats().Log)), "set-aside")
			}
			m.requireHas("old", data)
			m.run("compact", m.point).ok(t)
			kept, err := os.ReadFile(slices.Max(m.filesIn("set-aside")))
			require.NoError(t, err)
			require.True(t, slices.Equal(newest, kept))
		})
	}
}

// loopBranchPage corrupts the index, so that the root page of its records is its own child.
func loopBranchPage(t *testing.T, path string) {
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true})
	require.NoError(t, err)
	var root int
	require.NoError(t, db.View(func(tx *bbolt.Tx) error {
		// The name of the file's one bucket depends on whether it is sealed.
		name, _ := tx.Cursor().First()
		require.Positive(t, tx.Bucket(name).Stats().BranchPageN)
		root = int(tx.Bucket(name).Root())
		return nil
	}))
	content, err := os.ReadFile(path)
	page := content[root*db.Info().PageSize:]
	for element := range int(page[10]) | int(page[11])<<8 {
		copy(page[16+16*element+8:], []byte{byte(root), byte(root >> 8), 0, 0, 0, 0, 0, 0})
	}
	require.NoError(t, errors.Join(err, db.Close(), os.WriteFile(path, content, 0o600)))
}

func TestIndexWhosePagesFormALoopIsRebuilt(t *testing.T) {
	needFolder(t)
	m := mounted(t)
	files := populate(m)
	m.unmount()
	loopBranchPage(t, m.store+"/index.db")
	require.Contains(t, m.run("fsck", m.store, "--repair").ok(t), "rebuilt the index")
	loopBranchPage(t, m.store+"/index.db")
	m.mount()
	require.Equal(t, len(files), readable(m, files))
}

func TestRootFollowsNoLinkInAUsersStoreAndLeavesItTheirs(t *testing.T) {
	needFolder(t)
	needRoot(t)
	m := mounted(t)
	populate(m)
	m.shell(`rm -r dir1 dir2`)
	m.unmount()
	victims := tempDir(t)
	secret := sample.Text.Make(1, 9<<20)
	links := []string{"reserve", "index.db", "index.db.new", "gpufs.log", "superblock.new", "spare-log/00000000000000ff"}
	for _, name := range links {
		victim := filepath.Join(victims, filepath.Base(name))
		require.NoError(t, errors.Join(os.WriteFile(victim, secret, 0o600), os.RemoveAll(filepath.Join(m.store, name)),
			os.MkdirAll(filepath.Dir(filepath.Join(m.store, name)), 0o700), os.Symlink(victim, filepath.Join(m.store, name))))
	}
	execute(t, exec.Command("chown", "-hR", fmt.Sprint(nobody, ":", nobody), m.store)).ok(t)
	want := describeTree(t, victims)

	m.run("compact", m.store).ok(t)
	m.mount()
	m.write("new", secret)
	m.unmount()
	require.Equal(t, want, describeTree(t, victims))
	require.Empty(t, execute(t, exec.Command("find", m.store, "!", "-uid", fmt.Sprint(nobody))).ok(t))
	execute(t, asNobody(binary, "fsck", m.store)).ok(t)

	for _, name := range []string{"/spare-log", "/segments"} {
		require.NoError(t, errors.Join(os.Rename(m.store+name, victims+name), syscall.Symlink(victims+name, m.store+name)))
		result := m.run("compact", m.store)
		require.Equal(t, 1, result.status)
		require.Contains(t, result.stderr, name+": it is a link")
	}
}
