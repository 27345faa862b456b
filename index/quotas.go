package index

import (
	"bytes"
	"math"

	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/quota"
)

// The tables of the feature quotas. Both describe the live tree only, and snapshots keep neither. In each, the record whose key
// is the table's letter alone is a part of QuotaWork.
const (
	tableUsage  key = "q"
	tableLimits key = "l"
)

// tagInodeQuota is the tag of the optional field that holds Inode.Quota.
const tagInodeQuota = 2

// QuotaKey names a quota. Kind is 0 for a user, 1 for a group and 2 for a directory, whose ID is its inode number.
type QuotaKey struct {
	Kind uint8
	ID   uint64
}

// QuotaAmount is a usage or a limit, in plain bytes and in inodes. A limit that is not set is math.MaxInt64.
type QuotaAmount struct {
	Bytes, Files int64
}

func (k QuotaKey) in(table key) key { return table.with(uint64(k.Kind)).with(k.ID) }

func decodeQuotaKey(k key) (QuotaKey, error) {
	kind, rest, err := k.splitInode()
	id, ok := rest.number()
	if err != nil || !ok || kind >= Ino(quota.Kinds) || kind != Ino(quota.Directory) && id > math.MaxUint32 {
		return QuotaKey{}, malformedKey(k)
	}
	return QuotaKey{uint8(kind), id}, nil
}

func decodeQuotaAmount(c change) (QuotaAmount, error) {
	d := decodeValue(c.value)
	amount := QuotaAmount{Bytes: d.size(), Files: d.size()}
	return amount, d.finish(c.key)
}

// setQuotaAmount stores no record for the amount that is the table's default.
func (b *Batch) setQuotaAmount(k key, amount, usual QuotaAmount) {
	var value []byte
	if amount != usual {
		value = newValue(0).size(amount.Bytes).size(amount.Files)
	}
	b.set(k, value)
}

func (r Reader) quotaAmount(k key, usual QuotaAmount) (QuotaAmount, error) {
	value, err := r.get(k)
	if value == nil {
		return usual, err
	}
	amount, err := decodeQuotaAmount(change{k, value})
	return amount, r.skipUnknown(err)
}

func (r Reader) quotaAmounts(table key, each func(QuotaKey, QuotaAmount) error) error {
	return r.scan(table.next(), table.end(), func(c change) error {
		k, err := decodeQuotaKey(c.key)
		if err != nil {
			return err
		}
		amount, err := decodeQuotaAmount(c)
		if err := r.skipUnknown(err); err != nil {
			return err
		}
		return each(k, amount)
	})
}

// QuotaUsage returns the sum over the inodes that are charged to a quota. A directory's leaves out the quotas inside it.
func (r Reader) QuotaUsage(k QuotaKey) (QuotaAmount, error) {
	return r.quotaAmount(k.in(tableUsage), QuotaAmount{})
}

// QuotaUsages lists the quotas that have any usage.
func (r Reader) QuotaUsages(each func(QuotaKey, QuotaAmount) error) error {
	return r.quotaAmounts(tableUsage, each)
}

// SetQuotaUsage stores a quota's usage.
func (b *Batch) SetQuotaUsage(k QuotaKey, used QuotaAmount) {
	b.setQuotaAmount(k.in(tableUsage), used, QuotaAmount{})
}

// QuotaLimit returns a quota's limits.
func (r Reader) QuotaLimit(k QuotaKey) (QuotaAmount, error) {
	return r.quotaAmount(k.in(tableLimits), QuotaAmount(quota.Unlimited))
}

// QuotaLimits lists the quotas that have any limit.
func (r Reader) QuotaLimits(each func(QuotaKey, QuotaAmount) error) error {
	return r.quotaAmounts(tableLimits, each)
}

// SetQuotaLimit stores a quota's limits.
func (b *Batch) SetQuotaLimit(k QuotaKey, limit QuotaAmount) {
	b.setQuotaAmount(k.in(tableLimits), limit, QuotaAmount(quota.Unlimited))
}

// QuotaWork records work on quotas that takes many commits, so that it can be finished after a crash.
type QuotaWork struct {
	// Uncounted is the lowest number of an inode that the usage leaves out, as it does all higher ones. It is zero once all
	// inodes are counted.
	Uncounted Ino
	// Labelling is the directory below which Inode.Quota may be wrong, or zero. LabelledAt is the generation in which the last
	// such work began or ended. Older snapshots may have wrong labels.
	Labelling  Ino
	LabelledAt uint64
}

// decode fills in the part that a record has.
func (w *QuotaWork) decode(c change) error {
	d := decodeValue(c.value)
	if c.key == tableUsage {
		w.Uncounted = Ino(d.uint())
	} else {
		w.Labelling, w.LabelledAt = Ino(d.uint()), d.uint()
	}
	return d.finish(c.key)
}

// QuotaWork returns zeros for a store that has had no such work.
func (r Reader) QuotaWork() (w QuotaWork, err error) {
	for _, k := range [...]key{tableUsage, tableLimits} {
		value, err := r.get(k)
		if value != nil {
			err = r.skipUnknown(w.decode(change{k, value}))
		}
		if err != nil {
			return w, err
		}
	}
	return w, nil
}

func uncountedRecord(first Ino) change {
	if first == 0 {
		return change{key: tableUsage}
	}
	return change{tableUsage, newValue(0).uint(uint64(first))}
}

// SetQuotaWork stores the work.
func (b *Batch) SetQuotaWork(w QuotaWork) {
	b.setTogether(uncountedRecord(w.Uncounted))
	if w.LabelledAt != 0 {
		b.set(tableLimits, newValue(0).uint(uint64(w.Labelling)).uint(w.LabelledAt))
	}
}

// decodeQuotaRecord decodes any record of the two tables.
func decodeQuotaRecord(c change) error {
	if c.key == c.key.table() {
		return new(QuotaWork).decode(c)
	}
	_, err := decodeQuotaAmount(c)
	return err
}

// matchQuotas lists the changes that give r the quotas of a source whose live tree it is getting. A source without the feature
// has no usage to give, so it is then left to be counted.
func (r Reader) matchQuotas(source Reader, each func(change) error) error {
	own, err := r.features()
	if err != nil || !own.Has(features.Quotas) {
		return err
	}
	others, err := source.features()
	if err != nil {
		return err
	}
	usage := source.tableCursor(tableUsage)
	if !others.Has(features.Quotas) {
		usage = cursor{page: []change{uncountedRecord(1)}}
	}
	update := func(_, c change) error {
		if err := findUnknown(c); err != nil {
			return err
		}
		return each(c)
	}
	if err := diff(r.tableCursor(tableLimits), source.tableCursor(tableLimits), bytes.Equal, update); err != nil {
		return err
	}
	return diff(r.tableCursor(tableUsage), usage, bytes.Equal, update)
}

// InodeNumber reports whether the record is an inode's own, and which.
func (r Record) InodeNumber() (Ino, bool) {
	if r.key.table() != tableInodes {
		return 0, false
	}
	ino, _, err := r.key.splitInode()
	return ino, err == nil
}

// HasPastInode reports whether the history has any version of an inode.
func (r Reader) HasPastInode(ino Ino) (found bool, err error) {
	k := tableInodes.with(uint64(ino))
	err = r.history(historyKey(k, 0), historyAfter(k), func(Version) error {
		found = true
		return ErrStop
	})
	return found, err
}
