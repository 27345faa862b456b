package index

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A transaction that stayed open across a write would give an old value, or hang the write that maps the file again.
func TestLookupsStayCurrentWhileTheFileIsWrittenRemappedAndReplaced(t *testing.T) {
	forBothLayouts(t, testLookupsStayCurrentWhileTheFileIsWrittenRemappedAndReplaced)
}

func testLookupsStayCurrentWhileTheFileIsWrittenRemappedAndReplaced(t *testing.T, empty *Index) {
	const mapped, rounds, recordsPerRound = 32 << 10, 40, 20
	require.NoError(t, empty.Close())
	file, err := openMapped(empty.place, false, mapped)
	require.NoError(t, err)
	file.db.NoSync = true
	require.NoError(t, file.layout.load())
	x := newIndex(empty.place, file, 0)
	valueOf := func(round uint64) string { return fmt.Sprintf("%0500d", round) }

	var flushed atomic.Uint64
	lookUp := func() {
		oldest := flushed.Load()
		value, err := x.get(tableXattrs.with(0))
		assert.NoError(t, err)
		assert.True(t, oldest == 0 || string(value) >= valueOf(oldest), "the value is older than round %d", oldest)
	}
	var readers sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	for range 2 {
		readers.Go(func() {
			for ctx.Err() == nil {
				lookUp()
			}
		})
	}
	for round := uint64(1); round <= rounds; round++ {
		commitRecords(x, round*recordsPerRound, valueOf(round))
		assert.NoError(t, x.Flush(1000))
		flushed.Store(round)
		lookUp()
		if round == rounds*3/4 {
			assert.NoError(t, x.replaceFile())
		}
	}
	stop()
	readers.Wait()
	lookUp()
	require.NoError(t, x.Close())
}
