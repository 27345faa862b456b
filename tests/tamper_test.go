package tests

import (
	"bytes"
	encoding "encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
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

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// A history replaces the same few files again and again. Each version has the same length and does not compress, so all
// histories put their payloads and records in the same places, and only authentication can tell them apart.
const (
	tamperFiles    = 2
	tamperVersions = 4
	// The last version changes the first 100 bytes in place, and is only in the intent log.
	lastVersion = tamperVersions - 1
)

func versionOf(history uint64, file, version int) []byte {
	data := sample.Random.Make(history<<16|uint64(file<<8|version), 3*4096)
	if version == lastVersion {
		copy(data[100:], versionOf(history, file, version-1)[100:])
	}
	return data
}

func tagOf(history uint64, version int) []byte { return fmt.Append(nil, history, "/", version) }

// writeVersion mounts the store, and replaces each file in turn.
func (m *mount) writeVersion(history uint64, version int) {
	m.mount()
	for file := range tamperFiles {
		m.write("new", versionOf(history, file, version))
		require.NoError(m.t, unix.Setxattr(m.path("new"), "user.tag", tagOf(history, version), 0))
		require.NoError(m.t, os.Rename(m.path("new"), m.path(fmt.Sprint(file))))
		m.stats() // This commits.
	}
}

// continueHistory writes all versions after the first, and ends with a crash of the machine.
func (m *mount) continueHistory(history uint64) {
	for version := 1; version < lastVersion; version++ {
		m.writeVersion(history, version)
		if version < lastVersion-1 {
			m.unmount()
		}
	}
	pid := m.daemonPID()
	// The intent log comes into use after the first small writes that are synced.
	first := m.open("0", os.O_RDWR|syscall.O_DSYNC)
	for written := 0; written < 3 || len(m.intentLogs()) == 0; written++ {
		_, err := first.WriteAt(versionOf(history, 0, lastVersion-1)[:100], 0)
		require.NoError(m.t, err)
		require.Less(m.t, written, 1000)
	}
	require.NoError(m.t, first.Close())
	for file := range tamperFiles {
		inPlace := m.open(fmt.Sprint(file), os.O_RDWR|syscall.O_DSYNC)
		_, err := inPlace.WriteAt(versionOf(history, file, lastVersion)[:100], 0)
		require.NoError(m.t, errors.Join(err, inPlace.Close()))
	}
	m.signal(pid, syscall.SIGKILL)
	require.NoError(m.t, unix.Unmount(m.point, 0))
}

// storeFiles has the contents of a store's files, by their paths in it.
type storeFiles map[string][]byte

func filesOfStore(t *testing.T, store string) storeFiles {
	files := storeFiles{}
	require.NoError(t, fs.WalkDir(os.DirFS(store), ".", func(name string, entry fs.DirEntry, err error) error {
		isUnused := name == "reserve" || name == "gpufs.log" || strings.HasPrefix(name, "spare-")
		if err == nil && entry.Type().IsRegular() && !isUnused {
			files[name], err = os.ReadFile(filepath.Join(store, name))
		}
		return err
	}))
	return files
}

func (files storeFiles) writeTo(t *testing.T, store string) {
	require.NoError(t, os.RemoveAll(store))
	for _, folder := range []string{"segments", "journal", "checkpoints", "intents", "witness"} {
		require.NoError(t, os.MkdirAll(filepath.Join(store, folder), 0o700))
	}
	for name, data := range files {
		require.NoError(t, os.WriteFile(filepath.Join(store, name), data, 0o600))
	}
}

// sameKind returns the sorted names of the files in a file's folder, or just the name of a file at the top.
func (files storeFiles) sameKind(name string) []string {
	kind, _, _ := strings.Cut(name, "/")
	return slices.DeleteFunc(slices.Sorted(maps.Keys(files)), func(other string) bool { return other != kind && !strings.HasPrefix(other, kind+"/") })
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// fixLogChecksums gives the parts of a log file valid checksums, which takes no key.
func fixLogChecksums(data, storeID []byte) {
	for len(data) >= 32 && bytes.HasPrefix(data, []byte("gpfr")) {
		end := min(32+int(encoding.LittleEndian.Uint32(data[4:])), len(data))
		encoding.LittleEndian.PutUint32(data[24:], crc32.Checksum(data[32:end], castagnoli))
		encoding.LittleEndian.PutUint32(data[28:], crc32.Checksum(slices.Concat(storeID, data[:28]), castagnoli))
		data = data[end:]
	}
}

// checkTampered requires the mount to be refused, or to show only EIO and what history 1 had at one moment. Unless mayRollBack
// is set, that must be the last moment. It reports whether the change had any effect.
func (m *mount) checkTampered(mayRollBack bool) (noticed bool) {
	t := m.t
	if result := m.tryMount(); result.status != 0 {
		require.Equal(t, 1, result.status, result)
		require.NotContains(t, result.stderr, "died")
		return true
	}
	defer m.run("unmount", m.point)
	var versions []int
	for file := range tamperFiles {
		path, tag := m.path(fmt.Sprint(file)), make([]byte, 16)
		got, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) && mayRollBack {
			versions = append(versions, -1)
			continue
		}
		length, tagErr := unix.Getxattr(path, "user.tag", tag)
		version := -1
		for v := range tamperVersions {
			want := versionOf(uint64(min(v, 1)), file, v)
			isContent := bytes.Equal(got, want) || err != nil && bytes.HasPrefix(want, got)
			if isContent && (tagErr != nil || bytes.Equal(tag[:length], tagOf(uint64(min(v, 1)), min(v, lastVersion-1)))) {
				version = v
			}
		}
		require.NotEqual(t, -1, version, "file %d has wrong bytes or a wrong attribute: %q", file, tag)
		if err = errors.Join(err, tagErr); err != nil {
			require.ErrorIs(t, err, syscall.EIO)
			noticed = true
		} else {
			versions = append(versions, version)
		}
	}
	for i, version := range versions {
		require.True(t, version == lastVersion || mayRollBack, "the files went back to the versions %v", versions)
		require.Contains(t, []int{0, 1}, versions[0]-version, "the files %v are of no single moment", versions)
		require.True(t, i == 0 || version <= versions[i-1])
		noticed = noticed || version != lastVersion
	}
	return noticed
}

// Whoever changes the store here knows its format, and can read two others with the same passphrase. One is unrelated. The other
// is a fork, which has the same master key and id, and went on differently from the first version.
func TestTamperingGivesEIOOrARefusal(t *testing.T) {
	needFolder(t)
	needPlain(t)
	needRoot(t)
	newMount := func() *mount { return unmounted(t, encryptedOptions(), "block_size=4K,engine=cpu,memory=64M") }
	m, fork, unrelated := newMount(), newMount(), newMount()
	for history, one := range map[uint64]*mount{0: m, 3: unrelated} {
		one.writeVersion(history, 0)
		one.run("compact", one.point).ok(t)
		// The snapshot keeps the segment that a rollback would need.
		one.run("snapshot", "create", one.point, "first").ok(t)
		one.unmount()
	}
	execute(t, exec.Command("cp", "-a", m.store, fork.store)).ok(t)
	m.continueHistory(1)
	fork.continueHistory(2)
	unrelated.continueHistory(3)
	intact, r := filesOfStore(t, m.store), rand.New(rand.NewPCG(1, 2))
	require.NotEmpty(t, intact.sameKind("intents"))
	require.NotEmpty(t, intact.sameKind("checkpoints"))

	used := func(data []byte) int { return max(len(bytes.TrimRight(data, "\x00")), 1) }
	takeFrom := func(other storeFiles) func(storeFiles, string) {
		return func(files storeFiles, name string) {
			theirs := other.sameKind(name)
			files[name] = bytes.Clone(other[theirs[min(slices.Index(intact.sameKind(name), name), len(theirs)-1)]])
		}
	}
	changes := []struct {
		name  string
		apply func(files storeFiles, name string)
	}{
		{"flip a bit", func(files storeFiles, name string) { files[name][r.IntN(used(files[name]))] ^= 1 << r.IntN(8) }},
		{"flip bits that CRC-32C misses", func(files storeFiles, name string) {
			// This is the checksum's own polynomial.
			data := files[name]
			at := r.IntN(used(data) - 5)
			for i, mask := range []byte{0xF1, 0x76, 0xEC, 0x05, 0x01} {
				data[at+i] ^= mask
			}
		}},
		{"cut", func(files storeFiles, name string) { files[name] = files[name][:r.IntN(used(files[name]))] }},
		{"remove", func(files storeFiles, name string) { delete(files, name) }},
		{"swap its halves", func(files storeFiles, name string) {
			data := files[name][:used(files[name])]
			half := len(data) / 2
			copy(data, slices.Concat(data[half:], data[:half]))
		}},
		{"put its neighbour there", func(files storeFiles, name string) {
			names := intact.sameKind(name)
			files[name] = bytes.Clone(intact[names[(slices.Index(names, name)+1)%len(names)]])
		}},
		{"take the fork's", takeFrom(filesOfStore(t, fork.store))},
		{"take the unrelated store's", takeFrom(filesOfStore(t, unrelated.store))},
	}

	intact.writeTo(t, m.store)
	require.False(t, m.checkTampered(false))
	// By default, each pair of a change and a kind of file is tried once.
	noticed := map[string]int{}
	kinds := []string{"segments", "journal", "checkpoints", "intents", "index.db", "keys", "superblock"}
	for round := range rounds(1, 20) * len(kinds) * len(changes) {
		files, kind, change := storeFiles{}, kinds[round%len(kinds)], changes[round/len(kinds)%len(changes)]
		for name, data := range intact {
			files[name] = bytes.Clone(data)
		}
		names := intact.sameKind(kind)
		name := names[r.IntN(len(names))]
		if kind == "segments" {
			// Earlier segments have only old versions.
			name = names[len(names)-1]
		}
		change.apply(files, name)
		// The index would hide most changes to the log, and the witness would show that its end is missing.
		isLog := kind == "journal" || kind == "checkpoints" || kind == "intents"
		if isLog {
			fixLogChecksums(files[name], intact["superblock"][24:40])
			maps.DeleteFunc(files, func(name string, _ []byte) bool { return name == "index.db" || strings.HasPrefix(name, "witness/") })
		}
		t.Log(name+":", change.name)
		files.writeTo(t, m.store)
		if m.checkTampered(isLog) {
			noticed[kind]++
		}
	}
	for _, kind := range []string{"segments", "journal", "checkpoints", "intents", "keys", "superblock"} {
		require.Positive(t, noticed[kind], kind)
	}
}

// If such a store were mounted, its new files would be stored in clear.
func TestEncryptionCannotBeTurnedOffFromOutside(t *testing.T) {
	needFolder(t)
	needPlain(t)
	m, plain := mounted(t, encryptedOptions()), mounted(t)
	m.write("file", []byte("content"))
	m.unmount()
	plain.unmount()
	intact, plainFiles := filesOfStore(t, m.store), filesOfStore(t, plain.store)
	withPlainSuperblock := maps.Clone(intact)
	withPlainSuperblock["superblock"] = plainFiles["superblock"]
	for _, files := range []storeFiles{plainFiles, withPlainSuperblock} {
		for _, m.options = range [][]string{{encryptedOptions()}, {"key_file=" + testKeyFile}} {
			files.writeTo(t, m.store)
			require.NotZero(t, m.tryMount().status)
			require.Equal(t, files, filesOfStore(t, m.store))
		}
	}
	intact.writeTo(t, m.store)
	m.options = []string{encryptedOptions()}
	m.mount()
	m.requireHas("file", []byte("content"))
}

// The superblock is in clear, and anyone can recompute its checksum. Another block size would move every block of a file.
func TestEncryptedStoreRefusesAnotherBlockSize(t *testing.T) {
	needFolder(t)
	needPlain(t)
	m := unmounted(t, encryptedOptions(), "block_size=4K").start()
	m.write("file", sample.Text.Make(1, 3*4096))
	m.unmount()
	superblock, _, err := blockstore.DecodeSuperblock(m.readStoreFile("superblock"))
	require.NoError(t, err)
	superblock.BlockSize *= 2
	m.writeStoreFile("superblock", superblock.Encode())
	m.options = []string{encryptedOptions()}
	require.Equal(t, 1, m.tryMount().status)
	require.Equal(t, 1, m.run("export", m.store, tempDir(t)+"/out", "--key-file", testKeyFile).status)
}
