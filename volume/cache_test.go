package volume

import (
	"bytes"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// keepingEngine keeps the memory that it is asked to decode into, as a device that has hung does.
type keepingEngine struct {
	codec.CPU
	kept *[][]byte
}

func (e keepingEngine) Decompress(blocks []codec.Block) error {
	for i := range blocks {
		clear(blocks[i].Plain)
		*e.kept, blocks[i].Plain = append(*e.kept, blocks[i].Plain), make([]byte, len(blocks[i].Plain))
	}
	return e.CPU.Decompress(blocks)
}

func TestMemoryThatAnEngineKeepsIsNeverUsedAgain(t *testing.T) {
	r, data := openRig(t), sample.Text.Make(1, 10*testBlock)
	r.put("file", data)
	var kept [][]byte
	r.txn.Blocks.Engine = keepingEngine{kept: &kept}
	r.requireHas("file", data)
	r.txn.Blocks.Engine = codec.CPU{}
	r.requireHas("file", data)
	require.Len(t, kept, 10)
	for _, buffer := range kept {
		require.Equal(t, make([]byte, len(buffer)), buffer)
	}
}

// lyingEngine spoils each block that it may leave unchecked.
type lyingEngine struct {
	codec.CPU
	lies, distrusted atomic.Int64
}

func (e *lyingEngine) Distrust() { e.distrusted.Add(1) }

func (e *lyingEngine) Decompress(blocks []codec.Block) (err error) {
	for i := 0; i < len(blocks) && err == nil; i++ {
		unchecked := blocks[i].Unchecked
		err = e.CPU.Decompress(blocks[i : i+1])
		if unchecked {
			blocks[i].Plain[100]++
			blocks[i].Unchecked = true
			e.lies.Add(1)
		}
	}
	return err
}

// requireHasBesideOtherReaders reads a file in two halves, while two other sequential readers are active.
func (r *rig) requireHasBesideOtherReaders(name string, want []byte) {
	for _, offset := range []int{0, len(want) / 2} {
		r.txn.Blocks.NewStream().Share()
		r.txn.Blocks.NewStream().Share()
		got, err := r.read(name, int64(offset), len(want)/2)
		require.NoError(r.t, err)
		require.True(r.t, bytes.Equal(want[offset:][:len(want)/2], got), "%s has other bytes", name)
	}
}

func TestWhatIsReadAheadIsCheckedBeforeItIsUsed(t *testing.T) {
	r, data, engine := openRig(t), sample.Text.Make(1, 1<<20), new(lyingEngine)
	r.put("file", data)
	r.txn.Blocks.Engine = engine
	r.requireHasBesideOtherReaders("file", data)
	require.Positive(t, engine.lies.Load())
	require.Equal(t, engine.lies.Load(), engine.distrusted.Load())
}

func TestAClientsPayloadNeverDiscreditsTheEngine(t *testing.T) {
	r, data, engine := openRig(t), sample.Text.Make(1, 1<<20), new(lyingEngine)
	r.put("file", make([]byte, len(data)))
	require.NoError(t, r.withFile("file", func(f *File) error { return f.private().WriteStored(batchOf(t, 0, data, codec.Zstd)) }))
	r.remount()
	r.txn.Blocks.Engine = engine
	r.requireHasBesideOtherReaders("file", data)
	require.Positive(t, engine.lies.Load())
	require.Zero(t, engine.distrusted.Load())
}
