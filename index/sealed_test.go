package index

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/crypt"
)

type testKeys struct{ *crypt.Keyring }

func newTestKeys() testKeys { return testKeys{crypt.InMemory()} }

func (k testKeys) Generation() uint32 { return uint32(k.Current()) }

func (k testKeys) Derive(generation uint32, salt []byte) ([]byte, error) {
	key, err := k.Keyring.Derive(crypt.Generation(generation), "index", salt)
	return key, asDamage(err)
}

func sealedLayoutOf(x *Index) *sealedLayout { return x.file.layout.(*sealedLayout) }

// flushChanges commits and flushes changes, of which those without a value are deletions.
func flushChanges(t testing.TB, x *Index, changes ...change) {
	commit, _ := x.Progress()
	b := x.NewBatch(commit+1, commit+1)
	b.setTogether(changes...)
	x.Committed(b)
	require.NoError(t, x.Flush(32<<10))
}

// numbered returns records with the keys from zero to count.
func numbered(count uint64, value string) (changes []change, model map[key]string) {
	model = map[key]string{}
	for i := range count {
		changes = append(changes, change{tableXattrs.with(i), []byte(value)})
		model[tableXattrs.with(i)] = value
	}
	return changes, model
}

// storedValues returns all that bbolt has in a sealed file.
func storedValues(t testing.TB, x *Index) map[string]string {
	stored := map[string]string{}
	require.NoError(t, x.file.db.View(func(tx *bbolt.Tx) error {
		return tx.Bucket(sealedBucket).ForEach(func(k, v []byte) error {
			stored[string(k)] = string(v)
			return nil
		})
	}))
	return stored
}

// requireSoundTree reads the tree from the disk. Each branch must have its children's first keys, and bbolt no other nodes.
func requireSoundTree(t *testing.T, x *Index) (root treeRoot, leaves int) {
	tx, r, err := sealedLayoutOf(x).beginWith(newNodeCache(1))
	require.NoError(t, err)
	defer func() { require.NoError(t, tx.Rollback()) }()
	reached := []string{string(headerKey), string(rootKey)}
	var visit func(level int, ref nodeRef) key
	visit = func(level int, ref nodeRef) key {
		n, err := r.node(level, ref)
		require.NoError(t, err)
		reached = append(reached, string(kindAt(level).boltKey(ref.number)))
		if level == 0 {
			leaves++
			require.True(t, len(n.entries) == 1 || len(n.plain) <= targetNodeSize+2)
			return key(n.key(0))
		}
		for _, c := range n.all() {
			require.True(t, c.key == visit(level-1, childOf(c.value)))
		}
		return key(n.key(0))
	}
	visit(r.root.height, r.root.top)
	slices.Sort(reached)
	require.Equal(t, reached, slices.Sorted(maps.Keys(storedValues(t, x))))
	return r.root, leaves
}

// The keys and values have all sizes, so the tree gets tall, and runs are split and merged at every level.
func TestASealedTreeAgreesWithAMap(t *testing.T) {
	seeds := uint64(2)
	if os.Getenv("GPUFS_THOROUGH") == "1" {
		seeds = 100
	}
	for seed := range seeds {
		x, model, r := emptyIndexWith(t, newTestKeys()), map[key]string{}, rand.New(rand.NewPCG(seed, 2))
		const keys = 2000
		keyOf := func(i uint64) key {
			return tableXattrs.with(i) + key(strings.Repeat("k", []int{0, 0, 9, 255, maxKeySize - 4}[i%5]))
		}
		tallest := 0
		for range 40 {
			view, err := x.View()
			require.NoError(t, err)
			before := maps.Clone(model)
			var changes []change
			first, deleting, step := r.Uint64N(keys), r.IntN(5) < 2, []uint64{1, 1, 1, 7, 101}[r.IntN(5)]
			for i := range r.Uint64N(2 << r.IntN(12)) {
				c := change{key: keyOf((first + i*step) % keys)}
				delete(model, c.key)
				if !deleting {
					size := 1 + r.IntN(1<<r.IntN(11))
					if r.IntN(1000) == 0 {
						size = maxValueSize - 2*maxKeySize
					}
					c.value = bytes.Repeat([]byte{byte(r.Uint32())}, size)
					model[c.key] = string(c.value)
				}
				changes = append(changes, c)
			}
			flushChanges(t, x, changes...)
			requireContents(t, before, view.Reader)
			require.NoError(t, view.Close())
			root, _ := requireSoundTree(t, x)
			tallest = max(tallest, root.height)
			if r.IntN(4) == 0 {
				require.NoError(t, x.Close())
				x, err = x.place.Open(false)
				require.NoError(t, err)
				x.file.db.NoSync = true
			}
			for range 100 {
				k := keyOf(r.Uint64N(keys))
				value, err := x.get(k)
				require.NoError(t, err)
				require.Equal(t, model[k], string(value))
			}
			requireContents(t, model, x.Reader)
		}
		require.GreaterOrEqual(t, tallest, 3)

		var deletions []change
		for k := range model {
			deletions = append(deletions, change{key: k})
		}
		flushChanges(t, x, deletions...)
		root, _ := requireSoundTree(t, x)
		require.Zero(t, root.height)
		require.NoError(t, x.Close())
	}
}

