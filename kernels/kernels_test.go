package kernels

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPTXWasBuiltFromTheseSources(t *testing.T) {
	sources, err := filepath.Glob("cuda/*")
	require.NoError(t, err)
	sum := sha256.New()
	for _, path := range sources {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		sum.Write(text)
	}
	firstLine, _, _ := strings.Cut(PTX(), "\n")
	require.Equal(t, fmt.Sprintf("// sources sha256 %x", sum.Sum(nil)), firstLine, "run `make kernels`")
}

func TestPTXRunsOnTuring(t *testing.T) {
	require.Contains(t, PTX(), "\n.target sm_75\n")
}
