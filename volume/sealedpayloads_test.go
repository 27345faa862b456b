package volume

import (
	"bytes"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/transfer"
	"github.com/gpufs/gpufs/internal/txn"
)

// withOwnKeys makes a new store an encrypted one, whose keys no other store has.
func (r *rig) withOwnKeys() *rig {
	r.store.keys = crypt.InMemory()
	r.store.Superblock.Features = blockstore.Features(r.disk.Features().Union(features.Of(features.Encryption)))
	require.NoError(r.t, r.disk.WriteFeatures(r.store.Superblock.Features))
	return r
}

func openSealedRig(t tester, disk *memdisk.Disk) *rig {
	r := newRig(t, disk).withOwnKeys()
	r.store.PrivateIndex = disk.WriteOnce()
	r.open()
	return r
}

func (r *rig) committedBlocks() (all []index.Block) {
	require.NoError(r.t, r.txn.Index.Blocks(0, index.LastPossibleBlock, func(_ index.BlockID, b index.Block) error {
		all = append(all, b)
		return nil
	}))
	return all
}

func (r *rig) segmentsHave(text []byte) (found bool) {
	for _, number := range r.numbers(blockstore.Segment) {
		r.disk.Edit(blockstore.Name{Kind: blockstore.Segment, Number: number}, func(data []byte) []byte {
			found = found || bytes.Contains(data, text)
			return data
		})
	}
	return found
}

func TestCopiesEncryptChangeKeysAndDecrypt(t *testing.T) {
	source, secret, text := openRig(t), sample.Random.Make(1, 40*testBlock), sample.Text.Make(2, 70*testBlock+9)
	source.put("secret", secret)
	source.put("text", text)
	for i, encrypted := range []bool{true, true, false} {
		target := newTarget(t, []func(int64) *memdisk.Disk{memdisk.New, memdisk.NewWriteOnce}[i%2](64<<20))
		target.store.Superblock.ID[2] = byte(i)
		if encrypted {
			target.withOwnKeys()
		}
		for _, want := range []int64{111, 0} {
			report, err := target.copyFrom(source, true)
			require.NoError(t, err)
			require.Equal(t, [2]int64{want, 111}, [2]int64{report.Blocks, report.VerifiedBlocks})
		}
		target.open()
		target.requireHas("secret", secret)
		target.requireHas("text", text)
		target.requireClean()
		require.Equal(t, !encrypted, target.segmentsHave(secret[:16]))
		require.Equal(t, encrypted, target.private().Features().Has(features.Encryption))
		require.Equal(t, source.txn.State().StoredBytes, target.txn.State().StoredBytes)
		source = target
	}
}

func TestTheCleanerSealsUnderTheCurrentKeyAndTakesNoTagForDeadSpace(t *testing.T) {
	r, data := openSealedRig(t, memdisk.New(64<<20)), bytes.Repeat([]byte("a"), 100*testBlock)
	r.put("file", data)
	require.NoError(t, r.Compact())
	moved, _ := r.cleaner.Activity()
	require.Zero(t, moved)

	r.put("file", data[:50*testBlock])
	generation, err := r.store.keys.BeginRotation()
	require.NoError(t, err)
	_, err = r.txn.Blocks.EndSegments(background)
	require.NoError(t, err)
	require.NoError(t, r.maintain(txn.Thorough))
	for _, b := range r.committedBlocks() {
		require.EqualValues(t, generation, b.Seal.Generation)
	}
	r.remount()
	r.requireHas("file", data)
	r.requireClean()
}

func TestAClientGetsOpenedPayloadsAndNothingOfAForgedOne(t *testing.T) {
	for _, disk := range []*memdisk.Disk{memdisk.New(64 << 20), memdisk.NewWriteOnce(64 << 20)} {
		r, data := openSealedRig(t, disk), sample.Text.Make(1, 5*testBlock)
		r.resize("file", int64(len(data)))
		written := batchOf(t, 0, data, codec.Zstd)
		require.NoError(t, r.writeStored("file", written))
		require.NoError(t, r.Sync())
		require.False(t, r.segmentsHave(written.Payload(written.Entries[0])[:16]))

		const forged = 2
		b := r.committedBlocks()[forged]
		r.flip(blockstore.Segment, b.Segment, int(b.Offset+b.Extent()-1))
		read := emptyBatch(0, len(written.Entries))
		require.NoError(t, r.withFile("file", func(f *File) error {
			_, err := f.private().ReadStored(read)
			return err
		}))
		require.Equal(t, transfer.Unavailable, read.Entries[forged].Kind)
		for i, e := range read.Entries {
			if i != forged {
				require.Equal(t, written.Payload(written.Entries[i]), read.Payload(e))
				clear(read.Payload(e))
			}
		}
		require.Empty(t, bytes.Trim(read.Memory[transfer.PayloadStart:], "\x00"))
		_, err := r.read("file", forged*testBlock, 1)
		require.ErrorIs(t, err, codec.ErrDamaged)
		report := r.check()
		require.False(t, report.Clean())
	}
}

func TestOneMisreadOfASealedPayloadIsNoDamage(t *testing.T) {
	r, data, fault := openSealedRig(t, memdisk.New(64<<20)), sample.Text.Make(1, 3*testBlock), new(atomic.Pointer[readFault])
	r.put("file", data)
	r.put("file", data[:2*testBlock])
	r.store.Disk = misreadingDisk{r.store.Disk, fault}
	r.remount()
	once := readFault(func(kind blockstore.Kind, data []byte) error {
		if kind == blockstore.Segment {
			data[0] ^= 1
			fault.Store(nil)
		}
		return nil
	})
	for _, use := range []func(){r.requireClean, func() { require.NoError(t, r.Compact()) }, func() { r.requireHas("file", data) }} {
		fault.Store(&once)
		use()
		require.Nil(t, fault.Load())
	}
}

func TestClaimsCoverTheTagsOfAcceptedWrites(t *testing.T) {
	r := openSealedRig(t, memdisk.New(64<<20))
	require.EqualValues(t, 3*(testBlock+crypt.TagSize), r.txn.Claims.ForBlocks(3))
	data := sample.Random.Make(1, 4<<20)
	require.NoError(t, r.write("file", 0, data))
	r.crowd()
	for r.write("file", int64(len(data)), data[:testBlock]) == nil {
		data = append(data, data[:testBlock]...)
	}
	require.NoError(t, r.Sync())
	r.remount()
	r.requireHas("file", data)
}

func TestReplayKeepsTheSealsOfUncommittedPayloads(t *testing.T) {
	r, data := keep(newRig(t, memdisk.New(64<<20)).withOwnKeys()), sample.Random.Make(1, 2<<20)
	r.open()
	for i := range 2 {
		require.NoError(t, r.write(fmt.Sprint(i), 0, data))
		r.files.Close() // waits for the batches
		require.NotEmpty(t, r.numbers(blockstore.Segment))
		r.crash()
		r.requireHas("0", data)
	}
	require.NoError(t, r.Sync())
	r.requireHas("1", data)
	r.requireClean()
}
