package index

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
)

// The records of the tree of files carry the commit that wrote them, their birth. (Here a commit is counted by its
// generation, which in a copy of a store is ahead of its number in the log.) A snapshot is only a commit's
// number. When a later commit replaces or deletes a record that a snapshot needs, the old one moves to the history
// table under its key and that commit, its death. A snapshot sees the records that were born by its commit, and died
// after it or not at all. So the present is read as if there were no snapshots.

// versioned are the tables of the tree of files. Their keys all start with an inode number.
var versioned = [...]key{tableListing, tableInodes, tableMaps, tableNames, tableOrphans, tableXattrs}

// ErrGone is the answer of a snapshot that has been deleted.
var ErrGone = errors.New("the snapshot has been deleted")

// The zero byte sorts a name's versions before any longer name.
const deathSize = 1 + 8

func historyKey(k key, death uint64) key {
	return tableHistory + k + key(binary.BigEndian.AppendUint64([]byte{0}, death))
}

func birthOf(value []byte) uint64 { return (&reader{rest: value}).uint() }

// Record is a key of the tree of files, and its value or its absence.
type Record struct{ change }

// Blocks returns the blocks that it names, which are none unless it is a page of a map.
func (r Record) Blocks() ([]BlockID, error) {
	if r.value == nil || r.key[:1] != tableMaps {
		return nil, nil
	}
	var page MapPage
	err := page.decode(r.change)
	return slices.DeleteFunc(page[:], func(id BlockID) bool { return id == 0 }), err
}

// Version is a record, and the commits from Birth and below Death that had it.
type Version struct {
	Record
	Birth, Death uint64
}

// Alive is the death of a record of the present.
const Alive = anyNumber

func (v Version) String() string {
	return fmt.Sprintf("%q of commits %d to %d", v.key, v.Birth, v.Death-1)
}

func (r Reader) history(from key, each func(Version) error) error {
	return r.scan(from, tableHistory.end(), func(c change) error {
		end := len(c.key) - deathSize
		if end <= len(tableHistory) {
			return fmt.Errorf("%w: key %q is malformed", ErrDamaged, c.key)
		}
		record := Record{change{c.key[len(tableHistory):end], c.value}}
		return each(Version{record, birthOf(c.value), binary.BigEndian.Uint64([]byte(c.key[end+1:]))})
	})
}

// History lists the records that only snapshots have.
func (r Reader) History(each func(Version) error) error { return r.history(tableHistory, each) }

// MapVersions lists every page of every map, those of the present first.
func (r Reader) MapVersions(each func(Version) error) error {
	err := r.scan(tableMaps, tableMaps.end(), func(c change) error { return each(Version{Record{c}, birthOf(c.value), Alive}) })
	if err != nil {
		return err
	}
	return r.PastMapVersions(each)
}

// PastMapVersions lists the pages of maps that only snapshots have.
func (r Reader) PastMapVersions(each func(Version) error) error {
	return r.history(tableHistory+tableMaps, func(v Version) error {
		if v.key[:1] != tableMaps {
			return ErrStop
		}
		return each(v)
	})
}

// Drop removes a version from the history.
func (b *Batch) Drop(v Version) { b.set(historyKey(v.key, v.Death), nil) }

// Preserve adds to the history what the batch replaces of the newest snapshot. All earlier batches must be
// committed, and nothing else may be changing this one.
func (b *Batch) Preserve(newest Snapshot) error {
	var keys []key
	for k := range b.changes {
		if table := k[:1]; slices.Contains(versioned[:], table) && k < table.with(uint64(newest.LastIno)+1) {
			keys = append(keys, k)
		}
	}
	slices.Sort(keys)
	committed := b.index.Durable()
	for _, k := range keys {
		old, err := committed.get(k)
		if err != nil {
			return err
		} else if old != nil && birthOf(old) <= newest.Commit {
			b.set(historyKey(k, b.generation), old)
		}
	}
	return nil
}

// At returns the tree of files of a snapshot. The reader must see committed changes only. Once gone is set, as it
// must be before the snapshot's records can be lost, every read fails.
func (r Reader) At(commit uint64, gone *atomic.Bool) Reader { return Reader{past{r, commit, gone}} }

type past struct {
	present Reader
	commit  uint64
	gone    *atomic.Bool
}

// page looks in the present first: a record that has left it is in the history.
func (p past) page(from, to key, limit int) (found []change, resume key, err error) {
	present, resume, err := p.present.source.page(from, to, limit)
	present = slices.DeleteFunc(present, func(c change) bool { return birthOf(c.value) > p.commit })

	first, single := tableHistory+from, to == from.next()
	if single {
		first = historyKey(from, p.commit+1)
	}
	var dead []change
	if err == nil && (!single || len(present) == 0) {
		err = p.present.history(first, func(v Version) error {
			if v.key >= resume {
				return ErrStop
			}
			if v.key >= from && v.Birth <= p.commit && p.commit < v.Death {
				if dead = append(dead, v.change); len(dead) == limit {
					resume = v.key.next()
					return ErrStop
				}
			}
			return nil
		})
	}
	if p.gone != nil && p.gone.Load() {
		return nil, "", ErrGone
	}
	present = slices.DeleteFunc(present, func(c change) bool { return c.key >= resume })
	return merge(present, dead, resume), resume, err
}

// Differences lists the records that would make the tree of files that of a snapshot. each may commit them.
func (r Reader) Differences(commit uint64, each func(Record) error) error {
	for _, table := range versioned {
		for from := table; from < table.end(); {
			present, resume, err := r.source.page(from, table.end(), 512)
			deleteBelow := func(k key) {
				for ; err == nil && len(present) > 0 && present[0].key < k; present = present[1:] {
					err = each(Record{change{key: present[0].key}})
				}
			}
			scanErr := r.At(commit, nil).scan(from, resume, func(old change) error {
				if deleteBelow(old.key); err != nil {
					return ErrStop
				}
				if len(present) > 0 && present[0].key == old.key {
					same := bytes.Equal(readValue(present[0].value).rest, readValue(old.value).rest)
					if present = present[1:]; same {
						return nil
					}
				}
				return each(Record{old})
			})
			if scanErr != nil {
				return scanErr
			}
			if deleteBelow(resume); err != nil {
				return err
			}
			from = resume
		}
	}
	return nil
}

// Restore makes a record one of the present.
func (b *Batch) Restore(r Record) {
	if r.value != nil {
		r.value = append(newValue(b.generation), readValue(r.value).rest...)
	}
	b.set(r.key, r.value)
}
