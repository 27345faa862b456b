package volume

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/recompress"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// hookedEngine calls a function before each batch that it decodes.
type hookedEngine struct {
	codec.CPU
	before atomic.Pointer[func([]codec.Block)]
}

func (e *hookedEngine) Decompress(batch []codec.Block) error {
	if hook := e.before.Load(); hook != nil {
		(*hook)(batch)
	}
	return e.CPU.Decompress(batch)
}

func (r *rig) openForDeltas() *rig {
	r.options.Setting = codec.Default()
	r.open()
	require.NoError(r.t, r.private().EnableFeatures(features.Of(features.Deltas)))
	return r
}

func openRigForDeltas(t tester) *rig { return newRig(t, memdisk.New(256<<20)).openForDeltas() }

func (r *rig) inoOf(name string) vfs.Ino {
	attr, err := r.Lookup(Root, name)
	require.NoError(r.t, err)
	r.Forget(attr.Ino, 1)
	return vfs.Ino(attr.Ino)
}

// refsOf returns the blocks of a committed file without holes.
func (r *rig) refsOf(name string) (refs []blocks.Ref) {
	require.NoError(r.t, r.files.EachBlock(r.inoOf(name), func(_ int64, b blocks.Ref) error {
		refs = append(refs, b)
		return nil
	}))
	return refs
}

func (r *rig) encodeAgainst(name, base string, shift int) []recompress.Replacement {
	return r.encodeFileAgainst(Ino(r.inoOf(name)), Ino(r.inoOf(base)), int64(shift))
}

func (r *rig) replacePayloads(batch []recompress.Replacement) (changed int) {
	require.NoError(r.t, r.recompressor.Rewrite(background, func(w *recompress.Rewriter) (err error) {
		changed, err = w.Replace(background, batch)
		return err
	}))
	return changed
}

func (r *rig) storeAgainst(name, base string, shift int) (changed int) {
	return r.replacePayloads(r.encodeAgainst(name, base, shift))
}

// depthsOf returns the distinct depths of a file's blocks.
func (r *rig) depthsOf(name string) (depths []int) {
	for _, b := range r.refsOf(name) {
		depths = append(depths, int(b.Depth))
	}
	slices.Sort(depths)
	return slices.Compact(depths)
}

// putChain stores the files a, b and c, each as a delta of the one before, from which it is offset by a shift.
func (r *rig) putChain(blockCount, shift int) map[string][]byte {
	files := map[string][]byte{"a": sample.BF16.Weights(1, blockCount*testBlock+2*shift)}
	files["b"] = sample.BF16.Next(2, files["a"], 0.01)[shift:]
	files["c"] = sample.BF16.Next(3, files["b"], 0.01)[shift:]
	for _, name := range []string{"a", "b", "c"} {
		r.put(name, files[name])
	}
	r.storeAgainst("b", "a", shift)
	r.storeAgainst("c", "b", shift)
	require.Equal(r.t, []int{2}, r.depthsOf("c"))
	return files
}

// requireExactLinks compares the dependants of all blocks, and the table of links, with the deltas that exist.
func (r *rig) requireExactLinks() {
	x := r.txn.Index
	counted, recorded, links := map[index.BlockID]uint64{}, map[index.BlockID]uint64{}, map[index.Link]uint64{}
	require.NoError(r.t, x.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		for _, base := range b.Bases.Blocks() {
			counted[base]++
			links[index.Link{Bases: index.GroupOf(base), Deltas: index.GroupOf(id)}]++
		}
		if b.Dependants > 0 {
			recorded[id] = b.Dependants
		}
		return nil
	}))
	require.Equal(r.t, counted, recorded)
	stored := map[index.Link]uint64{}
	for bases := range index.GroupOf(r.txn.State().LastBlock) + 1 {
		require.NoError(r.t, x.DependentGroups(bases, func(deltas index.Group) (err error) {
			link := index.Link{Bases: bases, Deltas: deltas}
			stored[link], err = x.LinkCount(link)
			return err
		}))
	}
	require.Equal(r.t, links, stored)
}

func (r *rig) requireExactStoredSize(name string) {
	var sum int64
	for _, b := range r.refsOf(name) {
		sum += int64(b.StoredSize)
	}
	inode, _, err := r.txn.Index.Inode(r.inoOf(name).InIndex())
	require.NoError(r.t, err)
	require.Equal(r.t, sum, inode.StoredBytes, name)
}

