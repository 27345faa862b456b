package tests

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// fakeDriver builds testdata/failing_driver.cc as libcuda.so.1, and returns its folder.
func fakeDriver(t *testing.T) string {
	dir := tempDir(t)
	execute(t, exec.Command("g++", "-shared", "-fPIC", "-o", dir+"/libcuda.so.1", "testdata/failing_driver.cc")).ok(t)
	return dir
}

func TestExclusiveGPUIsTakenOnlyOnRequest(t *testing.T) {
	needFolder(t)
	driver, data := fakeDriver(t), tempDir(t)
	require.NoError(t, os.WriteFile(data+"/file", sample.Text.Make(1, 1000), 0o644))
	commands := map[string]func(*mount) string{
		"auto": func(m *mount) string {
			return m.start().run("stats", m.point).ok(m.t)
		},
		"gpu":    func(m *mount) string { return m.run("mount", m.store, m.point, "-o", "engine=gpu").stderr },
		"doctor": func(m *mount) string { return m.run("doctor").stdout },
		"bench":  func(m *mount) string { return m.run("bench", data).ok(m.t) },
	}
	for environment, takers := range map[string][]string{
		"MODE=0":                        {"auto", "gpu", "doctor", "bench"},
		"MODE=3":                        {"gpu"},
		"MODE=3 MPS=0":                  {"gpu"},
		"MODE=3 MPS=1":                  {"auto", "gpu", "doctor", "bench"},
		"MODE=3 GPUFS_TAKE_EXCLUSIVE=1": {"auto", "gpu", "doctor", "bench"},
	} {
		for name, run := range commands {
			t.Run(environment+" "+name, func(t *testing.T) {
				m, taken := unmounted(t), filepath.Join(tempDir(t), "taken")
				m.env = append(strings.Fields(environment), "LD_LIBRARY_PATH="+driver, "TAKEN="+taken)
				output := run(m)
				if slices.Contains(takers, name) {
					require.FileExists(t, taken)
					return
				}
				require.NoFileExists(t, taken)
				require.Contains(t, output, "exclusive-process mode")
				require.Contains(t, output, "engine=gpu")
				require.NotRegexp(t, `problem +GPU`, output)
			})
		}
	}
}

func TestStickyCUDAErrorCausesOneRestart(t *testing.T) {
	const cure = "only a new daemon brings the GPU back"
	result := onMachine(t, `
		mkdir /mnt/x
		LD_LIBRARY_PATH=`+fakeDriver(t)+` CONTEXT=700 "$BINARY" mount store /mnt/x
		seq 1000000 > /mnt/x/file
		# The second daemon is poisoned too, and must wait before it tries again.
		until grep -q 'a restart will try to bring the GPU back' store/gpufs.log; do sleep 0.02; done
		test "$(grep -c 'msg=restarted cause=gpu' store/gpufs.log)" = 1
		seq 1000000 | cmp - /mnt/x/file
		"$BINARY" stats /mnt/x | grep 'CUDA error 700.*`+cure+`'
		grep 'level=ERROR.*`+cure+`' store/gpufs.log
		fails "$BINARY" doctor
		"$BINARY" unmount /mnt/x
	`)
	require.Regexp(t, `problem .* /mnt/x .*CUDA error 700.*\n +cure: `+cure, result.ok(t))
}
