package index

import (
	"errors"
	"sync/atomic"

	"github.com/gpufs/gpufs/internal/features"
)

// Touched is what a follower has to know about a commit before it applies it.
type Touched struct {
	// Inodes has the inodes whose own record or block map changes. The value says whether the inode is deleted.
	Inodes map[Ino]bool
	// Unlinked has the inodes that the commit writes with a link count of zero.
	Unlinked map[Ino]bool
	// Totals is nil if the totals do not change.
	Totals *Totals
	// Snapshots is set if a snapshot is made or deleted.
	Snapshots bool
	// Features is set if a format feature is enabled.
	Features bool
	// Settings has the new text of each setting that changes. It is empty for one that is removed or malformed.
	Settings map[Setting]string
}

// TouchedBy reads the parts of a commit. It returns a features.ErrUnknown if the commit enables a feature that keeps this
// binary from reading the store. Replay judges unknown tables and fields, since that takes the index's list of features.
func TouchedBy(parts [][]byte) (Touched, error) {
	t := Touched{Inodes: map[Ino]bool{}, Unlinked: map[Ino]bool{}, Settings: map[Setting]string{}}
	var totals []byte
	for _, part := range parts {
		changes, err := decodePart(part)
		if err != nil {
			return t, err
		}
		for _, c := range changes {
			switch table := c.key.table(); {
			case c.key == keyFeatures:
				set, err := decodeFeatures(c.value)
				if err != nil {
					return t, err
				}
				if err := set.CheckReadable(); err != nil {
					return t, err
				}
				t.Features = true
			case c.key == tableTotals:
				t.Totals, totals = new(Totals), c.value
			case table == tableSettings:
				t.Settings[Setting{c.key}], _ = decodeSetting(c)
			case table == tableSnapshots:
				t.Snapshots = true
			case table == tableInodes, table == tableMaps:
				// A malformed key belongs to no inode that anybody uses.
				if ino, _, err := c.key.splitInode(); err == nil {
					t.Inodes[ino] = t.Inodes[ino] || table == tableInodes && c.value == nil
					if table == tableInodes && c.value != nil && hasNoLinks(c.value) {
						t.Unlinked[ino] = true
					}
				}
			}
		}
	}
	if t.Totals == nil {
		return t, nil
	}
	var err error
	*t.Totals, err = decodeTotals(totals)
	if errors.Is(err, features.ErrUnknown) {
		return t, nil
	}
	return t, err
}

// FollowSegments applies one part of a commit or of a checkpoint to the set of segments that are in use.
func FollowSegments(inUse map[uint64]bool, part []byte) error {
	changes, err := decodePart(part)
	for _, c := range changes {
		if c.key.table() != tableSegments {
			continue
		}
		number, _ := c.key[1:].number()
		if c.value == nil {
			delete(inUse, number)
		} else {
			inUse[number] = true
		}
	}
	return err
}

// Showing returns a reader that can be switched: it shows the snapshot of the commit in the variable, or the live tree
// while the variable is zero. r must see committed changes only.
func (r Reader) Showing(snapshot *atomic.Uint64) Reader { return Reader{switchingSource{r, snapshot}} }

type switchingSource struct {
	live     Reader
	snapshot *atomic.Uint64
}

func (s switchingSource) page(from, to key, limit int) ([]change, key, error) {
	if commit := s.snapshot.Load(); commit != 0 {
		return snapshotSource{s.live, commit, nil}.page(from, to, limit)
	}
	return s.live.source.page(from, to, limit)
}

// hasNoLinks reads the link count of an inode's record, which follows its mode.
func hasNoLinks(inode []byte) bool {
	r := decodeValue(inode)
	r.uint32()
	return r.uint32() == 0
}
