package quota

import (
	"fmt"
	"math"
)

// Kind says what a quota belongs to. Stores hold these numbers.
type Kind uint8

// The kinds of quotas. Every inode counts towards one of each, but may lie in no directory that has a quota.
const (
	User Kind = iota
	Group
	Directory
	// Kinds is their number.
	Kinds
)

func (k Kind) String() string { return [Kinds]string{"user", "group", "directory"}[k] }

// Key names a quota.
type Key struct {
	Kind Kind
	// ID is a uid, a gid, or a directory's inode number.
	ID uint64
}

func (k Key) String() string {
	if k.Kind == Directory {
		return fmt.Sprintf("the directory with inode %d", k.ID)
	}
	return fmt.Sprintf("%v %d", k.Kind, k.ID)
}

// Amount is a usage, a change of one, or a limit.
type Amount struct {
	// Bytes are logical bytes: the size of a file's blocks before compression, without holes. Files are inodes of any type.
	Bytes, Files int64
}

// NoLimit is the value of a limit that is not set. A limit of zero allows nothing.
const NoLimit = math.MaxInt64

// Unlimited has neither limit set.
var Unlimited = Amount{NoLimit, NoLimit}

// Plus returns the sum of two amounts.
func (a Amount) Plus(b Amount) Amount { return Amount{a.Bytes + b.Bytes, a.Files + b.Files} }

// Negated returns the amount that undoes this one.
func (a Amount) Negated() Amount { return Amount{-a.Bytes, -a.Files} }

// Change has the limits to set. A nil field stays as it is, and NoLimit removes that limit.
type Change struct {
	Bytes, Files *int64
}

// Status is a quota's usage and limits at one moment.
type Status struct {
	Key
	// Used includes uncommitted changes, and the space that fallocate holds. For a directory it is all that lies below it,
	// also in inner quotas, but not the directory itself.
	Used, Limit Amount
	// Counting is set while existing files are still being counted, so that Used may be too low.
	Counting bool
}

// AppliedTo returns the limits that result from the change.
func (c Change) AppliedTo(limit Amount) Amount {
	if c.Bytes != nil {
		limit.Bytes = *c.Bytes
	}
	if c.Files != nil {
		limit.Files = *c.Files
	}
	return limit
}
