package heal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/txn"
)

const (
	// maxOpenTime is long because opening a folder builds an index from its whole log. An attempt goes on after this time, but
	// nobody waits for it any more.
	maxOpenTime = 5 * time.Minute
	maxReadTime = time.Minute
	// idleTime is how long an unused backup stays open. It holds a temporary index, and files that a copy may have deleted.
	idleTime = time.Minute
	// After an attempt to open the backup, the next waits restFactor times as long as that one took, up to maxRest. So blocks that
	// cannot be healed do not keep the backup busy, and during an outage most reads fail at once.
	restFactor = 4
	maxRest    = time.Minute
	// maxReads bounds the goroutines and the memory that a backup which hangs can hold.
	maxReads = 16
)

// Backup says how to reach a backup.
type Backup struct {
	// Name is for messages.
	Name string
	// Open opens the store for reading, without any lock. A bucket must have a private index, and a folder is given one. Open is called
	// again for each fresh look.
	Open func() (opened *store.Store, closeStore func() error, err error)
	// Identify returns the id of the store that is at the backup's place now, past all caches.
	Identify func() ([16]byte, error)
}

// Source is a backup that is opened when it is needed. It serves one volume, and is safe for concurrent use.
type Source struct {
	backup Backup
	reads  chan struct{} // has an element for each read in progress

	mu      sync.Mutex // guards all below, and the users of each view
	current *view      // nil if the backup is not open
	opening *attempt   // nil unless one is running
	// failure is that of the last attempt or read, or nil. No attempt starts before restUntil, unless there is neither view nor failure.
	failure   error
	restUntil time.Time
	idle      *time.Timer
	closed    bool
}

// attempt is one opening of the backup.
type attempt struct {
	deadline time.Time
	done     chan struct{}
}

// view is the backup as of one commit. Its writer may remove segments at any time, and their blocks then fail to read.
type view struct {
	*txn.Manager
	close func()
	// users counts the callers and their reads, and one more while the view is the current one.
	users int
	proof fileProof
}

// NewSource opens nothing, and returns nil for nil. The caller must call Close.
func NewSource(backup *Backup) *Source {
	if backup == nil {
		return nil
	}
	return &Source{backup: *backup, reads: make(chan struct{}, maxReads)}
}

// Close waits only briefly for the backup, whose last user closes it. It may be called on nil.
func (s *Source) Close() {
	if s == nil {
		return
	}
	s.mu.Lock()
	s.closed = true
	closed := s.replaceLocked(nil)
	s.mu.Unlock()
	select {
	case <-closed:
	case <-time.After(2 * time.Second):
	}
}

func (s *Source) problem() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

// acquire returns a view, which the caller must release. If the caller has found the view stale lacking, it gets a newer one, or nil
// if it is too early for another look.
func (s *Source) acquire(ctx context.Context, own *txn.Manager, stale *view) (*view, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == nil || s.current == stale {
		mayRest := s.current != nil || s.failure != nil
		if s.opening == nil && !s.closed && (!mayRest || time.Now().After(s.restUntil)) {
			s.opening = &attempt{time.Now().Add(maxOpenTime), make(chan struct{})}
			go s.open(s.opening, own.Origin(), own.Logger())
		}
		if err := s.awaitOpeningLocked(ctx); err != nil {
			return nil, err
		}
	}
	switch {
	case s.current == nil && s.failure != nil:
		return nil, s.failure
	case s.current == nil:
		return nil, fmt.Errorf("%w: it has been closed", ErrUnavailable)
	case s.current == stale:
		return nil, nil
	}
	s.current.users++
	s.idle.Reset(idleTime)
	return s.current, nil
}

// awaitOpeningLocked releases the mutex while it waits.
func (s *Source) awaitOpeningLocked(ctx context.Context) error {
	a := s.opening
	if a == nil {
		return nil
	}
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-a.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(time.Until(a.deadline)):
		return fmt.Errorf("%w: %s has not opened within %v; check its disk or its network", ErrUnavailable, s.backup.Name, maxOpenTime)
	}
}

