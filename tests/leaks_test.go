package tests

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// Each secret is random text, so that any part of it is a sure sign of a leak.
const (
	secretDirectory = "hV3kq9XwLz7TmB2rYc8NdF5g"
	secretFile      = "P6sJe4UaQ1oZx9WnKi3RbM7t"
	secretMapped    = "G2yDv8CfH5lEp0SuAj6XwT4q"
	secretTarget    = "n9BrZ3mKc7VhY1dLs5FgO8ie"
	secretAttribute = "W4tNx2QbR6aJu0PyE8kHz3Cv"
	secretValue     = "f7MoD1wGi5TcL9qSb3XeU6rA"
	secretSnapshot  = "K8zYp4HjV2nRg6BaW0dQm5Ls"
	secretContent   = "c5EuF9tIx3OkN7vZh1JyS4wP"
	secretSynced    = "R1gAl6MdC8sXf2TqB4pVe9Kn"
)

// needles finds known bytes by windows of a fixed size. A record's key shares its start with the key before it, and a
// compressor cuts text up, so a search for whole secrets could miss them.
type needles map[[10]byte]string

func (n needles) add(label string, data []byte, stride int) {
	for at := 0; at+10 <= len(data); at += stride {
		window := [10]byte(data[at:])
		// A window with few different bytes could be padding.
		if len(slices.Compact(slices.Sorted(slices.Values(window[:])))) >= 6 {
			n[window] = label
		}
	}
}

func secretNeedles() needles {
	n := needles{}
	for label, secret := range map[string]string{
		"directory": secretDirectory, "file": secretFile, "mapped": secretMapped, "target": secretTarget, "attribute": secretAttribute,
		"value": secretValue, "snapshot": secretSnapshot, "content": secretContent, "synced": secretSynced, "key": testKey[18:],
	} {
		n.add(label, []byte(secret), 1)
		n.add(label, []byte(hex.EncodeToString([]byte(secret))), 1)
		for skip := range 3 {
			n.add(label, []byte(base64.RawStdEncoding.EncodeToString([]byte(secret[skip:]))), 1)
		}
	}
	return n
}

// findIn returns the labels of the needles that are in the data, or in a Zstandard frame that starts anywhere in it.
func (n needles) findIn(t *testing.T, data []byte) []string {
	found := map[string]bool{}
	search := func(data []byte) {
		for at := 0; at+10 <= len(data); at++ {
			if label := n[[10]byte(data[at:])]; label != "" {
				found[label] = true
			}
		}
	}
	search(data)
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
	require.NoError(t, err)
	defer decoder.Close()
	for magic := []byte{0x28, 0xB5, 0x2F, 0xFD}; bytes.Contains(data, magic); data = data[len(magic):] {
		data = data[max(bytes.Index(data, magic), 0):]
		require.NoError(t, decoder.Reset(bytes.NewReader(data)))
		decoded, _ := io.ReadAll(decoder) // It ends with an error at the first bytes that are no frame.
		search(decoded)
	}
	return slices.Sorted(maps.Keys(found))
}

// storeSecrets puts a secret into each kind of record, and data into each kind of payload.
func (m *mount) storeSecrets() {
	t, file := m.t, secretDirectory+"/"+secretFile
	require.NoError(t, os.Mkdir(m.path(secretDirectory), 0o755))
	for i, codec := range []string{"none", "lz4", "zstd", "deflate"} {
		require.NoError(t, os.Mkdir(m.path(codec), 0o755))
		m.run("set", m.path(codec), "codec="+codec).ok(t)
		m.write(codec+"/text", append([]byte(secretContent), sample.Text.Make(uint64(i), 70_000)...))
	}
	m.write(file, []byte(secretContent))
	require.NoError(t, unix.Setxattr(m.path(file), "user."+secretAttribute, []byte(secretValue), 0))
	require.NoError(t, os.Symlink(secretTarget, m.path("link")))
	models, base := modelFilesIn(m), sample.NewModel(1, 1, 200_002)
	models.save("base", base)
	models.save("tuned", base.Next(1, 0.01))
	require.Positive(t, m.runDelta(m.path("tuned"), "--base", m.path("base")).Changed)
	m.run("quota", "set", m.path(secretDirectory), "--size", "1M").ok(t)
	m.run("snapshot", "create", m.point, secretSnapshot).ok(t)
}

