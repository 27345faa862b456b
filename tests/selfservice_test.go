package tests

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func (m *mount) requireDenied(script, says string) {
	m.t.Helper()
	result := m.shellAsNobody(script)
	require.NotZero(m.t, result.status, script)
	require.Contains(m.t, result.stderr, says, script)
}

func TestUsersReadSnapshotsUnderTheOldPermissions(t *testing.T) {
	needRoot(t)
	m := mounted(t)
	m.shell(`echo mine > mine; chown 65534 mine; chmod 600 mine
		(umask 077; echo secret > secret; echo shared > shared; mkdir closed; echo x > closed/public; chmod 644 closed/public)
		setfacl -m u:65534:r shared`)
	m.snapshot("create", "s")
	m.shell(`rm mine shared; chmod 644 secret`)
	m.requireDenied(`ls .snapshots`, "Permission denied")
	m.requireDenied(binary+` snapshot list .`, "-o self_service")

	m.restart("self_service")
	for _, disturb := range []func(){func() {}, func() { m.crash(syscall.SIGKILL) }, func() { m.snapshot("restore", "s") }} {
		disturb()
		require.Equal(t, "mine\nshared\n", m.shellAsNobody(`cd .snapshots/s; cat mine shared`).ok(t))
		m.requireDenied(`cat .snapshots/s/secret`, "Permission denied")
		m.requireDenied(`cat .snapshots/s/closed/public`, "Permission denied")
		m.requireDenied(`echo x >> .snapshots/s/mine`, "Read-only")
	}
	var listed []map[string]string
	require.NoError(t, json.Unmarshal([]byte(m.shellAsNobody(binary+` snapshot list . --json`).ok(t)), &listed))
	require.Len(t, listed, 2)
	require.Equal(t, map[string]string{"name": "s", "time": listed[0]["time"]}, listed[0])
	for _, command := range []string{"stats .", "snapshot create . x", "snapshot delete . s", "snapshot restore . s", "compact .", "fsck .", "restart ."} {
		m.requireDenied(binary+" "+command, "belongs to another user")
	}

	m.restart("self_service=off")
	m.requireDenied(`cat .snapshots/s/mine`, "Permission denied")
}

func TestSnapshotsGrantUsersNoPrivileges(t *testing.T) {
	needRoot(t)
	m := mounted(t)
	m.shell(`for f in setuid setgid own; do cp /usr/bin/id $f; done; cp /usr/bin/grep capable; chown 65534 own
		chmod 4755 setuid own; chmod 2755 setgid; mknod -m 666 null c 1 3; chown 65534 null`)
	require.NoError(t, syscall.Setxattr(m.path("capable"), "security.capability", netRawCapability, 0))
	const rights = `; ./setuid -u; ./setgid -g; ./capable CapEff /proc/self/status`
	require.Equal(t, "0\n0\nCapEff:\t0000000000002000\n", m.shellAsNobody(`cat null`+rights).ok(t), "the live files do grant them")
	m.snapshot("create", "s")
	const backup = `tar -c --sort=name --xattrs --xattrs-include='*' --pax-option=delete=atime,delete=ctime setuid setgid own capable null | cksum`
	original := m.shell(backup)
	// The kernel has the true modes in its caches when the option is turned on.
	require.Equal(t, original, m.shell(`cd .snapshots/s; `+backup))
	m.restart("self_service")

	const none = "65534\n65534\nCapEff:\t0000000000000000\n"
	check := func() {
		require.Equal(t, strings.Repeat(none, 10), m.shellAsNobody(`cd .snapshots/s; for i in {1..10}; do ls -l > /dev/null`+rights+`; done`).ok(t))
		m.requireDenied(`cat .snapshots/s/null`, "Permission denied")
		require.Equal(t, "755\n4755\n", m.shellAsNobody(`cd .snapshots/s; cmp setuid /usr/bin/id; stat -c %a setuid own`).ok(t))
		require.Equal(t, original, m.shell(`cd .snapshots/s; `+backup))
		require.Equal(t, m.shell(`stat -c %i .snapshots/s/setuid`), m.shellAsNobody(`stat -c %i .snapshots/s/setuid`).ok(t))
	}
	check()

	// setpriv still has root's capabilities when it starts the program. A backup agent has only the one that lets it read.
	const asUser = "setpriv --reuid=65534 --regid=65534 --clear-groups "
	require.Equal(t, "65534\n", m.shell(asUser+`.snapshots/s/setuid -u`))
	require.Equal(t, original, m.shell(`cd .snapshots/s; `+asUser+`--inh-caps=+dac_read_search --ambient-caps=+dac_read_search `+backup))

	// Root reads the same files meanwhile, and keeps one open.
	held := m.open(".snapshots/s/setuid", os.O_RDONLY)
	stop, stopped := make(chan struct{}), make(chan []uint32)
	go func() {
		var wrong []uint32
		for {
			select {
			case <-stop:
				stopped <- wrong
				return
			case <-time.After(time.Millisecond):
			}
			var stat syscall.Stat_t
			if syscall.Stat(m.path(".snapshots/s/setuid"), &stat) != nil || stat.Mode&syscall.S_ISUID == 0 {
				wrong = append(wrong, stat.Mode)
			}
		}
	}()
	check()
	close(stop)
	require.Empty(t, <-stopped)
	require.NoError(t, held.Close())

	// A user who is inside when the option is turned off gains nothing either.
	inside := asNobody("bash", "-euc", `cd "$0"; echo; read`+rights, m.path(".snapshots/s"))
	require.Equal(t, none, pausedWhile(t, inside, func() { m.restart("self_service=off") }))
}

