package index

import "sort"

// A transaction goes down the tree once with all its changes, and rewrites each node on their way once. Within a branch, the
// entries of neighbouring children that have changed are joined into one *run*, which is then cut into nodes of even size. That one
// step splits nodes that have grown and merges those that have shrunk. The new nodes take the numbers of the old ones, so bbolt
// replaces them in place.

// minRunSize is the size below which a run that has lost entries takes in the next node too.
const minRunSize = targetNodeSize / 3

// treeWriter changes the tree in one write transaction. Afterwards, its root is that of the new tree.
type treeWriter struct{ treeReader }

// run is the new contents of some neighbouring nodes of one level.
type run struct {
	entries []change
	// numbers are those of the old nodes, which had oldEntries entries in all.
	numbers    []uint64
	oldEntries int
}

func (r *run) size() (size int) {
	for _, c := range r.entries {
		size += entrySize(c)
	}
	return size
}

// needsNeighbour is false for a small run that has not shrunk. Its neighbour may be a single large record, and would be
// rewritten again and again to no effect.
func (r *run) needsNeighbour() bool {
	return len(r.entries) > 0 && len(r.entries) < r.oldEntries && r.size() < minRunSize
}

// apply makes changes, which are sorted by key. They never delete the trailer, so the tree is never empty.
func (w *treeWriter) apply(changes []change) error {
	var top run
	if err := w.extend(&top, w.root.height, w.root.top, changes); err != nil {
		return err
	}
	// A top node with a single child gives way to that child.
	for w.root.height > 0 && len(top.entries) == 1 {
		if err := w.remove(branch, top.numbers); err != nil {
			return err
		}
		child := childOf(top.entries[0].value)
		top = run{}
		w.root.height--
		if err := w.extend(&top, w.root.height, child, nil); err != nil {
			return err
		}
	}
	return w.finish(top)
}

// finish stores the run of the top level, as many levels above it as it needs, and the root.
func (w *treeWriter) finish(top run) error {
	for {
		parents, err := w.store(nil, w.root.height, &top)
		if err != nil {
			return err
		}
		if len(parents) == 1 {
			w.root.top = childOf(parents[0].value)
			break
		}
		top = run{entries: parents}
		w.root.height++
	}
	sealed, _, err := w.cipher.seal(rootKey, w.root.encode())
	if err != nil {
		return err
	}
	return w.bucket.Put(rootKey, sealed)
}

// extend adds a node to a run, with the changes applied to it and to the nodes below it.
func (w *treeWriter) extend(r *run, level int, ref nodeRef, changes []change) error {
	n, err := w.node(level, ref)
	if err != nil {
		return err
	}
	r.numbers, r.oldEntries = append(r.numbers, ref.number), r.oldEntries+len(n.entries)
	if level == 0 {
		r.entries = appendMerged(r.entries, n.all(), changes, lastKey.next())
		return nil
	}
	r.entries, err = w.changeChildren(r.entries, level-1, n.all(), changes)
	return err
}

// changeChildren applies changes to the children of one branch, which are at that level. It appends the branch's new entries to parents.
func (w *treeWriter) changeChildren(parents []change, level int, children, changes []change) (_ []change, err error) {
	var r run
	for i, child := range children {
		count := len(changes)
		if i+1 < len(children) {
			count = countBelow(changes, children[i+1].key)
		}
		if count > 0 || r.needsNeighbour() {
			err = w.extend(&r, level, childOf(child.value), changes[:count])
			changes = changes[count:]
		} else {
			parents, err = w.store(parents, level, &r)
			parents = append(parents, child)
		}
		if err != nil {
			return nil, err
		}
	}
	return w.store(parents, level, &r)
}

func countBelow(changes []change, k key) int {
	if len(changes) == 0 || changes[0].key >= k {
		return 0
	}
	return sort.Search(len(changes), func(i int) bool { return changes[i].key >= k })
}

// store writes a run as nodes, and appends an entry for each to parents. It leaves the run empty.
func (w *treeWriter) store(parents []change, level int, r *run) ([]change, error) {
	kind, entries, numbers, size := kindAt(level), r.entries, r.numbers, r.size()
	*r = run{entries: entries[:0], numbers: numbers[:0]}
	for len(entries) > 0 {
		count, nodeSize := cutNode(kind, entries, size)
		n := encodeNode(entries[:count], nodeSize)
		if len(numbers) > 0 {
			n.ref.number, numbers = numbers[0], numbers[1:]
		} else {
			n.ref.number = w.root.unused[kind]
			w.root.unused[kind]++
		}
		if err := w.put(kind, n); err != nil {
			return nil, err
		}
		parents = append(parents, change{entries[0].key, n.ref.encode()})
		entries, size = entries[count:], size-nodeSize
	}
	return parents, w.remove(kind, numbers)
}

// cutNode returns how many of the entries go into the next node, and their size. total is the size of them all.
func cutNode(kind nodeKind, entries []change, total int) (count, size int) {
	evenSize := total / ((total + targetNodeSize - 1) / targetNodeSize)
	minCount := 1
	if kind == branch {
		// Even with the longest keys, each level must have far fewer nodes than the one below.
		minCount = 3
	}
	for ; count < len(entries); count++ {
		next := entrySize(entries[count])
		if count >= minCount && (size >= evenSize || size+next > targetNodeSize) {
			break
		}
		size += next
	}
	return count, size
}

// put seals and stores a node that has its number, and gives it its tag.
func (w *treeWriter) put(kind nodeKind, n *node) error {
	boltKey := kind.boltKey(n.ref.number)
	sealed, tag, err := w.cipher.seal(boltKey, n.plain)
	if err != nil {
		return err
	}
	n.ref.tag = tag
	w.cache.put(kind, n)
	return w.bucket.Put(boltKey, sealed)
}

func (w *treeWriter) remove(kind nodeKind, numbers []uint64) error {
	for _, number := range numbers {
		if err := w.bucket.Delete(kind.boltKey(number)); err != nil {
			return err
		}
	}
	return nil
}
