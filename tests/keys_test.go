package tests

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/crypt"
)

var keptSecret = []byte("what the store keeps")

// keyFileNamed returns the path of a new file with a cheap key, which depends only on the name.
func keyFileNamed(t testing.TB, name string) string {
	path := filepath.Join(tempDir(t), "key")
	require.NoError(t, os.WriteFile(path, []byte(crypt.TestKeyPrefix+name+"\n"), 0o644))
	return path
}

// mountedWithKey mounts a new encrypted store that has one file.
func mountedWithKey(t testing.TB, options ...string) *mount {
	needPlain(t)
	return unmounted(t, options...).startWithSecret()
}

// startWithSecret is like start, but its cleanup needs no key.
func (m *mount) startWithSecret() *mount {
	m.mount()
	m.t.Cleanup(func() { gpufs(m.t, "unmount", m.point) })
	m.write("file", keptSecret)
	return m
}

func (o outcome) requireRefusal(t testing.TB, status int, cause string) {
	t.Helper()
	require.Equal(t, status, o.status, "%s%s", o.stdout, o.stderr)
	require.Contains(t, o.stderr, cause)
	require.NotContains(t, o.stderr, crypt.TestKeyPrefix)
}

func (m *mount) requireExports(store string, flags ...string) {
	m.t.Helper()
	dir := tempDir(m.t)
	m.run(append([]string{"export", store, dir}, flags...)...).ok(m.t)
	content, err := os.ReadFile(filepath.Join(dir, "file"))
	require.NoError(m.t, err)
	require.Equal(m.t, keptSecret, content)
}

func (m *mount) keyList(args ...string) (list api.KeyList) {
	require.NoError(m.t, json.Unmarshal([]byte(m.run(append([]string{"key", "list", "--json"}, args...)...).ok(m.t)), &list))
	return list
}

func TestAWrongOrMissingKeyIsRefusedAndChangesNothing(t *testing.T) {
	right, wrong := keyFileNamed(t, "right"), keyFileNamed(t, "wrong")
	m := mountedWithKey(t, "encrypt", "key_file="+right)
	m.run("snapshot", "create", m.point, "one").ok(t)
	m.unmount()
	state := func() []string {
		lines := m.describeStore()
		if inBuckets {
			for lease := range objectsOf(t, m.store, "leases/") {
				lines = append(lines, string(getObject(t, m.store, lease)))
			}
		}
		return lines
	}
	before, elsewhere := state(), filepath.Join(tempDir(t), "new")

	commands := [][]string{
		{"stats", m.store}, {"fsck", m.store}, {"fsck", m.store, "--repair"}, {"compact", m.store}, {"features", m.store},
		{"snapshot", "list", m.store}, {"snapshot", "diff", m.store, "one"}, {"snapshot", "schedule", m.store}, {"quota", "list", m.store},
		{"set", m.store, "max_size=1G"}, {"export", m.store, elsewhere}, {"copy", m.store, elsewhere + "2"}, {"key", "list", m.store},
		{"key", "add", m.store, "--new-key-file", keyFileNamed(t, "new")}, {"key", "remove", m.store, "--slot", "1"},
	}
	for _, command := range commands {
		m.run(command...).requireRefusal(t, 1, "no key is given; name one with --key-file")
		m.run(append(command, "--key-file", wrong)...).requireRefusal(t, 1, "the key is wrong")
	}
	for option, cause := range map[string]string{
		"defaults": "no key is given", "encrypt": "no key is given", "key_file=" + wrong: "the key is wrong",
		"ro,key_file=" + wrong: "the key is wrong", "key_command=false": "has failed", "key_file=" + wrong + "x": "cannot read the key",
	} {
		m.run("mount", m.store, m.point, "-o", option).requireRefusal(t, 1, cause)
	}
	for _, option := range []string{"key=", "passphrase=", "encrypt=", "key_comand="} {
		m.run("mount", m.store, m.point, "-o", option+crypt.TestKeyPrefix).requireRefusal(t, 2, "key_command=")
	}
	require.Equal(t, before, state())
	require.NoDirExists(t, elsewhere)
	require.NoDirExists(t, elsewhere+"2")

	for _, command := range commands {
		m.run(append(command, "--key-file", right)...).ok(t)
	}
}

