package volume

import (
	"bytes"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
)

func TestPreallocationsLastUntilTheUnmount(t *testing.T) {
	r := newRig(t, memdisk.New(64<<20))
	memory, err := kept.New()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, memory.Close()) })
	require.NoError(t, r.options.Memory.private().Keep(memory))
	serve := func() {
		r.open()
		r.private().Mount().Begin(func(uint64) bool { return true })
	}
	crash := func() { require.NoError(t, r.closeLayers()) }
	serve()
	require.NoError(t, r.withFile("file", func(f *File) error {
		return errors.Join(f.Allocate(0, 2<<20, true), f.Allocate(8<<20, 1<<20, false), f.WriteAt(bytes.Repeat([]byte{1}, 1<<20), 0))
	}))
	for _, stop := range []func(){crash, r.close, r.close} {
		stop()
		serve()
		require.EqualValues(t, 2<<20, r.files.AllocatedBytes())
	}

	require.NoError(t, r.withFile("file", func(f *File) error {
		_, err := r.SetAttr(f.Attr().Ino, AttrChange{Size: new(int64(3 << 19))})
		return err
	}))
	r.close()
	serve()
	require.EqualValues(t, 1<<19, r.files.AllocatedBytes())

	r.private().Mount().End()
	r.close()
	serve()
	require.Zero(t, r.files.AllocatedBytes())
}
