package txn

import (
	"context"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/quota"
)

// The stored usage of quotas is derived from the inodes' records. Whenever a commit replaces one, it takes the old record's charge
// away and adds the new one's. So the usage is exact at every commit, whatever made the change.
//
// A writer also has a ledger in memory, which always holds the stored usage plus the uncommitted changes. The file layer charges
// each change to it when the change is made, so an ordinary commit leaves the ledger alone.

// Charge returns whom an inode's record is charged to, and how much.
func Charge(inode *index.Inode) (quota.Owner, quota.Amount) {
	return quota.Owner{UID: inode.UID, GID: inode.GID, Directory: uint64(inode.Quota)}, quota.Amount{Bytes: inode.DataBytes, Files: 1}
}

func storedKey(k quota.Key) index.QuotaKey { return index.QuotaKey{Kind: uint8(k.Kind), ID: k.ID} }

// QuotaKey converts a key that the index has given.
func QuotaKey(k index.QuotaKey) quota.Key { return quota.Key{Kind: quota.Kind(k.Kind), ID: k.ID} }

// Charges adds up inodes by owner.
type Charges map[quota.Owner]quota.Amount

// Add adds an inode's charge.
func (c Charges) Add(inode *index.Inode) {
	owner, amount := Charge(inode)
	c[owner] = c[owner].Plus(amount)
}

func (c Charges) subtract(inode *index.Inode) {
	owner, amount := Charge(inode)
	c[owner] = c[owner].Plus(amount.Negated())
}

// ByQuota returns the sum for each quota, unless that is zero.
func (c Charges) ByQuota() map[quota.Key]quota.Amount {
	sums := map[quota.Key]quota.Amount{}
	for owner, amount := range c {
		for _, key := range owner.Keys() {
			sums[key] = sums[key].Plus(amount)
			if sums[key] == (quota.Amount{}) {
				delete(sums, key)
			}
		}
	}
	return sums
}

// usageEdit is what one commit does to the usage.
type usageEdit struct {
	// stored is the change of the stored usage. skipped is the change of the inodes that the stored usage leaves out.
	stored, skipped Charges
	// found has the inodes that the commit counts for the first time. They are also in stored.
	found Charges
}

func newUsageEdit() usageEdit { return usageEdit{Charges{}, Charges{}, Charges{}} }

// CountsInode reports whether the stored usage includes an inode.
func (s *State) CountsInode(ino index.Ino) bool {
	return s.Features.Has(features.Quotas) && (s.QuotaWork.Uncounted == 0 || ino < s.QuotaWork.Uncounted)
}

func (e *Edit) chargesFor(ino index.Ino) Charges {
	if e.state.CountsInode(ino) {
		return e.usage.stored
	}
	return e.usage.skipped
}

// discharge takes away the charge of an inode's record, which is about to be replaced or deleted.
func (e *Edit) discharge(ino index.Ino) error {
	old, found, err := e.reader.Inode(ino)
	if found {
		e.chargesFor(ino).subtract(&old)
	}
	return err
}

// restoreCharged applies a snapshot's record. No ledger exists during a restore.
func (e *Edit) restoreCharged(record index.Record) error {
	ino, isInode := record.InodeNumber()
	if !isInode {
		e.batch.Restore(record)
		return nil
	}
	if err := e.discharge(ino); err != nil {
		return err
	}
	e.batch.Restore(record)
	restored, found, err := e.reader.Inode(ino)
	if found {
		e.chargesFor(ino).Add(&restored)
	}
	return err
}

// saveUsage ends a commit's changes to the usage. The ledger may be nil.
func (e *Edit) saveUsage(ledger *quota.Ledger) error {
	for key, change := range e.usage.stored.ByQuota() {
		old, err := e.reader.QuotaUsage(storedKey(key))
		if err != nil {
			return err
		}
		// Only a wrong record can lead to a negative count, and it must not keep files from being deleted.
		used := quota.Amount(old).Plus(change)
		e.batch.SetQuotaUsage(storedKey(key), index.QuotaAmount{Bytes: max(used.Bytes, 0), Files: max(used.Files, 0)})
	}
	if ledger == nil {
		return nil
	}
	for key, change := range e.usage.skipped.ByQuota() {
		ledger.Add(key, change.Negated())
	}
	for key, change := range e.usage.found.ByQuota() {
		ledger.Add(key, change)
	}
	return nil
}