func TestAKeyNeverLeadsToAPlainStore(t *testing.T) {
	needPlain(t)
	key := keyFileNamed(t, "a")
	m := unmounted(t)
	m.run("mount", m.store, m.point, "-o", "key_file="+key).requireRefusal(t, 1, "add the option encrypt")
	m.run("mount", m.store, m.point, "-o", "encrypt").requireRefusal(t, 1, "needs a key")
	m.start()
	m.run("restart", m.point, "-o", "encrypt").requireRefusal(t, 2, "is not encrypted")
	m.run("key", "list", m.point).requireRefusal(t, 1, "is not encrypted")
	m.run("features", m.point, "--enable", "encryption").requireRefusal(t, 2, "--to-key-file")
	m.unmount()
	for _, option := range []string{"encrypt", "key_file=" + key} {
		m.run("mount", m.store, m.point, "-o", option).requireRefusal(t, 1, "is not encrypted")
	}
	m.run("fsck", m.store, "--key-file", key).requireRefusal(t, 1, "is not encrypted")
}

func TestTheKeyIsReadOnceAndShowsNowhere(t *testing.T) {
	const secret = crypt.TestKeyPrefix + "-in-a-command"
	calls := filepath.Join(tempDir(t), "calls")
	m := mountedWithKey(t, "encrypt", fmt.Sprintf(`key_command="echo a,b >> %s; echo %s"`, calls, secret))
	requireHidden := func() {
		status := m.status()
		shown := m.logged() + m.run("stats", m.point, "--json").ok(t)
		for _, pid := range []int{status.PID, status.SupervisorPID} {
			for _, name := range []string{"cmdline", "environ", "mounts"} {
				// Only root can read the environment of these processes.
				content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
				shown += string(content)
			}
		}
		require.Contains(t, shown, "--role=daemon")
		require.NotContains(t, shown, secret)
		require.NotContains(t, shown, base64.StdEncoding.EncodeToString([]byte(secret))[:24])
	}
	requireHidden()
	m.restart()
	m.write("uncommitted", keptSecret)
	m.crash(syscall.SIGKILL)
	m.run("snapshot", "create", m.point, "one").ok(t)
	m.run("snapshot", "restore", m.point, "one").ok(t)
	m.restart("level=1")
	requireHidden()
	m.requireHas("uncommitted", keptSecret)
	content, err := os.ReadFile(calls)
	require.NoError(t, err)
	require.Equal(t, "a,b\n", string(content))

	// The mount's command also serves a copy.
	backup := filepath.Join(tempDir(t), "backup")
	m.run("copy", m.point, backup).ok(t)
	m.requireExports(backup, "--key-file", keyFileNamed(t, "-in-a-command"))
}

func TestKeysChangeUnderAMountThatThenCrashes(t *testing.T) {
	first, second := keyFileNamed(t, "first"), keyFileNamed(t, "second")
	m := mountedWithKey(t, "encrypt", "key_file="+first)
	m.run("key", "remove", m.point, "--slot", "1").requireRefusal(t, 1, "the last key")
	m.run("key", "add", m.point, "--new-key-file", first).requireRefusal(t, 1, "has that key already")
	m.run("key", "add", m.point, "--new-key-file", second, "--key-file", second).requireRefusal(t, 1, "the key is wrong")
	m.run("key", "add", m.point).requireRefusal(t, 1, "--new-key-file")
	m.run("key", "add", m.point, "--new-key-file", second, "--name", "alice").ok(t)
	require.True(t, m.keyList(m.store, "--key-file", second).Slots[1].InUse)
	m.run("key", "remove", m.point).requireRefusal(t, 1, "say which key")
	require.Contains(t, m.run("key", "remove", m.point, "--key-file", first).ok(t), "Removed slot 1.")
	require.NoError(t, os.Remove(first))

	m.crash(syscall.SIGKILL)
	m.requireHas("file", keptSecret)
	list := m.keyList(m.point)
	require.Equal(t, api.KeyList{Slots: []api.KeySlot{{Number: 2, Name: "alice", Added: list.Slots[0].Added}}, Generation: 1, NeedsRotation: true}, list)

	// After a crash, a mount takes the old one over, but only with a key.
	m.options = []string{"key_file=" + keyFileNamed(t, "first")}
	m.tryMount().requireRefusal(t, 1, "the key is wrong")
	m.options = []string{"key_file=" + second}
	m.mount()
	m.twice(func() { m.requireHas("file", keptSecret) })
}

