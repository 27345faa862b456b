package tests

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func shellIn(t testing.TB, dir, script string) string {
	t.Helper()
	return (&mount{t: t, point: dir}).shell(script)
}

// oddTree makes every kind of file, with every kind of attribute, under a directory.
func oddTree(t *testing.T, dir string) {
	shellIn(t, dir, `mkdir -p d/e/empty closed; seq 300000 > d/f; ln d/f hard; ln d/f d/e/third; ln -s ../nowhere d/soft; mkfifo pipe
		echo odd > $'\xff\n\x01 -'; : > $(printf %0255d 0); echo start > sparse; truncate -s 20M sparse; echo end >> sparse; truncate -s 9M hole
		echo in > closed/file; setfattr -n user.note -v $'a\nb' d/f d/e closed/file; setfacl -m u:7:r hard; setfacl -dm g:8:rx d
		if ((EUID == 0)); then mknod device c 300 70000; chown -h 4000000000:7 hard d/soft d/e; setfattr -hn trusted.t -v 1 d/soft; chmod 555 closed; fi
		chmod 4711 hard; chmod 2751 d/e; chmod 400 closed/file; chmod 750 .
		touch -d '1960-01-20 01:02:03.123456789' d/f d/e; touch -hd 2200-01-01 d/soft .`)
}

// describeAll is describeTree with link counts and extended attributes added.
func describeAll(t testing.TB, root string) []string {
	return append(describeTree(t, root), shellIn(t, root,
		`find . ! -type d -printf '%n %p\0' | sort -z; find . -print0 | sort -z | xargs -0 getfattr -hdm - -e hex`))
}

func TestImportAndExportKeepEverything(t *testing.T) {
	m, source, out := mounted(t), tempDir(t), tempDir(t)+"/out"
	oddTree(t, source)
	m.shell(`setfacl -dm u:9:rwx .`)
	want, empty := describeAll(t, source), describeAll(t, m.point)
	require.Contains(t, gpufs(t, "import", source, m.path("new"), "--move", "--dry-run").ok(t), "Would remove")
	require.Equal(t, empty, describeAll(t, m.point))

	gpufs(t, "import", source+"/", m.path("new/")).ok(t)
	require.Equal(t, want, describeAll(t, source))
	m.twice(func() { require.Equal(t, want, describeAll(t, m.path("new"))) })
	for range 2 {
		require.Contains(t, gpufs(t, "import", source, m.path("new"), "--move").ok(t), "Copied and verified 0 files")
		require.Equal(t, want, describeAll(t, m.path("new")))
		require.Empty(t, shellIn(t, source, `ls -A`))
	}

	m.shell(`setfacl -k .`)
	gpufs(t, "snapshot", "create", m.point, "then").ok(t)
	m.shell(`echo now > new/sparse; mkdir new/d-`)
	now := describeAll(t, m.point)
	m.unmount()
	gpufs(t, "export", m.store, out+"/now").ok(t)
	require.Equal(t, now, describeAll(t, out+"/now"))
	gpufs(t, "export", m.store, out+"/then", "--snapshot", "then").ok(t)
	require.Equal(t, want, describeAll(t, out+"/then/new"))
	require.Less(t, diskUsage(out+"/then/new/sparse"), int64(1<<20))
	gpufs(t, "export", m.store, out+"/some", "/new/d/", "new/d-", "new/d/e", ".snapshots/then/new/pipe").ok(t)
	require.Equal(t, "./.snapshots/then/new/pipe\n./new/d/e/third\n./new/d/f\n./new/d/soft\n", shellIn(t, out+"/some", `find . ! -type d | sort`))
}

func TestImportKeepsWhatItCannotMoveSafely(t *testing.T) {
	m, source := mounted(t), tempDir(t)
	shellIn(t, source, `mkdir d clash; echo mine > differs; echo log > d/open; echo fine > fine; echo in > clash/file`)
	m.shell(`echo them > differs; ln -s "$PWD/.." clash`)
	writer, err := os.OpenFile(source+"/d/open", os.O_WRONLY, 0)
	require.NoError(t, err)
	result := gpufs(t, "import", source, m.point, "--move")
	require.NoError(t, writer.Close())
	require.Equal(t, 1, result.status)
	require.Regexp(t, `differs: it differs from its original`, result.stderr)
	require.Regexp(t, `open: it is open for writing`, result.stderr)
	require.Equal(t, "in\nlog\nmine\n", shellIn(t, source, `cat clash/file d/open differs; ! test -e fine`))
	require.Equal(t, "them\nfine\n", m.shell(`cat differs fine; ! test -e ../file`))

	m.shell(`rm clash`)
	gpufs(t, "import", source, m.point, "--move", "--overwrite").ok(t)
	require.Equal(t, "in\nlog\nmine\nfine\n", m.shell(`cat clash/file d/open differs fine`))
}

func TestImportKeepsAFileThatChangesMeanwhile(t *testing.T) {
	m, source := mounted(t, "engine=cpu", "codec=deflate", "level=9"), tempDir(t)
	require.NoError(t, os.WriteFile(source+"/file", sample.Text.Make(1, 48<<20), 0o644))
	var stderr bytes.Buffer
	importing, pid := exec.Command(binary, "import", source, m.point, "--move"), m.stats().PID
	importing.Stderr = &stderr
	require.NoError(t, importing.Start())
	eventually(t, func() bool {
		return m.shell(fmt.Sprintf(`ls -l /proc/%d/fd | grep -c '/file$' || true`, importing.Process.Pid)) != "0\n"
	})
	require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	shellIn(t, source, `touch -r file ../stamp; printf '!' | dd of=file conv=notrunc status=none; touch -r ../stamp file; rm ../stamp`)
	require.NoError(t, syscall.Kill(pid, syscall.SIGCONT))
	require.Error(t, importing.Wait())
	require.Regexp(t, "it changed meanwhile|open for writing", stderr.String())
	require.Equal(t, "!", shellIn(t, source, `head -c 1 file`))
	require.NoFileExists(t, m.path("file"))
}

