package index

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/internal/features"
)

// This file keeps the index from accepting what a newer gpufs wrote and this one does not understand.
//
// Records are checked on every way in (Open, Replay, Build and LoadCheckpoint) and out (Export and MatchTree), and each
// decoder reports what it does not know. There is one exception. If the store lists a read-compatible feature that this
// binary lacks, that feature accounts for unknown tables, fields and inode flags. Readers then skip them, and the index
// keeps their bytes for a newer binary. The caller must not write to such a store (features.Set.CheckKnown).

// keyFeatures is the record that lists the store's features. A store with no features does not have it.
//
// It is in the table of the totals because of the first release. A follower of that release ignores unknown tables, but
// decodes every record of this table as totals, and refuses the whole commit if that fails. featuresMagic makes it fail:
// its letters stand where the totals have two fields that must be 0 or 1. That also holds when the follower resyncs from
// a checkpoint, because the record is then part of the difference.
const (
	keyFeatures   = tableTotals + "features"
	featuresMagic = "gpufs features"
)

// Features is a set of format features. It is opaque outside gpufs, which converts it to a features.Set.
type Features features.Set

// Features returns the features that the log lists.
func (r Reader) Features() (Features, error) {
	set, err := r.features()
	return Features(set), err
}

func (r Reader) features() (features.Set, error) {
	value, err := r.get(keyFeatures)
	if err != nil {
		return features.Set{}, err
	}
	return decodeFeatures(value)
}

// decodeFeatures takes nil for a record that does not exist.
func decodeFeatures(value []byte) (features.Set, error) {
	if value == nil {
		return features.Set{}, nil
	}
	d := decodeValue(value)
	d.require(d.text() == featuresMagic)
	set, rest, err := features.Decode(d.rest)
	d.rest = rest
	d.require(err == nil && !d.more())
	return set, d.finish(keyFeatures)
}

// SetFeatures stores the list of features, which must not be empty. The superblock must have them all already.
func (b *Batch) SetFeatures(set Features) {
	b.set(keyFeatures, append(newValue(0).text(featuresMagic), features.Set(set).Encode()...))
}

// skipUnknown takes a decoder's error. It returns nil in place of features.ErrUnknown if readers may skip unknown fields.
func (r Reader) skipUnknown(err error) error {
	if !errors.Is(err, features.ErrUnknown) {
		return err
	}
	check := formatCheck{unknown: err}
	return check.finish(r)
}

// formatCheck looks for anything unknown in a series of records. It gives its verdict only at the end, because the list
// of features sorts after most records, and a feature's name tells the user more than a tag does.
type formatCheck struct {
	unknown error // the first that was found
	// listed is the value of keyFeatures, if that record was among those checked.
	listed []byte
}

func (f *formatCheck) add(changes ...change) {
	for _, c := range changes {
		if c.key == keyFeatures {
			f.listed = c.value
		} else if f.unknown == nil {
			f.unknown = findUnknown(c)
		}
	}
}

// finish returns nil if this binary can read the records. If they did not include a list of features, it uses the list
// that the reader has.
func (f *formatCheck) finish(r Reader) error {
	if f.unknown == nil && f.listed == nil {
		return nil
	}
	set, err := decodeFeatures(f.listed)
	if f.listed == nil {
		set, err = r.features()
	}
	if err != nil {
		return err
	}
	if err := set.CheckReadable(); err != nil {
		return err
	}
	if set.Unknown().Empty() {
		return f.unknown
	}
	return nil
}

// findUnknown returns a features.ErrUnknown if the change has a table, a field or a flag that this binary does not know.
// It passes a malformed record, so that such damage costs only the file that needs the record, and fsck can report it.
func findUnknown(c change) error {
	err := decodeAny(c)
	if errors.Is(err, features.ErrUnknown) {
		return err
	}
	return nil
}

func decodeAny(c change) (err error) {
	if err := checkTable(c.key); err != nil {
		return err
	}
	if c.value == nil {
		return nil
	}
	switch c.key.table() {
	case tableBlocks, tableStaged:
		var page blockPage
		err = page.decode(c)
	case tableListing:
		_, err = decodeListingEntry(c, 0)
	case tableLinks, tableReviews:
		_, err = decodeNumber(c)
	case tableHistory:
		var v Version
		if v, err = decodeVersion(c); err == nil {
			err = decodeAny(v.change)
		}
	case tableInodes:
		_, err = decodeInode(c)
	case tableChanges:
		if c.key == keyChangeListGap {
			_, err = decodeChangeListGap(c.value)
		} else {
			_, err = decodeChangeListEntry(c)
		}
	case tableNames:
		_, err = decodeNameEntry(c, "")
	case tableOrphans:
		err = decodeValue(c.value).finish(c.key)
	case tableSnapshots:
		_, err = decodeSnapshot(c, 0)
	case tableSettings:
		_, err = decodeSetting(c)
	case tableUsage, tableLimits:
		err = decodeQuotaRecord(c)
	case tableSegments:
		_, err = decodeSegment(c)
	case tableTotals:
		if c.key == tableTotals {
			_, err = decodeTotals(c.value)
		}
	case tableMaps, tableXattrs:
		// Their last field runs to the end of the value, so they can have no optional fields.
	}
	return err
}

var unversionedTables = [...]key{tableBlocks, tableStaged, tableLinks, tableReviews, tableSettings, tableChanges, tableSnapshots, tableSegments, tableUsage, tableLimits}

// checkTable returns a features.ErrUnknown unless the key belongs to a table that this binary knows.
func checkTable(k key) error {
	switch table := k.table(); {
	case table == tableHistory:
		if len(k) > 1 && !k[1:].isVersioned() {
			return features.Unknown(fmt.Sprintf("table %q", k[1:].table()))
		}
	case table == tableTotals:
		if k != tableTotals && k != keyFeatures {
			return features.Unknown(fmt.Sprintf("the record %q", k))
		}
	case !k.isVersioned() && !slices.Contains(unversionedTables[:], table):
		return features.Unknown(fmt.Sprintf("table %q", table))
	}
	return nil
}

// findUnknownTable returns a features.ErrUnknown for the first table that this binary does not know. It reads only one
// record of each table.
func (r Reader) findUnknownTable() error {
	for from := firstKey; from < lastKey; {
		found, resume, err := r.source.page(from, lastKey, 1)
		if err != nil {
			return err
		}
		if len(found) == 0 {
			from = resume
			continue
		}
		k := found[0].key
		if err := checkTable(k); err != nil {
			return err
		}
		switch {
		case k.table() == tableTotals, k == tableHistory:
			from = k.next()
		case k.table() == tableHistory:
			from = k[:2].end()
		default:
			from = k.table().end()
		}
	}
	return nil
}

// checkReadable returns a features.ErrUnknown if a feature or a table keeps this binary from reading the index.
func (r Reader) checkReadable() error {
	set, err := r.features()
	if err != nil {
		return err
	}
	if err := set.CheckReadable(); err != nil {
		return err
	}
	return r.skipUnknown(r.findUnknownTable())
}

// CheckFormat reads every record. It returns a features.ErrUnknown unless this binary knows every feature, table, field
// and flag, also those that a reader may skip. progress is called now and then, and its error ends the check.
func (r Reader) CheckFormat(progress func() error) error {
	set, err := r.features()
	if err != nil {
		return err
	}
	if err := set.CheckKnown(); err != nil {
		return err
	}
	return r.Export(func([]byte) error { return progress() })
}