// provokeLogLines makes the daemon log each event in which it knows a name, and then crash.
func (m *mount) provokeLogLines() {
	t, mapped := m.t, secretDirectory+"/"+secretMapped
	m.write(mapped, nil)
	require.NoError(t, os.Truncate(m.path(mapped), 2<<20))
	require.ErrorIs(t, m.writeMapped(mapped, bytes.Repeat([]byte{1}, 2<<20)), syscall.EDQUOT)
	require.Contains(t, m.run("unmount", m.point).stderr, secretMapped, "a command tells its user the name")
	m.mount()
	m.run("snapshot", "restore", m.point, secretSnapshot).ok(t)
	m.restart()
	m.crash(syscall.SIGABRT)
}

// leaveTraces takes secrets through the life of a folder store, of its backup in a bucket, and of a copy of that. It returns all
// that was written meanwhile, by place: the stores, the bucket, the cache folder and the temporary folder.
func leaveTraces(t *testing.T, encrypt bool) map[string][]byte {
	disk, bucketStore := newRecorder(t), newBucketStore(t)
	var key, keys, fromKey []string
	newMount := func(store string, options ...string) *mount {
		m := unmounted(t, append(options, "engine=cpu", "memory=64M")...)
		m.store, m.cache, m.env = store, disk.path+"/cache", []string{"TMPDIR=" + disk.path + "/tmp"}
		if encrypt {
			m.options = append(m.options, encryptedOptions())
		}
		return m
	}
	if encrypt {
		key = []string{"--key-file", testKeyFile}
		keys = slices.Concat(key, []string{"--to-key-file", testKeyFile})
		fromKey = []string{"--from-key-file", testKeyFile}
	}
	require.NoError(t, os.Mkdir(disk.path+"/tmp", 0o700))

	m := newMount(disk.path + "/store")
	m.mount()
	t.Cleanup(func() { m.run("unmount", m.point) })
	m.storeSecrets()
	m.run("compact", m.point).ok(t)
	m.provokeLogLines()
	m.run(append([]string{"copy", m.point, bucketStore}, keys...)...).ok(t)
	m.run(append([]string{"copy", m.point, disk.path + "/backup"}, keys...)...).ok(t)
	for _, segment := range m.filesIn("segments") {
		flipByte(t, segment, func([]byte) int { return 9 }, 1)
	}
	m.run(append([]string{"scrub", m.point, "--from", disk.path + "/backup"}, fromKey...)...).ok(t)
	if encrypt {
		m.run("key", "rotate", m.point).ok(t)
	}

	// These writes are only in the intent log when the machine crashes.
	pid, synced := m.stats().PID, m.open("none/text", os.O_RDWR|syscall.O_DSYNC)
	for n := range 8 {
		_, err := synced.WriteAt([]byte(secretSynced), int64(1000+100*n))
		require.NoError(t, err)
	}
	m.signal(pid, syscall.SIGKILL)
	_ = synced.Close() // The mount is dead.
	m.run(append([]string{"export", m.store, tempDir(t) + "/out"}, key...)...).ok(t)
	m.mount()
	want := describeTree(t, m.point)
	m.unmount()
	require.NoError(t, os.Remove(m.store+"/index.db"))
	m.run(append([]string{"fsck", m.store, "--repair"}, key...)...).ok(t)
	m.run(append([]string{"copy", m.store, bucketStore}, keys...)...).ok(t)
	m.run(append([]string{"copy", bucketStore, disk.path + "/copy"}, keys...)...).ok(t)

	// A follower fills the cache, and a writer puts its own commits. The default grace time keeps all removed objects.
	for _, mode := range []string{"ro", "rw"} {
		remote := newMount(bucketStore, mode)
		remote.mount()
		t.Cleanup(func() { remote.run("unmount", remote.point) })
		require.Equal(t, want, describeTree(t, remote.point))
		if mode == "rw" {
			remote.write(secretFile, []byte(secretContent))
			remote.run("compact", remote.point).ok(t)
		}
		remote.unmount()
	}

	written := disk.files()
	for name := range objectsOf(t, bucketStore, "") {
		written[path.Join("bucket", name)] = getObject(t, bucketStore, name)
	}
	return written
}

