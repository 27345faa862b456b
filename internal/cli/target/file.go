package target

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/fileflags"
	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// File is a file or directory in a mount.
type File struct {
	// Path is absolute, and has no symbolic links.
	Path  string
	Mount mounttable.Mount
	Ino   volume.Ino
}

// Locate finds a file in a mount. It does not need the control socket, so it works for any user.
func Locate(path string) (File, error) {
	return unlessDaemonHangs(func() (File, error) { return locate(path) })
}

func locate(path string) (file File, err error) {
	file.Path, err = store.ResolveLocalPath(path)
	if err != nil {
		return file, err
	}
	var mounted bool
	file.Mount, mounted, err = mounttable.Holding(file.Path)
	if err != nil {
		return file, err
	}
	if !mounted {
		return file, fmt.Errorf("%s is not in a gpufs mount; gpufs stats lists the mounts", file.Path)
	}
	var stat unix.Stat_t
	switch err := unix.Stat(file.Path, &stat); {
	case errors.Is(err, unix.ENOTCONN):
		return file, &control.DeadError{Mountpoint: file.Mount.Point}
	case err != nil:
		return file, fmt.Errorf("%s: %w", file.Path, WithCure(err))
	}
	file.Ino = volume.Ino(stat.Ino)
	return file, nil
}

// Target connects to the daemon of the file's mount, which only root and the mount's owner may do.
func (f File) Target() (Target, error) { return f.targetWith(control.ForMount(f.Mount)) }

// TargetForAnyUser is Target for a command that other users may run too. For them, Daemon.Limited is set and Store is empty.
func (f File) TargetForAnyUser() (Target, error) {
	return f.targetWith(control.ForMountAsAnyUser(f.Mount, f.Path))
}

// FindForAnyUser is Find for a command that other users may run too, if they name a path in the mount.
func FindForAnyUser(name string) (Target, error) {
	t, err := Find(name)
	if api.CodeOf(err) != api.CodeWrongUser {
		return t, err
	}
	file, err := Locate(name)
	if err != nil {
		return Target{}, err
	}
	return file.TargetForAnyUser()
}

func (f File) targetWith(daemon *control.Daemon, err error) (Target, error) {
	if err != nil {
		return Target{}, err
	}
	return Target{Store: store.Location(daemon.Status.Store), Daemon: daemon, Path: f.Path, Mount: f.Mount}, nil
}

// FindMounted is like Find, but accepts only a path in a mount.
func FindMounted(path string) (Target, error) {
	file, err := Locate(path)
	if err != nil {
		return Target{}, err
	}
	return file.Target()
}

// InSnapshotError returns the error for a path that a command would have to change, and that is in a snapshot.
func InSnapshotError(path string) error {
	return fmt.Errorf("%s is in a snapshot, which cannot be changed; name a path outside %s", path, volume.SnapshotsName)
}

var errnoCures = map[unix.Errno]string{
	unix.ENOENT:  "check the path",
	unix.ENOTDIR: "check the path",
	unix.EEXIST:  "choose a name that is free",
	unix.EACCES:  "run this as a user who has permission",
	unix.EPERM:   "run this as the owner, or as root",
	unix.EROFS:   "snapshots and read-only mounts cannot be changed",
	unix.ENOSPC:  "delete files or snapshots",
	unix.EDQUOT:  "delete files, or have the limit raised; gpufs quota list shows the limits of a gpufs mount",
	unix.EIO:     "gpufs fsck names damaged files",
}

// WithCure appends advice to an error that wraps one of the errnos that users often meet.
func WithCure(err error) error {
	if explained := fileflags.Explain(err); explained != nil {
		return explained
	}
	for errno, cure := range errnoCures {
		if errors.Is(err, errno) {
			return fmt.Errorf("%w; %s", err, cure)
		}
	}
	return err
}

// CommitMountOf makes the mount that contains a path store everything that was written. Any user may call it. It reports no
// error, because the caller's next step meets the same one.
func CommitMountOf(path string) {
	defer notice.IfSlow(CommitOf(path))()
	for _, path := range [...]string{path, filepath.Dir(path)} {
		// Opening a device or a FIFO could act on it, or block.
		if info, err := os.Stat(path); err != nil || !info.IsDir() && !info.Mode().IsRegular() {
			continue
		}
		if file, err := os.Open(path); err == nil {
			_ = errors.Join(unix.Syncfs(int(file.Fd())), file.Sync(), file.Close())
			return
		}
	}
}

// IsInside reports whether a resolved path is the directory or lies under it, also by way of a bind mount.
func IsInside(path, directory string) bool {
	want, err := os.Stat(directory)
	if err != nil {
		return false
	}
	for ; ; path = filepath.Dir(path) {
		if info, err := os.Stat(path); err == nil && os.SameFile(info, want) {
			return true
		}
		if path == filepath.Dir(path) {
			return false
		}
	}
}
