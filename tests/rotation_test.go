package tests

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/testkit/residue"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// hasSealedBytes matches the files of a store and of a cache folder that hold ciphertext.
var hasSealedBytes = regexp.MustCompile(`(segments|journal|checkpoints|intents|set-aside|spare-log)/|index\.db|/cache(\.\d)?$`)

// eachStoredFile calls a function with every file or object of the store, and every file in the cache folder.
func (m *mount) eachStoredFile(each func(name string, data []byte)) {
	roots := []string{m.cache}
	if strings.HasPrefix(m.store, "s3:") {
		for name := range objectsOf(m.t, m.store, "") {
			if !strings.HasPrefix(name, "leases/") {
				each(name, getObject(m.t, m.store, name))
			}
		}
	} else {
		roots = append(roots, m.store)
	}
	for _, root := range roots {
		require.NoError(m.t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				// A live mount may have removed the file since.
				data, _ := os.ReadFile(path)
				each(path, data)
			}
			return err
		}))
	}
}

func (m *mount) sampleCiphertext(into residue.Pieces) residue.Pieces {
	m.eachStoredFile(func(name string, data []byte) {
		if hasSealedBytes.MatchString(name) {
			into.Add(name, data)
		}
	})
	require.NotEmpty(m.t, into)
	return into
}

// remainsOf names a file that still has some of the ciphertext, or returns an empty string.
func (m *mount) remainsOf(old residue.Pieces) (found string) {
	m.eachStoredFile(func(name string, data []byte) {
		if origin := old.Find(data); origin != "" {
			found = name + " has bytes of " + origin
		}
	})
	return found
}

func (m *mount) daemon() *control.Daemon {
	entry, _, err := mounttable.At(m.point)
	require.NoError(m.t, err)
	daemon, err := control.ForMount(entry)
	require.NoError(m.t, err)
	return daemon
}

// beginHeldRotation begins a rotation that cannot end while this daemon runs, or until the returned function is called.
func (m *mount) beginHeldRotation() (release func()) {
	hold, err := m.daemon().Hold(m.t.Context())
	require.NoError(m.t, err)
	rotation, _, err := control.Do(m.t.Context(), m.daemon(), api.RotateKey, api.None{}, nil)
	require.NoError(m.t, err)
	require.True(m.t, rotation.Began)
	eventually(m.t, func() bool { return m.status().Key.Waiting != "" || m.status().Key.Problem != "" })
	require.Empty(m.t, m.status().Key.Problem)
	return hold.Release
}

func cheapKeyFile(t *testing.T, text string) string {
	path := filepath.Join(tempDir(t), "key")
	require.NoError(t, os.WriteFile(path, []byte("insecure-test-key "+text), 0o600))
	return path
}

func TestRotatingTheKeyOfAMountAndOfAStore(t *testing.T) {
	needPlain(t)
	needFolder(t)
	m, data, other := mounted(t, encryptedOptions()), sample.Random.Make(1, 300<<10), cheapKeyFile(t, "other")
	require.NoError(t, writeDurably(m.path("file"), data))
	m.run("key", "add", m.store, "--key-file", testKeyFile, "--new-key-file", other).ok(t)
	segments, err := filepath.Glob(m.store + "/segments/*")
	require.NoError(t, err)
	require.NoError(t, os.Mkdir(m.store+"/set-aside", 0o700))
	require.NoError(t, os.Link(segments[0], m.store+"/set-aside/segment"))
	old := m.sampleCiphertext(residue.Pieces{})

	m.run("key", "rotate", m.point).requireRefusal(t, 1, "set-aside/")
	require.EqualValues(t, 1, m.status().Key.Generation)
	require.NoError(t, os.Remove(m.store+"/set-aside/segment"))
	require.Contains(t, m.run("key", "rotate", m.point).ok(t), "generation 2")
	require.Empty(t, m.remainsOf(old))
	require.Contains(t, m.run("stats", m.point).ok(t), "generation 2; rotated at")
	m.crash(syscall.SIGKILL)
	m.requireHas("file", data)
	m.unmount()

	// The other slot has the new key, though its passphrase was not given.
	old = m.sampleCiphertext(old)
	require.Contains(t, m.run("key", "rotate", m.store, "--key-file", other).ok(t), "generation 3")
	require.Empty(t, m.remainsOf(old))
	var shown struct {
		Key api.MasterKey `json:"master_key"`
	}
	require.NoError(t, json.Unmarshal([]byte(m.run("stats", m.store, "--json", "--key-file", other).ok(t)), &shown))
	require.True(t, shown.Key.Generation == 3 && !shown.Key.Rotating && !shown.Key.Rotated.IsZero(), "%+v", shown)
	m.mount()
	m.requireHas("file", data)
}

func TestARotationResumesByItself(t *testing.T) {
	needPlain(t)
	m, data := mounted(t, encryptedOptions()), sample.Random.Make(1, 300<<10)
	require.NoError(t, writeDurably(m.path("file"), data))
	for _, interrupt := range []func(){
		func() { m.crash(syscall.SIGKILL) },
		func() { m.restart() },
		func() {
			m.signal(m.daemonPID(), syscall.SIGKILL)
			m.mount()
		},
	} {
		old, generation := m.sampleCiphertext(residue.Pieces{}), m.status().Key.Generation
		release := m.beginHeldRotation()
		require.Contains(t, m.run("stats", m.point).ok(t), "waits for a running copy")
		interrupt()
		release()
		eventually(t, func() bool { return !m.status().Key.Rotating })
		require.Equal(t, generation+1, m.status().Key.Generation)
		require.Empty(t, m.remainsOf(old))
		m.requireHas("file", data)
	}
}