func (r *rig) deleteFiles(names ...string) {
	for _, name := range names {
		require.NoError(r.t, r.Remove(Root, name, false))
	}
	require.NoError(r.t, r.Settle())
}

func TestDeltasOutliveTheirBasesAndFreeThemInTheEnd(t *testing.T) {
	for _, shift := range []int{0, 1000} {
		r := openRigForDeltas(t)
		// The files are larger than the scratch memory, and span several groups of ids.
		files := r.putChain(700, shift)
		for name, data := range files {
			r.requireHas(name, data)
			r.requireExactStoredSize(name)
		}
		r.requireExactLinks()

		require.NoError(t, r.write("a", 0, make([]byte, len(files["a"]))))
		r.deleteFiles("b")
		r.remount()
		r.requireHas("c", files["c"])
		r.requireExactLinks()

		copy(files["c"][testBlock-3:], "across two deltas")
		require.NoError(t, r.write("c", testBlock-3, []byte("across two deltas")))
		require.NoError(t, r.Sync())
		r.requireHas("c", files["c"])
		r.deleteFiles("c")
		require.Zero(t, r.txn.State().StoredBytes)
		r.requireExactLinks()
	}
}

func TestBaseBytesAreAssembledFromScatteredRanges(t *testing.T) {
	r := openRigForDeltas(t)
	source := sample.BF16.Weights(1, 8*testBlock)
	r.put("base", source)
	bases, base := r.refsOf("base"), make([]byte, testBlock)
	var ranges []index.BaseRange
	for i, number := range []int{7, 0, 3, 3, 1, 6, 2, 5} {
		ranges = append(ranges, index.BaseRange{At: uint32(10 + 510*i), Length: 500, Block: bases[number].ID, Offset: uint32(100 * i)})
		copy(base[10+510*i:], source[number*testBlock+100*i:][:500])
	}
	r.put("file", base)
	payloads, err := r.txn.Blocks.Compress([]blocks.Plain{{
		Bytes: base, Checksum: codec.Checksum(base), Setting: codec.Default(), Base: base, Bases: index.BasesOf(ranges),
	}}, make([]byte, testBlock))
	require.NoError(t, err)
	require.Equal(t, 1, r.replacePayloads([]recompress.Replacement{{ID: r.refsOf("file")[0].ID, Payload: payloads[0]}}))
	require.EqualValues(t, 1, r.refsOf("file")[0].StoredSize)
	r.requireHas("file", base)
	r.requireExactLinks()

	agree, err := r.txn.Blocks.DecodeEverywhere(r.refsOf("file"), [][]byte{base})
	require.NoError(t, err)
	require.Equal(t, []bool{true}, agree)
}

func TestABatchOfDeltasTakesOneEngineCallForEachDepth(t *testing.T) {
	r, engine := newRig(t, memdisk.New(64<<20)), new(hookedEngine)
	r.options.Engine = engine
	files := r.openForDeltas().putChain(20, 1000)
	var sizes []int
	engine.before.Store(new(func(batch []codec.Block) { sizes = append(sizes, len(batch)) }))
	var plain []byte
	for _, result := range r.txn.Blocks.Decode(r.refsOf("c"), make([]byte, 20*testBlock)) {
		require.NoError(t, result.Err)
		plain = append(plain, result.Plain...)
	}
	require.True(t, bytes.Equal(files["c"], plain))
	require.Len(t, sizes, 3)
	require.Equal(t, 21+21+20, sizes[0]+sizes[1]+sizes[2], "each block is decoded once")
}

func TestACommitRefusesDeltasThatBreakTheRules(t *testing.T) {
	r := openRigForDeltas(t)
	files := r.putChain(4, 0)
	r.put("d", files["c"])
	r.put("gone", files["c"])
	ofGone := r.encodeAgainst("d", "gone", 0)
	r.deleteFiles("gone")
	require.Zero(t, r.replacePayloads(ofGone), "the base is gone")
	require.Zero(t, r.storeAgainst("d", "d", 0), "a block is its own base")
	require.Zero(t, r.storeAgainst("d", "c", 0), "the base is too deep")
	require.Zero(t, r.storeAgainst("a", "b", 0), "a cycle")
	require.Zero(t, r.storeAgainst("a", "d", 0), "a base gets deeper")

	require.Equal(t, 4, r.storeAgainst("b", "d", 0), "a base keeps its depth")
	require.Equal(t, 4, r.storeAgainst("c", "a", 0))
	require.Equal(t, []int{1}, r.depthsOf("c"))
	require.NoError(t, r.Failure())
	r.requireExactLinks()
	for name, data := range files {
		r.requireHas(name, data)
	}
}

