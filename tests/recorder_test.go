package tests

import (
	"bytes"
	"context"
	"maps"
	"path"
	"sync"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"
)

// recorder is a folder that remembers every byte that was written below it. So it also has what was overwritten or deleted,
// and the files that were unlinked from the start. It is a loopback filesystem that the test process serves.
type recorder struct {
	path string

	mu      sync.Mutex
	written map[string][]byte // by the path that a file was created with, in the order of the writes
}

func newRecorder(t *testing.T) *recorder {
	needRoot(t)
	r := &recorder{path: tempDir(t), written: map[string][]byte{}}
	root := &recordedNode{LoopbackNode: &fs.LoopbackNode{RootData: &fs.LoopbackRoot{Path: tempDir(t)}}, recorder: r}
	// With passthrough, the kernel would write to the backing files by itself.
	server, err := fs.Mount(r.path, root, &fs.Options{MountOptions: fuse.MountOptions{
		DirectMountStrict: true, DisabledCapabilities: fuse.CAP_PASSTHROUGH,
	}})
	require.NoError(t, err)
	t.Cleanup(func() { eventually(t, func() bool { return server.Unmount() == nil }) })
	return r
}

func (r *recorder) files() map[string][]byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.written)
}

func (r *recorder) record(name string, data []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.written[name] = append(r.written[name], data...)
}

type recordedNode struct {
	*fs.LoopbackNode
	recorder *recorder
	name     string
}

func (n *recordedNode) WrapChild(_ context.Context, child fs.InodeEmbedder) fs.InodeEmbedder {
	loopback, _ := child.(*fs.LoopbackNode)
	return &recordedNode{LoopbackNode: loopback, recorder: n.recorder}
}

func (n *recordedNode) Create(ctx context.Context, name string, flags, mode uint32, out *fuse.EntryOut) (*fs.Inode, fs.FileHandle, uint32, syscall.Errno) {
	child, file, fuseFlags, errno := n.LoopbackNode.Create(ctx, name, flags&^syscall.O_DIRECT, mode, out)
	if errno == 0 {
		created, _ := child.Operations().(*recordedNode)
		created.name = path.Join(n.Path(nil), name)
		n.recorder.record(created.name, nil)
	}
	return child, file, fuseFlags, errno
}

// Open drops O_DIRECT, since go-fuse's buffers are not aligned for it.
func (n *recordedNode) Open(ctx context.Context, flags uint32) (fs.FileHandle, uint32, syscall.Errno) {
	return n.LoopbackNode.Open(ctx, flags&^syscall.O_DIRECT)
}

func (n *recordedNode) Write(ctx context.Context, file fs.FileHandle, data []byte, offset int64) (uint32, syscall.Errno) {
	name := n.name
	if name == "" {
		name = n.Path(nil)
	}
	// Files are padded with a lot of zeros, which would only slow a search down.
	n.recorder.record(name, bytes.TrimRight(data, "\x00"))
	writer, _ := file.(fs.FileWriter)
	return writer.Write(ctx, data, offset)
}

// CopyFileRange makes the kernel fall back to writes.
func (*recordedNode) CopyFileRange(context.Context, fs.FileHandle, uint64, *fs.Inode, fs.FileHandle, uint64, uint64, uint64) (uint32, syscall.Errno) {
	return 0, syscall.ENOSYS
}
