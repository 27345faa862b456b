package redo

import (
	"math"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/kept"
)

const testBuffers, testBlock = 128, 4096

// filled returns a value in which every field differs from zero and from the others, except for the named ones. A field that is added
// to the type therefore fails the round trip until the log has it too.
func filled[T any](t testing.TB, except ...string) (value T) {
	next := 1
	var fill func(reflect.Value)
	fill = func(v reflect.Value) {
		next++
		switch {
		case v.Type() == reflect.TypeFor[time.Time]():
			v.Set(reflect.ValueOf(time.Unix(-int64(next)<<40, int64(next))))
		case v.Kind() == reflect.Struct:
			for i := range v.NumField() {
				fill(v.Field(i))
			}
		case v.Kind() == reflect.Array:
			for i := range v.Len() {
				fill(v.Index(i))
			}
		case v.CanInt():
			v.SetInt(int64(next))
		case v.CanUint():
			v.SetUint(uint64(next))
		case v.Kind() == reflect.Bool:
			v.SetBool(true)
		default:
			require.Equal(t, reflect.String, v.Kind())
			v.SetString(string(rune('a' + next)))
		}
	}
	v := reflect.ValueOf(&value).Elem()
	fill(v)
	for _, name := range except {
		v.FieldByName(name).SetZero()
	}
	return value
}

// everyKind returns a record with every kind of operation but a Gap, and those operations.
func everyKind(t testing.TB) (r Record, ops []Op) {
	// A commit sets the fields that are left out, except for Depth, which a replay finds again.
	inode := filled[index.Inode](t, "DataBytes", "StoredBytes")
	block := filled[index.Block](t, "Depth", "AloneSize", "File", "Number", "Dependants")
	block.References = 1
	entry, buffered := filled[index.Entry](t), filled[BufferedBlock](t)
	r.Inode(7, &inode, true, false)
	r.SetEntry(7, entry)
	r.DeleteEntry(7, entry)
	r.SetXattr(7, "name", []byte("value"))
	r.DeleteXattr(7, "name")
	r.Hole(7, 3, math.MaxInt64)
	r.Buffered(7, 3, buffered)
	r.Stored(7, 3, &block)
	r.Shared(7, 3, 9)
	r.WrittenBack(5, &index.Block{})
	r.Pending(7)
	r.Claim(11)
	r.Undo(5, 6, 1, testBlock)
	r.begin(Request).uint(9)
	return r, []Op{
		{Kind: Inode, Ino: 7, Inode: inode, Deleted: true},
		{Kind: SetEntry, Ino: 7, Entry: entry},
		{Kind: DeleteEntry, Ino: 7, Entry: entry},
		{Kind: SetXattr, Ino: 7, Name: "name", Value: []byte("value")},
		{Kind: DeleteXattr, Ino: 7, Name: "name"},
		{Kind: Hole, Ino: 7, Number: 3, End: math.MaxInt64},
		{Kind: Buffered, Ino: 7, Number: 3, BufferedBlock: buffered},
		{Kind: Stored, Ino: 7, Number: 3, Block: block},
		{Kind: Shared, Ino: 7, Number: 3, ID: 9},
		{Kind: WrittenBack, BufferedBlock: BufferedBlock{Buffer: 5}},
		{Kind: Pending, Ino: 7},
		{Kind: Claim, Claim: 11},
		{Kind: Undo, BufferedBlock: BufferedBlock{Buffer: 5, Length: testBlock}, Spare: 6, From: 1},
		{Kind: Request, ID: 9},
	}
}

func TestRecordKeepsEveryField(t *testing.T) {
	record, want := everyKind(t)
	var got []Op
	require.NoError(t, parse(record.bytes, testBuffers, testBlock, func(op *Op) error {
		op.raw = nil
		got = append(got, *op)
		return nil
	}))
	require.Equal(t, want, got)
}

func FuzzParse(f *testing.F) {
	record, _ := everyKind(f)
	f.Add(record.bytes)
	f.Fuzz(func(t *testing.T, records []byte) {
		length := 0
		err := parse(records, testBuffers, testBlock, func(op *Op) error {
			length += len(op.raw)
			require.Less(t, max(uint(op.Buffer), uint(op.Spare)), uint(testBuffers))
			require.LessOrEqual(t, uint(op.From), uint(op.Length))
			require.LessOrEqual(t, max(uint(op.Length), uint(op.Block.StoredSize), uint(op.Block.PlainSize)), uint(testBlock))
			require.GreaterOrEqual(t, min(op.Number, op.End, op.Claim, op.Inode.Size, op.Block.Offset), int64(0))
			return nil
		})
		require.True(t, err != nil || length == len(records))
	})
}

// recoverLog opens the log in some memory, for a store that is at the given commit.
func recoverLog(t *testing.T, memory *kept.Memory, last uint64) *Log {
	l, err := Open(Config{Memory: memory, Store: blockstore.Superblock{BlockSize: testBlock}, Buffers: make([]byte, testBuffers*testBlock)})
	require.NoError(t, err)
	t.Cleanup(l.Unmap)
	require.NoError(t, l.Inspect(last, func() ([][]byte, error) { return nil, nil }))
	require.NoError(t, l.Resume(last))
	return l
}

func newMemory(t *testing.T) *kept.Memory {
	memory, err := kept.New()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, memory.Close()) })
	return memory
}

func TestEpochThatOutgrowsItsRegionIsRefusedUntilItsCommit(t *testing.T) {
	for _, commits := range []bool{false, true} {
		memory := newMemory(t)
		l, value, last := recoverLog(t, memory, 1), make([]byte, 1<<20), uint64(1)
		var record Record
		for range 2 + len(l.Current().bytes)/len(value) {
			record.SetXattr(1, "name", value)
			l.Current().Publish(&record)
		}
		l.EndEpoch()
		if commits {
			last++
			l.Committed(last)
			require.NoError(t, recoverLog(t, memory, last).Loss())
		} else {
			require.ErrorContains(t, recoverLog(t, memory, last).Loss(), "outgrew")
		}
	}
}

func TestDraftOfAReceiptCountsOnlyWithItsRecord(t *testing.T) {
	memory := newMemory(t)
	l := recoverLog(t, memory, 1)
	logged, unlogged := kept.Request{ID: 2}, kept.Request{ID: 4}
	require.True(t, memory.DraftReceipt(&logged, 7))
	require.True(t, memory.DraftReceipt(&unlogged, 8))
	l.Current().Publish(new(Record).begin(Request).uint(logged.ID))
	// The second recovery no longer finds the request in the log.
	for range 2 {
		require.NoError(t, recoverLog(t, memory, 1).Loss())
		ino, applied := memory.Applied(&kept.Request{ID: logged.ID})
		require.True(t, applied)
		require.EqualValues(t, 7, ino)
		_, applied = memory.Applied(&kept.Request{ID: unlogged.ID})
		require.False(t, applied)
	}
}

func TestReceiptsThatNobodyAsksForMakeRoom(t *testing.T) {
	memory, id := newMemory(t), uint64(0)
	for range 20 {
		l := recoverLog(t, memory, 1)
		require.NoError(t, l.Loss())
		_, applied := memory.Applied(&kept.Request{ID: id})
		require.Equal(t, id > 0, applied)
		for range 1000 {
			id += 2
			l.Current().PublishWithReceipt(new(Record), &kept.Request{ID: id}, 1)
		}
	}
}