func TestAKeyIsAddedAgainAfterAWriteThatOnlySeemedToFail(t *testing.T) {
	needFolder(t)
	first, second := keyFileNamed(t, "first"), keyFileNamed(t, "second")
	m := mountedWithKey(t, "encrypt", "key_file="+first)
	m.unmount()
	path := filepath.Join(m.store, "keys")
	swap := func(content []byte) []byte {
		old, err := os.ReadFile(path)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(path, content, 0o600))
		return old
	}
	withOne, err := os.ReadFile(path)
	require.NoError(t, err)
	m.run("key", "add", m.store, "--key-file", first, "--new-key-file", second).ok(t)
	withTwo := swap(withOne)
	m.mount()
	swap(withTwo)

	m.run("key", "add", m.point, "--new-key-file", second).ok(t)
	m.unmount()
	m.requireExports(m.store, "--key-file", second)
}

func TestAMountsKeyCommandDoesNotRunInTheCallersDirectory(t *testing.T) {
	calls := filepath.Join(tempDir(t), "calls")
	m := mountedWithKey(t, "encrypt", fmt.Sprintf("key_command=pwd >> %s; cat %s", calls, keyFileNamed(t, "a")))
	m.run("copy", m.point, filepath.Join(tempDir(t), "backup")).ok(t)
	directories, err := os.ReadFile(calls)
	require.NoError(t, err)
	require.Equal(t, "/\n/\n", string(directories))
}

func TestAMissingKeyFileIsNamed(t *testing.T) {
	key := keyFileNamed(t, "a")
	m := mountedWithKey(t, "encrypt", "key_file="+key)
	require.Contains(t, m.run("restart", m.point, "-o", "key_file="+key+"x").stderr, key+"x does not exist")
	require.NoError(t, os.Remove(key))
	m.run("restart", m.point).ok(t)
	m.run("copy", m.point, filepath.Join(tempDir(t), "backup")).requireRefusal(t, 1, key)
}

func TestAContainerChangesNoKeyAndNamesNoBackup(t *testing.T) {
	needFolder(t)
	needPlain(t)
	result := onMachine(t, withHelpers+`
		echo insecure-test-key-a > a.key; echo insecure-test-key-b > b.key
		gpufs mount store /mnt/x -o encrypt,key_file=a.key; gpufs copy /mnt/x backup
		fails unshare --mount gpufs key add /mnt/x --new-key-file b.key
		fails unshare --mount gpufs scrub /mnt/x --from backup
		unshare --mount gpufs scrub /mnt/x; gpufs scrub /mnt/x --from backup
		gpufs unmount /mnt/x
	`)
	result.ok(t)
	require.Contains(t, result.stderr, "keys can be changed only from")
	require.Contains(t, result.stderr, "a backup can be named only from")
}

func TestAKeyFileFromBeforeARotationDestroysNothing(t *testing.T) {
	needFolder(t)
	key := keyFileNamed(t, "a")
	m := mountedWithKey(t, "encrypt", "key_file="+key)
	path := filepath.Join(m.store, "keys")
	old, err := os.ReadFile(path)
	require.NoError(t, err)
	m.run("key", "rotate", m.point).ok(t)
	m.unmount()
	current, err := os.ReadFile(path)
	require.NoError(t, err)

	require.NoError(t, os.WriteFile(path, old, 0o600))
	m.tryMount().requireRefusal(t, 1, "key file")
	require.Contains(t, m.run("fsck", m.store, "--repair", "--key-file", key).stderr, "key file")
	m.run("key", "rotate", m.store, "--key-file", key).requireRefusal(t, 1, "key file")
	require.NoError(t, os.WriteFile(path, current, 0o600))
	m.requireExports(m.store, "--key-file", key)
}

func TestAMountWritesALostKeyFileAgain(t *testing.T) {
	key := keyFileNamed(t, "a")
	m := mountedWithKey(t, "encrypt", "key_file="+key)
	lose := func() {
		if inBuckets {
			deleteObject(t, m.store, "keys")
		} else {
			require.NoError(t, os.Remove(filepath.Join(m.store, "keys")))
		}
	}
	lose()
	found := m.run("fsck", m.point)
	require.Contains(t, found.stdout, "key file is missing")
	require.Contains(t, found.stderr, "do not unmount")
	m.crash(syscall.SIGKILL)
	m.run("fsck", m.point).ok(t)
	lose()
	m.run("scrub", m.point).ok(t)
	m.run("fsck", m.point).ok(t)
	lose()
	m.unmount()
	m.requireExports(m.store, "--key-file", key)

	// A store that holds data never gets new keys.
	lose()
	m.tryMount().requireRefusal(t, 1, "key file is missing")
}

