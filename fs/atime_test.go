package fs

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

var longAgo = time.Now().Add(-40 * 24 * time.Hour)

func backdate(t *testing.T, path string) {
	then := unix.NsecToTimespec(longAgo.UnixNano())
	require.NoError(t, unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{then, then}, unix.AT_SYMLINK_NOFOLLOW))
}

func statOf(t *testing.T, path string) (stat unix.Stat_t) {
	require.NoError(t, unix.Lstat(path, &stat))
	return stat
}

func isBackdated(t *testing.T, path string) bool { return statOf(t, path).Atim.Sec == longAgo.Unix() }

func readFile(path string) error {
	_, err := os.ReadFile(path)
	return err
}

func TestAccessTimesAreKeptAsUnderRelatime(t *testing.T) {
	for _, mode := range []IOMode{IOAuto, IODirect} {
		_, point := serve(t, newVolume(t), Options{IO: mode, Atime: true}, false)
		overwrite(t, point+"/file", "text", 0)
		overwrite(t, point+"/empty", "", 0)
		require.NoError(t, errors.Join(os.Mkdir(point+"/dir", 0o755), os.Symlink("file", point+"/link")))
		list := func(path string) error {
			_, err := os.ReadDir(path)
			return err
		}
		for name, read := range map[string]func(string) error{"file": readFile, "empty": readFile, "link": readFile, "dir": list} {
			path := point + "/" + name
			// This read fills the kernel's cache.
			require.NoError(t, read(path))
			backdate(t, path)
			before := statOf(t, path)
			require.NoError(t, read(path))
			first := statOf(t, path)
			require.GreaterOrEqual(t, first.Atim.Nano(), before.Ctim.Nano(), name)
			require.Equal(t, []unix.Timespec{before.Mtim, before.Ctim}, []unix.Timespec{first.Mtim, first.Ctim}, name)
			require.NoError(t, read(path))
			require.Equal(t, first.Atim, statOf(t, path).Atim, name)
		}
	}
}

func TestReadsThatDoNotUpdateTheAccessTime(t *testing.T) {
	disk := memdisk.New(16 << 20)
	v := openVolume(t, disk, false)
	server, point := serve(t, v, Options{IO: IOAuto, Atime: true}, false)
	path := point + "/file"
	overwrite(t, path, "text", 0)
	backdate(t, path)

	file, err := os.Open(path)
	require.NoError(t, errors.Join(err, file.Close()))
	require.True(t, isBackdated(t, path), "an open without a read")

	file, err = os.OpenFile(path, os.O_RDONLY|syscall.O_NOATIME, 0)
	require.NoError(t, err)
	_, err = file.Read(make([]byte, 4))
	require.NoError(t, errors.Join(err, file.Close()))
	require.True(t, isBackdated(t, path), "O_NOATIME")

	private.ServerOf(server).SetFlags(syscall.MS_RDONLY)
	requireText(t, path, "text")
	require.True(t, isBackdated(t, path), "a remount with ro")
	private.ServerOf(server).SetFlags(0)

	require.ErrorIs(t, os.WriteFile(point+"/filler", sample.Random.Make(1, 17<<20), 0o644), syscall.ENOSPC)
	requireText(t, path, "text")
}

func TestTimeInTheFutureDoesNotKeepAnAccessTimeDue(t *testing.T) {
	_, point := serve(t, newVolume(t), Options{IO: IOAuto, Atime: true}, false)
	path := point + "/file"
	overwrite(t, path, "text", 0)
	require.NoError(t, os.Chtimes(path, longAgo, time.Now().Add(time.Hour)))
	requireText(t, path, "text")
	require.False(t, isBackdated(t, path))
	first := statOf(t, path).Atim
	requireText(t, path, "text")
	require.Equal(t, first, statOf(t, path).Atim)
}
