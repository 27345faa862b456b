package metalog

import "encoding/binary"

// Mark identifies a commit among all that have ever had its number. It is zero in a plain store, and before the first commit.
type Mark [16]byte

// Position is the state of a store after one commit. The zero Position is that of a new store.
type Position struct {
	Commit uint64
	Mark   Mark
}

// Link is a commit together with the mark of the one before. A fence changes nothing, so it has the mark of that commit. A Link
// that comes from a checkpoint has no previous mark.
type Link struct {
	Position
	Previous Mark
}

func (p Position) followedBy(mark Mark) Link { return Link{Position{p.Commit + 1, mark}, p.Mark} }

// At returns the position after a commit, and whether the link knows its mark.
func (k Link) At(commit uint64) (Position, bool) {
	switch k.Commit {
	case commit:
		return k.Position, true
	case commit + 1:
		return Position{commit, k.Previous}, k.Previous != Mark{}
	}
	return Position{Commit: commit}, false
}

// Stamp encodes the link for the index file.
func (k Link) Stamp() string {
	raw, _ := binary.Append(nil, binary.LittleEndian, k) // fixed size
	return string(raw)
}

// ParseStamp is the reverse of Stamp. It returns the zero Link for anything else.
func ParseStamp(stamp string) (k Link) {
	if size, err := binary.Decode([]byte(stamp), binary.LittleEndian, &k); err != nil || size != len(stamp) {
		return Link{}
	}
	return k
}