func TestANewDeltaAndAJobCannotBothHaveTheirWay(t *testing.T) {
	r := openRigForDeltas(t)
	files := r.putChain(2, 0)
	r.put("x", files["b"])
	r.put("y", files["b"])
	deeper, newDeltas := r.encodeAgainst("x", "b", 0), r.encodeAgainst("y", "x", 0)
	hold := func(i int) error {
		return r.txn.Update(background, 0, func(e *txn.Epoch) error { return e.HoldBases(&newDeltas[i].Payload.Block) })
	}
	// The next epoch is open while a commit runs.
	require.NoError(t, r.commit(func(e *txn.Edit) error {
		require.NoError(t, hold(0))
		for i, want := range []uint64{0, 1} {
			references, err := e.ReplacePayload(deeper[i].ID, deeper[i].Payload.Block)
			require.NoError(t, err)
			require.Equal(t, want, references)
		}
		require.ErrorIs(t, hold(1), txn.ErrBadBase)
		return nil
	}))
	require.EqualValues(t, 1, newDeltas[0].Payload.Depth)
}

func TestRecompressionKeepsDeltasUnlessTheSettingForbidsThem(t *testing.T) {
	r := openRigForDeltas(t)
	files := r.putChain(8, 1000)
	recompressAs := func(setting codec.Setting) {
		r.options.Setting = setting
		r.remount()
		_, err := r.Recompress([]Ino{Root}, nil)
		require.NoError(t, err)
		for name, data := range files {
			r.requireHas(name, data)
			r.requireExactStoredSize(name)
		}
		r.requireExactLinks()
	}
	higher := codec.Setting{Codec: codec.Zstd, Level: 5, Filter: true}
	recompressAs(higher)
	require.Equal(t, []int{2}, r.depthsOf("c"))
	require.Equal(t, index.RecipeOf(r.txn.Blocks.Effective(higher)), r.refsOf("a")[0].Recipe)

	recompressAs(codec.Setting{Codec: codec.Zstd, Level: 5})
	require.Equal(t, []int{0}, r.depthsOf("b"))
	require.Equal(t, []int{0}, r.depthsOf("c"))
}

func TestFloatsComeOnlyWithTheirFeature(t *testing.T) {
	r := newRig(t, memdisk.New(64<<20))
	r.options.Setting = codec.Setting{Codec: codec.Zstd, Level: codec.DefaultLevel, Filter: true, Floats: true}
	r.open()
	data := sample.BF16.Weights(1, testBlock)
	r.put("a", data)
	r.put("b", data)
	require.Equal(t, codec.Zstd, r.refsOf("a")[0].Codec)
	require.Equal(t, index.RecipeOf(codec.Default()), r.refsOf("a")[0].Recipe)

	require.NoError(t, r.private().EnableFeatures(features.Of(features.Floats)))
	outcome, err := r.Recompress([]Ino{Root}, nil)
	require.NoError(t, err)
	require.EqualValues(t, 2, outcome.Changed)
	require.NotEqual(t, codec.Delta, r.encodeAgainst("b", "a", 0)[0].Payload.Codec)
}

func TestADamagedBaseIsDamageOfItsDeltas(t *testing.T) {
	r := openRigForDeltas(t)
	files := r.putChain(4, 0)
	base := r.refsOf("a")[1]
	r.flip(blockstore.Segment, base.Segment, int(base.Offset)+5)
	r.remount()
	for number, result := range r.txn.Blocks.Decode(r.refsOf("c"), make([]byte, 4*testBlock)) {
		if number != 1 {
			require.NoError(t, result.Err)
			continue
		}
		require.True(t, r.txn.Blocks.ProvesDamage(result.Err))
		require.ErrorContains(t, result.Err, fmt.Sprintf("its base, block %d:", base.ID))
	}
	r.flip(blockstore.Segment, base.Segment, int(base.Offset)+5)
	r.requireHas("c", files["c"])

	r.spoilIndex(func(_ *index.Batch, table *index.BlockTable) { require.NoError(t, table.Set(base.ID, index.Block{})) })
	result := r.txn.Blocks.Decode(r.refsOf("c")[1:2], make([]byte, testBlock))[0]
	require.True(t, r.txn.Blocks.ProvesDamage(result.Err))
	require.ErrorContains(t, result.Err, fmt.Sprintf("its base, block %d:", base.ID))
}

