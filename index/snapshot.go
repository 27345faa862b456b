package index

import "time"

// Snapshot is the tree of files as one commit left it.
type Snapshot struct {
	Commit uint64
	Name   string
	Time   time.Time
	// Number tells its files from those of the others.
	Number uint32

	// These were the volume's totals.
	LastIno           Ino
	Inodes, DataBytes int64
}

// Snapshots returns them all, the oldest first.
func (r Reader) Snapshots() (all []Snapshot, err error) {
	err = r.scanNumbered(tableSnapshots, 0, anyNumber, func(commit uint64, c change) error {
		in := readValue(c.value)
		all = append(all, Snapshot{commit, in.text(), time.Unix(0, in.int()), in.uint32(), Ino(in.uint()), in.size(), in.size()})
		return in.done(c.key)
	})
	return all, err
}

// SetSnapshot stores one.
func (b *Batch) SetSnapshot(s Snapshot) {
	b.set(tableSnapshots.with(s.Commit), newValue(0).text(s.Name).int(s.Time.UnixNano()).uint(uint64(s.Number)).
		uint(uint64(s.LastIno)).size(s.Inodes).size(s.DataBytes))
}

// DeleteSnapshot removes a snapshot's own record.
func (b *Batch) DeleteSnapshot(s Snapshot) { b.set(tableSnapshots.with(s.Commit), nil) }
