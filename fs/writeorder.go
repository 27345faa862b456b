package fs

import (
	"cmp"
	"context"
	"slices"
	"sync"
)

// The kernel drops a range's cached pages before it sends a direct write. But a mapping can fill such a page again with the old
// bytes, and change another part of it. Writing that page back would undo the direct write. So a direct write waits for the
// writebacks that have begun in its range, and later ones leave its range out until it has dropped the pages once more.

// writeOrder has the direct writes and the writebacks of one file that are in progress. The zero value is ready for use.
type writeOrder struct {
	mu     sync.Mutex
	writes []*orderedWrite
}

type orderedWrite struct {
	offset, end int64
	isDirect    bool
	// returned is closed once the volume has taken the data, or has failed to. succeeded is set before that.
	returned  chan struct{}
	succeeded bool
}

// add also returns the writes of the other kind that overlap the new one.
func (o *writeOrder) add(offset int64, length int, isDirect bool) (w *orderedWrite, earlier []*orderedWrite) {
	w = &orderedWrite{offset: offset, end: offset + int64(length), isDirect: isDirect, returned: make(chan struct{})}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, other := range o.writes {
		if other.isDirect != isDirect && other.offset < w.end && w.offset < other.end {
			earlier = append(earlier, other)
		}
	}
	o.writes = append(o.writes, w)
	return w, earlier
}

func (o *writeOrder) remove(w *orderedWrite) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.writes = slices.DeleteFunc(o.writes, func(other *orderedWrite) bool { return other == w })
}

// writeDirect writes past the page cache, and leaves no page there that has the old bytes.
func (r *request) writeDirect(h *handle, data []byte, offset int64) error {
	w, writebacks := h.inode.writes.add(offset, len(data), true)
	defer h.inode.writes.remove(w)
	err := r.waitFor(writebacks)
	if err == nil {
		err = r.writeAt(h, data, offset)
	}
	w.succeeded = err == nil
	close(w.returned)
	if err == nil && (h.inode.has(mayHaveCachedPages) || !r.fs.kernel.mapsDirect) {
		// An older kernel drops no pages itself, and may still have those of a file that was closed long ago.
		r.fs.server.InodeNotify(uint64(h.ino), offset, int64(len(data)))
	}
	return err
}

func (r *request) waitFor(writes []*orderedWrite) error {
	for _, w := range writes {
		select {
		case <-w.returned:
		case <-r.Done():
			return r.Err()
		}
	}
	return nil
}

// writePages gives mapped pages to the volume, apart from the bytes that a direct write is replacing. It returns the first error.
func (h *handle) writePages(data []byte, offset int64) (err error) {
	w, directWrites := h.inode.writes.add(offset, len(data), false)
	defer h.inode.writes.remove(w)
	defer close(w.returned)
	file, from := h.file.WithContext(mappedWrite{context.Background(), h.file}), offset
	writeUpTo := func(end int64) {
		if from < end {
			// The volume must learn of every piece that is lost, so a failure does not end the work.
			pieceErr := file.WriteBack(data[from-offset:end-offset], from)
			err = cmp.Or(err, pieceErr)
		}
	}
	slices.SortFunc(directWrites, func(a, b *orderedWrite) int { return cmp.Compare(a.offset, b.offset) })
	for _, direct := range directWrites {
		<-direct.returned
		if direct.succeeded {
			writeUpTo(direct.offset)
			from = max(from, direct.end)
		}
	}
	writeUpTo(w.end)
	return err
}
