package private

import "github.com/gpufs/gpufs/internal/txn"

type (
	// Claimant is the user for whom a change is made.
	Claimant = txn.Claimant
	// ClaimantKey is the key under which a context holds a Claimant. Work whose context has none may use root's room.
	ClaimantKey = txn.ClaimantKey
)

// Space is the size and the use of a volume, or of the quota that covers a part of it.
type Space struct {
	Bytes, Inodes Capacity
}

// Capacity counts bytes or inodes. Available is the part of Free that neither root's room nor an outer limit withholds.
type Capacity struct {
	Used, Free, Available int64
}
