package index

// Entry is a name in a directory. It is stored twice: by name for lookups, and by offset for listings.
type Entry struct {
	Name string
	Ino  Ino
	Type uint32 // the S_IFMT bits of the inode's mode
	// Offset is the entry's position in listings. It never changes and is never reused, so a listing can resume anywhere.
	Offset uint64
}

const typeShift = 12

// encodeTarget returns the fields that both records of an entry start with.
func (e Entry) encodeTarget(birth uint64) encoder {
	return newValue(birth).uint(uint64(e.Ino)).uint(uint64(e.Type >> typeShift))
}

func decodeTarget(d *decoder) Entry {
	return Entry{Ino: Ino(d.uint()), Type: uint32(d.upTo(15)) << typeShift}
}

func nameKey(dir Ino, name string) key { return tableNames.with(uint64(dir)) + key(name) }

// Lookup returns a directory's entry, and whether it exists.
func (r Reader) Lookup(dir Ino, name string) (Entry, bool, error) {
	k := nameKey(dir, name)
	value, err := r.get(k)
	if value == nil {
		return Entry{}, false, err
	}
	e, err := decodeNameEntry(change{k, value}, name)
	err = r.skipUnknown(err)
	return e, err == nil, err
}

func decodeNameEntry(c change, name string) (Entry, error) {
	d := decodeValue(c.value)
	e := decodeTarget(d)
	e.Name, e.Offset = name, d.uint()
	return e, d.finish(c.key)
}

func decodeListingEntry(c change, offset uint64) (Entry, error) {
	d := decodeValue(c.value)
	e := decodeTarget(d)
	e.Name, e.Offset = d.text(), offset
	return e, d.finish(c.key)
}

// Entries lists a directory from an offset on, in the order in which its entries were made.
func (r Reader) Entries(dir Ino, from uint64, each func(Entry) error) error {
	return r.EntriesBetween(dir, from, maxNumber, each)
}

// EntriesBetween is like Entries, and ends with the offset last.
func (r Reader) EntriesBetween(dir Ino, first, last uint64, each func(Entry) error) error {
	return r.scanNumbered(tableListing.with(uint64(dir)), first, last, func(offset uint64, c change) error {
		e, err := decodeListingEntry(c, offset)
		if err := r.skipUnknown(err); err != nil {
			return err
		}
		return each(e)
	})
}

// EntriesByName lists a directory in the order of its names' bytes.
func (r Reader) EntriesByName(dir Ino, each func(Entry) error) error {
	return r.scanNames(nameKey(dir, ""), func(_ Ino, e Entry) error { return each(e) })
}

// AllEntries lists the entries of all directories.
func (r Reader) AllEntries(each func(dir Ino, e Entry) error) error {
	return r.scanNames(tableNames, each)
}

func (r Reader) scanNames(prefix key, each func(dir Ino, e Entry) error) error {
	return r.scan(prefix, prefix.end(), func(c change) error {
		dir, name, err := c.key.splitInode()
		if err != nil {
			return err
		}
		e, err := decodeNameEntry(c, string(name))
		if err := r.skipUnknown(err); err != nil {
			return err
		}
		return each(dir, e)
	})
}

// SetEntry stores an entry. An entry that replaces another must have the same offset.
func (b *Batch) SetEntry(dir Ino, e Entry) {
	b.set(nameKey(dir, e.Name), e.encodeTarget(b.generation).uint(e.Offset))
	b.set(tableListing.with(uint64(dir)).with(e.Offset), e.encodeTarget(b.generation).text(e.Name))
}

// DeleteEntry removes an entry.
func (b *Batch) DeleteEntry(dir Ino, e Entry) {
	b.set(nameKey(dir, e.Name), nil)
	b.set(tableListing.with(uint64(dir)).with(e.Offset), nil)
}