func TestOrdinaryUserImports(t *testing.T) {
	needRoot(t)
	m, source := mounted(t), tempDir(t)
	shellIn(t, source, `mkdir d; echo a > d/a; setfattr -n user.a -v 1 d/a; chmod 444 d/a; chown -R 65534:65534 .; echo root > root`)
	m.shell(`chmod 1777 .`)
	result := execute(t, asNobody(binary, "import", source, m.point))
	result.ok(t)
	require.Contains(t, result.stderr, "lack their owner")
	require.Contains(t, execute(t, asNobody(binary, "import", source, m.point, "--move")).stderr, "run this as root")
	require.Equal(t, "root\n", shellIn(t, source, `ls`))
	require.Equal(t, "1a\n", m.shell(`getfattr --only-values -n user.a d/a; cat d/a`))
}

func TestImportMovesAFullDiskThroughKills(t *testing.T) {
	needFolder(t)
	for round := range rounds(1, 20) {
		t.Run(fmt.Sprint(round), func(t *testing.T) { moveAFullDisk(t, rand.New(rand.NewPCG(7, uint64(round)))) })
	}
}

func moveAFullDisk(t *testing.T, r *rand.Rand) {
	const size = 256 << 20
	disk, m := smallDisk(t, fmt.Sprint(size)), unmounted(t)
	oddTree(t, disk)
	// The first file is too large to be imported until moving other files has freed some space.
	text := sample.Text.Make(1, 70<<20)
	for n, length := 0, len(text); diskUsage(disk) < size*9/10; n, length = n+1, r.IntN(1<<r.IntN(22)) {
		dir := fmt.Sprintf("%s/a%d/b%d", disk, n%7, n%5)
		require.NoError(t, os.MkdirAll(dir, 0o755))
		require.NoError(t, os.WriteFile(fmt.Sprint(dir, "/", n), text[r.IntN(len(text)-length+1):][:length], 0o644))
		if n%10 == 1 {
			require.NoError(t, os.Link(fmt.Sprint(dir, "/", n), fmt.Sprint(disk, "/a0/link", n)))
		}
	}
	var top unix.Stat_t
	require.NoError(t, unix.Stat(disk, &top))
	want := describeAll(t, disk)
	m.store = disk + "/store"
	m.start()
	require.NoError(t, unix.UtimesNano(disk, []unix.Timespec{top.Atim, top.Mtim}))

	kills := 0
	for killAfter := 30 * time.Millisecond; ; killAfter, kills = killAfter*5/4, kills+1 {
		var output bytes.Buffer
		importing, pid := exec.Command(binary, "import", disk, m.path("all"), "--move"), m.stats().PID
		importing.Stdout, importing.Stderr = &output, &output
		require.NoError(t, importing.Start())
		done := make(chan error, 1)
		go func() { done <- importing.Wait() }()
		select {
		case err := <-done:
			require.NoError(t, err, output.String())
			require.Greater(t, kills, 3)
			require.Equal(t, "store\n", shellIn(t, disk, `ls -A`))
			m.twice(func() { require.Equal(t, want, describeAll(t, m.path("all"))) })
			return
		case <-time.After(killAfter/2 + time.Duration(r.Int64N(int64(killAfter)))):
		}
		if kills%2 == 0 {
			_ = importing.Process.Kill() // it may just have ended
			<-done
		} else {
			m.signal(pid, syscall.SIGKILL)
			<-done
			m.mount()
		}
	}
}

func TestExportGoesOnPastDamageAndStaysInItsTarget(t *testing.T) {
	needFolder(t)
	m, out, outside := mounted(t), tempDir(t), tempDir(t)
	data := sample.Random.Make(1, 5*blockSize)
	m.write("bad", data)
	m.shell(`sync bad; mkdir d; echo a > d/a; echo b > b; echo c > c; echo real > bad.damaged`)
	m.unmount()
	flipByte(t, filepath.Join(m.store, "segments", "0000000000000001"), func([]byte) int { return 2*blockSize + 99 }, 1)
	require.NoError(t, os.Symlink(outside, out+"/d"))
	require.NoError(t, os.Symlink(outside+"/b", out+"/b"))
	before := slices.Concat(describeTree(t, outside), describeTree(t, m.store))

	result := gpufs(t, "export", m.store, out)
	require.Equal(t, 1, result.status)
	require.Contains(t, result.stderr, "bad.damaged2 has zeros for the 65536 bytes")
	require.Contains(t, result.stderr, "problems: 3")
	require.Equal(t, before, slices.Concat(describeTree(t, outside), describeTree(t, m.store)))
	require.Equal(t, "b bad.damaged bad.damaged2 c d\nreal\nc\n", shellIn(t, out, `echo $(ls -A); cat bad.damaged c`))
	clear(data[2*blockSize:][:blockSize])
	(&mount{t: t, point: out}).requireHas("bad.damaged2", data)

	small := smallDisk(t, "128k")
	require.Contains(t, gpufs(t, "export", m.store, small).stderr, "the target is full")
	require.NotContains(t, shellIn(t, small, `ls -A`), ".gpufs")
}
