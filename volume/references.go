package volume

// references counts them for the inodes of one shard. The kernel may hold millions, mostly one each and with numbers
// close together, so the first of each is a bit.
type references struct {
	first map[Ino]uint64
	more  map[Ino]uint64
}

func newReferences() references { return references{map[Ino]uint64{}, map[Ino]uint64{}} }

func bitOf(ino Ino) (word Ino, bit uint64) {
	return ino / nodeShards / 64, 1 << (ino / nodeShards % 64)
}

func (r references) has(ino Ino) bool {
	word, bit := bitOf(ino)
	return r.first[word]&bit != 0
}

func (r references) add(ino Ino) {
	if word, bit := bitOf(ino); r.has(ino) {
		r.more[ino]++
	} else {
		r.first[word] |= bit
	}
}

// remove reports whether none is left.
func (r references) remove(ino Ino, count uint64) bool {
	more := r.more[ino]
	if more > count {
		r.more[ino] -= count
		return false
	}
	if delete(r.more, ino); more == count {
		return false
	}
	word, bit := bitOf(ino)
	if r.first[word] &^= bit; r.first[word] == 0 {
		delete(r.first, word)
	}
	return true
}