func TestASealedTreeMergesLeavesAsRecordsGoOneByOne(t *testing.T) {
	x := emptyIndexWith(t, newTestKeys())
	records, _ := numbered(2000, strings.Repeat("v", 40))
	flushChanges(t, x, records...)
	_, full := requireSoundTree(t, x)
	for _, i := range rand.New(rand.NewPCG(1, 3)).Perm(len(records))[:1800] {
		flushChanges(t, x, change{key: records[i].key})
	}
	_, leaves := requireSoundTree(t, x)
	require.Less(t, leaves, full/3)
	require.NoError(t, x.Close())
}

func TestASealedFileShowsNoKeyOrValueAndRepeatsNoNonce(t *testing.T) {
	x, nonces := emptyIndexWith(t, newTestKeys()), map[string]string{}
	salts := map[string]bool{}
	for round := range 6 {
		var changes []change
		for i := range uint64(300) {
			changes = append(changes, change{tableNames.with(i) + "secret-name", []byte("secret-value")})
		}
		if round == 3 {
			sealedLayoutOf(x).cipher.sealsLeft = 2
		}
		flushChanges(t, x, changes...)
		for k, sealed := range storedValues(t, x) {
			nonce := sealed[:subkeySaltSize+nonceSize]
			if earlier, used := nonces[nonce]; used {
				require.Equal(t, earlier, sealed)
			}
			if k != string(headerKey) {
				nonces[nonce], salts[sealed[:subkeySaltSize]] = sealed, true
			}
		}
	}
	require.Len(t, salts, 2, "a subkey that is used up must be replaced")
	require.NoError(t, x.Close())
	raw, err := os.ReadFile(x.place.Path)
	require.NoError(t, err)
	require.False(t, bytes.Contains(raw, []byte("secret")))
}

// putStored changes a value in a closed file as someone without the key could. An empty value deletes the key.
func putStored(t testing.TB, path, k, value string) {
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true})
	require.NoError(t, err)
	require.NoError(t, db.Update(func(tx *bbolt.Tx) error {
		if value == "" {
			return tx.Bucket(sealedBucket).Delete([]byte(k))
		}
		return tx.Bucket(sealedBucket).Put([]byte(k), []byte(value))
	}))
	require.NoError(t, db.Close())
}

// recordsIn returns the records of a closed file.
func recordsIn(t testing.TB, place File) (map[key]string, error) {
	x, err := place.Open(true)
	if err != nil {
		return nil, err
	}
	defer func() { require.NoError(t, x.Close()) }()
	return contents(x.Reader)
}

