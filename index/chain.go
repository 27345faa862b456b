package index

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"go.etcd.io/bbolt"
)

// bbolt checksums only its two meta pages. So each value in the file carries a checksum that covers its key too, and names
// the key before it. If damage hides a record, its successor still names it. The answer "there is no such key" is thus as
// well checked as any other, and a lost piece of a block map never reads as a hole.

const (
	maxKeySize   = 512
	maxValueSize = 128 << 10
)

// chained is a record together with the key before it, which is empty for the first record.
type chained struct {
	change
	previous key
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func recordChecksum(k, body []byte) uint32 {
	return crc32.Update(crc32.Checksum(k, castagnoli), castagnoli, body)
}

func putChained(bucket *bbolt.Bucket, r chained) error {
	k := []byte(r.key)
	body := append(make(encoder, 0, len(r.value)+24).relativeKey(r.previous, r.key), r.value...)
	return bucket.Put(k, body.checksum(recordChecksum(k, body)))
}

// decodeChained checks a record, and copies it out of bbolt's memory.
func decodeChained(k, raw []byte) (chained, error) {
	if len(k) == 0 || len(k) > maxKeySize || len(raw) < 4 || len(raw) > maxValueSize {
		return chained{}, fmt.Errorf("%w: a record is missing or has an impossible size", ErrDamaged)
	}
	body := raw[:len(raw)-4]
	if recordChecksum(k, body) != binary.LittleEndian.Uint32(raw[len(body):]) {
		return chained{}, fmt.Errorf("%w: record %q fails its checksum", ErrDamaged, k)
	}
	d := decoder{rest: body}
	r := chained{change: change{key: key(k)}}
	r.previous = d.relativeKey(r.key)
	r.value = bytes.Clone(d.take(uint64(len(d.rest))))
	return r, d.finish(r.key)
}

// seekChained returns the first record from k on, and checks that no record is hidden before it.
func seekChained(c *bbolt.Cursor, k key) (chained, error) {
	r, err := decodeChained(c.Seek([]byte(k)))
	if err == nil && (r.key < k || r.previous >= k) {
		err = fmt.Errorf("%w: records are missing near %q", ErrDamaged, k)
	}
	return r, err
}

// nextChained returns the record after the current one, and checks that no record is hidden between them.
func nextChained(c *bbolt.Cursor, current key) (chained, error) {
	r, err := decodeChained(c.Next())
	if err == nil && r.previous != current {
		err = fmt.Errorf("%w: records are missing after %q", ErrDamaged, current)
	}
	return r, err
}

// readRange is like source.page for the records of one transaction.
func readRange(tx *bbolt.Tx, from, to key, limit int) (found []change, resume key, err error) {
	err = catchFaults(func() error {
		found, resume, err = readFrom(tx.Bucket(plainBucket).Cursor(), from, to, limit)
		return err
	})
	return found, resume, err
}

// readFrom is like readRange, for a caller that has a cursor and catches faults.
func readFrom(c *bbolt.Cursor, from, to key, limit int) (found []change, resume key, err error) {
	weight := 0
	r, err := seekChained(c, from)
	for ; err == nil && r.key < to; r, err = nextChained(c, r.key) {
		found, weight = append(found, r.change), weight+r.weight()
		if pageIsFull(len(found), weight, limit) {
			return found, r.key.next(), nil
		}
	}
	return found, to, err
}

// writeGap applies the first changes, as far as they lie between two neighbouring records that remain, and keeps the chain
// whole. It returns the other changes.
func writeGap(bucket *bbolt.Bucket, changes []change) ([]change, error) {
	c := bucket.Cursor()
	successor, err := seekChained(c, changes[0].key)
	if err != nil {
		return nil, err
	}
	// Writes invalidate the cursor, so they are gathered first.
	previous, replaced := successor.previous, false
	var writes []chained
	for len(changes) > 0 && changes[0].key <= successor.key && !replaced {
		next := changes[0]
		changes = changes[1:]
		exists := next.key == successor.key
		if next.value != nil {
			writes, previous, replaced = append(writes, chained{next, previous}), next.key, exists
		} else if exists {
			writes = append(writes, chained{change: next})
			if successor, err = nextChained(c, next.key); err != nil {
				return nil, err
			}
		}
	}
	if !replaced && successor.previous != previous {
		writes = append(writes, chained{successor.change, previous})
	}
	for _, w := range writes {
		if w.value == nil {
			err = bucket.Delete([]byte(w.key))
		} else {
			err = putChained(bucket, w)
		}
		if err != nil {
			return nil, err
		}
	}
	return changes, nil
}
