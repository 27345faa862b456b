package index

import "go.etcd.io/bbolt"

// View is the index as of one commit, whatever happens to the index later. Only one goroutine may use it. It delays no
// lookup, commit, flush or compaction, however long it stays open.
type View struct {
	Reader
	Commit uint64
	// Stamp is the stamp that the index had when the view was opened.
	Stamp  string
	index  *Index
	file   *boltFile // nil if the index has no file
	tx     *bbolt.Tx
	stored source     // reads from tx
	newer  *changeSet // the committed changes that tx does not have
}

// View returns the index as of its last commit. That commit need not be flushed, so View also works on a full disk.
func (x *Index) View() (*View, error) {
	x.growthMu.Lock()
	defer x.growthMu.Unlock()
	x.fileMu.RLock()
	defer x.fileMu.RUnlock()
	// While mu is held, a change that Flush writes stays among the unflushed ones. So the view has it one way or the other.
	x.mu.Lock()
	defer x.mu.Unlock()
	v := &View{Commit: x.committed, Stamp: x.stamp, index: x, file: x.file, newer: x.unflushed.Clone()}
	v.source = v
	if v.file != nil {
		tx, stored, err := v.file.layout.begin()
		if err != nil {
			return nil, err
		}
		v.tx, v.stored = tx, stored
		v.file.references.Add(1)
	}
	x.views.Add(1)
	return v, nil
}

func (v *View) page(from, to key, limit int) (found []change, resume key, err error) {
	newer, resume := pageOf(v.newer, from, to, limit)
	if v.tx != nil {
		found, resume, err = v.stored.page(from, resume, limit)
	}
	return merge(found, newer, resume), resume, err
}

// Close ends the view. The caller must call it exactly once.
func (v *View) Close() error {
	defer v.index.views.Add(-1)
	if v.tx == nil {
		return nil
	}
	if err := v.tx.Rollback(); err != nil {
		return err
	}
	return v.file.release()
}
