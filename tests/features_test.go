package tests

import (
	encoding "encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/features"
)

// onEachKindOfStore gives the test a new, unmounted store in a folder, and then one in a bucket.
func onEachKindOfStore(t *testing.T, test func(t *testing.T, newStore func(options ...string) *mount)) {
	needFolder(t)
	t.Run("folder", func(t *testing.T) { test(t, func(options ...string) *mount { return unmounted(t, options...) }) })
	t.Run("bucket", func(t *testing.T) {
		test(t, func(options ...string) *mount {
			m := unmounted(t, append(options, "grace=0")...)
			m.store = newBucketStore(t)
			return m
		})
	})
}

// enabledFeatures runs gpufs features, and returns the names of the features that the store has.
func (m *mount) enabledFeatures(args ...string) (names []string) {
	m.t.Helper()
	var report struct {
		Features []struct {
			Name    string
			Enabled bool
		}
	}
	require.NoError(m.t, json.Unmarshal([]byte(m.run(append([]string{"features", "--json"}, args...)...).ok(m.t)), &report))
	for _, feature := range report.Features {
		if feature.Enabled {
			names = append(names, feature.Name)
		}
	}
	return names
}

func (m *mount) isInBucket() bool { return strings.HasPrefix(m.store, "s3:") }

func (m *mount) readStoreFile(name string) []byte {
	if m.isInBucket() {
		return getObject(m.t, m.store, name)
	}
	content, err := os.ReadFile(filepath.Join(m.store, name))
	require.NoError(m.t, err)
	return content
}

func (m *mount) writeStoreFile(name string, content []byte) {
	if m.isInBucket() {
		putObject(m.t, m.store, name, content)
	} else {
		require.NoError(m.t, os.WriteFile(filepath.Join(m.store, name), content, 0o600))
	}
}

// storeState changes if any of the store's files does.
func (m *mount) storeState() []string {
	if !m.isInBucket() {
		return describeTree(m.t, m.store)
	}
	var state []string
	for _, name := range slices.Sorted(maps.Keys(objectsOf(m.t, m.store, ""))) {
		state = append(state, fmt.Sprint(name, codec.Checksum(m.readStoreFile(name))))
	}
	return state
}

func requireFailure(t testing.TB, o outcome, words ...string) {
	t.Helper()
	require.NotZero(t, o.status, o.stdout)
	for _, word := range words {
		require.Contains(t, o.stderr, word)
	}
}

func TestFeaturesCommand(t *testing.T) {
	needPlain(t)
	onEachKindOfStore(t, func(t *testing.T, newStore func(...string) *mount) {
		fresh := newStore().start()
		require.Equal(t, features.All().Names(), fresh.enabledFeatures(fresh.point))
		require.Regexp(t, `file-flags +enabled`, fresh.run("features", fresh.point).ok(t))

		require.Contains(t, fresh.run("features", fresh.point).ok(t), "not even with -o ro")
		warning := fresh.run("features", fresh.point, "--enable", "all").stderr
		require.Equal(t, fresh.isInBucket(), strings.Contains(warning, "stop following"), warning)

		m := newStore().madeByTheRelease()
		require.Regexp(t, `(?s)file-flags +not enabled.*--enable`, m.run("features", m.store).ok(t))
		requireFailure(t, m.run("features", m.store, "--enable", "fileflags"), "did you mean file-flags?")
		requireFailure(t, m.run("features", m.store, "--enable", ""), "no feature is named")
		requireFailure(t, m.run("features", m.store, "file-flags"), "--enable")
		requireFailure(t, m.run("features", newStore().store, "--enable", "all"), "gpufs store")
		require.Empty(t, m.enabledFeatures(m.store))

		m.options = append(m.options, "ro")
		requireFailure(t, m.start().run("features", m.point, "--enable", "all"), "read-only")
		require.Empty(t, m.enabledFeatures(m.point))
		m.unmount()

		for range 2 {
			require.Equal(t, []string{"file-flags"}, m.enabledFeatures(m.store, "--enable", " File Flags"))
		}
		require.Equal(t, []string{"file-flags"}, m.enabledFeatures(m.store))
		m.run("fsck", m.store).ok(t)
	})
}

func TestFeaturesAreEnabledOnALiveMount(t *testing.T) {
	needFlagPrivilege(t)
	onEachKindOfStore(t, func(t *testing.T, newStore func(...string) *mount) {
		m := newStore("allow_other").madeByTheRelease().start()
		m.setFlags("old", 0)
		require.ErrorIs(t, changeFlags(m.path("old"), immutable), unix.EOPNOTSUPP)
		require.Regexp(t, "gpufs features .*--enable file-flags", m.logged())

		requireFailure(t, execute(t, asNobody(binary, "features", m.point, "--enable", "all")), "root")
		require.Empty(t, m.enabledFeatures(m.point))
		require.Equal(t, features.All().Names(), m.enabledFeatures(m.point, "--enable", "all"))
		m.setFlags("old", immutable)
		m.twice(func() { require.Equal(t, immutable, m.flagsOf("old")) })
	})
}