// The holder of a slot that is removed during a rotation may know that rotation's key.
func TestRotatingStartsAgainAfterASlotWasRemoved(t *testing.T) {
	needPlain(t)
	m, leaver := mounted(t, encryptedOptions()), cheapKeyFile(t, "leaver")
	require.NoError(t, writeDurably(m.path("file"), []byte("data")))
	m.run("key", "add", m.store, "--key-file", testKeyFile, "--new-key-file", leaver).ok(t)
	release := m.beginHeldRotation()
	rotate := func() bool {
		rotation, _, err := control.Do(t.Context(), m.daemon(), api.RotateKey, api.None{}, nil)
		require.NoError(t, err)
		return rotation.Began
	}
	require.False(t, rotate())
	m.run("key", "remove", m.store, "--slot", "2", "--key-file", testKeyFile).ok(t)
	require.True(t, rotate())
	require.True(t, m.keyList(m.point).NeedsRotation)
	require.True(t, m.keyList(m.store, "--key-file", testKeyFile).NeedsRotation)
	release()
	eventually(t, func() bool { return !m.status().Key.Rotating })
	require.False(t, m.keyList(m.point).NeedsRotation)
	require.EqualValues(t, 3, m.status().Key.Generation)
	m.remount()
	m.requireHas("file", []byte("data"))
}

func TestRotatingABucketReachesFollowersAndCaches(t *testing.T) {
	needPlain(t)
	store, data := newBucketStore(t), sample.Random.Make(1, 300<<10)
	writer, _ := onBucket(t, store, encryptedOptions(), "grace=1")
	writer.start()
	require.NoError(t, writeDurably(writer.path("file"), data))
	require.NoError(t, writeDurably(writer.path("retired"), data[:9000]))
	follower, _ := onBucket(t, store, encryptedOptions(), "ro", "poll=0.05")
	away, _ := onBucket(t, store, encryptedOptions(), "ro")
	old := residue.Pieces{}
	for _, m := range []*mount{follower.start(), away.start(), writer} {
		m.requireHas("file", data)
		m.sampleCiphertext(old)
	}
	away.unmount()
	require.NoError(t, os.Remove(writer.path("retired")))
	for name := range objectsOf(t, store, "segments/") {
		// A writer that was fenced off can leave a segment of which the next one has never heard.
		putObject(t, store, "segments/0000000000000001", getObject(t, store, "segments/"+filepath.Base(name)))
	}

	putObject(t, store, "set-aside/segment", data[:100])
	writer.run("key", "rotate", writer.point).requireRefusal(t, 1, "set-aside/")
	deleteObject(t, store, "set-aside/segment")
	require.Zero(t, writer.run("key", "rotate", writer.point).status)
	require.Empty(t, writer.remainsOf(old))
	require.NoError(t, writeDurably(writer.path("later"), data[:5000]))
	eventually(t, func() bool { return follower.remainsOf(old) == "" })
	eventually(t, func() bool {
		got, _ := os.ReadFile(follower.path("later"))
		return len(got) == 5000
	})
	require.False(t, follower.status().Key.Rotating)
	require.Contains(t, follower.run("key", "rotate", follower.point).stderr, "read-only")
	away.mount()
	require.Empty(t, away.remainsOf(old))
	for _, m := range []*mount{follower, away, writer} {
		m.requireHas("file", data)
		m.requireHas("later", data[:5000])
	}
}

func TestACopyIsStillIncrementalAfterBothKeysWereRotated(t *testing.T) {
	needPlain(t)
	// The rotation of a bucket that is not mounted waits for the default grace period.
	needFolder(t)
	m, backup, data := mounted(t, encryptedOptions()), unmounted(t, encryptedOptions()), sample.Random.Make(1, 300<<10)
	update := func() { m.run("copy", m.point, backup.store, "--to-key-file", testKeyFile).ok(t) }
	require.NoError(t, writeDurably(m.path("file"), data))
	update()
	m.run("key", "rotate", m.point).ok(t)
	require.Zero(t, backup.run("key", "rotate", backup.store, "--key-file", testKeyFile).status)
	segments := residue.Pieces{}
	backup.eachStoredFile(func(name string, data []byte) {
		if strings.Contains(name, "segments/") {
			segments.Add(name, data)
		}
	})
	require.NoError(t, writeDurably(m.path("later"), data[:5000]))
	update()
	require.NotEmpty(t, backup.remainsOf(segments), "the first file was copied again")
	require.Less(t, backup.storedSegmentBytes(), len(data)*3/2)
	backup.start()
	backup.requireHas("file", data)
	backup.requireHas("later", data[:5000])
}

func (m *mount) storedSegmentBytes() (bytes int) {
	m.eachStoredFile(func(name string, data []byte) {
		if strings.Contains(name, "segments/") && !strings.Contains(name, "spare-") {
			bytes += len(data)
		}
	})
	return bytes
}