// The plain stores are the control. They show that the search finds secrets in every place, and they provide the payloads of
// all codecs, which must not be in the encrypted stores either.
func TestEncryptedStoresLeakNothing(t *testing.T) {
	needFolder(t)
	needPlain(t)
	plain, wanted := leaveTraces(t, false), secretNeedles()
	for name, data := range plain {
		if strings.HasPrefix(name, "store/segments/") {
			wanted.add("payload", data, 256)
		}
	}
	const records = "directory file target attribute value snapshot"
	places := map[string]string{
		`^store/segments/`: "content payload", `^store/journal/`: records, `^store/checkpoints/`: records, `^store/index\.db`: records,
		`^store/intents/`: "synced", `^store/gpufs\.log`: "directory mapped snapshot", `^copy/segments/`: "content payload",
		`^bucket/segments/`: "content payload", `^bucket/journal/`: records, `^cache/.*/index\.db`: records,
		`^cache/.*/cache(\.\d+)?$`: "content payload", `^tmp/gpufs-commit`: records, `^tmp/gpufs-copy`: records,
	}
	bytesAt := func(written map[string][]byte, place string) (data []byte) {
		for name := range written {
			if regexp.MustCompile(place).MatchString(name) {
				data = append(data, written[name]...)
			}
		}
		return data
	}
	for place, labels := range places {
		require.Subset(t, wanted.findIn(t, bytesAt(plain, place)), strings.Fields(labels), "%s, among %q", place, slices.Sorted(maps.Keys(plain)))
	}

	encrypted := leaveTraces(t, true)
	var leaks []string
	for name, data := range encrypted {
		if found := wanted.findIn(t, append([]byte(name), data...)); len(found) > 0 {
			leaks = append(leaks, fmt.Sprint(name, " has ", found))
		}
	}
	require.Empty(t, leaks)
	for place := range places {
		require.NotEmpty(t, bytesAt(encrypted, place), place)
	}

	// The log still says what happened, and where the daemon crashed, but has no arguments and no registers.
	log := string(encrypted["store/gpufs.log"])
	require.Regexp(t, `shared mapping is lost.* file=\[hidden\] inode=\d+`, log)
	require.Regexp(t, `(?s)SIGABRT.*daemon\.\(\*daemon\)\.serve\(\.\.\.\)\n\t[^\n]*daemon\.go:\d+\n`, log)
	require.Contains(t, log, "healed damaged blocks from the backup")
	require.NotRegexp(t, `\b0x[0-9a-f]`, log)
}

// Under systemd, standard error is the journal.
func TestEncryptedMountInTheForegroundPrintsNoNames(t *testing.T) {
	needFolder(t)
	needPlain(t)
	m := mounted(t, encryptedOptions())
	m.storeSecrets()
	m.unmount()
	output, err := os.Create(tempDir(t) + "/output")
	require.NoError(t, err)
	service := m.command("mount", "--foreground", m.store, m.point, "-o", encryptedOptions())
	service.Stdout, service.Stderr = output, output
	require.NoError(t, service.Start())
	eventually(t, func() bool {
		_, err := os.Lstat(m.path("link"))
		return err == nil && m.run("stats", m.point).status == 0
	})

	m.restart()
	m.crash(syscall.SIGABRT)
	m.crash(syscall.SIGSEGV)
	mapped := secretDirectory + "/" + secretMapped
	m.write(mapped, nil)
	require.NoError(t, os.Truncate(m.path(mapped), 2<<20))
	require.ErrorIs(t, m.writeMapped(mapped, bytes.Repeat([]byte{1}, 2<<20)), syscall.EDQUOT)
	m.run("unmount", m.point)
	require.Error(t, service.Wait())

	require.NoError(t, output.Close())
	printed, err := os.ReadFile(output.Name())
	require.NoError(t, err)
	require.Empty(t, secretNeedles().findIn(t, printed))
	require.Equal(t, 1, bytes.Count(printed, []byte("SIGABRT: ")))
	require.Equal(t, 1, bytes.Count(printed, []byte("SIGSEGV: ")))
	require.Regexp(t, `(?m)^gpufs: .* mapping of \[hidden\] are lost`, string(printed))
	require.NotRegexp(t, `\b0x[0-9a-f]`, string(printed))
}
