package index

import (
	"sync/atomic"

	"go.etcd.io/bbolt"
)

// plainLayout stores each record under its own key in bbolt, chained and checksummed (chain.go).
type plainLayout struct {
	db    *bbolt.DB
	spare spareReader
	// upperBounds has, for each table that was written since the file was opened, a key that none of its records is above.
	// New files and blocks have the highest keys, so a lookup of a record that they do not have yet needs no transaction.
	upperBounds [256]atomic.Pointer[key]
}

// A name of eight bytes keeps the bucket's header aligned, so bbolt reads it in place and does not copy it for each lookup.
var plainBucket = []byte("metadata")

func (*plainLayout) bucketName() []byte { return plainBucket }

func (*plainLayout) create(bucket *bbolt.Bucket, trailer change) error {
	return putChained(bucket, chained{change: trailer})
}

func (*plainLayout) load() error { return nil }

func (l *plainLayout) page(from, to key, limit int) (found []change, resume key, err error) {
	if bound := l.upperBounds[from[0]].Load(); bound != nil && from > *bound && to[0] == from[0] {
		return nil, to, nil
	}
	return l.spare.read(l.db, from, to, limit)
}

// plainTransaction is the source of one read transaction.
type plainTransaction struct{ tx *bbolt.Tx }

func (t plainTransaction) page(from, to key, limit int) (found []change, resume key, err error) {
	return readRange(t.tx, from, to, limit)
}

func (l *plainLayout) begin() (*bbolt.Tx, source, error) {
	tx, err := l.db.Begin(false)
	return tx, plainTransaction{tx}, err
}

func (l *plainLayout) exclusively(work func() error) error {
	l.spare.suspend()
	defer l.spare.resume()
	return work()
}

func (l *plainLayout) apply(bucket *bbolt.Bucket, changes []change) error {
	err := l.raiseUpperBounds(bucket, changes)
	// Most new keys come at the end of their range, so pages can be nearly full.
	bucket.FillPercent = 0.9
	for err == nil && len(changes) > 0 {
		changes, err = writeGap(bucket, changes)
	}
	return err
}

// raiseUpperBounds must run before readers can see the changes, which are sorted.
func (l *plainLayout) raiseUpperBounds(bucket *bbolt.Bucket, changes []change) error {
	for i, c := range changes {
		if c.key == lastKey || i+1 < len(changes) && changes[i+1].key[0] == c.key[0] {
			continue
		}
		afterTable, err := seekChained(bucket.Cursor(), c.key.table().end())
		if err != nil {
			return err
		}
		l.upperBounds[c.key[0]].Store(new(max(afterTable.previous, c.key)))
	}
	return nil
}