// pausedWhile takes a command that prints an empty line and then reads one. It runs meanwhile between the two, and returns the rest
// of the output.
func pausedWhile(t *testing.T, command *exec.Cmd, meanwhile func()) string {
	in, err := command.StdinPipe()
	require.NoError(t, err)
	defer func() { _ = in.Close() }()
	out, err := command.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	_, err = out.Read(make([]byte, 1))
	require.NoError(t, err)
	meanwhile()
	_, err = io.WriteString(in, "\n")
	require.NoError(t, err)
	rest, err := io.ReadAll(out)
	require.NoError(t, errors.Join(err, command.Wait()))
	return string(rest)
}

func TestUsersShrinkWhatTheyOwn(t *testing.T) {
	needRoot(t)
	m := mounted(t, "self_service", "codec=zstd")
	model := sample.NewModel(1, 2, 600_000)
	tuned := model.Next(1, 0.01).Safetensors("")
	m.shell(`mkdir -m 777 open; ` + binary + ` set open codec=none; seq 50000 > open/theirs`)
	m.write("public", model.Safetensors(""))
	m.write("secret", model.Safetensors(""))
	m.write("tuned", tuned)
	m.shell(`chmod 600 secret; chown 65534 tuned`)
	m.shellAsNobody(`seq 60000 > open/old`).ok(t)
	type result struct {
		Files   int64
		Changed int64 `json:"blocks_changed"`
		Held    int64 `json:"blocks_held"`
		Before  int64 `json:"stored_bytes_before"`
	}
	run := func(command string) (r result) {
		require.NoError(t, json.Unmarshal([]byte(m.shellAsNobody(binary+" "+command+" --json").ok(t)), &r))
		return r
	}

	m.requireDenied(binary+" delta tuned --base secret", "cannot read the base")
	require.Zero(t, run("delta .").Changed)
	require.Positive(t, run("delta tuned --base public").Changed)
	m.requireHas("tuned", tuned)

	m.snapshot("create", "s")
	m.shellAsNobody(`seq 50000 | tee open/a > open/b`).ok(t)
	a, old := m.stat("open/a").Size, m.stat("open/old").Size
	blocksOf := func(size int64) int64 { return (size + blockSize - 1) / blockSize }
	m.shellAsNobody(binary + " set open/a codec=zstd; " + binary + " set open/b codec=zstd; " + binary + " set open/old codec=zstd").ok(t)
	require.Equal(t, result{2, blocksOf(a), 0, 2 * a}, run("dedup open/a open/b open/theirs"))
	require.Equal(t, result{3, blocksOf(a), blocksOf(old), a + old}, run("recompress open"))
	require.NotContains(t, m.codecs("open/b"), "none")
	require.Equal(t, []string{"none", "none"}, []string{m.codecs("open/old"), m.codecs("open/theirs")})
	require.Contains(t, m.shellAsNobody(binary+" recompress open").ok(t), "Only the administrator can rewrite")
	m.requireDenied(binary+" recompress secret", "permission denied")
	m.requireDenied(binary+" dedup .snapshots/s", "is in a snapshot")
}

func TestUsersSeeNoQuotaOfADirectoryThatTheyMayNotList(t *testing.T) {
	needRoot(t)
	m := mounted(t)
	m.shell(`mkdir -m 711 homes; mkdir -m 700 closed homes/own homes/private; mkdir closed/inside homes/team
		chown 65534 homes/own closed/inside; chown 1234:65534 homes/private homes/team
		for d in homes/* closed/inside; do ` + binary + ` quota set $d --size 1G; done`)
	listed := m.shellAsNobody(binary + " quota list .").ok(t)
	for name, shown := range map[string]bool{"homes/own": true, "homes/team": true, "private": false, "closed": false} {
		require.Equal(t, shown, strings.Contains(listed, name), "%s in %s", name, listed)
	}
}
