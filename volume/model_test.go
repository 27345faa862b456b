package volume

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// plainFile is the model: a file or directory in the simplest form there is.
type plainFile struct {
	ino      Ino
	mode     uint32
	uid      uint32
	flags    Flags
	data     []byte
	xattrs   map[string]string
	children map[string]*plainFile // nil unless it is a directory
}

func (p *plainFile) each(path string, visit func(path string, file *plainFile)) {
	visit(path, p)
	for _, name := range slices.Sorted(maps.Keys(p.children)) {
		p.children[name].each(path+"/"+name, visit)
	}
}

func (p *plainFile) holds(other *plainFile) (found bool) {
	p.each("", func(_ string, file *plainFile) { found = found || file == other })
	return found
}

func (p *plainFile) resize(size int) {
	p.data = append(p.data[:min(size, len(p.data))], make([]byte, max(size-len(p.data), 0))...)
}

func (p *plainFile) String() string {
	var out strings.Builder
	p.each("", func(path string, f *plainFile) {
		fmt.Fprintf(&out, "%s %d %o %d %x %d %08x %v\n", path, f.ino, f.mode, f.uid, f.flags, len(f.data), codec.Checksum(f.data), f.xattrs)
	})
	return out.String()
}

// readTree copies a volume into a model.
func readTree(v *Volume, ino Ino) (*plainFile, error) {
	attr, err := v.Attr(ino)
	if err != nil {
		return nil, err
	}
	p := &plainFile{ino: Ino(vfs.Ino(ino).InIndex()), mode: attr.Mode, uid: attr.UID, flags: attr.Flags, xattrs: map[string]string{}}
	names, err := v.XattrNames(ino)
	for _, name := range names {
		value, failure := v.Xattr(ino, name)
		p.xattrs[name], err = string(value), errors.Join(err, failure)
	}
	if vfs.FileType(attr.Mode) == syscall.S_IFREG {
		file, failure := v.OpenFile(ino)
		if failure != nil {
			return nil, failure
		}
		defer file.Close()
		p.data = bytes.Repeat([]byte{0xEE}, int(attr.Size)+1)
		length, failure := file.ReadAt(p.data, 0)
		p.data = p.data[:length]
		return p, errors.Join(err, failure)
	}
	var entries []Entry
	err = errors.Join(err, v.ReadDir(ino, 0, func(e Entry, _ func() (Attr, error)) bool {
		entries = append(entries, e)
		return true
	}))
	p.children = map[string]*plainFile{}
	for _, e := range entries {
		if err == nil {
			p.children[e.Name], err = readTree(v, e.Ino)
		}
	}
	return p, err
}

// workload does the same random things to a volume and to the model. Each step changes the volume once at most.
type workload struct {
	*rig
	root *plainFile
	kept []plainSnapshot
	// pick returns a number below n.
	pick func(n int) int
	// held are open, whether or not they still have a name.
	held map[*plainFile]*File
	// synced is called when all steps so far are durable.
	synced func()
	// crowded is nil unless there is a neighbour, and says whether it is running.
	crowded *atomic.Bool
	// checkpoints counts those that train has written.
	checkpoints int
	// quotas has the limit in bytes of each directory, or zero.
	quotas map[Ino]int64
	// days is the clock of followSchedule.
	days int
	// changedForUser counts the blocks that rewriteForUser has changed.
	changedForUser int64
}

func newWorkload(r *rig, pick func(int) int) *workload {
	// Even the model's small files are then deleted, and recounted, as large ones are.
	r.options.reclaimStep, r.options.quotaStep = 2, 2
	return &workload{
		rig: r, pick: pick, held: map[*plainFile]*File{}, synced: func() {}, quotas: map[Ino]int64{},
		root: &plainFile{ino: Root, mode: syscall.S_IFDIR | 0o755, children: map[string]*plainFile{}},
	}
}

