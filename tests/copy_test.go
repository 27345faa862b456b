package tests

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

type copied struct {
	Bytes int64 `json:"bytes_copied"`
}

func (m *mount) copyFrom(source string) (c copied) {
	m.t.Helper()
	require.NoError(m.t, json.Unmarshal([]byte(m.run("copy", source, m.store, "--json").ok(m.t)), &c))
	m.run("fsck", m.store).ok(m.t)
	return c
}

func (m *mount) describeWithSnapshots() []string {
	return append(describeAll(m.t, m.point), m.shell(`cd .snapshots; find . -printf '%p %s %T@\n' | tail -n +2 | sort; find . -type f -exec md5sum {} + | sort`))
}

func TestCopyIsIncrementalAndKeepsSnapshots(t *testing.T) {
	for _, kind := range []string{"folder", "bucket"} {
		t.Run(kind, func(t *testing.T) {
			source, backup, moved := mounted(t, "block_size=16K"), unmounted(t, "ro"), unmounted(t)
			backup.store = tempDir(t)
			if kind == "bucket" {
				backup.store = newBucketStore(t)
			}
			oddTree(t, source.point)
			source.write("large", sample.Text.Make(1, 8<<20))
			// The source's commits are far ahead of the copy's.
			source.shell(`for n in $(seq 30); do echo $n > count; sync count; done; cp large twin`)
			source.run("snapshot", "create", source.point, "first").ok(t)
			require.Equal(t, source.stats().Stored, backup.copyFrom(source.point).Bytes)
			require.Zero(t, backup.copyFrom(source.store).Bytes)

			source.shell(`rm -r d hard twin; seq 1000 >> large; mv sparse moved`)
			source.run("snapshot", "create", source.point, "second").ok(t)
			source.run("snapshot", "delete", source.point, "first").ok(t)
			source.shell(`echo later > count`)
			source.run("compact", source.point).ok(t)
			want, stored := source.describeWithSnapshots(), source.stats().Stored
			source.unmount()
			require.Less(t, backup.copyFrom(source.store).Bytes, int64(20000))
			require.Equal(t, want, backup.start().describeWithSnapshots())
			require.Equal(t, stored, backup.stats().Stored)

			// A copy of the copy is a normal store. Writing to it does not change its snapshots.
			moved.copyFrom(backup.store)
			require.Equal(t, want, moved.start().describeWithSnapshots())
			moved.shell(`echo own > count; rm large`)
			moved.run("snapshot", "create", moved.point, "own").ok(t)
			moved.shell(`echo last > count`)
			require.Equal(t, "30\nown\nlast\n", moved.shell(`cat .snapshots/{second,own}/count count; test -s .snapshots/second/large`))
		})
	}
}

func TestCopyDestroysNothing(t *testing.T) {
	source, backup, older, other := mounted(t), unmounted(t), unmounted(t), mounted(t)
	source.shell(`mkdir d; echo 1 > file`)
	other.shell(`echo mine > file`)
	other.unmount()
	older.copyFrom(source.point)
	source.shell(`for n in $(seq 9); do echo $n > file; sync file; done`)
	backup.copyFrom(source.point)
	refused := func(from, to, why string) {
		t.Helper()
		result := source.run("copy", from, to)
		require.Equal(t, 1, result.status)
		require.Contains(t, result.stderr, why)
	}
	refused(source.point, other.store, "it has other files")
	refused(older.store, backup.store, "it is newer (either the source has gone back to an earlier state, or another store")
	refused(source.path("d"), backup.store, "only a whole store")
	refused(source.point, source.store, "is the source")
	refused(backup.store, source.store, "in use by pid")
	refused(backup.store, source.path("d"), "is in a mount")

	// Mounting the backup does not count as changing it, but writing to it does.
	backup.start().unmount()
	backup.copyFrom(source.point)
	backup.mount()
	backup.shell(`echo own > file`)
	backup.unmount()
	refused(source.point, backup.store, "changes of its own")
	source.unmount()
	refused(backup.store, source.store, "changes of its own")
}

