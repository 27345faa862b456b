package index

// Replaced receives records of the file tree. The page is reused between calls.
type Replaced struct {
	Inode   func(Ino, Inode) error
	Entry   func(dir Ino, e Entry) error
	MapPage func(ino Ino, number int64, page *MapPage) error
	Xattr   func(ino Ino, name string, value []byte) error
}

// ReplacedBetween lists the records of a snapshot that were rewritten or deleted by a later commit, up to and including the
// given one, which may be Alive. A record that was rewritten may have its old value again. See HistoryOf for the cost.
func (r Reader) ReplacedBetween(snapshot, commit uint64, each Replaced) error {
	var page MapPage
	return r.HistoryOf([]Lifetimes{{LastBirth: snapshot, FirstDeath: snapshot + 1, LastDeath: commit}}, func(v Version) error {
		ino, rest, err := v.key.splitInode()
		if err != nil {
			return err
		}
		switch v.key.table() {
		case tableInodes:
			inode, err := v.Inode()
			if err := r.skipUnknown(err); err != nil {
				return err
			}
			return each.Inode(ino, inode)
		case tableListing:
			entry, err := v.Entry()
			if err := r.skipUnknown(err); err != nil {
				return err
			}
			return each.Entry(ino, entry)
		case tableMaps:
			number, err := v.MapPage(&page)
			if err != nil {
				return err
			}
			return each.MapPage(ino, number, &page)
		case tableXattrs:
			return each.Xattr(ino, string(rest), withoutBirth(v.value))
		}
		return nil
	})
}
