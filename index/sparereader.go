package index

import (
	"sync"

	"go.etcd.io/bbolt"
)

// spareReader keeps a read transaction open between reads, since starting one costs about as much as a lookup. Only one goroutine
// uses it at a time. Any other starts a transaction of its own, and never waits.
//
// An open transaction would hide later writes, keep their old pages from being reused, and block a new mapping of the file. So a
// writer calls suspend first.
type spareReader struct {
	mu     sync.Mutex // guards all below
	tx     *bbolt.Tx  // nil if none is open
	cursor *bbolt.Cursor
}

// read is like source.page.
func (s *spareReader) read(db *bbolt.DB, from, to key, limit int) (found []change, resume key, err error) {
	if !s.mu.TryLock() {
		err = db.View(func(tx *bbolt.Tx) error {
			found, resume, err = readRange(tx, from, to, limit)
			return err
		})
		return found, resume, err
	}
	defer s.mu.Unlock()
	if s.tx == nil {
		s.tx, err = db.Begin(false)
		if err != nil {
			return nil, to, err
		}
	}
	err = catchFaults(func() error {
		if s.cursor == nil {
			s.cursor = s.tx.Bucket(plainBucket).Cursor()
		}
		found, resume, err = readFrom(s.cursor, from, to, limit)
		return err
	})
	if err != nil {
		s.end()
	}
	return found, resume, err
}

// suspend ends the transaction. No other is kept open until the caller calls resume.
func (s *spareReader) suspend() {
	s.mu.Lock()
	s.end()
}

func (s *spareReader) resume() { s.mu.Unlock() }

// end is called with s.mu held.
func (s *spareReader) end() {
	if s.tx != nil {
		_ = s.tx.Rollback() // fails only for a transaction that has ended
	}
	s.tx, s.cursor = nil, nil
}
