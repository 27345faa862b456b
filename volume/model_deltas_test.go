package volume

import (
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/recompress"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/vfs"
)

// storedBlocks returns a file's committed blocks with their bytes, by number.
func (r *rig) storedBlocks(ino Ino) (refs map[int64]blocks.Ref, plain map[int64][]byte) {
	refs, plain = map[int64]blocks.Ref{}, map[int64][]byte{}
	require.NoError(r.t, r.files.EachBlock(vfs.Ino(ino), func(number int64, b blocks.Ref) error {
		result := r.txn.Blocks.Decode([]blocks.Ref{b}, make([]byte, testBlock))[0]
		refs[number], plain[number] = b, result.Plain
		return result.Err
	}))
	return refs, plain
}

// encodeFileAgainst encodes each block of a file against the bytes that lie shift further on in a base file.
func (r *rig) encodeFileAgainst(file, base Ino, shift int64) (batch []recompress.Replacement) {
	refs, plain := r.storedBlocks(file)
	baseRefs, basePlain := r.storedBlocks(base)
	for _, number := range slices.Sorted(maps.Keys(refs)) {
		data, start := plain[number], number*testBlock+shift
		block := blocks.Plain{Bytes: data, Checksum: codec.Checksum(data), Setting: codec.Default(), Base: make([]byte, len(data))}
		var ranges []index.BaseRange
		for at := start / testBlock; at <= start/testBlock+1; at++ {
			from, to := max(start, at*testBlock), min(start+int64(len(data)), at*testBlock+int64(len(basePlain[at])))
			if from < to {
				copy(block.Base[from-start:to-start], basePlain[at][from%testBlock:])
				ranges = append(ranges, index.BaseRange{
					At: uint32(from - start), Length: uint32(to - from), Block: baseRefs[at].ID, Offset: uint32(from % testBlock),
				})
			}
		}
		block.Bases = index.BasesOf(ranges)
		payloads, err := r.txn.Blocks.Compress([]blocks.Plain{block}, make([]byte, len(data)))
		require.NoError(r.t, err)
		batch = append(batch, recompress.Replacement{ID: refs[number].ID, Payload: payloads[0], File: vfs.Ino(file), Number: number})
	}
	return batch
}

// census counts a volume's blocks of the kinds that floats and deltas bring.
type census struct{ floats, deltas, deep, stranded int }

func (c *census) add(more census) {
	*c = census{c.floats + more.floats, c.deltas + more.deltas, c.deep + more.deep, c.stranded + more.stranded}
}

func (r *rig) census() (c census) {
	count := func(counter *int, is bool) {
		if is {
			*counter++
		}
	}
	require.NoError(r.t, r.txn.Index.Blocks(0, index.LastPossibleBlock, func(_ index.BlockID, b index.Block) error {
		count(&c.floats, b.Codec == codec.Float)
		count(&c.deltas, b.Codec == codec.Delta)
		count(&c.deep, b.Depth == index.MaxDepth)
		count(&c.stranded, b.IsStranded())
		return nil
	}))
	return c
}

// hasDeltas enables the feature in a store that lacks it, and then returns false, since that is a step of its own.
func (w *workload) hasDeltas() bool {
	if w.private().Features().Has(features.Deltas) {
		return true
	}
	w.durably(w.private().EnableFeatures(features.Of(features.Deltas)))
	return false
}

func (w *workload) writeAt(p *plainFile, file *File, at int, data []byte) (written bool) {
	written = w.expect(file.WriteAt(data, int64(at)), refusalOfWrite(p, at))
	if written {
		p.resize(max(len(p.data), at+len(data)))
		copy(p.data[at:], data)
	}
	return written
}

// weights are in bf16, since blocks as small as the model's seldom get the float codec for another format.
func (w *workload) weights() []byte {
	return sample.BF16.Weights(uint64(w.pick(100)), 4*testBlock+w.length())
}

// derive makes any file a later checkpoint of any other, which may be in a snapshot or be the same file.
func (w *workload) derive() {
	if w.hasDeltas() {
		w.onSource(func(source *plainFile, base *File) {
			w.onFile(func(p *plainFile, file *File) { w.deriveFrom(source, base.Attr().Ino, p, file) })
		})
	}
}

// train overwrites three files in turn, each with a later checkpoint of the one before. That makes the chains and the
// stranded bases which random pairs of files seldom do.
func (w *workload) train() {
	name, previous := checkpointName(w.checkpoints), w.root.children[checkpointName(w.checkpoints+2)]
	p := w.root.children[name]
	switch {
	case !w.hasDeltas():
	case p == nil:
		w.createIn(w.root, name, &plainFile{mode: syscall.S_IFREG | 0o640})
	case w.pick(10) == 0:
		w.removeCheckpoint(w.checkpoints)
	default:
		w.checkpoints++
		file, err := w.OpenFile(p.ino)
		require.NoError(w.t, err)
		defer file.Close()
		if previous == nil || len(previous.data) < testBlock || w.pick(6) == 0 {
			w.writeAt(p, file, 0, w.weights())
		} else {
			w.deriveFrom(previous, previous.ino, p, file)
		}
	}
}

func checkpointName(number int) string { return fmt.Sprint("checkpoint", number%3) }

func (w *workload) removeCheckpoint(number int) { w.removeFrom(w.root, checkpointName(number), false) }

// deriveFrom writes a file's bytes with few changes to another, and stores them as deltas.
func (w *workload) deriveFrom(source *plainFile, base Ino, p *plainFile, file *File) {
	shift := min([]int{0, 0, 6, testBlock}[w.pick(4)], len(source.data))
	data := slices.Clone(source.data[shift:min(len(source.data), shift+4*testBlock)])
	for at, gap := 0, []int{len(data), 50, 500}[w.pick(3)]; at+gap < len(data); at += gap {
		data[at] ^= 1
	}
	if len(data) == 0 || !w.writeAt(p, file, 0, data) {
		return
	}
	w.durably(w.Sync())
	switch {
	case shift == 0 && w.pick(2) == 0:
		_, err := w.Delta([]Ino{p.ino}, base, nil)
		require.NoError(w.t, err)
	case w.pick(4) > 0 || vfs.Ino(base).InSnapshot():
		// Unlike the job, this leaves it to the commit to refuse a chain that is too long.
		w.replacePayloads(w.encodeFileAgainst(p.ino, base, int64(shift)))
	default:
		// The commit must also refuse the half of these that would close a cycle.
		w.replacePayloads(append(w.encodeFileAgainst(p.ino, base, int64(shift)), w.encodeFileAgainst(base, p.ino, 0)...))
	}
}
