package index

import (
	"bytes"

	"github.com/gpufs/gpufs/internal/features"
)

// This file compares two sets of records. Restoring a snapshot, copying a store and resyncing from a checkpoint all use it.

// diff walks two cursors in key order, and calls each for every key at which they differ. old is the record that have
// gives, or the zero change. update is the change that makes it the record that want gives, and may be a deletion.
//
// each may apply the update to the records under have, because both cursors are past that key by then.
func diff(have, want cursor, equal func(a, b []byte) bool, each func(old, update change) error) error {
	for {
		old, err := have.peek()
		if err != nil {
			return err
		}
		wanted, err := want.peek()
		if err != nil {
			return err
		}
		switch {
		case old == nil && wanted == nil:
			return nil
		case wanted == nil || old != nil && old.key < wanted.key:
			have.advance()
			err = each(*old, change{key: old.key})
		case old == nil || wanted.key < old.key:
			want.advance()
			err = each(change{}, *wanted)
		default:
			have.advance()
			want.advance()
			if !equal(old.value, wanted.value) {
				err = each(*old, *wanted)
			}
		}
		if err != nil {
			return err
		}
	}
}

// Differences lists the changes that would make the live tree equal to the snapshot of a commit. each may commit them.
func (r Reader) Differences(commit uint64, each func(Record) error) error {
	return r.Replacements(commit, func(_, record Record) error { return each(record) })
}

// Replacements is like Differences, and also gives the live record that each change replaces, which may be empty.
func (r Reader) Replacements(commit uint64, each func(replaced, record Record) error) error {
	// A record that an earlier restore brought back has a new birth, but needs no change.
	equal := func(a, b []byte) bool { return bytes.Equal(withoutBirth(a), withoutBirth(b)) }
	for _, table := range versionedTables {
		err := diff(r.tableCursor(table), r.At(commit, nil).tableCursor(table), equal, func(old, update change) error {
			return each(Record{old}, Record{update})
		})
		if err != nil {
			return withoutStop(err)
		}
	}
	return nil
}

// LeapTo returns the parts of a commit that would make the records equal to those of a checkpoint. A reader uses it to
// resync when the checkpoint has replaced commits that it has not applied.
func (r Reader) LeapTo(checkpoint func(each func(part []byte) error) error) (parts [][]byte, err error) {
	var part partEncoder
	from := firstKey
	// compareUpTo compares the records that come next, below a key, with those that the checkpoint has there.
	compareUpTo := func(to key, wanted []change) error {
		have := r.cursor(from, to)
		from = to
		return diff(have, cursor{page: wanted}, bytes.Equal, func(_, update change) error {
			if part.add(update) {
				parts = append(parts, part.take())
			}
			return nil
		})
	}
	err = readCheckpoint(checkpoint, func(wanted []change) error {
		if len(wanted) == 0 {
			return nil
		}
		return compareUpTo(wanted[len(wanted)-1].key.next(), wanted)
	})
	if err == nil {
		err = compareUpTo(lastKey, nil)
	}
	return append(parts, part.take()), err
}

// MatchTree makes the file tree, the snapshots, their history and the copied settings equal to those of another index. No
// change to those tables may be waiting for its commit. It fails if the other index has a feature that this one lacks, or anything that
// this binary does not know, since the copy would then be incomplete.
func (b *Batch) MatchTree(other Reader) error { return b.matchTree(other, nil, b.add) }

// matchTree takes the snapshots from a merge, unless that is nil.
func (b *Batch) matchTree(other Reader, merge *Merge, each func(change) error) error {
	own := b.index.Durable()
	if err := own.checkCanHold(other); err != nil {
		return err
	}
	emit := func(update change) error {
		if err := findUnknown(update); err != nil {
			return err
		}
		return each(update)
	}
	tables := []key{copiedSettings}
	if merge == nil {
		tables = append(versionedTables[:], tableHistory, copiedSettings, tableSnapshots)
	} else if err := own.mergeTrees(other, merge, emit); err != nil {
		return err
	}
	for _, table := range tables {
		err := diff(own.tableCursor(table), other.tableCursor(table), bytes.Equal, func(_, update change) error { return emit(update) })
		if err != nil {
			return err
		}
	}
	return own.matchQuotas(other, each)
}

// checkCanHold returns an error unless this binary knows the features and tables of a source, and r has those features.
func (r Reader) checkCanHold(source Reader) error {
	needed, err := source.features()
	if err != nil {
		return err
	}
	have, err := r.features()
	if err != nil {
		return err
	}
	if err := features.CheckCopy(needed, have); err != nil {
		return err
	}
	return source.findUnknownTable()
}
