package volume

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
)

// countedFile is what quotas see of a file or a directory.
type countedFile struct {
	parent      Ino
	name        string
	uid, gid    uint32
	isDirectory bool
	size        int
	// blocks has the plain size of each block, or zero for a hole.
	blocks [8]int
}

func (f countedFile) amount() quota.Amount {
	amount := quota.Amount{Files: 1}
	for _, size := range f.blocks {
		amount.Bytes += int64(size)
	}
	return amount
}

// countedTree is the model of quotas. It adds up all files whenever it is asked.
type countedTree map[Ino]countedFile

// above lists a directory and those above it.
func (t countedTree) above(dir Ino) (all []Ino) {
	for ; dir != 0; dir = t[dir].parent {
		all = append(all, dir)
	}
	return all
}

func (t countedTree) usage() map[quota.Key]quota.Amount {
	used := map[quota.Key]quota.Amount{}
	for _, f := range t {
		keys := quota.Owner{UID: f.uid, GID: f.gid}.Keys()
		for _, dir := range t.above(f.parent) {
			keys = append(keys, directoryQuota(dir))
		}
		for _, key := range keys {
			used[key] = used[key].Plus(f.amount())
		}
	}
	return used
}

// quotaWorkload changes a volume and the model alike. The volume must refuse exactly the changes that take a quota past a limit.
type quotaWorkload struct {
	keptRig
	random    *rand.Rand
	tree      countedTree
	limits    map[quota.Key]quota.Amount
	snapshots map[string]countedTree
	names     int
	// outcomes counts what the steps have met.
	outcomes map[string]int
}

// pick returns zero if there is no such file.
func (w *quotaWorkload) pick(isDirectory bool) Ino {
	inos := slices.DeleteFunc(slices.Sorted(maps.Keys(w.tree)), func(ino Ino) bool { return w.tree[ino].isDirectory != isDirectory })
	if len(inos) == 0 {
		return 0
	}
	return inos[w.random.IntN(len(inos))]
}

func (w *quotaWorkload) pickAny() Ino { return cmp.Or(w.pick(w.random.IntN(2) == 0), Root) }

func (w *quotaWorkload) newName() string {
	w.names++
	return fmt.Sprint("n", w.names)
}

func (w *quotaWorkload) quotaOver(dir Ino) Ino {
	for _, above := range w.tree.above(dir) {
		if _, has := w.limits[directoryQuota(above)]; has {
			return above
		}
	}
	return 0
}

// expect checks the outcome of a call that was to turn a file into another.
func (w *quotaWorkload) expect(step string, ino Ino, changed countedFile, got error) {
	after := maps.Clone(w.tree)
	after[ino] = changed
	was, is := w.tree.usage(), after.usage()
	var want error
	for key, limit := range w.limits {
		if is[key].Bytes > max(was[key].Bytes, limit.Bytes) || is[key].Files > max(was[key].Files, limit.Files) {
			want = errOverQuota
		}
	}
	require.Equal(w.t, want, got, step)
	w.outcomes[fmt.Sprint(step, " ", got)]++
	if got == nil {
		w.tree = after
	}
}

func (w *quotaWorkload) create() {
	f := countedFile{parent: w.pick(true), name: w.newName(), uid: w.random.Uint32N(3), gid: w.random.Uint32N(3), isDirectory: w.random.IntN(3) == 0}
	mode := uint32(syscall.S_IFREG)
	if f.isDirectory {
		mode = syscall.S_IFDIR
	}
	attr, err := w.Create(f.parent, f.name, NewFile{Mode: mode, UID: f.uid, GID: f.gid})
	w.expect("create", attr.Ino, f, err)
	if err == nil {
		w.Forget(attr.Ino, 1)
	}
}

func (w *quotaWorkload) hasEntries(dir Ino) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(w.tree)), func(f countedFile) bool { return f.parent == dir })
}

