package fs

import (
	"log/slog"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/volume"
)

func TestOnlyASharedMountKeepsRoomForRoot(t *testing.T) {
	v := newVolume(t)
	for _, shared := range []bool{true, false} {
		f, _ := newFilesystem(v, Options{AllowOther: shared, Log: slog.New(slog.DiscardHandler)}, false)
		var out fuse.StatfsOut
		require.Equal(t, fuse.OK, f.StatFs(nil, &fuse.InHeader{NodeId: uint64(volume.Root)}, &out))
		require.Equal(t, shared, out.Bavail < out.Bfree)
	}
}
