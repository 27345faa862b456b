package tests

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// runRelease is run with the binary of the first release. That binary ignores AWS_CA_BUNDLE, so it reaches the tests' S3
// server without TLS.
func (m *mount) runRelease(args ...string) outcome {
	command := m.command(args...)
	command.Path = releasedBinary(m.t)
	command.Env = append(command.Env, "AWS_ENDPOINT_URL="+s3Endpoint())
	return execute(m.t, command)
}

// withTheRelease has the store mounted by the first release while use runs.
func (m *mount) withTheRelease(options string, use func()) {
	m.runRelease("mount", m.store, m.point, "-o", options).ok(m.t)
	defer func() { m.runRelease("unmount", m.point).ok(m.t) }()
	use()
}

// madeByTheRelease creates the store, with no features and with one file, "old".
func (m *mount) madeByTheRelease() *mount {
	m.withTheRelease("rw", func() { m.write("old", []byte("old\n")) })
	return m
}

func (m *mount) requireTheReleaseReads(listing string) {
	m.withTheRelease("ro", func() { require.Equal(m.t, listing, m.shell(`ls`)) })
}

func TestFeaturesMakeTheReleaseRefuseAStore(t *testing.T) {
	onEachKindOfStore(t, func(t *testing.T, newStore func(...string) *mount) {
		upgraded, source := newStore().madeByTheRelease(), newStore().madeByTheRelease()
		upgraded.enabledFeatures(upgraded.store, "--enable", "all")
		for _, m := range []*mount{upgraded, newStore().withOneFile()} {
			before := m.storeState()
			for _, command := range [][]string{
				{"mount", m.store, m.point}, {"mount", m.store, m.point, "-o", "ro"}, {"fsck", m.store}, {"fsck", "--repair", m.store},
				{"compact", m.store}, {"stats", m.store}, {"export", m.store, tempDir(t)}, {"copy", m.store, tempDir(t)},
				{"copy", source.store, m.store},
			} {
				requireFailure(t, m.runRelease(command...), ") that this gpufs lacks; install a newer gpufs")
			}
			require.Equal(t, before, m.storeState())
		}
	})
}

func TestFeaturesStopARunningFollowerOfTheRelease(t *testing.T) {
	writer, _ := onBucket(t, newBucketStore(t), "grace=0")
	writer.madeByTheRelease().start()
	follower, _ := onBucket(t, writer.store)
	follower.withTheRelease("ro,poll=20ms", func() {
		writer.shell(`echo one > before; sync .`)
		follower.awaitFile("before")

		var stats struct{ Log string }
		require.NoError(t, json.Unmarshal([]byte(follower.runRelease("stats", follower.point, "--json").ok(t)), &stats))
		refusals := func() int {
			log, err := os.ReadFile(stats.Log)
			require.NoError(t, err)
			return strings.Count(string(log), `record \"t\" is malformed`)
		}
		requireItStays := func() {
			// The first of two more refusals may come from a poll that had already begun.
			before := refusals()
			eventually(t, func() bool { return refusals() >= before+2 })
			require.Equal(t, "before\nold\n", follower.shell(`ls`))
		}
		writer.enabledFeatures(writer.point, "--enable", "all")
		writer.shell(`echo two > after; rm old; sync .`)
		requireItStays()
		follower.requireHas("before", []byte("one\n"))

		// Once a checkpoint has replaced the commit that it refuses, the follower tries to resync from that.
		commits := objectsOf(t, writer.store, "journal/")
		writer.shell(`touch later; sync .`)
		writer.run("compact", writer.point).ok(t)
		eventually(t, func() bool {
			left := objectsOf(t, writer.store, "journal/")
			for name, size := range commits {
				if _, found := left[name]; found && size > 32 {
					return false
				}
			}
			return true
		})
		requireItStays()
	})
}

func TestFeaturesAreNeverEnabledUnasked(t *testing.T) {
	onEachKindOfStore(t, func(t *testing.T, newStore func(...string) *mount) {
		m, earlierCopy, newCopy := newStore().madeByTheRelease(), newStore(), newStore()
		m.runRelease("copy", m.store, earlierCopy.store).ok(t)
		superblock := m.readStoreFile("superblock")
		m.withTheRelease("rw", func() {
			ofReleasedDaemon := newStore()
			ofReleasedDaemon.copyFrom(m.point)
			ofReleasedDaemon.requireTheReleaseReads("old\n")
			requireFailure(t, m.run("features", m.point, "--enable", "all"), "mount again")
		})

		m.start().shell(`mkdir dir; seq 200000 | tee dir/a > b; ln b c; ln -s b d; setfattr -n user.k -v v b; ! chattr +i b`)
		m.snapshot("create", "s")
		m.shell(`rm c; echo more >> b`)
		for _, command := range []string{"dedup", "recompress", "compact", "fsck", "features"} {
			m.run(command, m.point).ok(t)
		}
		want := m.describeWithSnapshots()
		earlierCopy.copyFrom(m.point)
		newCopy.copyFrom(m.point)
		m.unmount()
		m.run("fsck", "--repair", m.store).ok(t)
		require.Equal(t, superblock, m.readStoreFile("superblock"))

		for _, store := range []*mount{m, earlierCopy, newCopy} {
			store.runRelease("fsck", store.store).ok(t)
			store.withTheRelease("rw", func() {
				require.Equal(t, want, store.describeWithSnapshots())
				store.write("again", []byte("again"))
			})
			store.run("fsck", store.store).ok(t)
		}
	})
}
