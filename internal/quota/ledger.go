package quota

import (
	"cmp"
	"slices"
	"sync"
)

// Ledger has the accounts of one volume. It is safe for concurrent use, and its zero value is empty.
type Ledger struct {
	// accounts maps ids to accounts for each kind. An account is never removed, so callers may keep pointers to them.
	accounts [Kinds]sync.Map

	mu sync.Mutex // orders changes to the tree of directories, and guards deleted
	// deleted has the directories that have limits but no longer exist. A restore may bring them back.
	deleted map[uint64]bool
}

func (l *Ledger) find(key Key) *Account {
	found, _ := l.accounts[key.Kind].Load(key.ID)
	a, _ := found.(*Account)
	return a
}

// account creates the account if it does not exist.
func (l *Ledger) account(key Key) *Account {
	if a := l.find(key); a != nil {
		return a
	}
	l.accounts[key.Kind].LoadOrStore(key.ID, &Account{key: key, limit: Unlimited})
	return l.find(key)
}

// AccountsOf returns the accounts that an owner's inodes are charged to.
func (l *Ledger) AccountsOf(owner Owner) (all Accounts) {
	for _, key := range owner.Keys() {
		all[key.Kind] = l.account(key)
	}
	return all
}

// Add charges an amount to one quota, and to those around it.
func (l *Ledger) Add(key Key, amount Amount) { (&Accounts{l.account(key)}).Add(amount) }

// SetLimit replaces a quota's limits.
func (l *Ledger) SetLimit(key Key, limit Amount) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if key.Kind == Directory && limit == Unlimited {
		delete(l.deleted, key.ID)
	}
	a := l.account(key)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.limit = limit
	a.limited.Store(limit != Unlimited)
}

// HasLimit reports whether a quota has any limit.
func (l *Ledger) HasLimit(key Key) bool {
	a := l.find(key)
	return a != nil && a.limited.Load()
}

// Nest says which quota a directory is itself charged to, or zero for none. The directory's usage moves along. Nest does nothing for
// a directory without an account.
func (l *Ledger) Nest(dir, outer uint64) {
	a := l.find(Key{Directory, dir})
	if a == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	var to *Account
	// Only damaged records can put a quota inside itself, and a charge would then never end.
	if outer != 0 && !l.isWithin(outer, dir) {
		to = l.account(Key{Directory, outer})
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.outer != to {
		(&Accounts{a.outer}).Add(a.used.Negated())
		a.outer = to
		(&Accounts{a.outer}).Add(a.used)
	}
}

// IsWithin reports whether a charge to one directory also goes to another. Every directory is within zero.
func (l *Ledger) IsWithin(inner, outer uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.isWithin(inner, outer)
}

func (l *Ledger) isWithin(inner, outer uint64) bool {
	for a := l.find(Key{Directory, inner}); a != nil; a = a.outer {
		if a.key.ID == outer {
			return true
		}
	}
	return outer == 0 || inner == outer
}

// NoteDeleted says that a directory no longer exists. List then leaves its quota out.
func (l *Ledger) NoteDeleted(dir uint64) {
	if !l.HasLimit(Key{Directory, dir}) {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.deleted == nil {
		l.deleted = map[uint64]bool{}
	}
	l.deleted[dir] = true
}

// SomeDeleted returns up to count of the deleted directories that have limits, chosen at random.
func (l *Ledger) SomeDeleted(count int) (dirs []uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for dir := range l.deleted {
		if len(dirs) == count {
			break
		}
		dirs = append(dirs, dir)
	}
	return dirs
}

// Status returns one quota.
func (l *Ledger) Status(key Key) Status {
	a := l.find(key)
	if a == nil {
		return Status{Key: key, Limit: Unlimited}
	}
	status, _ := a.status()
	return status
}

// Around returns a directory's quota and those around it, from the inside out, as far as they have limits.
func (l *Ledger) Around(dir uint64) (all []Status) {
	for a := l.find(Key{Directory, dir}); a != nil; {
		var status Status
		status, a = a.status()
		if status.Limit != Unlimited {
			all = append(all, status)
		}
	}
	return all
}

// List returns the users and groups that have files or limits, and the existing directories that have limits, in order.
func (l *Ledger) List() (all []Status) {
	for kind := range Kinds {
		for _, found := range l.accounts[kind].Range {
			a, _ := found.(*Account)
			status, _ := a.status()
			if status.Limit != Unlimited || kind != Directory && status.Used != (Amount{}) {
				all = append(all, status)
			}
		}
	}
	slices.SortFunc(all, func(a, b Status) int { return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.ID, b.ID)) })
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(all, func(s Status) bool { return s.Kind == Directory && l.deleted[s.ID] })
}