func TestAReadFollowsADeltaThatWasRewrittenSinceItsLookup(t *testing.T) {
	r := openRigForDeltas(t)
	files := r.putChain(4, 1000)
	r.put("other", files["c"])
	stale, ofDeleted := r.refsOf("c"), r.refsOf("b")
	rewritten := r.encodeAgainst("c", "other", 0)
	r.remount()
	read := r.txn.Blocks.StartRead([]blocks.Part{{Ref: stale[0], Length: testBlock}})
	r.replacePayloads(rewritten)
	r.deleteFiles("a", "b")
	require.NoError(t, read.Wait(background))
	require.Equal(t, files["c"][:testBlock], read.Parts[0].Bytes())
	read.Release()

	require.NoError(t, r.Compact())
	for number, result := range r.txn.Blocks.Decode(stale, make([]byte, 4*testBlock)) {
		require.NoError(t, result.Err)
		require.Equal(t, files["c"][number*testBlock:][:testBlock], result.Plain)
	}
	require.ErrorIs(t, r.txn.Blocks.Decode(ofDeleted[:1], make([]byte, testBlock))[0].Err, blocks.ErrFreed)
}

func TestAFollowerFindsBasesThatHaveMovedOrGone(t *testing.T) {
	writer := newObjectRig(t, memdisk.NewWriteOnce(64<<20)).openForDeltas()
	files := writer.putChain(8, 1000)
	writer.put("other", files["c"])
	require.NoError(t, writer.Compact())
	for _, change := range []func(){
		func() {
			// Recompression moves only the block that is no delta.
			writer.options.Setting.Level++
			writer.remount()
			_, err := writer.Recompress([]Ino{Root}, nil)
			require.NoError(t, err)
		},
		func() {
			writer.storeAgainst("c", "other", 0)
			writer.deleteFiles("a", "b")
		},
	} {
		follower := readerOn(t, writer)
		follower.open()
		change()
		require.NoError(t, writer.Compact())
		follower.requireHas("c", files["c"])
	}
}

func TestAnEngineThatKeepsTheMemoryOfBasesCannotSpoilARead(t *testing.T) {
	r, engine := newRig(t, memdisk.New(64<<20)), new(hookedEngine)
	r.options.Engine = engine
	files := r.openForDeltas().putChain(100, 1000)
	var kept [][]byte
	engine.before.Store(new(func(batch []codec.Block) {
		for _, memory := range kept {
			clear(memory)
		}
		if batch[0].Codec != codec.Delta && len(kept) == 0 {
			for i := range batch {
				kept, batch[i].Plain = append(kept, batch[i].Plain), make([]byte, len(batch[i].Plain))
			}
		}
	}))
	for number, result := range r.txn.Blocks.Decode(r.refsOf("c"), make([]byte, 100*testBlock)) {
		require.NoError(t, result.Err)
		require.True(t, bytes.Equal(files["c"][number*testBlock:][:testBlock], result.Plain))
	}
	require.NotEmpty(t, kept)
}

func TestReadsOfDeltasAreRightWhileTheirBasesComeAndGo(t *testing.T) {
	r := openRigForDeltas(t)
	data := sample.BF16.Weights(1, 150*testBlock)
	r.put("file", data)
	ino := r.inoOf("file")
	readAll := func() error {
		var refs []blocks.Ref
		err := r.files.EachBlock(ino, func(_ int64, b blocks.Ref) error {
			refs = append(refs, b)
			return nil
		})
		for number, result := range r.txn.Blocks.Decode(refs, make([]byte, len(data))) {
			if result.Err != nil || !bytes.Equal(result.Plain, data[number*testBlock:][:testBlock]) {
				return fmt.Errorf("block %d is wrong: %w", number, result.Err)
			}
		}
		return err
	}
	var readers sync.WaitGroup
	var done atomic.Bool
	errs := make([]error, 3)
	for i := range errs {
		readers.Go(func() {
			for !done.Load() && errs[i] == nil {
				errs[i] = readAll()
			}
		})
	}
	for round := range 12 {
		r.put("base", append(make([]byte, 2*round), sample.BF16.Next(uint64(round), data, 0.01)...))
		require.Equal(t, 150, r.storeAgainst("file", "base", 2*round))
		r.deleteFiles("base")
		if round%2 == 0 {
			require.NoError(t, r.Compact())
		}
	}
	done.Store(true)
	readers.Wait()
	require.NoError(t, errors.Join(errs...))
	r.requireExactLinks()
}
