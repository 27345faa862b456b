package tests

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// releasedCommit is the first release.
const releasedCommit = "94735336d8344597dce18536baa27fd424d89e8e"

// releasedBinary returns the gpufs of the first release. It is built from the repository's history, unless
// GPUFS_RELEASED_BINARY names one.
func releasedBinary(t testing.TB) string {
	needPlain(t)
	path, err := buildRelease()
	require.NoError(t, err)
	return path
}

var buildRelease = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("GPUFS_RELEASED_BINARY"); path != "" {
		return path, nil
	}
	dir := filepath.Join(scratch, "release")
	// With -trimpath, Go's build cache serves later runs although the directory differs. scripts/test sets that flag for
	// all builds, so that they share the compiled dependencies.
	const script = `mkdir "$0"; git -C .. archive "$1" | tar -x -C "$0"; cd "$0"; GOGC=400 CGO_ENABLED=0 go build -trimpath -o gpufs ./cmd/gpufs`
	output, err := exec.Command("bash", "-eo", "pipefail", "-c", script, dir, releasedCommit).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("cannot build commit %s (%w): %s; in a shallow clone, run git fetch --unshallow", releasedCommit, err, output)
	}
	return filepath.Join(dir, "gpufs"), nil
})
