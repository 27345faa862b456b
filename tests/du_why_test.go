package tests

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

type cause struct {
	Cause, Description, Command string
	Additional                  bool
	Stored                      int64 `json:"stored_bytes"`
	Saving                      int64 `json:"saving_bytes"`
}

// causesOf returns the largest finding of each cause, and checks that the findings divide the stored bytes between them.
func causesOf(t testing.TB, o outcome) (causes map[string]cause, notes string) {
	t.Helper()
	var trees []struct {
		Stored int64 `json:"stored_bytes"`
		Why    []cause
		Notes  []string
	}
	require.NoError(t, json.Unmarshal([]byte(o.ok(t)), &trees))
	causes = map[string]cause{}
	var sum int64
	for _, c := range trees[0].Why {
		if _, found := causes[c.Cause]; !found {
			causes[c.Cause] = c
		}
		if !c.Additional {
			sum += c.Stored
		}
	}
	require.Equal(t, trees[0].Stored, sum)
	return causes, strings.Join(trees[0].Notes, " ")
}

func (m *mount) why(name string) map[string]cause {
	m.t.Helper()
	causes, _ := causesOf(m.t, gpufs(m.t, "du", "--why", "--json", m.path(name)))
	return causes
}

// followAdvice runs the command for a cause. The volume must shrink by about the estimate, and the cause must be gone.
func (m *mount) followAdvice(name, causeName string, tolerance float64) cause {
	m.t.Helper()
	causes := m.why(name)
	c, before := causes[causeName], m.stats().Stored
	require.NotEmpty(m.t, c.Command, "%s: %+v", causeName, causes)
	m.shell(`gpufs() { ` + binary + ` "$@"; }; cd /; ` + c.Command)
	saved := before - m.stats().Stored
	m.t.Logf("%s: estimated %d, saved %d", causeName, c.Saving, saved)
	require.InEpsilon(m.t, saved, c.Saving, tolerance, c.Command)
	require.NotContains(m.t, m.why(name), causeName)
	return c
}

func TestWhyBlamesASettingOnlyIfAnotherHelps(t *testing.T) {
	const odd = "t/it's \x1b raw"
	m := mounted(t, "codec=zstd")
	for _, name := range []string{odd, "t/old", "t/media"} {
		require.NoError(t, os.MkdirAll(m.path(name), 0o755))
		gpufs(t, "set", m.path(name), "codec=none").ok(t)
	}
	m.write(odd+"/text", []byte(m.shell(`cat "$(go env GOROOT)"/src/net/http/*.go | head -c 1M`)))
	m.write(odd+"/random", sample.Random.Make(2, 256<<10))
	m.write("t/old/text", sample.Text.Make(3, 7<<20))
	m.write("t/media/random", sample.Random.Make(4, 2<<20))
	m.shell(`sync .; ln t/old/text t/old/link; cp t/old/text t/old/clone`)
	gpufs(t, "set", m.path("t/old"), "codec=").ok(t)

	causes := m.why("t")
	require.EqualValues(t, 1<<20, causes["policy"].Stored)
	require.EqualValues(t, 7<<20, causes["older-setting"].Stored)
	require.EqualValues(t, 2<<20+256<<10, causes["already-compressed"].Stored)
	require.Contains(t, causes["already-compressed"].Description, m.path("t/media/random"))
	require.Empty(t, causes["already-compressed"].Command)
	require.NotContains(t, causes, "duplicates")
	text := gpufs(t, "du", "--why", m.path("t")).ok(t)
	require.Contains(t, text, "codec=none is set on")
	require.NotContains(t, text, "\x1b")
	require.Contains(t, gpufs(t, "du", "--why", m.path("t/media")).ok(t), "No command would")

	m.followAdvice("t", "policy", 0.02)
	m.followAdvice("t", "older-setting", 0.05)

	// Recompressing would now undo the compression of a file, so it is not the advice for the tree around that.
	m.write(odd+"/inner", sample.Text.Make(5, 256<<10))
	gpufs(t, "set", m.path(odd+"/inner"), "codec=none").ok(t)
	causes = m.why(odd)
	require.Contains(t, causes["level"].Description, "has become weaker")
	require.Empty(t, causes["level"].Command)
	require.NotContains(t, causes, "older-setting")
	m.followAdvice(odd+"/text", "level", 0.02)
}

func TestWhyNamesAMountOptionForAnyUser(t *testing.T) {
	needRoot(t)
	m := mounted(t, "codec=lz4", "engine=cpu") // The estimates come from the CPU's encoders.
	m.write("text", sample.Text.Make(1, 1<<20))
	m.shell(`chmod 644 text`)
	m.snapshot("create", "s")
	causes, notes := causesOf(t, execute(t, asNobody(binary, "du", "--why", "--json", m.point)))
	require.Contains(t, causes["policy"].Description, "codec=lz4 is a mount option")
	require.Contains(t, notes, "self_service")
	require.Contains(t, notes, "What snapshots hold is left out")
	require.Empty(t, m.why(".snapshots/s")["policy"].Command)
	m.followAdvice(".", "policy", 0.02)
}

