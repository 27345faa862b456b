package volume

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/transfer"
)

// decodeAsClient stores a reply's tables, and decodes its entries in the protocol's order. It returns a block's room of plain
// bytes for each entry, and the base bytes of the requested blocks.
func decodeAsClient(t *testing.T, batch *transfer.Batch) (plain, base []byte) {
	_, err := batch.StoreTables()
	require.NoError(t, err)
	o, end := batch.Outcome, len(batch.Entries)
	plain, base = make([]byte, end*testBlock), bytes.Repeat([]byte{0xa5}, max(end, int(o.Served))*testBlock)
	decode := func(first, end int, pieces []transfer.Piece) {
		for _, p := range pieces {
			clear(base[p.To:][:p.Length])
			if p.From != transfer.Zeros {
				copy(base[p.To:][:p.Length], plain[p.From:])
			}
		}
		for i := first; i < end; i++ {
			if e := batch.Entries[i]; e.Kind == transfer.Stored {
				block := []codec.Block{{
					Plain: plain[i*testBlock:][:e.PlainSize], Base: base[i*testBlock:][:e.PlainSize], Stored: batch.Payload(e),
					PlainSum: e.PlainSum, StoredSum: e.StoredSum, Codec: e.Codec, Filter: e.Filter,
				}}
				require.NoError(t, codec.CPU{}.Decompress(block))
				require.NoError(t, block[0].Err)
			}
		}
	}
	others := end - int(o.OtherBases)
	deltas := others - int(o.DeltaBases)
	decode(others, end, nil)
	decode(deltas, others, batch.Pieces[:o.BasePieces])
	decode(0, deltas, batch.Pieces[o.BasePieces:])
	return plain, base
}

// saveAgainst writes a file of whole blocks as a client would. Each block's base is the last of the open files, further on by a
// shift. The limits are those of each borrow.
func (r *rig) saveAgainst(t *testing.T, name string, data []byte, open []uint64, shift int64, room, maxBases int) {
	r.resize(name, int64(len(data)))
	require.NoError(t, r.withFile("holder", func(holder *File) error {
		for first, end := 0, len(data)/testBlock; first < end; {
			loan := emptyBatch(0, end-first)
			loan.Memory, loan.MaxBases, loan.Files = make([]byte, transfer.PayloadStart+room), maxBases, open
			loan.Spans = []transfer.Span{{Length: uint32(len(data)), File: uint64(len(open) - 1), Offset: int64(first*testBlock) + shift}}
			require.NoError(t, holder.private().BorrowBases(loan))
			require.True(t, loan.Outcome.Served > 0 && len(loan.Entries) <= maxBases)
			_, base := decodeAsClient(t, loan)

			batch := emptyBatch(first, int(loan.Outcome.Served))
			batch.Files, batch.Ranges = []uint64{uint64(holder.Attr().Ino)}, loan.Ranges
			for i := range batch.Entries {
				plain := data[(first+i)*testBlock:][:testBlock]
				block := []codec.Block{{Plain: plain, PlainSum: codec.Checksum(plain)}}
				if slices.ContainsFunc(loan.Ranges, func(r transfer.Range) bool { return int(r.Position) == i }) {
					block[0].Base = base[i*testBlock:][:testBlock]
				}
				require.NoError(t, codec.CPU{}.Compress(block, r.private().EffectiveSetting(codec.Default())))
				b := block[0]
				batch.Entries[i] = transfer.Entry{
					At: uint32(transfer.PayloadStart + i*testBlock), StoredSize: uint32(len(b.Stored)), PlainSize: testBlock,
					StoredSum: b.StoredSum, PlainSum: b.PlainSum, Codec: b.Codec, Filter: b.Filter,
				}
				copy(batch.Payload(batch.Entries[i]), b.Stored)
			}
			require.NoError(t, r.writeStored(name, batch))
			first += len(batch.Entries)
		}
		return nil
	}))
}

// FuzzDirectDeltas saves a chain of files at any alignment and with any limits, and reads it back in both ways.
func FuzzDirectDeltas(f *testing.F) {
	f.Add(uint16(0), uint16(60000), uint8(64))
	f.Add(uint16(1002), uint16(60000), uint8(64))
	f.Add(uint16(778), uint16(3*testBlock), uint8(64))
	f.Add(uint16(testBlock+2), uint16(60000), uint8(5))
	f.Add(uint16(1), uint16(0), uint8(0))
	f.Fuzz(func(t *testing.T, shift, room uint16, maxBases uint8) {
		const count = 7
		r, data := openRigForDeltas(t), sample.BF16.Weights(1, count*testBlock+3*int(shift)+2)
		r.put("0", data)
		open := []uint64{uint64(r.inoOf("0"))}
		for step, name := range []string{"1", "2", "3"} {
			data = sample.BF16.Next(uint64(step), data[:len(data)&^1], 0.01)[shift&^1:]
			want := data[:count*testBlock]
			r.saveAgainst(t, name, want, open, int64(shift), int(room), int(maxBases))
			require.NoError(t, r.Sync())
			got, err := r.read(name, 0, len(want))
			require.NoError(t, err)
			require.True(t, bytes.Equal(want, got))
			if shift%2 == 0 && shift < testBlock && room == 60000 && maxBases == 64 {
				require.Contains(t, r.depthsOf(name), min(step+1, 2))
			}

			for first := 0; first < count; {
				batch := emptyBatch(first, count-first)
				batch.Memory, batch.MaxBases, batch.Files = append(batch.Memory, make([]byte, room)...), int(maxBases), open
				require.NoError(t, r.withFile(name, func(f *File) error {
					_, err := f.private().ReadStored(batch)
					return err
				}))
				plain, _ := decodeAsClient(t, batch)
				require.NotZero(t, batch.Outcome.Served)
				for i, e := range batch.Entries[:batch.Outcome.Served] {
					require.True(t, e.Kind == transfer.Unavailable || bytes.Equal(want[first*testBlock:][:testBlock], plain[i*testBlock:][:testBlock]))
					require.True(t, e.Kind == transfer.Stored || room < 60000 || maxBases < 64)
					first++
				}
			}
			open = append(open, uint64(r.inoOf(name)))
		}
		r.requireExactLinks()
		r.requireClean()
	})
}