func TestAFollowerBecomesTheWriterWithTheKeysOfTheLastOne(t *testing.T) {
	needRoot(t)
	if !inBuckets {
		t.Skip("this runs in the pass with buckets")
	}
	first := keyFileNamed(t, "first")
	writer, follower := mountedWithKey(t, "encrypt", "key_file="+first), unmounted(t, "ro", "key_file="+first)
	follower.store = writer.store
	follower.mount()
	t.Cleanup(func() { gpufs(t, "unmount", follower.point) })
	writer.run("key", "add", writer.point, "--new-key-file", keyFileNamed(t, "second")).ok(t)
	require.Len(t, follower.keyList(follower.point).Slots, 2)
	follower.run("key", "remove", follower.point, "--slot", "2").requireRefusal(t, 1, "read-only")
	writer.run("key", "add", writer.point, "--new-key-file", keyFileNamed(t, "third")).ok(t)
	writer.unmount()

	require.NoError(t, os.Remove(first))
	follower.run("restart", follower.point, "-o", "rw").ok(t)
	follower.run("key", "remove", follower.point, "--slot", "2").ok(t)
	follower.requireHas("file", keptSecret)
	require.Len(t, follower.keyList(follower.store, "--key-file", keyFileNamed(t, "third")).Slots, 2)
}

func TestACreationThatWasCutShortIsCompleted(t *testing.T) {
	needFolder(t)
	m := mountedWithKey(t, "encrypt", "key_file="+keyFileNamed(t, "a"))
	m.unmount()
	superblock, err := os.ReadFile(filepath.Join(m.store, "superblock"))
	require.NoError(t, err)
	m.store = tempDir(t)
	require.NoError(t, os.WriteFile(filepath.Join(m.store, "superblock"), superblock, 0o600))
	m.startWithSecret().twice(func() { m.requireHas("file", keptSecret) })
}

func TestKeysChangeOnAFullDisk(t *testing.T) {
	needFolder(t)
	needPlain(t)
	disk, second := smallDisk(t, "32M"), keyFileNamed(t, "second")
	m := unmounted(t, "encrypt", "key_file="+keyFileNamed(t, "first"))
	m.store = filepath.Join(disk, "store")
	m.startWithSecret().stats()
	require.ErrorIs(t, os.WriteFile(filepath.Join(disk, "filler"), make([]byte, 32<<20), 0o600), syscall.ENOSPC)
	m.run("key", "add", m.point, "--new-key-file", second).ok(t)
	m.run("key", "remove", m.point, "--slot", "1").ok(t)
	m.unmount()
	require.NoFileExists(t, filepath.Join(m.store, "keys.new"))
	require.Len(t, m.keyList(m.store, "--key-file", second).Slots, 1)
	m.run("fsck", m.store, "--key-file", second).ok(t)
}

func TestCopyEncryptsAndDecryptsOnlyAsTold(t *testing.T) {
	key, other := keyFileNamed(t, "source"), keyFileNamed(t, "other")
	m := mountedWithKey(t, "encrypt", "key_file="+key)
	same, plain, foreign := unmounted(t).store, unmounted(t).store, unmounted(t).store
	m.run("copy", m.point, same, "--key-file", other).requireRefusal(t, 1, "the key is wrong")
	for range 2 {
		m.run("copy", m.point, same).ok(t)
		m.run("copy", same, plain, "--key-file", key, "--decrypt").ok(t)
		m.run("copy", plain, foreign, "--to-key-file", other).ok(t)
		m.write("more", keptSecret)
	}
	m.requireExports(same, "--key-file", key)
	m.requireExports(plain)
	m.requireExports(foreign, "--key-file", other)

	m.run("copy", same, plain, "--key-file", key).requireRefusal(t, 1, "add --decrypt")
	m.run("copy", same, plain, "--key-file", key, "--to-key-file", key).requireRefusal(t, 1, "is not encrypted")
	m.run("copy", m.point, same, "--decrypt").requireRefusal(t, 1, "leave out --decrypt")
	m.run("copy", plain, foreign).requireRefusal(t, 1, "--to-key-file")
	m.run("copy", plain, foreign, "--to-key-file", key).requireRefusal(t, 1, "the key is wrong")
	m.run("copy", plain, foreign, "--to-key-file", "").requireRefusal(t, 2, "name a file")
	m.run("copy", same, foreign, "--decrypt", "--to-key-file", key).requireRefusal(t, 2, "either")
}

