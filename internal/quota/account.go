package quota

import (
	"sync"
	"sync/atomic"
	"time"
)

// Account has the usage and the limits of one quota.
type Account struct {
	key Key
	// limited is set if there is any limit.
	limited atomic.Bool

	mu          sync.Mutex // guards all below
	used, limit Amount
	refusedAt   time.Time
	// outer is the account that a directory is itself charged to, or nil. Changing it also takes Ledger.mu.
	outer *Account
}

// allows reports whether a locked account has room for an amount. A part that does not grow is allowed even past the limit.
func (a *Account) allows(more Amount) bool {
	fits := func(more, used, limit int64) bool { return more <= 0 || more <= limit-max(used, 0) }
	return fits(more.Bytes, a.used.Bytes, a.limit.Bytes) && fits(more.Files, a.used.Files, a.limit.Files)
}

func (a *Account) status() (_ Status, outer *Account) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return Status{Key: a.key, Used: Amount{max(a.used.Bytes, 0), max(a.used.Files, 0)}, Limit: a.limit}, a.outer
}

// Owner says whom an inode is charged to.
type Owner struct {
	UID, GID uint32
	// Directory is zero if no directory above the inode has a quota.
	Directory uint64
}

// Keys returns the quotas of the owner.
func (o Owner) Keys() []Key {
	keys := [Kinds]Key{{User, uint64(o.UID)}, {Group, uint64(o.GID)}, {Directory, o.Directory}}
	if o.Directory == 0 {
		return keys[:Directory]
	}
	return keys[:]
}

// Accounts has an account of each kind. Any of them may be nil.
type Accounts [Kinds]*Account

// MayRefuse reports whether a limit may apply. If not, a caller need not work out what a change will add.
func (all *Accounts) MayRefuse() bool {
	return all[Directory] != nil || all[User] != nil && all[User].limited.Load() || all[Group] != nil && all[Group].limited.Load()
}

// Without returns the accounts that are not among the others.
func (all Accounts) Without(others Accounts) Accounts {
	for kind := range all {
		if all[kind] == others[kind] {
			all[kind] = nil
		}
	}
	return all
}

// Add charges an amount, whatever the limits are.
func (all *Accounts) Add(amount Amount) { all.charge(Amount{}, amount) }

// TryAdd charges an amount to all the accounts if their limits allow it, and otherwise to none.
func (all *Accounts) TryAdd(amount Amount) bool { return all.charge(amount, amount) }

// Allow reports whether TryAdd would succeed now.
func (all *Accounts) Allow(amount Amount) bool { return all.charge(amount, Amount{}) }

// HaveRefusedSince reports whether one of the accounts, or one around them, has refused an amount at or after a time.
func (all *Accounts) HaveRefusedSince(since time.Time) (refused bool) {
	for _, next := range all {
		for next != nil && !refused {
			a := next
			a.mu.Lock()
			refused, next = !a.refusedAt.Before(since), a.outer
			a.mu.Unlock()
		}
	}
	return refused
}

// charge holds all the locks at once, so that an amount that is refused never causes another to be refused.
func (all *Accounts) charge(needed, added Amount) (allowed bool) {
	locked := make([]*Account, 0, 8)
	allowed = true
	for _, a := range all {
		for ; a != nil; a = a.outer {
			a.mu.Lock()
			locked = append(locked, a)
			if !a.allows(needed) {
				allowed, a.refusedAt = false, time.Now()
			}
		}
	}
	for _, a := range locked {
		if allowed {
			a.used = a.used.Plus(added)
		}
		a.mu.Unlock()
	}
	return allowed
}