func TestFeaturesAreEnabledOnAFullDisk(t *testing.T) {
	needFolder(t)
	for _, live := range []bool{true, false} {
		m := unmounted(t)
		m.store = smallDisk(t, "32m") + "/store"
		m.madeByTheRelease().start()
		target := m.point
		if !live {
			m.unmount()
			target = m.store
		}
		require.ErrorIs(t, os.WriteFile(m.store+"/../hog", make([]byte, 32<<20), 0o600), unix.ENOSPC)
		require.Equal(t, features.All().Names(), m.enabledFeatures(target, "--enable", "all"))
	}
}

func TestFeaturesOfACopyFollowItsSource(t *testing.T) {
	onEachKindOfStore(t, func(t *testing.T, newStore func(...string) *mount) {
		source, early, late := newStore().madeByTheRelease().start(), newStore(), newStore()
		early.copyFrom(source.point)
		require.Empty(t, early.enabledFeatures(early.store))

		source.enabledFeatures(source.point, "--enable", "file-flags")
		source.write("new", []byte("new"))
		requireFailure(t, early.run("copy", source.point, early.store), "gpufs features", "--enable file-flags")
		require.Empty(t, early.enabledFeatures(early.store))
		early.requireTheReleaseReads("old\n")
		late.copyFrom(source.point)
		require.Equal(t, []string{"file-flags"}, late.enabledFeatures(late.store))

		// Enabling a feature is no change to the files, so the target is still a copy.
		early.enabledFeatures(early.store, "--enable", "file-flags")
		early.copyFrom(source.point)
		early.start().requireHas("new", []byte("new"))

		// A target keeps a feature that its source lacks.
		plain, ahead := newStore().madeByTheRelease(), newStore()
		ahead.copyFrom(plain.store)
		ahead.enabledFeatures(ahead.store, "--enable", "file-flags")
		ahead.copyFrom(plain.store)
		require.Equal(t, []string{"file-flags"}, ahead.enabledFeatures(ahead.store))
	})
}

// The tests below play a newer gpufs. They write its bytes as docs/format.md describes them.

var (
	futureIncompatible   = features.Feature{Bit: 40, Class: features.Incompatible, Name: "holograms"}
	futureReadCompatible = features.Feature{Bit: 41, Class: features.ReadCompatible, Name: "colours"}
)

// Inode 1000 is a regular file with one link and zeros in its other fields.
const (
	futureInodeKey = "i\x02\x03\xe8"
	futureInode    = "\x01" + "\xa4\x83\x02\x01\x00\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00" + "\x00\x00\x00\x00" + "\x01\x00\x00"
	futureField    = "\x07\x03new"
)

// appendCommit adds a commit to the log of a store that is not mounted for writing.
func (m *mount) appendCommit(records map[string]string) {
	var body []byte
	for _, key := range slices.Sorted(maps.Keys(records)) {
		body = append(append(body, 0, byte(len(key))), key...)
		body = append(append(body, byte(len(records[key]))), records[key]...)
	}
	var names []string
	if m.isInBucket() {
		names = slices.Collect(maps.Keys(objectsOf(m.t, m.store, "journal/")))
	} else {
		witnesses, _ := filepath.Glob(m.store + "/witness/*")
		journals, _ := filepath.Glob(m.store + "/journal/*")
		names = slices.Concat(witnesses, journals)
	}
	var commit uint64
	for _, name := range names {
		parsed, _ := blockstore.ParseName("journal/" + filepath.Base(name))
		commit = max(commit, parsed.Number+1)
	}
	le := encoding.LittleEndian
	header := le.AppendUint64(le.AppendUint32([]byte("gpfr"), uint32(len(body))), commit)
	header = le.AppendUint32(le.AppendUint32(le.AppendUint32(header, 0), 1), codec.Checksum(body))
	id := m.readStoreFile("superblock")[24:40]
	header = le.AppendUint32(header, codec.Checksum(slices.Concat(id, header)))
	m.writeStoreFile(fmt.Sprintf("journal/%016x", commit), append(header, body...))
}

func (m *mount) enableFutureFeature(feature features.Feature) {
	superblock, _, err := blockstore.DecodeSuperblock(m.readStoreFile("superblock"))
	require.NoError(m.t, err)
	superblock.Features = blockstore.Features(features.Set(superblock.Features).Union(features.Of(feature)))
	m.writeStoreFile("superblock", superblock.Encode())
	m.appendCommit(map[string]string{"tfeatures": "\x00\x0egpufs features" + string(features.Set(superblock.Features).Encode())})
}