func TestWhyFindsTinyFilesAndDuplicates(t *testing.T) {
	m, random := mounted(t, "codec=zstd"), rand.New(rand.NewPCG(1, 2))
	m.shell(`mkdir -p t/tiny twice`)
	for i := range 400 {
		record := fmt.Sprintf(`{"id": %d, "label": %d, "source": "camera %d", "license": "Creative Commons Attribution 4.0", `+
			`"reviewed": false, "description": "A photograph of a street, taken from a moving vehicle"}`, i, random.IntN(1000), random.IntN(9))
		require.NoError(t, os.WriteFile(m.path(fmt.Sprint("t/tiny/", i)), []byte(record), 0o644))
	}
	tiny, before := m.why("t")["tiny-files"], m.stats().Stored
	require.Equal(t, before, tiny.Stored)
	require.Contains(t, tiny.Description, "400 files")
	m.snapshot("create", "s")
	require.Empty(t, m.why("t")["tiny-files"].Command)
	m.snapshot("delete", "s")
	m.shell(tiny.Command + `; rm t/tiny/[0-9]*; ! ` + tiny.Command)
	require.Equal(t, "400\n", m.shell(`tar -tf t/tiny/tiny-files.tar | wc -l`))
	require.Equal(t, "600\n", m.shell(`stat -c %a t/tiny/tiny-files.tar`), "the archive may have private files")
	require.InEpsilon(t, before-m.stats().Stored, tiny.Saving, 0.15)

	m.write("twice/a", sample.Random.Make(1, 1<<20))
	m.write("twice/b", sample.Random.Make(1, 1<<20))
	m.snapshot("create", "s")
	require.Zero(t, m.why("twice")["duplicates"].Saving)
	m.snapshot("delete", "s")
	m.followAdvice("twice", "duplicates", 0.001)
}

func TestWhyFindsCheckpointsThatCouldBeDeltas(t *testing.T) {
	m, model := mounted(t, "codec=zstd"), sample.NewModel(1, 4, 512<<10)
	m.shell(`mkdir run unrelated`)
	for i := range uint64(3) {
		m.write(fmt.Sprintf("run/%d.safetensors", i), model.Safetensors(""))
		m.write(fmt.Sprintf("unrelated/%d.safetensors", i), sample.NewModel(100*(i+1), 2, 256<<10).Safetensors(""))
		model = model.Next(i, 0.01)
	}
	gpufs(t, "clone", m.path("unrelated/0.safetensors"), m.path("unrelated/clone.safetensors")).ok(t)
	require.NotContains(t, m.why("unrelated"), "no-deltas")
	require.Contains(t, m.why("unrelated"), "numbers")
	m.followAdvice("run", "no-deltas", 0.2)
	require.Contains(t, m.why("run"), "deltas")
}

func TestWhyFindsWhatSnapshotsHoldOfATree(t *testing.T) {
	m := mounted(t)
	m.shell(`mkdir -p t/d other; for f in t/d/deleted t/grows t/cloned other/deleted; do head -c 1M /dev/urandom > $f; done`)
	m.shell(`head -c 1M /dev/urandom > t/early; sync .; cp t/cloned other/`)
	m.snapshot("create", "one")
	// The tree is found under its old inode by its path, and under its old path by its inode.
	m.shell(`mv t old; mkdir t; mv old/{d,grows,cloned} t/; rm -r old; mv t moved`)
	gpufs(t, "snapshot", "create", m.point, "--", "-it's two").ok(t)
	m.shell(`mv moved t; rm -r t/d t/cloned other/deleted`)
	m.snapshot("create", "harmless")
	m.shell(`head -c 64K /dev/urandom >> t/grows`)

	require.EqualValues(t, 1<<20, m.why("other")["snapshots"].Stored)
	require.EqualValues(t, 3<<20, m.why(".")["snapshots"].Stored)
	require.NotContains(t, m.why("t/grows"), "snapshots")
	// The command also frees the file of the other tree.
	require.EqualValues(t, 2<<20, m.followAdvice("t", "snapshots", 0.34).Stored)
	require.Len(t, m.snapshots(), 1)
}

func TestWhyOffersTheFeaturesThatAnOldStoreLacks(t *testing.T) {
	m, model := unmounted(t, "codec=zstd").madeByTheRelease().start(), sample.NewModel(1, 4, 512<<10)
	m.shell(`mkdir run`)
	m.write("run/1.safetensors", model.Safetensors(""))
	m.write("run/2.safetensors", model.Next(2, 0.01).Safetensors(""))
	require.Contains(t, m.why("run")["no-deltas"].Command, "--enable deltas")
	m.followAdvice("run", "no-floats", 0.1)
	m.followAdvice("run", "no-deltas", 0.2)
}
