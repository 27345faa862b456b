package index

import "sync"

// overlaySource is the index file under a set of changes that the file does not have yet.
type overlaySource struct {
	index   *Index
	guard   *sync.Mutex // of changes
	changes *changeSet
}

// page implements source. It reads the changes before the file. Flush drops a change only after the file has it, so in
// this order no change is missed.
func (s overlaySource) page(from, to key, limit int) (found []change, resume key, err error) {
	s.guard.Lock()
	newer, resume := pageOf(s.changes, from, to, limit)
	s.guard.Unlock()
	if len(newer) == 1 && limit == 1 && newer[0].key == from {
		return merge(nil, newer, resume), resume, nil
	}

	s.index.fileMu.RLock()
	defer s.index.fileMu.RUnlock()
	var older []change
	if s.index.file != nil {
		older, resume, err = s.index.file.layout.page(from, resume, limit)
	}
	return merge(older, newer, resume), resume, err
}

// pageOf is like source.page for changes in memory. Its result includes deletions.
func pageOf(changes *changeSet, from, to key, limit int) (found []change, resume key) {
	if changes.Len() == 0 {
		return nil, to
	}
	resume, weight := to, 0
	changes.AscendRange(searchKey(from), searchKey(to), func(s sortedChange) bool {
		c := s.change
		found, weight = append(found, *c), weight+c.weight()
		full := pageIsFull(len(found), weight, limit)
		if full {
			resume = c.key.next()
		}
		return !full
	})
	return found, resume
}

// merge applies the newer changes to the older records, and returns the records below a key. The older ones must all be
// below that key.
func merge(older, newer []change, below key) []change {
	if len(newer) == 0 {
		return older
	}
	return appendMerged(nil, older, newer, below)
}

// appendMerged is like merge, but appends its result to merged.
func appendMerged(merged, older, newer []change, below key) []change {
	for _, c := range newer {
		if c.key >= below {
			break
		}
		for ; len(older) > 0 && older[0].key <= c.key; older = older[1:] {
			if older[0].key < c.key {
				merged = append(merged, older[0])
			}
		}
		if c.value != nil {
			merged = append(merged, c)
		}
	}
	return append(merged, older...)
}
