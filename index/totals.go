package index

// Totals are the volume's counters.
type Totals struct {
	// The highest numbers given out.
	LastIno     Ino
	LastBlock   BlockID
	LastSegment uint64

	Inodes int64
	// DataBytes is the sum over the inodes of the present. StoredBytes counts each block once.
	DataBytes, StoredBytes int64

	LastSnapshot uint32
	// Work that has begun and must be finished: making the present equal to the snapshot of that commit, dropping
	// history that no snapshot needs, and correcting the stored sizes in inodes.
	Restoring            uint64
	Sweeping, Recounting bool

	// These are zero unless the store was made by a copy. Lead is how far the generations are ahead of the commits. Origin
	// stands for the first store of the line. CopyOf is the source's generation, until this store gets changes of its own.
	Lead, Origin, CopyOf uint64
}

// Totals returns zeros for a volume that has never been committed.
func (r Reader) Totals() (Totals, error) {
	value, err := r.get(tableTotals)
	if value == nil {
		return Totals{}, err
	}
	return decodeTotals(value)
}

func decodeTotals(value []byte) (Totals, error) {
	in := readValue(value)
	t := Totals{
		Ino(in.uint()), BlockID(in.uint()), in.uint(), in.size(), in.size(), in.size(), in.uint32(), in.uint(), in.flag(), in.flag(),
		in.uint(), in.uint(), in.uint(),
	}
	return t, in.done(tableTotals)
}

// SetTotals stores them.
func (b *Batch) SetTotals(t Totals) {
	b.set(tableTotals, newValue(0).uint(uint64(t.LastIno)).uint(uint64(t.LastBlock)).uint(t.LastSegment).
		size(t.Inodes).size(t.DataBytes).size(t.StoredBytes).
		uint(uint64(t.LastSnapshot)).uint(t.Restoring).flag(t.Sweeping).flag(t.Recounting).uint(t.Lead).uint(t.Origin).uint(t.CopyOf))
}

// Segment says how much of a segment is in use. One that holds nothing has no record.
type Segment struct {
	LiveBytes int64
	// Its blocks' ids lie from First to Last, so that the cleaner finds them in the block table.
	First, Last BlockID
}

// Segments returns the segments that are in use, by number.
func (r Reader) Segments() (map[uint64]Segment, error) {
	segments := map[uint64]Segment{}
	return segments, r.scanNumbered(tableSegments, 0, anyNumber, func(number uint64, c change) error {
		in := readValue(c.value)
		segments[number] = Segment{in.size(), BlockID(in.uint()), BlockID(in.uint())}
		return in.done(c.key)
	})
}

// SetSegment stores a segment's record, or removes it if nothing is live.
func (b *Batch) SetSegment(number uint64, s Segment) {
	var value []byte
	if s.LiveBytes > 0 {
		value = newValue(0).size(s.LiveBytes).uint(uint64(s.First)).uint(uint64(s.Last))
	}
	b.set(tableSegments.with(number), value)
}
