package gpu

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func TestOnlyBatchesThatWakeTheEngineWaitForEachOther(t *testing.T) {
	isClosed := func(c <-chan struct{}) bool {
		select {
		case <-c:
			return true
		default:
			return false
		}
	}
	var b burst
	now := time.Unix(0, 0)
	for range 2 {
		first, second := b.join(now), b.join(now.Add(quietTime/10))
		require.NotNil(t, first)
		b.arrive()
		require.False(t, isClosed(first) || isClosed(second))
		b.arrive()
		require.True(t, isClosed(first) && isClosed(second))
		for range 5 {
			now = now.Add(quietTime / 2)
			require.Nil(t, b.join(now))
		}
		now = now.Add(quietTime)
	}
}

func TestABatchThatWaitsInABurstGivesAFailedDeviceNoMoreWork(t *testing.T) {
	e, device := startFaulty(t)
	// This stands for another lane, whose upload never ends.
	require.NotNil(t, e.burst.join(time.Now().Add(quietTime)))
	uploads, failure := 0, errors.New("the other lane hangs")
	device.up = func([]byte) { uploads++ }
	device.wait = func() error {
		e.fail(failure)
		return nil
	}
	require.ErrorIs(t, e.Compress(plainBlocks(sample.Text.Make(1, 3000)), codec.Default()), failure)
	require.Equal(t, 1, uploads, "only the plain bytes, and no jobs")
}