func (w *quotaWorkload) remove() {
	if ino := w.pickAny(); ino != Root && !w.hasEntries(ino) {
		f := w.tree[ino]
		require.NoError(w.t, w.Remove(f.parent, f.name, f.isDirectory))
		require.NoError(w.t, w.files.ReclaimDeleted(background))
		delete(w.tree, ino)
	}
}

func (w *quotaWorkload) refusalToMove(from, to Ino) error {
	err := refusal(w.quotaOver(from) != w.quotaOver(to), errCrossDevice)
	w.outcomes[fmt.Sprint("move ", err, " labelling ", w.files.HasQuotaWork())]++
	return err
}

// rename moves a file to a new name, or exchanges it with another.
func (w *quotaWorkload) rename() {
	ino, other := w.pickAny(), w.pickAny()
	from, to, exchange := w.tree[ino], w.tree[other], w.random.IntN(3) == 0
	if !exchange {
		to = countedFile{parent: w.pick(true), name: w.newName()}
	}
	if ino == Root || slices.Contains(w.tree.above(to.parent), ino) || exchange && slices.Contains(w.tree.above(ino), other) {
		return
	}
	want := w.refusalToMove(from.parent, to.parent)
	require.Equal(w.t, want, w.Rename(from.parent, from.name, to.parent, to.name, RenameOptions{Exchange: exchange}))
	if want == nil {
		from.parent, from.name, to.parent, to.name = to.parent, to.name, from.parent, from.name
		w.tree[ino] = from
		if exchange {
			w.tree[other] = to
		}
	}
}

// link gives a file a new name, and removes the old one.
func (w *quotaWorkload) link(ino Ino, f countedFile, _ *File) {
	dir, name := w.pick(true), w.newName()
	want := w.refusalToMove(f.parent, dir)
	_, err := w.Link(ino, dir, name)
	require.Equal(w.t, want, err)
	if err == nil {
		w.Forget(ino, 1)
		require.NoError(w.t, w.Remove(f.parent, f.name, false))
		f.parent, f.name = dir, name
		w.tree[ino] = f
	}
}

func (w *quotaWorkload) chown() {
	ino := w.pickAny()
	f := w.tree[ino]
	f.uid, f.gid = w.random.Uint32N(3), w.random.Uint32N(3)
	_, err := w.SetAttr(ino, AttrChange{UID: &f.uid, GID: &f.gid})
	w.expect("chown", ino, f, err)
}

func (w *quotaWorkload) onFile(step func(Ino, countedFile, *File)) func() {
	return func() {
		if ino := w.pick(false); ino != 0 {
			file, err := w.OpenFile(ino)
			require.NoError(w.t, err)
			defer file.Close()
			step(ino, w.tree[ino], file)
		}
	}
}

func (w *quotaWorkload) position() int {
	return w.random.IntN(4)*testBlock + w.random.IntN(2)*w.random.IntN(testBlock)
}

func (f countedFile) written(at, end int) countedFile {
	for number := at / testBlock; number*testBlock < end; number++ {
		f.blocks[number] = max(f.blocks[number], min(end-number*testBlock, testBlock))
	}
	f.size = max(f.size, end)
	return f
}

func ones(length int) []byte { return bytes.Repeat([]byte{1}, length) }

func (w *quotaWorkload) write(ino Ino, f countedFile, file *File) {
	at, length := w.position(), 1+w.position()
	w.expect("write", ino, f.written(at, at+length), file.WriteAt(ones(length), int64(at)))
	require.EqualValues(w.t, w.tree[ino].size, file.Attr().Size)
}

func (w *quotaWorkload) writeStored(ino Ino, f countedFile, file *File) {
	if f.size > 0 {
		first := w.random.IntN(f.size) / testBlock
		batch := batchOf(w.t, first, ones(f.size-first*testBlock), codec.LZ4)
		w.expect("write stored", ino, f.written(first*testBlock, f.size), file.private().WriteStored(batch))
	}
}

