package index

import (
	"bytes"
	"slices"
)

// Exclude keeps some inodes out of a snapshot of this batch's commit, and leaves them in the live tree. It writes their
// records again with the next commit as their birth, so the snapshot sees none of them. The inodes must be sorted, and none
// may have a name or entries. Call it after the batch's last change to those inodes, and before Preserve.
func (b *Batch) Exclude(inodes []Ino) error {
	// The next commit's batch may have changed extended attributes already, so the overlay does not show this commit. This
	// batch's own changes and the committed records do.
	own := map[key][]byte{}
	b.index.overlayMu.Lock()
	for _, c := range b.changes {
		k := c.key
		if !k.isVersioned() {
			continue
		}
		ino, _, _ := k.splitInode() // the batch made the key, so it is well-formed
		if _, excluded := slices.BinarySearch(inodes, ino); excluded {
			own[k] = c.value
		}
	}
	b.index.overlayMu.Unlock()

	committed := b.index.Durable()
	for _, ino := range inodes {
		for _, table := range [...]key{tableInodes, tableMaps, tableOrphans, tableXattrs} {
			prefix := table.with(uint64(ino))
			err := committed.scan(prefix, prefix.end(), func(c change) error {
				if _, changed := own[c.key]; !changed {
					b.postdate(c)
				}
				return nil
			})
			if err != nil {
				return err
			}
		}
	}
	for k, value := range own {
		if value != nil {
			b.postdate(change{k, value})
		}
	}
	return nil
}

// postdate gives a record the birth of the next commit. If that commit's batch has changed the record already, readers
// go on seeing that change.
func (b *Batch) postdate(old change) {
	c := &change{old.key, withBirth(old.value, b.generation+1)}
	b.index.overlayMu.Lock()
	defer b.index.overlayMu.Unlock()
	b.changes = append(b.changes, c)
	if current, found := b.index.overlay.Get(searchKey(c.key)); !found || bytes.Equal(current.change.value, old.value) {
		b.index.overlay.ReplaceOrInsert(sorted(c))
	}
}
