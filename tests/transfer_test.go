package tests

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// mixedBlocks returns about 7 MiB that compress well, badly and not at all, with a hole and a short last block.
func mixedBlocks(seed uint64) []byte {
	return slices.Concat(sample.Text.Make(seed, 1<<20), make([]byte, 3*blockSize), sample.Random.Make(seed, 5<<20), sample.Text.Make(seed+1, 1<<19+123))
}

func TestTransfersAgreeWithReadAndWrite(t *testing.T) {
	for _, options := range []string{"io=auto", "memory=16M,io=cached"} {
		m, data := mounted(t, options), mixedBlocks(1)
		m.saveDirectly("direct", data)
		require.NoError(t, writeDurably(m.path("ordinary"), data))
		m.twice(func() {
			m.requireHasBothWays("direct", data)
			m.requireHasBothWays("ordinary", data)
		})
	}
}
