package volume

import (
	"bytes"
	"math/rand/v2"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/transfer"
)

// tallyEngine counts the bytes that it decodes, and those of them that come in batches larger than any read of these tests.
type tallyEngine struct {
	codec.CPU
	mu         sync.Mutex
	all, ahead int
}

const streamRead, streamFile = 128 << 10, 48 << 20

func (e *tallyEngine) Decompress(blocks []codec.Block) error {
	size := len(blocks) * testBlock
	e.mu.Lock()
	e.all += size
	if size > streamRead {
		e.ahead += size
	}
	e.mu.Unlock()
	return e.CPU.Decompress(blocks)
}

// inTurns returns the offsets that some readers read, if each reads the same number of bytes from its start and they take turns.
func inTurns(starts []int, length int) (offsets []int) {
	for at := 0; at < length; at += streamRead {
		for _, start := range starts {
			offsets = append(offsets, start+at)
		}
	}
	return offsets
}

func TestReadAheadFollowsEveryReaderOfAFileAndRepeatsNoWork(t *testing.T) {
	r, data := newRig(t, memdisk.New(256<<20)), bytes.Repeat(sample.Text.Make(1, 1<<20+7), streamFile>>20)[:streamFile]
	memory, err := NewMemory(256 << 20)
	require.NoError(t, err)
	r.options.Memory = memory
	t.Cleanup(func() {
		r.kill()
		memory.Free()
	})
	r.open()
	r.put("file", data)

	// tally opens the file for each read, as a mount without handles does.
	tally := func(offsets []int) *tallyEngine {
		r.remount()
		engine := new(tallyEngine)
		r.txn.Blocks.Engine = engine
		for _, offset := range offsets {
			got, err := r.read("file", int64(offset), streamRead)
			require.NoError(t, err)
			require.True(t, bytes.Equal(data[offset:][:streamRead], got))
		}
		r.remount()
		return engine
	}
	const part = streamFile / 4
	reordered := inTurns([]int{0}, streamFile)
	for i := 0; i < len(reordered); i += 4 {
		reordered[i], reordered[i+3] = reordered[i+3], reordered[i]
	}
	for name, offsets := range map[string][]int{
		"one reader":            inTurns([]int{0}, streamFile),
		"requests out of order": reordered,
		"a part for each":       inTurns([]int{0, part, 2 * part, 3 * part}, part),
		"pieces in turn":        append(inTurns([]int{0, part}, part), inTurns([]int{2 * part, 3 * part}, part)...),
		"the same bytes":        inTurns([]int{0, 0, 0}, streamFile),
		"the second half first": append(inTurns([]int{2 * part}, 2*part), inTurns([]int{0}, 2*part)...),
	} {
		engine := tally(offsets)
		require.LessOrEqual(t, engine.all, streamFile*21/20, name)
		require.Greater(t, engine.ahead, streamFile*9/10, name)
	}

	twice := tally(append(inTurns([]int{0}, streamFile), inTurns([]int{0}, streamFile)...))
	require.Greater(t, twice.ahead, twice.all*9/10)

	scattered := []int{3 * part, part / 2, 2 * part, 3*part - streamRead*8}
	require.Zero(t, tally(scattered).ahead)

	// Whatever the order, the bytes are right.
	shuffled := inTurns([]int{0}, streamFile)
	rand.New(rand.NewPCG(1, 2)).Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
	tally(shuffled)
}

// placeEngine counts the payloads that lie in page-locked memory, one after another as a GPU wants them.
type placeEngine struct {
	codec.CPU
	pinned         []byte
	inPlace, other int
}

func (e *placeEngine) Decompress(blocks []codec.Block) error {
	addressOf := func(bytes []byte) uintptr { return uintptr(unsafe.Pointer(&bytes[0])) }
	next := addressOf(blocks[0].Stored)
	for _, b := range blocks {
		if addressOf(b.Stored) == next && next-addressOf(e.pinned) < uintptr(len(e.pinned)) {
			e.inPlace++
		} else {
			e.other++
		}
		next += uintptr(transfer.Aligned(uint32(len(b.Stored))))
	}
	return e.CPU.Decompress(blocks)
}

func TestALargeReadPutsPayloadsWhereAGPUTakesThemWithoutACopy(t *testing.T) {
	r, data := openRig(t), sample.Text.Make(1, 1<<20)
	r.put("file", data)
	r.remount()
	engine := &placeEngine{pinned: r.options.Memory.BlockBuffers()}
	r.txn.Blocks.Engine = engine
	r.requireHas("file", data)
	require.Equal(t, []int{len(data) / testBlock, 0}, []int{engine.inPlace, engine.other})
}

func TestALongReaderGetsADeeperWindow(t *testing.T) {
	const mib, size, read, usualWindow = 1 << 20, 256 << 20, 128 << 20, 48 << 20
	engine, piece := &tallyEngine{}, bytes.Repeat([]byte{1}, mib)
	r := openWritebackRig(t, memdisk.New(1<<30), roomyBudget, engine)
	for at := int64(0); at < size; at += mib {
		require.NoError(t, r.write("file", at, piece))
	}
	r.remount()
	require.NoError(t, r.withFile("file", func(f *File) (err error) {
		for at := int64(0); at < read && err == nil; at += mib {
			_, err = f.ReadAt(piece, at)
		}
		return err
	}))
	// Closing the volume waits for its read-ahead.
	r.remount()
	ahead := engine.all/testBlock*codec.MaxBlockSize - read
	require.Greater(t, ahead, usualWindow)
	require.LessOrEqual(t, ahead, 2*usualWindow)
}
