package txn

import (
	"context"
	"sync/atomic"
)

// On a mount that several users share, the last of the free space is kept for root, as on ext4. The administrator can then
// still set a quota or write a log after a user has filled the mount.
//
// The room is a threshold, and is not held in the reserve. So another program that fills the backing disk takes it too.
const (
	rootRoomShare    = 32
	maxRootRoomBytes = 256 << 20
)

// ClaimantKey is the key under which a context holds a Claimant. Work whose context has none may use root's room.
type ClaimantKey struct{}

// Claimant is the user for whom a change is made.
type Claimant interface {
	// MayUseRootRoom may be slow. It is called only when little space is free.
	MayUseRootRoom() bool
}

// rootRoom decides whether a claim leaves root's room.
type rootRoom struct {
	enabled atomic.Bool
	// allowance is how many bytes anyone may claim before the free space is measured again, which takes a system call.
	allowance atomic.Int64
	// pending is the size of the claims that are between their measurement and their entry in the reserve.
	pending atomic.Int64
}

// KeepRoomForRoot says whether the volume keeps such room. By default it does not.
func (c *Claims) KeepRoomForRoot(keep bool) { c.rootRoom.enabled.Store(keep) }

// sizeFor returns the size of the room in a store that can grow to the given size.
func (r *rootRoom) sizeFor(storeBytes int64) int64 {
	if !r.enabled.Load() {
		return 0
	}
	return min(storeBytes/rootRoomShare, maxRootRoomBytes)
}

func mayUseRootRoom(ctx context.Context) bool {
	claimant, found := ctx.Value(ClaimantKey{}).(Claimant)
	return !found || claimant.MayUseRootRoom()
}

// FreeFor returns how much more data the volume accepts from the context's claimant.
func (u Usage) FreeFor(ctx context.Context) int64 {
	if u.AvailableBytes < u.FreeBytes && !mayUseRootRoom(ctx) {
		return u.AvailableBytes
	}
	return u.FreeBytes
}

// claimOutsideRootRoom calls claim and returns its result, unless the bytes would take room that the claimant may not use.
func (c *Claims) claimOutsideRootRoom(ctx context.Context, bytes int64, claim func(int64) bool) bool {
	r := &c.rootRoom
	if bytes == 0 {
		return true
	}
	if !r.enabled.Load() || r.allowance.Add(-bytes) >= 0 {
		return claim(bytes)
	}
	pending := r.pending.Add(bytes)
	defer r.pending.Add(-bytes)
	usage, err := c.manager.Usage()
	if err != nil {
		// The claim itself finds out whether the disk works.
		return claim(bytes)
	}
	left := usage.AvailableBytes - pending
	// If another program fills the disk before the next measurement, users still get at most a quarter of the room.
	r.allowance.Store(min(left/2, (usage.FreeBytes-usage.AvailableBytes)/4))
	// Like the reserve, this admits a last small change when df already shows nothing.
	fits := left >= 0 || usage.AvailableBytes > 0 && left+UnusableBytes >= 0
	return (fits || mayUseRootRoom(ctx)) && claim(bytes)
}
