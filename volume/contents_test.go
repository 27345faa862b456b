package volume

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/jobs/check"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func TestContentsSayWhatDeletingAllSnapshotsFrees(t *testing.T) {
	r := openRig(t)
	r.put("file", sample.Text.Make(1, 300*testBlock))
	names := []string{"a", "b", "c"}
	for i, name := range names {
		_, err := r.CreateSnapshot(name)
		require.NoError(t, err)
		require.NoError(t, r.write("file", int64(i*70*testBlock), sample.Text.Make(uint64(i+2), 90*testBlock)))
	}
	require.NoError(t, r.Sync())
	contents, err := r.private().Contents(private.Contents{})
	require.NoError(t, err)
	require.EqualValues(t, (300+3*90)*testBlock, contents.PlainBytes)
	for _, idsPerPass := range []index.BlockID{1, 7, 64, 100} {
		inPasses, err := check.MeasureContents(background, r.txn, idsPerPass)
		require.NoError(t, err)
		require.Equal(t, check.Contents{PlainBytes: contents.PlainBytes, StoredBytes: contents.StoredBytes, SnapshotBytes: contents.SnapshotBytes}, inPasses)
	}

	for _, name := range names {
		_, err := r.DeleteSnapshot(name, nil)
		require.NoError(t, err)
	}
	after, err := r.private().Contents(contents)
	require.NoError(t, err)
	require.Equal(t, contents.StoredBytes-contents.SnapshotBytes, after.StoredBytes)
	require.Equal(t, r.txn.State().StoredBytes, after.StoredBytes)
	require.Zero(t, after.SnapshotBytes)
}
