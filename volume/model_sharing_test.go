package volume

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/policy"
)

// plainSnapshot is the model of one: a copy of everything.
type plainSnapshot struct {
	name string
	root *plainFile
}

func (p *plainFile) deepCopy(copies map[*plainFile]*plainFile) *plainFile {
	if copies[p] == nil {
		c := new(*p)
		c.data, c.xattrs, c.children = slices.Clone(p.data), maps.Clone(p.xattrs), maps.Clone(p.children)
		for name, child := range p.children {
			c.children[name] = child.deepCopy(copies)
		}
		copies[p] = c
	}
	return copies[p]
}

func describe(root *plainFile, snapshots []plainSnapshot) string {
	text := root.String()
	for _, s := range snapshots {
		text += fmt.Sprintf("snapshot %s:\n%s", s.name, s.root)
	}
	return text
}

func (w *workload) state() string {
	return describe(w.root, w.kept) + describeQuotas(w.root, func(dir Ino) int64 { return w.quotas[dir] })
}

func stateOf(v *Volume) (string, error) {
	root, err := readTree(v, Root)
	if err != nil {
		return "", err
	}
	directory, err := readTree(v, SnapshotsDirectory)
	if err != nil {
		return "", err
	}
	var kept []plainSnapshot
	for _, s := range v.txn.State().Snapshots {
		kept = append(kept, plainSnapshot{s.Name, directory.children[s.Name]})
	}
	quotas, err := storedQuotas(v, root)
	return describe(root, kept) + quotas, err
}

func (w *workload) keep(name string) {
	w.kept = append(w.kept, plainSnapshot{name, w.root.deepCopy(map[*plainFile]*plainFile{})})
}

func (w *workload) snapshot() {
	name := fmt.Sprint("s", w.pick(4))
	at := slices.IndexFunc(w.kept, func(s plainSnapshot) bool { return s.name == name })
	if at < 0 && len(w.kept) < 5 {
		_, err := w.CreateSnapshot(name)
		w.durably(err)
		w.keep(name)
		return
	}
	at = w.pick(len(w.kept))
	s := w.kept[at]
	switch w.pick(4) {
	case 0:
		w.releaseAll()
		undo, err := w.BeginRestore(s.name)
		w.durably(err)
		w.keep(undo.Name)
		w.root = s.root.deepCopy(map[*plainFile]*plainFile{})
		w.remount()
	case 1:
		// What is left is swept later, or by another deletion.
		if _, err := w.DeleteSnapshot(s.name, func(int64, int64) error { return errKilled }); !errors.Is(err, errKilled) {
			require.NoError(w.t, err)
		}
		w.synced()
		w.kept = slices.Delete(w.kept, at, at+1)
	case 2:
		w.deleteSnapshots()
	default:
		w.deleteSnapshot(at)
	}
}

// deleteSnapshot must free just what the list said that it alone held.
func (w *workload) deleteSnapshot(at int) {
	require.NoError(w.t, w.resume())
	listed, err := w.Snapshots()
	require.NoError(w.t, err)
	outcome, err := w.DeleteSnapshot(w.kept[at].name, nil)
	w.durably(err)
	require.Equal(w.t, listed[at].OwnBytes, outcome.StoredBefore-outcome.StoredAfter)
	w.kept = slices.Delete(w.kept, at, at+1)
}

// onSource is onFile, but it may pick a file of a snapshot.
func (w *workload) onSource(use func(*plainFile, *File)) {
	if len(w.kept) == 0 || w.pick(3) > 0 {
		w.onFile(use)
		return
	}
	s := w.kept[w.pick(len(w.kept))]
	if p := w.chooseUnder(s.root, false); p != nil {
		file, err := w.OpenFile(inSnapshot(w.snapshotList().Named(s.name), p.ino))
		require.NoError(w.t, err)
		defer file.Close()
		require.Equal(w.t, errReadOnly, file.WriteAt([]byte{1}, 0))
		use(p, file)
	}
}

func (w *workload) copyRange() {
	if w.pick(2) == 0 {
		require.NoError(w.t, w.Sync())
	}
	w.onSource(func(source *plainFile, from *File) {
		w.onFile(func(target *plainFile, to *File) {
			at, length := w.position(), w.length()
			into := []int{w.position(), at%testBlock + w.pick(6)*testBlock}[min(w.pick(4), 1)]
			if w.pick(3) == 0 {
				at, into, length = 0, 0, 2*index.MapPageSize*testBlock
			}
			data := slices.Clone(source.data[min(at, len(source.data)):min(at+length, len(source.data))])
			copied, err := to.CopyFrom(from, int64(at), int64(into), int64(length))
			want := refusal(source == target && max(at-into, into-at) < len(data), errInvalid)
			if want == nil && len(data) > 0 {
				want = refusalOfWrite(target, into)
			}
			if w.expect(err, want) && len(data) > 0 {
				require.EqualValues(w.t, len(data), copied)
				target.resize(max(len(target.data), into+len(data)))
				copy(target.data[into:], data)
			}
		})
	})
}

func (w *workload) choosePolicy() {
	if p := w.choose(w.pick(2) == 0); p != nil {
		key, value, _ := strings.Cut([]string{"codec=zstd", "codec=deflate", "codec=none", "level=1", "filter=auto"}[w.pick(5)], "=")
		if w.expect(w.SetXattr(p.ino, policy.XattrPrefix+key, []byte(strings.ToUpper(value)), XattrOptions{}), ifFlagged(p)) {
			p.setXattr(policy.XattrPrefix+key, value)
		}
	}
}

func (w *workload) rewrite() {
	tops := []Ino{w.choose(true).ino}
	var outcome Outcome
	var err error
	switch w.pick(4) {
	case 0:
		outcome, err = w.Recompress(tops, nil)
	case 1:
		// A batch is committed, and the recount is left for later.
		usualBatch := w.recompressor.BatchBytes
		w.recompressor.BatchBytes = 2 * testBlock
		calls := 0
		outcome, err = w.Recompress(tops, func(int64, int64) error {
			calls++
			return refusal(calls == 3, errKilled)
		})
		w.recompressor.BatchBytes = usualBatch
		if errors.Is(err, errKilled) {
			err = nil
		}
	default:
		w.dedup.TableSize = []int{4, 1000}[w.pick(2)]
		outcome, err = w.Dedup(tops, nil)
	}
	w.durably(err)
	require.Zero(w.t, outcome.Unreadable)
}

func codecsOf(r *rig, name string) (codecs []codec.Codec) {
	require.NoError(r.t, r.withFile(name, func(f *File) error {
		blocks, _, err := r.Blocks(f.Attr().Ino, 0, 1000)
		for _, b := range blocks {
			codecs = append(codecs, codec.Codec(b.Codec))
		}
		return err
	}))
	return slices.Compact(codecs)
}
