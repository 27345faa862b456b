package fs

import (
	"encoding/binary"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// A newer kernel refuses these callers before it sends the request, so this test makes the requests itself.
func TestOldestKernelLetsOnlyPrivilegedCallersChangeFlags(t *testing.T) {
	v := newVolume(t)
	require.NoError(t, private.VolumeOf(v).EnableFeatures(features.All()))
	server, point := serve(t, v, Options{IO: IOAuto}, true)
	unprivileged := asNobody("sleep", "600")
	require.NoError(t, unprivileged.Start())
	defer func() {
		_ = unprivileged.Process.Kill()
		_ = unprivileged.Wait()
	}()
	set := func(caller fuse.Caller, flags volume.Flags) fuse.Status {
		in := fuse.IoctlIn{InHeader: fuse.InHeader{NodeId: uint64(volume.Root), Caller: caller}, Cmd: unix.FS_IOC_SETFLAGS}
		return server.fs.Ioctl(nil, &in, binary.NativeEndian.AppendUint32(nil, uint32(flags)), new(fuse.IoctlOut), nil)
	}
	root := fuse.Caller{}
	user := fuse.Caller{Owner: fuse.Owner{Uid: nobody, Gid: nobody}, Pid: uint32(unprivileged.Process.Pid)}

	require.Equal(t, fuse.EPERM, set(user, 0))
	require.NoError(t, unix.Chown(point, nobody, nobody))
	require.Equal(t, fuse.OK, set(user, 0))
	require.Equal(t, fuse.EPERM, set(user, volume.AppendOnly))
	require.Equal(t, fuse.OK, set(root, volume.AppendOnly))
	require.Equal(t, fuse.EPERM, set(user, 0))
	private.ServerOf(server).SetFlags(syscall.MS_RDONLY)
	require.Equal(t, fuse.EROFS, set(root, 0))

	a, err := v.Attr(volume.Root)
	require.NoError(t, err)
	require.Equal(t, volume.AppendOnly, a.Flags)
}