func (s *Source) open(a *attempt, origin uint64, log *slog.Logger) {
	began := time.Now()
	v, err := openView(s.backup, origin)
	s.mu.Lock()
	defer s.mu.Unlock()
	defer close(a.done)
	s.opening, s.restUntil = nil, time.Now().Add(min(restFactor*time.Since(began), maxRest))
	if err != nil {
		s.failLocked(err, log)
		return
	}
	s.failure = nil
	s.replaceLocked(v)
	if s.closed {
		s.replaceLocked(nil)
	}
}

// failLocked gives up the current view, and logs the first failure in a row.
func (s *Source) failLocked(cause error, log *slog.Logger) {
	if s.failure == nil && !s.closed {
		log.Warn("the backup cannot be used for healing", "backup", s.backup.Name, "error", cause)
	}
	// The cause is only text, so that damage in the backup is never taken for damage in the volume.
	s.failure = fmt.Errorf("%w: %s", ErrUnavailable, cause.Error())
	s.replaceLocked(nil)
}

// giveUp is for a view whose store does not answer. It returns the error to report.
func (s *Source) giveUp(v *view, cause error, log *slog.Logger) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == v {
		s.failLocked(cause, log)
		s.restUntil = time.Now().Add(maxRest)
	}
	return fmt.Errorf("%w: %s", ErrUnavailable, cause.Error())
}

// replaceLocked makes a view the current one, which may be nil. It returns the result of releaseLocked for the old one.
func (s *Source) replaceLocked(v *view) <-chan struct{} {
	if s.idle != nil {
		s.idle.Stop()
	}
	if v != nil {
		s.idle = time.AfterFunc(idleTime, func() { s.closeIdle(v) })
	}
	old := s.current
	s.current = v
	return s.releaseLocked(old)
}

func (s *Source) closeIdle(v *view) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == v {
		s.replaceLocked(nil)
	}
}

func (s *Source) retain(v *view) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v.users++
}

func (s *Source) release(v *view) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.releaseLocked(v)
}

// releaseLocked takes a view or nil. The last user starts to close the view, and the channel is closed when no such work is left.
func (s *Source) releaseLocked(v *view) <-chan struct{} {
	done := make(chan struct{})
	if v != nil {
		v.users--
	}
	if v == nil || v.users > 0 {
		close(done)
		return done
	}
	go func() {
		defer close(done)
		v.close()
	}()
	return done
}

// openView opens the backup as it is now. A view never follows the backup's writer, so its records stay those that were compared.
func openView(backup Backup, origin uint64) (*view, error) {
	backing, closeStore, err := backup.Open()
	if err != nil {
		return nil, err
	}
	if !backing.PrivateIndex {
		// The store's own index may be in use, so this one is built from the log. It stays open after its name is removed.
		scratch, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "gpufs-heal")
		if err != nil {
			return nil, errors.Join(fmt.Errorf("%w; set TMPDIR to a folder with room for the backup's index", err), closeStore())
		}
		defer func() { _ = os.RemoveAll(scratch) }()
		backing.IndexPath, backing.PrivateIndex, backing.Reserved = filepath.Join(scratch, "index.db"), true, 0
	}
	memory, err := blocks.NewMemory(blocks.MinMemory)
	if err != nil {
		return nil, errors.Join(err, closeStore())
	}
	m, err := txn.Open(backing, txn.Options{
		Blocks: blocks.Options{Engine: codec.CPU{}, Memory: memory}, Logger: slog.New(slog.DiscardHandler), ReadOnly: true, Manual: true,
	})
	if err != nil {
		memory.Free()
		return nil, errors.Join(fmt.Errorf("cannot open store %s: %w", backup.Name, err), closeStore())
	}
	v := &view{Manager: m, users: 1, close: func() {
		// Nothing was written, so these errors lose nothing.
		_ = m.Close()
		_ = closeStore()
		memory.Free()
	}}
	if m.Origin() != origin {
		v.close()
		return nil, fmt.Errorf("%s is no copy of this store; name one that gpufs copy has made from it", backup.Name)
	}
	return v, nil
}