func TestAnOldMovedCutOrForeignNodeIsDamage(t *testing.T) {
	keys := newTestKeys()
	x, other := emptyIndexWith(t, keys), emptyIndexWith(t, keys)
	oldRecords, _ := numbered(200, strings.Repeat("o", 200))
	records, model := numbered(200, strings.Repeat("n", 200))
	flushChanges(t, x, oldRecords...)
	old := storedValues(t, x)
	flushChanges(t, x, records...)
	flushChanges(t, other, records...)
	stored, foreign := storedValues(t, x), storedValues(t, other)
	root, _ := requireSoundTree(t, x)
	require.Equal(t, 2, root.height)
	require.NoError(t, x.Close())
	require.NoError(t, other.Close())

	names := slices.Sorted(maps.Keys(stored))
	for i, k := range names {
		for how, value := range map[string]string{
			"old": old[k], "foreign": foreign[k], "moved": stored[names[(i+1)%len(names)]], "cut": stored[k][:len(stored[k])-1], "missing": "",
		} {
			if value != stored[k] {
				putStored(t, x.place.Path, k, value)
				_, err := recordsIn(t, x.place)
				require.ErrorIs(t, err, ErrDamaged, "%s %q", how, k)
			}
		}
		putStored(t, x.place.Path, k, stored[k])
	}
	found, err := recordsIn(t, x.place)
	require.NoError(t, err)
	require.Equal(t, model, found)
}

func TestAnOldFileUnderAnOpenIndexIsDamage(t *testing.T) {
	x := emptyIndexWith(t, newTestKeys())
	oldRecords, _ := numbered(200, "old")
	records, model := numbered(200, "new")
	flushChanges(t, x, oldRecords...)
	old, err := os.ReadFile(x.place.Path)
	require.NoError(t, err)
	flushChanges(t, x, records...)
	_, err = x.file.file.WriteAt(old, 0)
	require.NoError(t, err)

	requireContents(t, model, x.Reader) // from the cache
	sealedLayoutOf(x).cache = newNodeCache(1)
	_, err = contents(x.Reader)
	require.ErrorIs(t, err, ErrDamaged)
	_, err = x.View()
	require.ErrorIs(t, err, ErrDamaged)
	commitRecords(x, 1, "newer")
	require.ErrorIs(t, x.Flush(10), ErrDamaged)
	require.NoError(t, x.Close())
}

func TestAFileOpensOnlyWithItsOwnKeys(t *testing.T) {
	plain, sealed := emptyIndex(t), emptyIndexWith(t, newTestKeys())
	require.NoError(t, plain.Close())
	require.NoError(t, sealed.Close())
	for _, place := range []File{
		{plain.place.Path, testID, newTestKeys()}, {sealed.place.Path, testID, nil}, {sealed.place.Path, testID, newTestKeys()},
	} {
		_, err := place.Open(true)
		require.ErrorIs(t, err, ErrDamaged)
	}
}

func TestResealLeavesNothingUnderTheOldKey(t *testing.T) {
	keys := newTestKeys()
	x := emptyIndexWith(t, keys)
	records, model := numbered(2000, strings.Repeat("v", 200))
	flushChanges(t, x, records...)
	old, oldFile := storedValues(t, x), x.file
	require.NoError(t, x.Reseal())
	require.Same(t, oldFile, x.file, "the file has the current key")

	generation, err := keys.BeginRotation()
	require.NoError(t, err)
	view, err := x.View()
	require.NoError(t, err)
	room := int64(0)
	x.LimitGrowth(func() (int64, bool) { return room, true })
	require.ErrorIs(t, x.Reseal(), unix.ENOSPC)
	require.NoFileExists(t, x.place.Path+".new")
	requireContents(t, model, x.Reader)

	room = 1 << 30
	require.NoError(t, x.Reseal())
	onlyOld := testKeys{keys.Only(generation - 1)}
	require.NoError(t, keys.DropBefore(generation))
	requireContents(t, model, view.Reader)
	require.NoError(t, view.Close())
	require.NoError(t, x.Close())

	found, err := recordsIn(t, x.place)
	require.NoError(t, err)
	require.Equal(t, model, found)
	_, err = recordsIn(t, File{x.place.Path, testID, onlyOld})
	require.ErrorIs(t, err, ErrDamaged)
	raw, err := os.ReadFile(x.place.Path)
	require.NoError(t, err)
	require.False(t, bytes.Contains(raw, []byte(old[string(rootKey)][:subkeySaltSize])), "every old node starts with this salt")
}

