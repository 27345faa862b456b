package blockstore

import (
	"errors"
	"strings"
	"sync"
	"syscall"
)

// Space makes sure that what was accepted can be written, though others share the disk.
//
// It keeps a reserve on the disk: a base, which lets a full store delete, clean and checkpoint, plus all claims.
// A change is accepted only once its claim is held. Writes use free space while there is any, and the reserve is
// cut only when one of them fails, so a steady stream of claims costs no system call.
type Space struct {
	disk Disk

	mu                  sync.Mutex // guards all below; last in any lock order
	held, base, claimed int64
	// spenders counts writes that are living off the reserve. It must not grow back under them.
	spenders int
}

// Priority says how deep into the reserve a write may go.
type Priority bool

const (
	// Promised writes store what was accepted, and may use all of it.
	Promised Priority = true
	// Optional writes leave the claims and the floor.
	Optional Priority = false
)

const (
	// reserveFloor is kept for the journal records of deletions.
	reserveFloor = 1 << 20
	reserveStep  = 256 << 10
)

// NewSpace takes over a reserve of which so much is held already.
func NewSpace(disk Disk, held int64) *Space { return &Space{disk: disk, held: held} }

// IsFull reports whether the error means that the disk, or the user's quota, is used up.
func IsFull(err error) bool {
	// bbolt flattens some errors to text.
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) ||
		err != nil && strings.Contains(err.Error(), syscall.ENOSPC.Error())
}

// Claim holds room for so many bytes, and reports whether there was any.
func (s *Space) Claim(bytes int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	needed := s.base + s.claimed + bytes
	if s.held < needed && s.spenders == 0 && !s.resize(needed+max(s.claimed/4, reserveStep)) {
		s.resize(needed)
	}
	if s.held < needed {
		return false
	}
	s.claimed += bytes
	return true
}

// Overdraw claims room out of the base, for a change that will free more than it takes. It leaves half of the base.
func (s *Space) Overdraw(bytes int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if needed := max(s.base/2, reserveFloor) + s.claimed + bytes; s.held < needed && (s.spenders > 0 || !s.resize(needed)) {
		return false
	}
	s.claimed += bytes
	return true
}

// Release ends a claim.
func (s *Space) Release(bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.claimed -= bytes
}

// SetBase sets the room that upkeep needs. The next claim takes it from the disk.
func (s *Space) SetBase(bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.base = bytes + reserveFloor
}

// Fit makes the reserve just what is needed now, if the disk allows.
func (s *Space) Fit() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if needed := s.base + s.claimed; s.held != needed && s.spenders == 0 {
		s.resize(needed)
	}
}

// Usage returns the size of the reserve, and how much of it new claims could have.
func (s *Space) Usage() (held, unclaimed int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.held, s.held - s.base - s.claimed
}

func (s *Space) resize(bytes int64) bool {
	var err error
	s.held, err = s.disk.Reserve(bytes)
	return err == nil
}

// Spend calls write, and again with more of the reserve given up each time that the disk is full.
// It must not wrap a flush, which may never be retried.
func (s *Space) Spend(priority Priority, write func() error) error {
	err := write()
	if !IsFull(err) {
		return err
	}
	s.addSpender(1)
	defer s.addSpender(-1)
	for step := int64(reserveStep); IsFull(err) && s.giveUp(step, priority); step *= 2 {
		err = write()
	}
	return err
}

func (s *Space) addSpender(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.spenders += n
}

func (s *Space) giveUp(bytes int64, priority Priority) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	var keep int64
	if priority == Optional {
		keep = s.claimed + reserveFloor
	}
	return s.held > keep && s.resize(max(keep, s.held-bytes))
}
