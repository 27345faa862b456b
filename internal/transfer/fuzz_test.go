package transfer

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
)

func FuzzMessage(f *testing.F) {
	for _, m := range []Message{{Operation: Describe}, {Operation: Read, Count: MaxBlocks, First: 1<<64 - 1}, {Operation: Write, Count: 1, Used: 1}} {
		raw := m.Encode()
		f.Add(raw[:])
		f.Add(raw[1:])
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		m, err := ParseRequest(raw)
		if err != nil {
			return
		}
		require.Equal(t, [MessageSize]byte(raw), m.Encode())
		if m.Operation != Describe {
			batch := NewBatch(m, &Mapping{})
			require.True(t, len(batch.Entries) >= 1 && len(batch.Entries) <= MaxBlocks)
			require.True(t, batch.First >= 0 && batch.First+MaxBlocks > 0)
		}
	})
}

func FuzzTable(f *testing.F) {
	const room = 2 * codec.MaxBlockSize
	for _, e := range []Entry{
		{Kind: Hole}, {Kind: Unavailable}, {At: PayloadStart, StoredSize: 9, PlainSize: 9},
		{At: PayloadStart + room - 16, StoredSize: 16, PlainSize: 99, Codec: codec.Zstd, Filter: codec.TwoPlanes},
		{At: 1<<32 - 16, StoredSize: 32, PlainSize: 99, Codec: codec.LZ4},
	} {
		raw := make([]byte, EntrySize)
		e.encode(raw)
		f.Add(raw, uint32(PayloadStart+room))
	}
	memory := make([]byte, PayloadStart+room)
	f.Fuzz(func(t *testing.T, table []byte, size uint32) {
		count := min(len(table)/EntrySize, MaxBlocks)
		table = table[:count*EntrySize]
		copy(memory, table)
		size = min(size, uint32(len(memory)))
		batch := &Batch{Entries: make([]Entry, count), Memory: memory[:size:size]}
		if batch.LoadTable() != nil {
			return
		}
		for _, e := range batch.Entries {
			if e.Kind == Hole {
				continue
			}
			// These are the conditions under which the index can decode a record again.
			require.Equal(t, Stored, e.Kind)
			require.NoError(t, codec.Setting{Codec: e.Codec, Level: codec.MinLevel}.Check())
			require.True(t, e.Filter.Known() && e.PlainSize <= codec.MaxBlockSize && e.At >= PayloadStart)
			require.True(t, len(batch.Payload(e)) > 0 && len(batch.Payload(e)) <= int(e.PlainSize))
		}
		clear(memory[:len(table)])
		require.NoError(t, batch.StoreTable())
		require.Equal(t, table, memory[:len(table)])
	})
}
