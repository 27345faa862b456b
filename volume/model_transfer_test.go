package volume

import (
	"bytes"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/transfer"
)

func emptyBatch(first, count int) *transfer.Batch {
	return &transfer.Batch{
		First: int64(first), Entries: make([]transfer.Entry, count), Memory: make([]byte, transfer.PayloadStart+count*testBlock),
		Hold: func() func() { return func() {} },
	}
}

// batchOf compresses data as a client would.
func batchOf(t tester, first int, data []byte, c codec.Codec) *transfer.Batch {
	plain := slices.Collect(slices.Chunk(data, testBlock))
	batch := emptyBatch(first, len(plain))
	for i := range plain {
		if bytes.Count(plain[i], []byte{0}) == len(plain[i]) {
			batch.Entries[i].Kind = transfer.Hole
			continue
		}
		block := []codec.Block{{Plain: plain[i], PlainSum: codec.Checksum(plain[i])}}
		require.NoError(t, codec.CPU{}.Compress(block, codec.Setting{Codec: c, Level: codec.MinLevel}))
		b := block[0]
		batch.Entries[i] = transfer.Entry{
			At: uint32(transfer.PayloadStart + i*testBlock), StoredSize: uint32(len(b.Stored)), PlainSize: uint32(len(b.Plain)),
			StoredSum: b.StoredSum, PlainSum: b.PlainSum, Codec: b.Codec,
		}
		copy(batch.Payload(batch.Entries[i]), b.Stored)
	}
	return batch
}

func (w *workload) writeStored() {
	w.onFile(func(p *plainFile, file *File) {
		if len(p.data) == 0 {
			return
		}
		first := w.pick(len(p.data)) / testBlock
		length := min((1+w.pick(5))*testBlock, len(p.data)-first*testBlock)
		data := sample.Kinds[w.pick(3)].Make(uint64(w.pick(1+w.pick(1000))), length)
		if w.pick(4) == 0 {
			// Equal blocks, for deduplication to find.
			copy(data, sample.Text.Make(1, 3*testBlock))
		}
		if w.expect(file.private().WriteStored(batchOf(w.t, first, data, codec.Codec(w.pick(3)))), ifFlagged(p)) {
			copy(p.data[first*testBlock:], data)
		}
	})
}

func (w *workload) readStored() {
	w.onSource(func(p *plainFile, file *File) {
		first := w.position() / testBlock
		batch := emptyBatch(first, 1+w.pick(6))
		size, err := file.private().ReadStored(batch)
		require.NoError(w.t, err)
		require.EqualValues(w.t, len(p.data), size)
		for i, e := range batch.Entries {
			got, want := make([]byte, testBlock), make([]byte, testBlock)
			copy(want, p.data[min((first+i)*testBlock, len(p.data)):])
			switch e.Kind {
			case transfer.Unavailable:
				// This client has no base open, so the daemon must decode deltas for it.
				described, _, err := w.Blocks(file.Attr().Ino, int64(first+i), 1)
				require.NoError(w.t, err)
				isDelta := len(described) == 1 && codec.Codec(described[0].Codec) == codec.Delta
				require.True(w.t, isDelta || !file.Attr().Settled, "a committed block was not handed over")
				continue
			case transfer.Stored:
				block := []codec.Block{{
					Plain: got[:e.PlainSize], PlainSum: e.PlainSum, Stored: batch.Payload(e), StoredSum: e.StoredSum, Codec: e.Codec, Filter: e.Filter,
				}}
				require.NoError(w.t, codec.CPU{}.Decompress(block))
				require.NoError(w.t, block[0].Err)
			case transfer.Hole:
			}
			require.True(w.t, bytes.Equal(want, got), "block %d has other bytes", first+i)
		}
	})
}
