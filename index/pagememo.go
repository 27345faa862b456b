package index

import (
	"bytes"
	"sync/atomic"
)

// A page holds the blocks of up to 64 small files, and reading each file would decode the whole page again. So the pages that
// were decoded last are kept. A page is found by its encoded bytes, which the caller has just read from the index. It can
// therefore never be stale, and all indexes of a process can share the same few.

// decodedPage never changes.
type decodedPage struct {
	value []byte
	page  blockPage
}

// recentPages has a place for each page number modulo its length. A page without deltas takes about 7 KiB.
var recentPages [32]atomic.Pointer[decodedPage]

// sharedBlockPage decodes the record of a page. The caller must not change the result.
func (r Reader) sharedBlockPage(number BlockID, c change) (*blockPage, error) {
	place := &recentPages[number%BlockID(len(recentPages))]
	if recent := place.Load(); recent != nil && bytes.Equal(recent.value, c.value) {
		return &recent.page, nil
	}
	decoded := &decodedPage{value: c.value}
	if decoded.page.decode(c) != nil {
		// Whether an unknown field may be skipped depends on the index, so such a page is not kept.
		return &decoded.page, r.decodeBlockPage(c, &decoded.page)
	}
	place.Store(decoded)
	return &decoded.page, nil
}
