package volume

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func TestAHoldKeepsOnlyWhatACopyStillNeeds(t *testing.T) {
	const size = 1 << 20
	writer, target := openRig(t), newTarget(t, memdisk.New(64<<20))
	writer.put("copied before", sample.Random.Make(1, size))
	_, err := target.copyFrom(writer, false)
	require.NoError(t, err)
	writer.remount()
	needed := sample.Random.Make(2, size)
	writer.put("needed", needed)
	writer.remount()
	held := func() int64 {
		require.NoError(t, writer.Compact())
		require.NoError(t, writer.Settle())
		usage, err := writer.Usage()
		require.NoError(t, err)
		return usage.HeldBytes
	}

	hold, err := writer.private().HoldSegments()
	require.NoError(t, err)
	source := readerOn(t, writer)
	require.NoError(t, writer.Remove(Root, "copied before", false))
	require.NoError(t, writer.Remove(Root, "needed", false))
	require.EqualValues(t, 2*size, held())

	var heldAfterEachCall []int64
	source.private().ConfigureCopy(private.CopyConfig{StillNeeds: func(segments []uint64) error {
		hold.KeepOnly(segments)
		writer.put("rotated", sample.Random.Make(3, size))
		require.NoError(t, writer.Remove(Root, "rotated", false))
		heldAfterEachCall = append(heldAfterEachCall, held())
		return nil
	}})
	_, err = Copy(source.Volume, target.store, target.options, nil)
	require.NoError(t, err)
	require.Equal(t, []int64{2 * size, size, 0}, heldAfterEachCall)
	require.Empty(t, writer.numbers(blockstore.Segment))
	hold.Release()
	target.inspect(func() { target.requireHas("needed", needed) })
}