func (w *workload) steps() map[string]func() {
	steps := map[string]func(){
		"create": w.create, "create more": w.create, "link": w.link, "remove": w.remove, "rename": w.rename,
		"write": w.write, "write more": w.write, "write yet more": w.write, "mapped": w.writeMapped,
		"write stored": w.writeStored, "read stored": w.readStored,
		"truncate": w.truncate, "erase": w.erase,
		"read": w.read, "seek": w.seek, "attributes": w.attributes, "hold": w.hold, "flags": w.changeFlags,
		"snapshot": w.snapshot, "copy": w.copyRange, "copy more": w.copyRange, "policy": w.choosePolicy, "rewrite": w.rewrite,
		"derive": w.derive, "train": w.train, "train more": w.train, "quota": w.changeQuota,
		"schedule": w.followSchedule, "chown": w.changeOwner, "user's job": w.rewriteForUser,
		"sync": func() { w.durably(w.Sync()) },
		"maintenance": func() {
			require.NoError(w.t, w.files.ReclaimDeleted(background))
			switch w.pick(4) {
			case 0:
				w.durably(w.Compact())
			case 1:
				require.NoError(w.t, w.checkpoint())
			case 2:
				require.NoError(w.t, w.cleaner.Clean(background, txn.Thorough))
			default:
				require.NoError(w.t, w.maintain(txn.Routine))
			}
		},
		"remount": func() {
			w.releaseAll()
			w.close()
			w.synced()
			if w.pick(3) == 0 {
				require.NoError(w.t, os.Remove(w.store.IndexPath))
			}
			w.options.Setting = []codec.Setting{codec.Default(), {Codec: codec.LZ4, Level: codec.DefaultLevel}}[w.pick(2)]
			w.open()
		},
	}
	if w.crowded != nil {
		return w.besideNeighbour(steps)
	}
	return steps
}

func (w *workload) durably(err error) {
	require.NoError(w.t, err)
	w.synced()
}

func (w *workload) releaseAll() {
	for _, file := range w.held {
		file.Close()
	}
	clear(w.held)
}

func (w *workload) choose(directory bool) *plainFile { return w.chooseUnder(w.root, directory) }

// chooseUnder returns nil if there is none.
func (w *workload) chooseUnder(root *plainFile, directory bool) *plainFile {
	var files []*plainFile
	root.each("", func(_ string, f *plainFile) {
		if (f.children != nil) == directory {
			files = append(files, f)
		}
	})
	if len(files) == 0 {
		return nil
	}
	return files[w.pick(len(files))]
}

func (w *workload) place() (*plainFile, string) {
	return w.choose(true), []string{"a", "b", "\xff\n", strings.Repeat("n", MaxNameLength)}[w.pick(4)]
}

// position is near the edge of a block, and now and then near that of a page of the map.
func (w *workload) position() int {
	at := w.pick(6)*testBlock + []int{0, 0, 1, testBlock - 1, w.pick(testBlock)}[w.pick(5)]
	if w.pick(20) == 19 {
		at += (index.MapPageSize - 3) * testBlock
	}
	return at
}

func (w *workload) length() int { return max(w.position()%(6*testBlock), 1) }

// expect reports whether the call was to succeed.
func (w *workload) expect(got, want error) bool {
	if w.wasRefused(got) {
		return false
	}
	require.Equal(w.t, want, got)
	return want == nil
}

func refusal(refused bool, errno error) error {
	if refused {
		return errno
	}
	return nil
}

// firstRefusal returns the first of the expected refusals that is not nil.
func firstRefusal(refusals ...error) error { return cmp.Or(refusals...) }

// ifFlagged is the refusal of a change that either flag of any of the files forbids. A file may be nil.
func ifFlagged(files ...*plainFile) error {
	return refusal(slices.ContainsFunc(files, func(p *plainFile) bool { return p != nil && p.flags != 0 }), errNotPermitted)
}

// ifImmutable is the refusal of a change that an append-only file allows.
func ifImmutable(p *plainFile) error { return refusal(p.flags&Immutable != 0, errNotPermitted) }

func refusalOfWrite(p *plainFile, at int) error {
	if at != len(p.data) {
		return ifFlagged(p)
	}
	return ifImmutable(p)
}

// changeFlags starts with a store that lacks the feature. It mostly clears flags, so that most other steps succeed.
func (w *workload) changeFlags() {
	var flagged []*plainFile
	w.root.each("", func(_ string, p *plainFile) {
		if p.flags != 0 {
			flagged = append(flagged, p)
		}
	})
	p, flags := w.choose(w.pick(4) == 0), []Flags{Immutable, AppendOnly, AppendOnly, Immutable | AppendOnly}[w.pick(4)]
	if len(flagged) > 0 && w.pick(4) > 0 {
		p, flags = flagged[w.pick(len(flagged))], 0
	}
	if p == nil {
		return
	}
	if !w.private().Features().Has(features.FileFlags) {
		require.Equal(w.t, errNotSupported, w.SetFlags(p.ino, flags))
		w.durably(w.private().EnableFeatures(features.All()))
		return
	}
	if w.expect(w.SetFlags(p.ino, flags), refusal(p.flags&flags&Immutable != 0 && flags != p.flags, errNotPermitted)) {
		p.flags = flags
	}
}

func (w *workload) create() {
	dir, name := w.place()
	p := &plainFile{mode: syscall.S_IFREG | 0o640}
	if w.pick(4) == 3 {
		p.mode, p.children = syscall.S_IFDIR|0o750, map[string]*plainFile{}
	}
	w.createIn(dir, name, p)
}

