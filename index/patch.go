package index

// Patch builds a commit that may be too large for memory. Its changes are not visible in the index. They are emitted as
// parts of bounded size, and the caller applies those with ReplayPart once it has made them durable.
type Patch struct {
	*Batch
	emit   func(part []byte) error
	weight int // of the changes that add has gathered since its last Flush
}

// maxPatchWeight bounds the changes that a patch gathers by itself before it emits them.
const maxPatchWeight = 8 << 10

// NewPatch starts a patch. The caller must not change any key twice.
func (x *Index) NewPatch(emit func(part []byte) error) *Patch {
	b := x.NewBatch(0, 0)
	b.detached = true
	return &Patch{Batch: b, emit: emit}
}

// Flush emits the changes that were made so far.
func (p *Patch) Flush() error {
	if len(p.changes) == 0 {
		return nil
	}
	parts := p.Parts()
	p.changes, p.sorted = nil, 0
	for _, part := range parts {
		if err := p.emit(part); err != nil {
			return err
		}
	}
	return nil
}

// MatchTree is like Batch.MatchTree, but the snapshots are those of a merge, unless that is nil. It calls removed for each inode
// that loses its last name.
func (p *Patch) MatchTree(other Reader, merge *Merge, removed func(Inode)) error {
	return p.matchTree(other, merge, func(c change) error {
		if c.key.table() == tableInodes && (c.value == nil || hasNoLinks(c.value)) {
			number, _ := c.key[1:].number()
			inode, _, err := p.index.Inode(Ino(number))
			if err != nil {
				return err
			}
			if inode.Links > 0 {
				removed(inode)
			}
		}
		return p.add(c)
	})
}

// DropStaged is like Batch.DropStaged.
func (p *Patch) DropStaged() error { return p.dropStaged(p.add) }

func (p *Patch) add(c change) error {
	if err := p.Batch.add(c); err != nil {
		return err
	}
	p.weight += c.weight()
	if p.weight < maxPatchWeight {
		return nil
	}
	p.weight = 0
	return p.Flush()
}

// ReplayPart applies one part of the next commit, which must be durable. The caller ends that commit by calling Replay with
// no parts. Until then the index has half a commit. It may be flushed meanwhile, because recovery would replay the commit
// and set the same keys again.
func (x *Index) ReplayPart(part []byte) error {
	commit, _ := x.Progress()
	return x.Replay(commit, part)
}
