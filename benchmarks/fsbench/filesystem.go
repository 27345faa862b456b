package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// The names of the filesystems, as -peers matches them.
const (
	gpufs        = "gpufs"
	gpufsDirect  = "gpufs direct"
	gpufsCPU     = "gpufs cpu"
	withQuotas   = "gpufs quotas"
	encrypted    = "gpufs encrypted"
	encryptedCPU = "gpufs cpu encrypted"
	gocryptfs    = "gocryptfs"
	baseline     = "baseline"
	btrfs        = "btrfs"
	zfs          = "zfs"
	bare         = "bare"
	null         = "null"
	nullDirect   = "null direct"
	loopback     = "loopback"
)

var gpufsOptions = map[string]string{
	gpufs: "defaults", withQuotas: "defaults", baseline: "defaults", gpufsDirect: "io=direct", gpufsCPU: "engine=cpu",
	encrypted: "encrypt", encryptedCPU: "encrypt,engine=cpu",
}

// filesystem is a new, empty instance of one of the filesystems, in its own temporary folder.
type filesystem struct {
	name                      string
	folder, store, mountpoint string
	options                   string // more mount options for gpufs, each after a comma
	mounted                   bool
	server                    *exec.Cmd
}

func command(name string, args ...string) []byte {
	c := exec.Command(name, args...)
	var stderr bytes.Buffer
	c.Stderr = &stderr
	output, err := c.Output()
	if err != nil {
		must(fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes())))
	}
	return output
}

func newFilesystem(name, base string) *filesystem {
	folder := check(os.MkdirTemp(base, "fsbench"))
	f := &filesystem{name: name, folder: folder, store: filepath.Join(folder, "store"), mountpoint: filepath.Join(folder, "mnt")}
	must(os.Mkdir(f.mountpoint, 0o755))
	return f
}

func (f *filesystem) path(name string) string { return filepath.Join(f.mountpoint, name) }

func (f *filesystem) isGpufs() bool { return gpufsOptions[f.name] != "" }

// binary returns the gpufs binary that serves the filesystem.
func (f *filesystem) binary() string {
	if f.name == baseline {
		return *baselinePath
	}
	return *gpufsPath
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// createImage makes the store a sparse file, unless it exists already. It reports whether the file is new.
func (f *filesystem) createImage() bool {
	if exists(f.store) {
		return false
	}
	must(errors.Join(os.WriteFile(f.store, nil, 0o600), os.Truncate(f.store, 64<<30)))
	return true
}

// startServer starts the server's process, and waits for its first output.
func (f *filesystem) startServer() {
	f.server.Stderr = os.Stderr
	ready := check(f.server.StdoutPipe())
	must(f.server.Start())
	check(ready.Read(make([]byte, 1)))
}

func (f *filesystem) mount() {
	switch f.name {
	case bare:
	case btrfs:
		if f.createImage() {
			command("mkfs.btrfs", "-q", f.store)
		}
		// Direct I/O keeps the image out of the page cache, as a real device would be.
		device := string(bytes.TrimSpace(command("losetup", "--find", "--show", f.store)))
		_ = attempt(func() { command("losetup", "--direct-io=on", device) }) // tmpfs supports it only on some kernels
		defer command("losetup", "--detach", device)
		must(unix.Mount(device, f.mountpoint, "btrfs", unix.MS_NOATIME, fmt.Sprint("compress-force=zstd:3,thread_pool=", *manyJobs)))
	case null, nullDirect, loopback:
		f.server = exec.Command(check(os.Executable()), serveCommand, f.name, f.store, f.mountpoint)
		f.startServer()
	case zfs:
		f.mountZFS()
	case gocryptfs:
		f.mountGocryptfs()
	case encrypted, encryptedCPU:
		command(f.binary(), "mount", f.store, f.mountpoint, "-o", gpufsOptions[f.name]+f.options+",key_file="+f.keyFile())
	default:
		command(f.binary(), "mount", f.store, f.mountpoint, "-o", gpufsOptions[f.name]+f.options)
	}
	f.mounted = f.name != bare
}

func (f *filesystem) unmount() {
	switch {
	case !f.mounted:
	case f.isGpufs():
		command(f.binary(), "unmount", f.mountpoint)
	case f.name == zfs:
		f.unmountZFS()
	default:
		must(unix.Unmount(f.mountpoint, 0))
		if f.server != nil {
			must(f.server.Wait())
		}
	}
	f.mounted = false
}

// dropCaches remounts the filesystem and drops all of the kernel's caches.
func (f *filesystem) dropCaches() {
	f.unmount()
	f.mount()
	unix.Sync()
	must(os.WriteFile("/proc/sys/vm/drop_caches", []byte("3"), 0))
}

// evict is like dropCaches, but drops only this filesystem's data, so that Python itself stays cached.
func (f *filesystem) evict() {
	f.unmount()
	unix.Sync()
	must(filepath.WalkDir(f.folder, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		file := check(os.Open(path))
		return errors.Join(unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close())
	}))
	f.mount()
}

// flush makes all changes durable. It also calls fsync on the root, because syncfs does not reach a FUSE daemon.
func (f *filesystem) flush() {
	root := check(os.Open(f.mountpoint))
	must(errors.Join(unix.Syncfs(int(root.Fd())), root.Sync(), root.Close()))
}

// setQuotas gives a directory, root and root's group limits that no work reaches.
func (f *filesystem) setQuotas(directory string) {
	for _, whose := range [][]string{{directory}, {f.mountpoint, "--user", "0"}, {f.mountpoint, "--group", "0"}} {
		command(f.binary(), append([]string{"quota", "set", "--size", "1T", "--files", "100000000"}, whose...)...)
	}
}

type stats struct {
	PID      int
	Stored   int64 `json:"stored_bytes"`
	Disk     int64 `json:"disk_bytes"`
	Reserve  int64 `json:"reserve_bytes"`
	GPU, CPU struct {
		Compressed float64 `json:"blocks_compressed"`
	}
}

func (f *filesystem) stats() (s stats) {
	must(json.Unmarshal(command(f.binary(), "stats", "--json", f.mountpoint), &s))
	return s
}

// used returns the bytes of disk that the filesystem takes, or zero if that is not known.
func (f *filesystem) used() int64 {
	switch {
	case f.isGpufs():
		return f.stats().Disk
	case f.name == zfs:
		// ZFS counts data once it has left the intent log, which a new mount ensures.
		f.unmount()
		f.mount()
		fallthrough
	case f.name == btrfs:
		var s unix.Statfs_t
		f.flush()
		must(unix.Statfs(f.mountpoint, &s))
		return int64(s.Blocks-s.Bfree) * s.Frsize
	}
	return 0
}

func (f *filesystem) destroy() {
	f.unmount()
	must(os.RemoveAll(f.folder))
}