func TestSystemdCredentialsUnlockAServiceAndItsBackup(t *testing.T) {
	needPlain(t)
	credentials := tempDir(t)
	require.NoError(t, os.Rename(keyFileNamed(t, "mount"), filepath.Join(credentials, "gpufs.key")))
	require.NoError(t, os.Rename(keyFileNamed(t, "backup"), filepath.Join(credentials, "gpufs.to-key")))
	m := unmounted(t, "encrypt")
	m.env = []string{"CREDENTIALS_DIRECTORY=" + credentials}
	m.startWithSecret().unmount()
	m.inForeground()
	m.requireHas("file", keptSecret)
	backup := filepath.Join(tempDir(t), "backup")
	m.run("copy", m.point, backup).ok(t)
	m.requireExports(backup, "--key-file", keyFileNamed(t, "backup"))
}

func TestAKeyComesThroughAPipeOrARelativePath(t *testing.T) {
	needPlain(t)
	key, m := keyFileNamed(t, "a"), unmounted(t)
	t.Cleanup(func() { gpufs(t, "unmount", m.point) })
	piped := m.command("mount", m.store, m.point, "-o", "encrypt,key_file=/dev/stdin")
	piped.Stdin = strings.NewReader(crypt.TestKeyPrefix + "a\r\n")
	execute(t, piped).ok(t)
	backup := filepath.Join(tempDir(t), "backup")
	m.run("copy", m.point, backup).requireRefusal(t, 1, "no key is given")
	m.unmount()

	relative := m.command("mount", m.store, m.point, "-o", "key_file="+filepath.Base(key))
	relative.Dir = filepath.Dir(key)
	execute(t, relative).ok(t)
	m.run("copy", m.point, backup).ok(t)
}

// inTerminal runs a command on a pseudo-terminal, and types an answer to each question. The outcome's stderr is all that was shown.
func inTerminal(t *testing.T, command *exec.Cmd, answers ...string) outcome {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	defer func() { require.NoError(t, master.Close()) }()
	raw, err := master.SyscallConn()
	require.NoError(t, err)
	var number int
	require.NoError(t, raw.Control(func(fd uintptr) {
		require.NoError(t, unix.IoctlSetPointerInt(int(fd), unix.TIOCSPTLCK, 0))
		number, err = unix.IoctlGetInt(int(fd), unix.TIOCGPTN)
	}))
	require.NoError(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	command.Stdin, command.Stderr = terminal, terminal
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, command.Start())
	require.NoError(t, master.SetReadDeadline(time.Now().Add(2*time.Minute)))

	var shown bytes.Buffer
	for _, answer := range answers {
		for asked := shown.Len(); !slices.ContainsFunc([]string{"assphrase for", "again"}, func(question string) bool {
			return strings.Contains(shown.String()[asked:], question) && strings.HasSuffix(shown.String(), ": ")
		}); {
			_, err := io.CopyN(&shown, master, 1)
			require.NoError(t, err, shown.String())
		}
		_, err := master.WriteString(answer)
		require.NoError(t, err)
	}
	_ = command.Wait() // The outcome has the status.
	settings, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
	require.NoError(t, err)
	require.NotZero(t, settings.Lflag&unix.ECHO)
	require.NoError(t, terminal.Close())
	_, _ = io.Copy(&shown, master) // It ends with EIO, once nothing has the terminal open.
	require.NotContains(t, shown.String(), crypt.TestKeyPrefix)
	return outcome{status: command.ProcessState.ExitCode(), stderr: shown.String()}
}

func TestAPassphraseIsTypedWithoutEcho(t *testing.T) {
	needPlain(t)
	const first, second, interrupt = crypt.TestKeyPrefix + "first\n", crypt.TestKeyPrefix + "second\n", "\x03"
	m := unmounted(t)
	t.Cleanup(func() { gpufs(t, "unmount", m.point) })
	mount := func(options string) *exec.Cmd { return m.command("mount", m.store, m.point, "-o", options) }
	inTerminal(t, mount("encrypt"), first, second).requireRefusal(t, 1, "differ")
	inTerminal(t, mount("encrypt"), interrupt).requireRefusal(t, 1, "interrupted")
	inTerminal(t, mount("encrypt"), first, first).ok(t)
	m.write("file", keptSecret)
	m.restart()
	inTerminal(t, m.command("key", "add", m.point), second, second).ok(t)
	inTerminal(t, m.command("copy", m.point, filepath.Join(tempDir(t), "backup")), first).ok(t)
	m.unmount()

	inTerminal(t, m.command("key", "remove", m.store), first).ok(t)
	inTerminal(t, mount("defaults"), first).requireRefusal(t, 1, "the key is wrong")
	inTerminal(t, mount("encrypt"), "\bx\b"+second).ok(t)
	m.requireHas("file", keptSecret)
	m.unmount()
	m.requireExports(m.store, "--key-file", keyFileNamed(t, "second"))
}