func (e *Edit) setQuotaWork(work index.QuotaWork) {
	e.state.QuotaWork = work
	e.batch.SetQuotaWork(work)
}

// CountInodes adds the inodes that a store had before it got the feature quotas to the usage, in commits of bounded size. It
// changes no file, so a backup stays an unchanged copy.
func (m *Manager) CountInodes(ctx context.Context, perCommit int) error {
	for m.State().QuotaWork.Uncounted != 0 {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := m.Commit(ctx, func(e *Edit) error { return e.countInodes(perCommit) }); err != nil {
			return err
		}
	}
	return nil
}

func (e *Edit) countInodes(count int) error {
	work := e.state.QuotaWork
	first := work.Uncounted
	if first == 0 {
		return nil
	}
	work.Uncounted = 0
	err := e.reader.InodesFrom(first, func(ino index.Ino, inode index.Inode) error {
		if count == 0 {
			work.Uncounted = ino
			return index.ErrStop
		}
		count--
		e.usage.stored.Add(&inode)
		e.usage.found.Add(&inode)
		return nil
	})
	e.setQuotaWork(work)
	return err
}

// SetQuotaLimit stores a quota's limits.
func (e *Edit) SetQuotaLimit(key quota.Key, limit quota.Amount) {
	e.batch.SetQuotaLimit(storedKey(key), index.QuotaAmount(limit))
	e.markDiverged()
}

// SetLabelling records that the quota labels below a directory must be brought up to date, or with zero that they all are.
func (e *Edit) SetLabelling(top index.Ino) {
	e.setQuotaWork(index.QuotaWork{Uncounted: e.state.QuotaWork.Uncounted, Labelling: top, LabelledAt: e.generation})
}

// relabelAfterRestore is for a restore, which brings back the labels of its snapshot but keeps today's limits. A kept copy may have
// the labels of quotas that its source has since dropped, and its commit cannot be compared with the source's.
func (e *Edit) relabelAfterRestore(s *Snapshot) {
	if work := e.state.QuotaWork; work.Labelling != 0 || s.Commit < work.LabelledAt || s.Kind == index.KeptCopy && work.LabelledAt != 0 {
		e.SetLabelling(Root)
	}
}

// OpenLedger returns a writer's ledger. Call it once, before any change is made.
func (m *Manager) OpenLedger() (_ *quota.Ledger, err error) {
	m.ledger, err = ReadLedger(m.Index.Reader)
	return m.ledger, err
}

// ReadLedger returns a ledger with the stored usage and limits.
func ReadLedger(r index.Reader) (*quota.Ledger, error) {
	ledger, dirs := new(quota.Ledger), map[uint64]bool{}
	load := func(enter func(quota.Key, quota.Amount)) func(index.QuotaKey, index.QuotaAmount) error {
		return func(stored index.QuotaKey, amount index.QuotaAmount) error {
			key := QuotaKey(stored)
			enter(key, quota.Amount(amount))
			if key.Kind == quota.Directory {
				dirs[key.ID] = true
			}
			return nil
		}
	}
	if err := r.QuotaUsages(load(ledger.Add)); err != nil {
		return nil, err
	}
	if err := r.QuotaLimits(load(ledger.SetLimit)); err != nil {
		return nil, err
	}
	for dir := range dirs {
		inode, _, err := r.Inode(index.Ino(dir))
		if err != nil {
			return nil, err
		}
		ledger.Nest(dir, uint64(inode.Quota))
		if inode.Links == 0 {
			ledger.NoteDeleted(dir)
		}
	}
	return ledger, nil
}
