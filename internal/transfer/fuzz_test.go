package transfer

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
)

func FuzzMessage(f *testing.F) {
	for _, r := range []Request{
		{Operation: Describe}, {Operation: Read, Count: MaxBlocks, First: 1<<64 - 1, Room: 1}, {Operation: Locate, Count: 1, Key: Key{1}},
		{Operation: Borrow, Count: 1, MaxBases: MaxBlocks, KeyCount: MaxKeys, SpanCount: MaxSpans}, {Operation: Write, RangeCount: 1 << 31},
	} {
		r.Version = Version
		m := Message{Request: r}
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
		if m.Operation != Describe && m.Operation != Identify {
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
		{At: PayloadStart, StoredSize: 1, PlainSize: 99, Codec: codec.Delta},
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
			require.True(t, e.Codec <= codec.Deflate || e.Codec <= codec.Delta && e.Filter == codec.NoFilter)
			require.True(t, e.Filter.Known() && e.PlainSize <= codec.MaxBlockSize && e.At >= PayloadStart)
			require.True(t, len(batch.Payload(e)) > 0 && len(batch.Payload(e)) <= int(e.PlainSize))
		}
		clear(memory[:len(table)])
		_, err := batch.StoreTables()
		require.NoError(t, err)
		require.Equal(t, table, memory[:len(table)])
	})
}

func FuzzSpansAndRanges(f *testing.F) {
	one := make([]byte, RangeSize)
	Range{Length: 9, Held: 1}.encode(one)
	f.Add(one, uint32(SpansStart))
	f.Add(slices.Concat([]byte{0, 0, 0, 0, 9}, make([]byte, SpanSize-5)), uint32(1<<32-1))
	memory := make([]byte, PayloadStart)
	f.Fuzz(func(t *testing.T, table []byte, at uint32) {
		table = table[:copy(memory[SpansStart:], table)]
		defer clear(memory[SpansStart:])
		batch := &Batch{Entries: make([]Entry, 3), Files: make([]uint64, 2), Memory: memory}
		if batch.LoadSpans(len(table)/SpanSize) == nil {
			var end int64
			for _, s := range batch.Spans {
				require.True(t, int64(s.At) >= end && s.File < 2 && s.Offset >= 0 && s.Offset+int64(s.Length) > s.Offset)
				end = int64(s.At) + int64(s.Length)
			}
		}
		if batch.LoadRanges(at, len(table)/RangeSize) != nil {
			return
		}
		for i, r := range batch.Ranges {
			require.True(t, r.Position < 3 && max(r.At, r.Offset, r.Length, r.At+r.Length, r.Offset+r.Length) <= codec.MaxBlockSize)
			raw := make([]byte, RangeSize)
			r.encode(raw)
			require.Equal(t, memory[int(at)+i*RangeSize:][:RangeSize], raw)
		}
	})
}

func FuzzKeys(f *testing.F) {
	f.Add(uint64(1), uint8(0))
	keys, others := NewKeys(Secret{1}), NewKeys(Secret{2})
	f.Fuzz(func(t *testing.T, handle uint64, bit uint8) {
		key := keys.Of(handle)
		require.Equal(t, handle, keys.Handle(key))
		require.Zero(t, others.Handle(key))
		key[bit/8%16] ^= 1 << (bit % 8)
		require.Zero(t, keys.Handle(key))
	})
}