// addFutureFile gives the root a name for the future inode. A lookup finds it, though a listing does not.
func (m *mount) addFutureFile(fields string) {
	m.appendCommit(map[string]string{futureInodeKey: futureInode + fields, "n\x01\x01future": "\x01\xe8\x07\x08\x63"})
}

func (m *mount) withOneFile() *mount {
	m.start().write("old", []byte("old\n"))
	m.unmount()
	return m
}

// requireNamed runs commands that must refuse the store, name what it has, and not call it damaged.
func (m *mount) requireNamed(what string, commands ...[]string) {
	m.t.Helper()
	for _, command := range commands {
		result := m.run(command...)
		requireFailure(m.t, result, what, "install a newer gpufs")
		require.NotRegexp(m.t, "is damaged|--repair|rebuild", result.stdout+result.stderr, command)
	}
}

func (m *mount) readingCommands() [][]string {
	return [][]string{{"mount", m.store, m.point, "-o", "ro"}, {"export", m.store, tempDir(m.t)}, {"stats", m.store}}
}

func (m *mount) demandingCommands() [][]string {
	return [][]string{
		{"mount", m.store, m.point}, {"fsck", m.store}, {"fsck", "--repair", m.store}, {"compact", m.store},
		{"features", m.store, "--enable", "all"}, {"copy", m.store, tempDir(m.t)},
	}
}

func TestFutureFeaturesAreNamed(t *testing.T) {
	needPlain(t)
	onEachKindOfStore(t, func(t *testing.T, newStore func(...string) *mount) {
		m := newStore().withOneFile()
		m.enableFutureFeature(futureIncompatible)
		before := m.storeState()
		m.requireNamed("the feature holograms", append(m.readingCommands(), m.demandingCommands()...)...)
		require.Equal(t, before, m.storeState())

		m = newStore()
		m.withOneFile().enableFutureFeature(futureReadCompatible)
		m.appendCommit(map[string]string{"z1": "\x00"})
		m.addFutureFile(futureField)
		before = m.storeState()
		m.requireNamed("the feature colours", m.demandingCommands()...)
		require.Regexp(t, `colours +enabled.*unknown to this gpufs`, m.run("features", m.store).ok(t))
		m.options = append(m.options, "ro")
		m.mount()
		m.requireHas("old", []byte("old\n"))
		m.requireHas("future", nil)
		m.requireNamed("the feature colours", []string{"fsck", m.point})
		m.unmount()
		m.run("export", m.store, tempDir(t)).ok(t)
		require.Equal(t, before, m.storeState())
	})
}

func TestFutureTablesAndFieldsAreNamed(t *testing.T) {
	needPlain(t)
	onEachKindOfStore(t, func(_ *testing.T, newStore func(...string) *mount) {
		for what, records := range map[string]map[string]string{
			`table "z"`:            {"z1": "\x00"},
			"the field with tag 7": {futureInodeKey: futureInode + futureField},
			"the inode flags 0x40": {futureInodeKey: futureInode + "\x01\x01\x40"},
		} {
			m := newStore().withOneFile()
			m.appendCommit(records)
			m.requireNamed(what, append(m.readingCommands(), m.demandingCommands()...)...)
		}
	})
}

func TestFutureCommitsStopAFollower(t *testing.T) {
	needPlain(t)
	follow := func() (writer, follower *mount) {
		writer, _ = onBucket(t, newBucketStore(t))
		follower, _ = onBucket(t, writer.withOneFile().store, "ro", "poll=20ms")
		follower.mount()
		t.Cleanup(follower.unmount)
		return writer, follower
	}
	for what, write := range map[string]func(*mount){
		"the feature holograms": func(m *mount) { m.enableFutureFeature(futureIncompatible) },
		`table "z"`:             func(m *mount) { m.appendCommit(map[string]string{"z1": "\x00"}) },
		"the field with tag 7":  func(m *mount) { m.addFutureFile(futureField) },
	} {
		writer, follower := follow()
		write(writer)
		writer.addFutureFile("")
		var stats struct{ Failure string }
		eventually(t, func() bool {
			require.NoError(t, json.Unmarshal([]byte(follower.run("stats", follower.point, "--json").stdout), &stats))
			return stats.Failure != ""
		})
		require.Contains(t, stats.Failure, what)
		require.Equal(t, 1, strings.Count(strings.ReplaceAll(follower.logged(), `\"`, `"`), what))
		require.NoFileExists(t, follower.path("future"))
		follower.requireHas("old", []byte("old\n"))
	}

	writer, follower := follow()
	writer.enableFutureFeature(futureReadCompatible)
	writer.addFutureFile(futureField)
	follower.awaitFile("future")
	require.Contains(t, follower.enabledFeatures(follower.point), "colours")
}