func (w *workload) createIn(dir *plainFile, name string, p *plainFile) {
	attr, err := w.Create(dir.ino, name, NewFile{Mode: p.mode | 0o027, Umask: 0o027})
	if w.expect(err, firstRefusal(refusal(dir.children[name] != nil, errExists), ifImmutable(dir))) {
		p.ino, dir.children[name] = attr.Ino, p
		w.Forget(attr.Ino, 1)
	}
}

func (w *workload) link() {
	if p := w.choose(false); p != nil {
		dir, name := w.place()
		_, err := w.Link(p.ino, dir.ino, name)
		if w.expect(err, firstRefusal(refusal(dir.children[name] != nil, errExists), ifFlagged(p), ifImmutable(dir), w.refusalOfLink(p, dir, err))) {
			dir.children[name] = p
			w.Forget(p.ino, 1)
		}
	}
}

func removal(dir, p *plainFile, directory bool) error {
	switch {
	case p == nil:
		return errNoEntry
	case ifFlagged(dir, p) != nil:
		return errNotPermitted
	case directory && p.children == nil:
		return errNotDirectory
	case !directory && p.children != nil:
		return errIsDirectory
	}
	return refusal(len(p.children) > 0, errNotEmpty)
}

func (w *workload) remove() {
	dir, name := w.place()
	w.removeFrom(dir, name, w.pick(3) == 2)
}

func (w *workload) removeFrom(dir *plainFile, name string, directory bool) {
	err := w.Remove(dir.ino, name, directory)
	require.NotEqual(w.t, errNoSpace, err)
	if w.expect(err, removal(dir, dir.children[name], directory)) {
		delete(dir.children, name)
	}
}

func (w *workload) rename() {
	fromDir, fromName := w.place()
	toDir, toName := w.place()
	from, to := fromDir.children[fromName], toDir.children[toName]
	options := []RenameOptions{{}, {}, {NoReplace: true}, {Exchange: true}}[w.pick(4)]
	var want error
	switch {
	case from == nil, options.Exchange && to == nil:
		want = errNoEntry
	case options.NoReplace && to != nil:
		want = errExists
	case from == to:
	case from.holds(toDir):
		want = errInvalid
	case ifFlagged(fromDir, from, to) != nil, ifImmutable(toDir) != nil, to != nil && toDir.flags != 0:
		want = errNotPermitted
	case options.Exchange && to.holds(fromDir):
		want = errInvalid
	case to != nil && !options.Exchange:
		want = removal(toDir, to, from.children != nil)
	}
	if want == nil && from != to {
		want = refusal(w.quotaOver(fromDir) != w.quotaOver(toDir), errCrossDevice)
	}
	if w.expect(w.Rename(fromDir.ino, fromName, toDir.ino, toName, options), want) && from != to {
		delete(fromDir.children, fromName)
		toDir.children[toName] = from
		if options.Exchange {
			fromDir.children[fromName] = to
		}
	}
}

// onFile picks among the files that have a name, and those that are held open.
func (w *workload) onFile(use func(*plainFile, *File)) {
	p := w.choose(false)
	if len(w.held) > 0 && w.pick(3) == 2 {
		held := slices.SortedFunc(maps.Keys(w.held), func(a, b *plainFile) int { return int(a.ino) - int(b.ino) })
		p = held[w.pick(len(held))]
	}
	if p == nil {
		return
	}
	file := w.held[p]
	if file == nil {
		var err error
		file, err = w.OpenFile(p.ino)
		require.NoError(w.t, err)
		defer file.Close()
	}
	use(p, file)
}

func (w *workload) hold() {
	w.onFile(func(p *plainFile, file *File) {
		if w.held[p] != nil {
			file.Close()
			delete(w.held, p)
			return
		}
		var err error
		w.held[p], err = w.OpenFile(p.ino)
		require.NoError(w.t, err)
	})
}

func (w *workload) write() {
	w.onFile(func(p *plainFile, file *File) {
		at, data := w.position(), sample.Kinds[w.pick(3)].Make(uint64(w.pick(1+w.pick(1000))), w.length())
		if w.pick(4) == 0 {
			// Equal blocks, for deduplication to find.
			at, data = at/testBlock*testBlock, sample.Text.Make(1, 3*testBlock)
		}
		w.writeAt(p, file, at, data)
	})
}

func (w *workload) truncate() {
	w.onFile(func(p *plainFile, _ *File) { w.truncateTo(p, w.position()) })
}

func (w *workload) erase() {
	w.onFile(func(p *plainFile, file *File) {
		at, length, grow := w.position(), w.length(), w.pick(2) == 1
		if !w.expect(file.Erase(int64(at), int64(length), grow), ifFlagged(p)) {
			return
		}
		if grow {
			p.resize(max(len(p.data), at+length))
		}
		clear(p.data[min(at, len(p.data)):min(at+length, len(p.data))])
	})
}

