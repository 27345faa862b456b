package volume

import (
	"bytes"
	"errors"
	"slices"

	"github.com/gpufs/gpufs/index"
)

// Deduplication keeps a table of the first block seen with each checksum and size. If the trees have more blocks
// than fit its share of the memory, it walks them several times, each for a part of the checksums.

const (
	bytesPerCandidate = 80
	// Checksums have 32 bits, so blocks that differ can have the same. So many are kept for each.
	mostAlike = 8
)

// site is a block at its place in a file.
type site struct {
	ino    Ino
	number int64
	id     index.BlockID
}

type signature struct {
	sum, size uint32
	// rank tells blocks apart that are otherwise alike.
	rank uint8
}

// pair is a block, and an earlier one that may be equal.
type pair struct {
	duplicate, original site
	signature
}

type deduplication struct {
	*Volume
	outcome  *Outcome
	capacity int
	first    map[signature]site
	pairs    []pair
	room     []byte
}

// Dedup makes equal blocks within the trees share one. It changes no times, and works on a full disk.
func (v *Volume) Dedup(tops []Ino, progress Progress) (Outcome, error) {
	return v.dedup(tops, v.options.Memory.budget/8/bytesPerCandidate, progress)
}

func (v *Volume) dedup(tops []Ino, capacity int, progress Progress) (Outcome, error) {
	v.deduplicating.Lock()
	defer v.deduplicating.Unlock()
	return v.pass(tops, func(o *Outcome, blocks int64) error {
		d := deduplication{Volume: v, outcome: o, capacity: capacity, room: make([]byte, v.options.Memory.batch)}
		// The parts are not quite equal, so each aims to fill three quarters of the table.
		parts, done := blocks/int64(capacity*3/4)+1, int64(0)
		for part := range parts {
			d.first = map[signature]site{}
			err := v.eachFile(tops, func(n *node) error {
				return v.eachBlock(n, func(c content) error {
					if int64(c.stored.PlainSum)*parts>>32 != part {
						return nil
					}
					done += int64(c.stored.PlainSize)
					d.offer(site{n.ino, c.number, c.id}, signature{sum: c.stored.PlainSum, size: c.stored.PlainSize})
					return errors.Join(d.settleDownTo(d.pairsPerBatch()-1), v.advance(progress, done, o.LogicalBytes))
				})
			})
			if err = errors.Join(err, d.settleDownTo(0)); err != nil {
				return err
			}
		}
		return nil
	})
}

func (d *deduplication) pairsPerBatch() int { return len(d.room) / int(d.blockSize) / 2 }

// offer pairs a block with the first that is like it, or makes it the first.
func (d *deduplication) offer(s site, like signature) {
	switch original, seen := d.first[like]; {
	case !seen && len(d.first) < d.capacity && like.rank < mostAlike:
		d.first[like] = s
	case seen && original.id != s.id:
		d.pairs = append(d.pairs, pair{s, original, like})
	}
}

// settleDownTo compares pairs, and shares those that are equal, until no more than so many are left.
func (d *deduplication) settleDownTo(left int) error {
	for len(d.pairs) > left {
		pairs := d.pairs[:min(len(d.pairs), d.pairsPerBatch())]
		d.pairs = slices.Clone(d.pairs[len(pairs):])
		ids := make([]index.BlockID, 2*len(pairs))
		for i, p := range pairs {
			ids[i], ids[len(pairs)+i] = p.duplicate.id, p.original.id
		}
		plain, err := d.decode(ids, d.room, &d.outcome.Unreadable)
		if err != nil {
			return err
		}
		var equal []pair
		for i, p := range pairs {
			switch {
			case plain[i] == nil:
			case bytes.Equal(plain[i], plain[len(pairs)+i]):
				equal = append(equal, p)
			default:
				p.rank++
				d.offer(p.duplicate, p.signature)
			}
		}
		for len(equal) > 0 {
			length := runLength(equal)
			if err := d.merge(equal[:length]); err != nil && !errors.Is(err, errStale) {
				return err
			}
			equal = equal[length:]
		}
	}
	return nil
}

// runLength is how many leading pairs are neighbours in both their files.
func runLength(pairs []pair) int {
	follows := func(a, b site) bool { return a.ino == b.ino && a.number+1 == b.number }
	n := 1
	for n < len(pairs) && follows(pairs[n-1].duplicate, pairs[n].duplicate) && follows(pairs[n-1].original, pairs[n].original) {
		n++
	}
	return n
}

// merge shares a run of blocks, unless either file has changed there since they were compared.
func (d *deduplication) merge(run []pair) error {
	head, length := run[0], int64(len(run))
	original, err := d.nodes.pin(head.original.ino)
	if err != nil {
		return err
	}
	defer d.nodes.unpin(original)
	n, err := d.nodes.pin(head.duplicate.ino)
	if err != nil {
		return err
	}
	defer d.nodes.unpin(n)

	return d.change(0, func(e *epoch) error {
		kept, _, err := d.contents(original, span{head.original.number, head.original.number + length})
		if err != nil || !slices.EqualFunc(kept, run, func(c content, p pair) bool { return c.id == p.original.id }) {
			return err
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		target := span{head.duplicate.number, head.duplicate.number + length}
		old, err := d.contentsLocked(n, target)
		if err != nil || !slices.EqualFunc(old, run, func(c content, p pair) bool { return c.id == p.duplicate.id }) {
			return err
		}
		d.outcome.Changed += length
		n.pendingLayer().unasked = true
		return e.replace(n, target, kept, target.first-head.original.number)
	})
}