// truncate cuts between blocks, so that no block is left with only zeros.
func (w *quotaWorkload) truncate(ino Ino, f countedFile, _ *File) {
	kept := w.random.IntN(len(f.blocks))
	f.size = kept * testBlock
	clear(f.blocks[kept:])
	_, err := w.SetAttr(ino, AttrChange{Size: new(int64(f.size))})
	w.expect("truncate", ino, f, err)
}

func (w *quotaWorkload) clone(ino Ino, f countedFile, file *File) {
	w.onFile(func(from Ino, source countedFile, sourceFile *File) {
		if from == ino || source.size < f.size {
			return
		}
		require.NoError(w.t, w.Sync())
		f.size, f.blocks = source.size, source.blocks
		_, err := file.CopyFrom(sourceFile, 0, 0, int64(source.size))
		w.expect("clone", ino, f, err)
	})()
}

// impatientContext ends after it has been asked a number of times.
type impatientContext struct {
	context.Context
	left *int
}

func (c impatientContext) Err() error {
	*c.left--
	return refusal(*c.left < 0, context.Canceled)
}

func (w *quotaWorkload) finishLabelling() { require.NoError(w.t, w.files.FinishQuotaWork(background)) }

// changeLimit mostly sets a limit near the usage.
func (w *quotaWorkload) changeLimit() {
	key := quota.Key{Kind: quota.Kind(w.random.IntN(2)), ID: w.random.Uint64N(3)}
	if w.random.IntN(3) > 0 {
		key = directoryQuota(w.pick(true))
	}
	used, limit := w.tree.usage()[key], quota.Unlimited
	switch w.random.IntN(4) {
	case 0:
		limit.Bytes = max(used.Bytes+int64(w.position())-testBlock, 0)
	case 1:
		limit.Files = used.Files + w.random.Int64N(3)
	}
	require.NoError(w.t, w.setQuota(key, limit))
	w.noteLimit(key, limit)
}

func (w *quotaWorkload) noteLimit(key quota.Key, limit quota.Amount) {
	w.limits[key] = limit
	if limit == quota.Unlimited {
		delete(w.limits, key)
	}
}

// labelSlowly adds or removes a directory's quota, and makes other changes between the steps of the labelling.
func (w *quotaWorkload) labelSlowly() {
	key, limit := directoryQuota(w.pick(true)), quota.Amount{Bytes: 1 << 40, Files: 1 << 40}
	if _, has := w.limits[key]; has {
		limit = quota.Unlimited
	}
	err := w.files.SetQuota(impatientContext{background, new(0)}, key, quota.Change{Bytes: &limit.Bytes, Files: &limit.Files})
	require.ErrorContains(w.t, err, "not all counted yet")
	w.noteLimit(key, limit)
	steps := []func(){w.rename, w.rename, w.rename, w.rename, w.onFile(w.link), w.onFile(w.write), w.create, w.remove, w.snapshot}
	for w.files.HasQuotaWork() {
		steps[w.random.IntN(len(steps))]()
		if w.random.IntN(40) == 0 {
			w.crash()
			w.outcomes["crash while labelling"]++
		}
		if err := w.files.FinishQuotaWork(impatientContext{background, new(w.random.IntN(6))}); !errors.Is(err, context.Canceled) {
			require.NoError(w.t, err)
		}
	}
}

func (w *quotaWorkload) snapshot() {
	if len(w.snapshots) < 8 && w.random.IntN(4) == 0 {
		name := w.newName()
		_, err := w.CreateSnapshot(name)
		require.NoError(w.t, err)
		w.snapshots[name] = maps.Clone(w.tree)
	}
}