func TestAFailedWriteLeavesTheSealedTreeAsItWas(t *testing.T) {
	x := emptyIndexWith(t, newTestKeys())
	records, model := numbered(100, "old")
	flushChanges(t, x, records...)
	room := int64(0)
	x.LimitGrowth(func() (int64, bool) { return room, true })
	records, newModel := numbered(5000, strings.Repeat("n", 200))
	require.ErrorIs(t, x.file.write(records, true), unix.ENOSPC)
	requireContents(t, model, x.Reader)
	requireSoundTree(t, x)

	room = 1 << 30
	flushChanges(t, x, records...)
	requireContents(t, newModel, x.Reader)
	requireSoundTree(t, x)
	require.NoError(t, x.Close())
}

func FuzzSealedNodes(f *testing.F) {
	records, _ := numbered(3, "value")
	f.Add(encodeNode(records, 0).plain)
	f.Add(encodeNode([]change{{"a", nodeRef{number: 300}.encode()}}, 0).plain)
	f.Add(treeRoot{height: 2}.encode())
	keys := newTestKeys()
	cipher, err := newNodeCipher(keys, newSealedHeader(keys))
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, raw []byte) {
		_, _, err := cipher.open(rootKey, raw)
		require.ErrorIs(t, err, ErrDamaged)
		if root, err := decodeTreeRoot(raw); err == nil {
			again, err := decodeTreeRoot(root.encode())
			require.NoError(t, err)
			require.Equal(t, root, again)
		}
		for kind := range nodeKinds {
			n, err := decodeNode(kind, nodeRef{}, raw)
			if err != nil {
				require.ErrorIs(t, err, ErrDamaged)
				continue
			}
			again, err := decodeNode(kind, nodeRef{}, encodeNode(n.all(), 0).plain)
			require.NoError(t, err)
			require.Equal(t, n.all(), again.all())
			for i, c := range n.all() {
				require.Equal(t, i, n.seek(c.key))
				require.Equal(t, i, n.childFor(c.key))
			}
		}
	})
}

// BenchmarkLayouts compares a sealed file with a plain one. Both have a million records of the size of an inode.
func BenchmarkLayouts(b *testing.B) {
	const count = 1 << 20
	value := bytes.Repeat([]byte{1}, 48)
	for _, layout := range []struct {
		name string
		keys Keys
	}{{"plain", nil}, {"sealed", newTestKeys()}} {
		x, r, records := emptyIndexWith(b, layout.keys), rand.New(rand.NewPCG(1, 4)), uint64(0)
		appendRecords := func(n uint64) {
			changes := make([]change, n)
			for i := range changes {
				changes[i] = change{tableXattrs.with(records + uint64(i)), value}
			}
			records += n
			require.NoError(b, x.file.write(changes, true))
		}
		for records < count {
			appendRecords(32 << 10)
		}
		live, _ := x.Usage()
		lookUpAmong := func(n uint64) func() error {
			return func() error {
				_, err := x.get(tableXattrs.with(r.Uint64N(n)))
				return err
			}
		}
		for _, work := range []struct {
			name string
			do   func() error
		}{
			{"get among 10000", lookUpAmong(10000)},
			{"get among all", lookUpAmong(count)},
			{"scan all", func() error { return x.scan(firstKey, lastKey, func(change) error { return nil }) }},
			{"change 1024 at random", func() error {
				changes := make([]change, 1024)
				for i := range changes {
					changes[i] = change{tableXattrs.with(uint64(i)*count/1024 + r.Uint64N(count/1024)), value}
				}
				return x.file.write(changes, true)
			}},
			{"append 1024", func() error {
				appendRecords(1024)
				return nil
			}},
		} {
			b.Run(fmt.Sprint(work.name, "/", layout.name), func(b *testing.B) {
				for b.Loop() {
					if err := work.do(); err != nil {
						b.Fatal(err)
					}
				}
				b.ReportMetric(float64(live)/count, "file-B/record")
			})
		}
		require.NoError(b, x.Close())
	}
}
