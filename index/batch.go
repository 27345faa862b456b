package index

import (
	"cmp"
	"fmt"
	"slices"
)

// change sets a key, or deletes it if the value is nil. It is also how a record that exists is passed around.
type change struct {
	key   key
	value []byte
}

// weight is roughly the memory that the change takes, in units of an ordinary record.
func (c change) weight() int { return 1 + len(c.value)/512 }

// Batch gathers the changes of one commit. Several goroutines may add changes at once. Its BlockTable, Preserve and Parts, and
// Index.Committed, are for the commit, when no other goroutine uses the batch any more.
type Batch struct {
	index      *Index
	commit     uint64
	generation uint64 // the birth of the records that it writes
	detached   bool   // set for a Patch, whose changes stay out of the overlay
	// keepsChangeLists is set by KeepChangeLists.
	keepsChangeLists bool
	// Of two changes of a key, the later one counts. Programs wait while changes are added, so sorting them out is left to the
	// commit. Until then, index.overlayMu guards the list.
	changes []*change
	sorted  int // the first this many changes are in order of key, with one for each key
}

// NewBatch starts the batch of a commit. If two batches are open at once and change the same key, the later commit's
// change must also be made later.
func (x *Index) NewBatch(commit, generation uint64) *Batch {
	return &Batch{index: x, commit: commit, generation: generation}
}

func (b *Batch) set(k key, value []byte) { b.setTogether(change{k, value}) }

// setTogether makes some changes visible at one moment. Pages of blocks need that: a reader that finds a base gone must
// also find that the delta no longer names it.
func (b *Batch) setTogether(changes ...change) {
	b.index.overlayMu.Lock()
	defer b.index.overlayMu.Unlock()
	for _, c := range changes {
		if last := len(b.changes) - 1; last >= 0 && b.changes[last].key == c.key {
			// A commit rewrites a page of a block map for each hole in it, and must not keep all those versions.
			b.changes[last] = &c
		} else {
			b.changes = append(b.changes, &c)
		}
		if !b.detached {
			b.index.overlay.ReplaceOrInsert(sorted(&c))
		}
	}
}

// latest returns the last change of each key, in order of key. Nothing else may be changing the batch.
func (b *Batch) latest() []*change {
	if b.sorted == len(b.changes) {
		return b.changes
	}
	type place struct {
		head uint64
		at   int
	}
	order := make([]place, len(b.changes))
	for at, c := range b.changes {
		order[at] = place{searchKey(c.key).head, at}
	}
	slices.SortFunc(order, func(p, q place) int {
		if p.head != q.head {
			return cmp.Compare(p.head, q.head)
		}
		return cmp.Or(cmp.Compare(b.changes[p.at].key, b.changes[q.at].key), q.at-p.at)
	})
	latest := make([]*change, len(order))
	for i, p := range order {
		latest[i] = b.changes[p.at]
	}
	b.changes = slices.CompactFunc(latest, func(c, d *change) bool { return c.key == d.key })
	b.sorted = len(b.changes)
	return b.changes
}

// dropReplaced bounds the memory of a commit that sets the same keys again and again. Nothing else may be changing the batch.
func (b *Batch) dropReplaced() {
	if len(b.changes) > 2*b.sorted {
		b.latest()
	}
}

// Parts returns the batch as the journal holds it. The caller must not add to the batch afterwards.
func (b *Batch) Parts() [][]byte {
	var parts [][]byte
	var part partEncoder
	for _, c := range b.latest() {
		if part.add(*c) {
			parts = append(parts, part.take())
		}
	}
	return append(parts, part.take())
}

// Export calls each with every record, in parts such as a batch has. A checkpoint is made of these parts. If a record has
// something that this binary does not know, Export fails before the last part.
func (r Reader) Export(each func(part []byte) error) error {
	var part partEncoder
	var check formatCheck
	err := r.scan(firstKey, lastKey, func(c change) error {
		check.add(c)
		if part.add(c) {
			return each(part.take())
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := check.finish(r); err != nil {
		return err
	}
	return each(part.take())
}

// Replay applies a commit from the journal. It applies all of the commit or none: it refuses one that is malformed, and
// one that has something which this binary does not know. It also takes a checkpoint's parts one at a time, but
// LoadCheckpoint does that better.
func (x *Index) Replay(commit uint64, parts ...[]byte) error {
	changes, err := decodeParts(parts)
	if err == nil {
		var check formatCheck
		check.add(changes...)
		err = check.finish(x.Durable())
	}
	if err != nil {
		return fmt.Errorf("commit %d: %w", commit, err)
	}
	x.apply(commit, changes)
	return nil
}

// LoadCheckpoint fills an empty index in memory from the checkpoint of a commit. After an error, the caller must discard
// the index.
func (x *Index) LoadCheckpoint(commit uint64, checkpoint func(each func(part []byte) error) error) error {
	return readCheckpoint(checkpoint, func(changes []change) error {
		x.apply(commit, changes)
		return nil
	})
}

// readCheckpoint calls each with the records of every part. At the end it fails if this binary cannot read them.
func readCheckpoint(checkpoint func(each func(part []byte) error) error, each func([]change) error) error {
	var check formatCheck
	err := checkpoint(func(part []byte) error {
		changes, err := decodePart(part)
		if err != nil {
			return err
		}
		check.add(changes...)
		return each(changes)
	})
	if err != nil {
		return err
	}
	// A checkpoint has all records, so no earlier list of features counts.
	return check.finish(InMemory().Reader)
}

func (x *Index) apply(commit uint64, changes []change) {
	b := x.NewBatch(commit, 0)
	for len(changes) > 0 {
		count := 1
		for count < len(changes) && changes[0].key.table() == tableBlocks && changes[count].key.table() == tableBlocks {
			count++
		}
		b.setTogether(changes[:count]...)
		changes = changes[count:]
	}
	x.Committed(b)
}

// A part ends once it has partSize bytes. With its last record it is still well within blockstore.MaxPart.
const partSize = 1 << 20

// partEncoder builds the parts of a commit from changes in key order.
type partEncoder struct {
	raw      encoder
	previous key
}

// add reports whether the part is now full. No record's value is empty, so an empty value stands for a deletion.
func (p *partEncoder) add(c change) bool {
	p.raw = append(p.raw.relativeKey(c.key, p.previous).uint(uint64(len(c.value))), c.value...)
	p.previous = c.key
	return len(p.raw) >= partSize
}

// take returns the part, and starts the next.
func (p *partEncoder) take() []byte {
	raw := p.raw
	*p = partEncoder{}
	return raw
}

func decodePart(part []byte) ([]change, error) {
	var changes []change
	var previous key
	d := decoder{rest: part}
	for d.more() {
		c := change{key: d.relativeKey(previous)}
		d.require(previous < c.key && c.key < lastKey && len(c.key) <= maxKeySize)
		if size := d.upTo(maxValueSize - 2*maxKeySize); size > 0 {
			c.value = d.take(size)
		}
		changes, previous = append(changes, c), c.key
	}
	if err := d.finish(previous); err != nil {
		return nil, err
	}
	return changes, nil
}

func decodeParts(parts [][]byte) ([]change, error) {
	var all []change
	for _, part := range parts {
		changes, err := decodePart(part)
		if err != nil {
			return nil, err
		}
		all = append(all, changes...)
	}
	return all, nil
}