// restore leaves the model's limits as they are.
func (w *quotaWorkload) restore() {
	if len(w.snapshots) == 0 || w.random.IntN(3) > 0 {
		return
	}
	name := slices.Sorted(maps.Keys(w.snapshots))[w.random.IntN(len(w.snapshots))]
	undo, err := w.BeginRestore(name)
	require.NoError(w.t, err)
	w.snapshots[undo.Name], w.tree = w.tree, maps.Clone(w.snapshots[name])
	w.remount()
	w.outcomes[fmt.Sprint("restore labelling ", w.files.HasQuotaWork())]++
	w.finishLabelling()
}

func (w *quotaWorkload) requireSameQuotas() {
	used, want := w.tree.usage(), map[quota.Key]quota.Status{}
	for key := range used {
		if key.Kind != quota.Directory {
			want[key] = quota.Status{Key: key, Used: used[key], Limit: quota.Unlimited}
		}
	}
	for key, limit := range w.limits {
		if _, exists := w.tree[Ino(key.ID)]; exists || key.Kind != quota.Directory {
			want[key] = quota.Status{Key: key, Used: used[key], Limit: limit}
		}
	}
	require.Equal(w.t, want, w.quotasByKey())
}

func (r *rig) quotasByKey() map[quota.Key]quota.Status {
	listed, err := r.private().ListQuotas()
	require.NoError(r.t, err)
	byKey := map[quota.Key]quota.Status{}
	for _, status := range listed {
		byKey[status.Key] = status
	}
	return byKey
}

func TestQuotasAgreeWithTheModel(t *testing.T) {
	outcomes := map[string]int{}
	run := func(t *testing.T, random *rand.Rand) {
		w := &quotaWorkload{
			keptRig: keep(newRig(t, memdisk.New(64<<20))), random: random, outcomes: outcomes,
			tree: countedTree{Root: {isDirectory: true}}, limits: map[quota.Key]quota.Amount{}, snapshots: map[string]countedTree{},
		}
		w.options.quotaStep, w.options.reclaimStep = 2, 2
		w.open()
		_, err := w.SetAttr(Root, AttrChange{UID: new(uint32), GID: new(uint32)})
		require.NoError(t, err)
		steps := []func(){
			w.create, w.create, w.create, w.remove, w.rename, w.chown, w.onFile(w.link), w.onFile(w.write), w.onFile(w.write),
			w.onFile(w.writeStored), w.onFile(w.truncate), w.onFile(w.clone), w.snapshot, func() { require.NoError(t, w.Sync()) },
		}
		for range 60 {
			steps[random.IntN(len(steps))]()
		}
		require.NoError(t, w.private().EnableFeatures(features.All()))
		rare := []func(){w.restore, w.labelSlowly, w.crash, func() {
			require.NoError(t, w.Sync())
			w.cutPower(random)
		}}
		steps = append(steps, w.changeLimit, func() { rare[random.IntN(len(rare))]() })
		for range 500 {
			steps[random.IntN(len(steps))]()
			w.requireSameQuotas()
		}
		w.txn.Recovery.IndexProblem = nil
		w.requireClean()
	}
	eachSeed(t, 6, 300, run)
	wanted := []string{"crash while labelling", "restore labelling true", "restore labelling false"}
	for _, step := range []string{"create", "write", "write stored", "clone", "chown"} {
		wanted = append(wanted, fmt.Sprint(step, " ", errOverQuota), step+" <nil>")
	}
	for _, labelling := range []bool{false, true} {
		wanted = append(wanted, fmt.Sprint("move ", errCrossDevice, " labelling ", labelling), fmt.Sprint("move <nil> labelling ", labelling))
	}
	// The draws of a power cut depend on the store's bytes, which have times in them. So a seed may miss a rare outcome.
	isUnmet := func(outcome string) bool { return outcomes[outcome] == 0 }
	for seed := uint64(0); seed < 50 && slices.ContainsFunc(wanted, isUnmet); seed++ {
		run(t, rand.New(rand.NewPCG(seed, 2)))
	}
	require.Subset(t, slices.Collect(maps.Keys(outcomes)), wanted)
}
