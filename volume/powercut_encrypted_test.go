package volume

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/memdisk"
)

// The seeds take turns: all kinds of steps or mostly small syncs, with room or on a disk that a neighbour fills.
func TestPowerCutLosesNothingInAnEncryptedStore(t *testing.T) {
	seeds, steps, cutsEach := uint64(4), 50, 1
	if thoroughTests {
		seeds, steps, cutsEach = 24, 300, 3
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			usual := []func(*workload){nil, (*workload).writeAndSync}[seed/2%2]
			h := recordOn(t, asEncrypted(t, memdisk.New(64<<20)), seed, steps, honest, usual)
			require.NoError(t, h.firstFault(t, cutsEach))
		})
	}
}
