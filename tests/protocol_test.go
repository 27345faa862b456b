package tests

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// pythonClient returns the path of a script that has the client from docs/protocol.md, followed by the checks that use it.
func pythonClient(t *testing.T) string {
	page, err := os.ReadFile("../docs/protocol.md")
	require.NoError(t, err)
	_, client, found := strings.Cut(string(page), "```python\n")
	require.True(t, found)
	client, _, _ = strings.Cut(client, "```")
	checks, err := os.ReadFile("testdata/protocol_checks.py")
	require.NoError(t, err)
	path := filepath.Join(tempDir(t), "client.py")
	require.NoError(t, os.WriteFile(path, append([]byte(client), checks...), 0o644))
	return path
}

func TestPythonSpeaksTheControlProtocol(t *testing.T) {
	script := pythonClient(t)
	check := func(m *mount, name string) {
		// With -I and -S, only the standard library can be imported.
		execute(m.t, exec.Command("python3", "-I", "-S", script, name, m.point)).ok(m.t)
	}
	t.Run("commands", func(t *testing.T) {
		m := unmounted(t)
		m.point = filepath.Join(m.point, "not UTF-8: \xe9")
		require.NoError(t, os.Mkdir(m.point, 0o755))
		check(m.start(), "commands")
	})
	t.Run("errors", func(t *testing.T) { check(mounted(t), "errors") })
	t.Run("hold and exit", func(t *testing.T) { check(mounted(t), "hold_and_exit") })
	t.Run("read-only", func(t *testing.T) {
		m := mounted(t)
		m.unmount()
		m.options = append(m.options, "ro")
		check(m.start(), "read_only")
	})
	t.Run("permissions", func(t *testing.T) {
		m := mounted(t)
		m.shell(`mkdir sets`)
		m.inContainer(`python3 ` + script + ` whole_volume "$M"; python3 ` + script + ` subtree "$M/sets"`).ok(t)
		require.Len(t, m.snapshots(), 1)
		// The shell skips an interpreter in root's home, which this user cannot run.
		m.shellAsNobody(`python3 ` + script + ` other_user "$PWD"`).ok(t)
		m.shell(`mkdir -m 700 closed; echo x | tee closed/own own > public; chown 65534 closed/own own`)
		m.restart("self_service")
		m.shellAsNobody(fmt.Sprintf(`HIDDEN=%d python3 %s self_service "$PWD"`, m.stat("closed/own").Ino, script)).ok(t)
	})
}