func (w *workload) read() {
	w.onSource(func(p *plainFile, file *File) {
		at, got := w.position(), bytes.Repeat([]byte{0xEE}, w.length())
		length, err := file.ReadAt(got, int64(at))
		require.NoError(w.t, err)
		require.True(w.t, bytes.Equal(p.data[min(at, len(p.data)):min(at+len(got), len(p.data))], got[:length]))
		attr, err := w.Attr(file.Attr().Ino)
		require.NoError(w.t, err)
		require.True(w.t, attr.StoredBytes > 0 || bytes.Count(p.data, []byte{0}) == len(p.data), "data with no stored size")
	})
}

// seek copies a file as cp does, skipping its holes.
func (w *workload) seek() {
	w.onFile(func(p *plainFile, file *File) {
		copied := make([]byte, len(p.data))
		for at := int64(0); ; {
			start, err := file.NextData(at)
			if errors.Is(err, errNoMoreData) {
				break
			}
			require.NoError(w.t, err)
			at, err = file.NextHole(start)
			require.NoError(w.t, err)
			require.Greater(w.t, at, start)
			copy(copied[start:at], p.data[start:at])
		}
		require.True(w.t, bytes.Equal(p.data, copied), "data was reported as a hole")
	})
}

func (w *workload) attributes() {
	p := w.choose(w.pick(2) == 0)
	if p == nil {
		return
	}
	name := fmt.Sprint("user.", w.pick(2))
	_, exists := p.xattrs[name]
	switch w.pick(3) {
	case 0:
		mode := vfs.FileType(p.mode) | uint32(w.pick(0o1000))
		_, err := w.SetAttr(p.ino, AttrChange{Mode: &mode})
		if w.expect(err, ifFlagged(p)) {
			p.mode = mode
		}
	case 1:
		value := strings.Repeat("v", w.pick(30))
		if w.expect(w.SetXattr(p.ino, name, []byte(value), XattrOptions{}), ifFlagged(p)) {
			p.setXattr(name, value)
		}
	default:
		if w.expect(w.RemoveXattr(p.ino, name), firstRefusal(ifFlagged(p), refusal(!exists, errNoAttribute))) {
			delete(p.xattrs, name)
		}
	}
}

func (p *plainFile) setXattr(name, value string) {
	if p.xattrs == nil {
		p.xattrs = map[string]string{}
	}
	p.xattrs[name] = value
}

func (w *workload) requireSameTree() {
	got, err := stateOf(w.Volume)
	require.NoError(w.t, err)
	require.Equal(w.t, w.state(), got)
}

func (w *workload) removeAll(dir *plainFile) {
	if dir.flags != 0 {
		require.NoError(w.t, w.SetFlags(dir.ino, 0))
	}
	for name, child := range dir.children {
		w.removeAll(child)
		require.NoError(w.t, w.Remove(dir.ino, name, child.children != nil))
	}
}

func TestVolumeAgreesWithTheModel(t *testing.T) {
	settings := map[string]string{"rapid.seed": "1", "rapid.steps": "150", "rapid.checks": "100"}
	if thoroughTests {
		settings["rapid.checks"] = "3000"
	}
	flag.Visit(func(given *flag.Flag) { delete(settings, given.Name) })
	for name, value := range settings {
		require.NoError(t, flag.Set(name, value))
	}

	rapid.Check(t, func(t *rapid.T) {
		w := newWorkload(newRig(t, memdisk.New(64<<20)), func(n int) int { return rapid.IntRange(0, n-1).Draw(t, "choice") })
		if rapid.Bool().Draw(t, "encrypted") {
			asEncrypted(t, w.disk)
		}
		if rapid.Bool().Draw(t, "neighbour") {
			w.withNeighbour()
		}
		w.open()
		actions := map[string]func(*rapid.T){
			"compare": func(*rapid.T) { w.requireSameTree() },
			"diff":    func(*rapid.T) { w.requireRightDiffs() },
		}
		for name, step := range w.steps() {
			actions[name] = func(*rapid.T) { step() }
		}
		t.Repeat(actions)
		w.requireSameTree()
		w.requireRightDiffs()
		w.requireClean()

		w.releaseAll()
		w.removeAll(w.root)
		for len(w.kept) > 0 {
			w.deleteSnapshot(w.pick(len(w.kept)))
		}
		if w.isCrowded() {
			w.toggleNeighbour()
		}
		require.NoError(t, w.Compact())
		w.requireClean()
		usage, err := w.Usage()
		require.NoError(t, err)
		require.Equal(t, [3]int64{1, 0, 0}, [3]int64{usage.Inodes, usage.LogicalBytes, usage.StoredBytes})
		require.Empty(t, w.numbers("segments"))
	})
}
