package gpu

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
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
