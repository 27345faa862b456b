package volume

import (
	"errors"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/sys/hostmem"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/transfer"
)

func (r *rig) resize(name string, size int64) {
	require.NoError(r.t, r.withFile(name, func(f *File) error {
		_, err := r.SetAttr(f.Attr().Ino, AttrChange{Size: &size})
		return errors.Join(err, r.Sync())
	}))
}

func (r *rig) allocate(name string, size int64) {
	require.NoError(r.t, r.withFile(name, func(f *File) error { return f.Allocate(0, size, true) }))
}

func (r *rig) writeStored(name string, batch *transfer.Batch) error {
	return r.withFile(name, func(f *File) error { return f.private().WriteStored(batch) })
}

func TestAFailedDirectWriteLeavesItsRoomToOthers(t *testing.T) {
	r, data := newRig(t, memdisk.New(16<<20)), sample.Random.Make(1, 16<<20)
	r.open()
	r.resize("other", 0)
	r.resize("file", int64(len(data)))
	require.Equal(t, errNoSpace, r.writeStored("file", batchOf(t, 0, data, codec.None)))
	r.allocate("other", 8<<20)
	r.requireClean()
}

func TestOnePreallocatedPageDoesNotAdmitALongDirectWrite(t *testing.T) {
	r := openRig(t)
	r.allocate("file", testBlock)
	r.resize("file", transfer.MaxBlocks*testBlock)
	require.NoError(t, r.Settle())
	r.crowd()
	// These payloads are tiny, but their records need room that only deletions may use.
	batch := emptyBatch(0, transfer.MaxBlocks)
	one := batchOf(t, 0, append(make([]byte, testBlock-1), 1), codec.Zstd)
	copy(batch.Memory, one.Memory)
	for i := range batch.Entries {
		batch.Entries[i] = one.Entries[0]
	}
	require.Equal(t, errNoSpace, r.writeStored("file", batch))
}

func TestADirectWriteStopsUsingAPreallocationThatHasEnded(t *testing.T) {
	const size = 16 << 20
	r, data := openStallingRig(t, memdisk.New(32<<20)), sample.Random.Make(1, size)
	r.allocate("long", size)
	s, batch := r.stallWrites(blockstore.Segment), batchOf(t, 0, data, codec.None)
	result := inBackground(func() error { return r.writeStored("long", batch) })
	<-s.reached
	r.resize("long", 0)
	r.resize("long", size)
	r.allocate("other", size)
	require.EqualValues(t, size, r.files.AllocatedBytes())
	s.end()
	require.Equal(t, errNoSpace, result(), "the write took another file's room")
	r.put("other", data)
}

func TestADirectReadMakesOneDiskReadForEachAppend(t *testing.T) {
	// These payloads are padded in the client's memory, and not in the segments.
	r, data := openStallingRig(t, memdisk.New(1<<30)), sample.BFloat16.Make(1, 24<<20)
	r.resize("weights", int64(len(data)))
	var reads, appends atomic.Int64
	counter := func(count *atomic.Int64) *func(blockstore.Name) {
		return new(func(name blockstore.Name) {
			if name.Kind == blockstore.Segment {
				count.Add(1)
			}
		})
	}
	r.disk.beforeWrite.Store(counter(&appends))
	r.disk.beforeRead.Store(counter(&reads))
	written := batchOf(t, 0, data, codec.Zstd)
	require.NoError(t, r.writeStored("weights", written))
	read := emptyBatch(0, len(written.Entries))
	require.NoError(t, r.withFile("weights", func(f *File) error {
		_, err := f.private().ReadStored(read)
		return err
	}))
	for i, e := range read.Entries {
		require.Equal(t, written.Payload(written.Entries[i]), read.Payload(e))
	}
	require.Positive(t, reads.Load())
	require.LessOrEqual(t, reads.Load(), appends.Load())
}

func TestAFaultInAClientsMemoryIsNoOutage(t *testing.T) {
	r, batch := openStallingRig(t, memdisk.NewWriteOnce(64<<20)), emptyBatch(0, 1)
	var err error
	batch.Memory, err = unix.Mmap(-1, 0, len(batch.Memory), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer hostmem.Unmap(batch.Memory)
	require.ErrorIs(t, r.withFile("file", func(f *File) error {
		_, err := f.private().ReadStored(batch)
		return err
	}), Errno(unix.EFAULT))
}