func TestAFullTargetNamesTheSnapshotWhoseDeletionMakesRoom(t *testing.T) {
	source, backup := mounted(t), unmounted(t)
	source.shell(`head -c 24M /dev/urandom > old`)
	source.snapshot("create", "stale")
	source.shell(`rm old; echo 1 > small`)
	source.snapshot("create", "current")
	source.backUpTo(backup, "--keep", "2")
	gpufs(t, "set", backup.store, "max_size=32M").ok(t)
	source.snapshot("delete", "stale")
	source.shell(`head -c 15M /dev/urandom > new`)
	require.Contains(t, source.run("copy", source.point, backup.store).stderr, "snapshots that the source no longer has (such as stale)")

	backup.start().run("snapshot", "delete", backup.point, "stale", "current").ok(t)
	backup.unmount()
	source.backUpTo(backup)
	backup.mount()
	require.Equal(t, "1\n", backup.shell(`cmp new `+source.path("new")+` && cat .snapshots/current/small`))
}

func TestInterruptedCopyKeepsTheOldStateAndResumes(t *testing.T) {
	backup, p := onBucket(t, newBucketStore(t), "ro")
	source := mounted(t, "codec=none")
	source.write("old", []byte("old"))
	backup.copyFrom(source.point)
	data := sample.Random.Make(1, 160<<20)
	source.write("new", data)

	copying := backup.command("copy", source.point, backup.store)
	var staged atomic.Bool
	p.inject(only(http.MethodPut, "", func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if staged.Load() {
			_ = copying.Process.Kill() // every later request kills it again, which may fail
			cutAtOnce(w, r, server)
		}
		server.ServeHTTP(w, r)
		staged.Store(filepath.Base(filepath.Dir(r.URL.Path)) == "journal")
	}))
	require.Error(t, copying.Run())
	p.inject(nil)
	backup.run("fsck", backup.store).ok(t)
	require.Equal(t, "old\n", backup.start().shell(`ls`))

	require.Less(t, backup.copyFrom(source.point).Bytes, int64(40<<20))
	backup.awaitFile("new")
	backup.requireHas("new", data)
}

func TestCopyOfABusyMountIsOneInstant(t *testing.T) {
	source, backup := mounted(t), unmounted(t, "ro")
	churn := source.command()
	churn.Path, churn.Args = "/bin/bash", []string{"bash", "-ec", `cd "$1"; for ((n = 1; ; n++)); do
		test -e stop && exit; seq $n 300000 > new; mv new file; echo $n > "lasting$n"; "$0" compact . > /dev/null; done`, binary, source.point}
	require.NoError(t, churn.Start())
	source.awaitFile("lasting1")
	for range 4 {
		backup.copyFrom(source.point)
		backup.mount()
		backup.shell(`n=$(head -1 file); seq $n 300000 | cmp - file; test $n = 1 || grep -qx $((n - 1)) lasting$((n - 1))`)
		backup.unmount()
	}
	source.write("stop", nil)
	require.NoError(t, churn.Wait())
}

func TestCopyContinuesPastDamageAndRepairsItLater(t *testing.T) {
	needFolder(t)
	source, backup := mounted(t), unmounted(t, "ro")
	data := sample.Random.Make(1, 3*blockSize)
	source.write("file", data)
	source.unmount()
	flip := func() {
		flipByte(t, filepath.Join(source.store, "segments", fmt.Sprintf("%016x", 1)), func([]byte) int { return 9 }, 1)
	}
	flip()
	require.Contains(t, source.run("copy", source.store, backup.store).stderr, "1 block is damaged in the source, and so in the copy")
	require.Contains(t, source.run("fsck", backup.store).stdout, "damaged: file: bytes 0-65535 ")
	flip()
	require.EqualValues(t, blockSize, backup.copyFrom(source.store).Bytes)
	backup.start().requireHas("file", data)

	// An encrypted store needs 128 KiB more for its key file.
	small := filepath.Join(smallDisk(t, map[bool]string{false: "128k", true: "256k"}[allEncrypted]), "store")
	require.Contains(t, source.run("copy", source.store, small).stderr, "is full")
	require.NoError(t, os.RemoveAll(small))
}
